"""The step that SGD and AdamW share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from torch_lowrank._geoopt import ManifoldTensor
from torch_lowrank._modes import never_compiled
from torch_lowrank.manifold import FixedRank
from torch_lowrank.optim._step import FixedRankStep, Step

Group = dict[str, Any]


class FirstOrderOptimizer(Optimizer):
    """Hands ordinary parameters to torch's own routine, and steps the others on their manifolds."""

    def __init__(
        self, params: ParamsT, counterpart: Callable[..., Optimizer], **options: Any
    ) -> None:
        # torch's optimizer checks the options, and its groups have the keys that schedulers expect.
        super().__init__(params, counterpart([torch.empty(0)], **options).defaults)

    @never_compiled
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. Return the loss of `closure`, if there is one."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            active = [p for p in group["params"] if p.grad is not None]
            if ordinary := [p for p in active if not isinstance(p, ManifoldTensor)]:
                self._step_ordinary(ordinary, group)
            for point in active:
                if isinstance(point, ManifoldTensor):
                    kind = FixedRankStep if isinstance(point.manifold, FixedRank) else Step
                    with kind.mode(point):
                        step = kind(point)
                        grad = step.gradient()
                        self._step_on_manifold(step, -grad if group["maximize"] else grad, group)
        # Inside an autocast block, the next forward pass would reuse casts of the old weights.
        torch.clear_autocast_cache()
        return loss

    def _step_ordinary(self, params: list[Any], group: Group) -> None:
        raise NotImplementedError

    def _step_on_manifold(self, step: Step, grad: Tensor, group: Group) -> None:
        raise NotImplementedError
