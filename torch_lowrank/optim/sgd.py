"""Stochastic gradient descent on manifolds."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from torch.optim.sgd import sgd

from torch_lowrank.optim._first_order import FirstOrderOptimizer, Group
from torch_lowrank.optim._step import Step


class RiemannianSGD(FirstOrderOptimizer):
    """`torch.optim.SGD`, with its options and defaults, for a model with manifold parameters.

    On a manifold the gradient is the Riemannian one, the update is a retraction, and the momentum
    is transported to the new point. Weight decay is the gradient of ½‖C‖².
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        *,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        super().__init__(
            params,
            torch.optim.SGD,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            foreach=foreach,
            fused=fused,
        )

    def _step_ordinary(self, params: list[Any], group: Group) -> None:
        states = [self.state[p] for p in params] if group["momentum"] else []
        buffers = [state.get("momentum_buffer") for state in states]
        grads = [p.grad for p in params]
        options = [
            "lr",
            "momentum",
            "dampening",
            "weight_decay",
            "nesterov",
            "maximize",
            "foreach",
            "fused",
        ]
        sgd(
            params,
            grads,
            buffers,
            has_sparse_grad=any(grad.is_sparse for grad in grads),
            **{name: group[name] for name in options},
        )
        for state, buffer in zip(states, buffers, strict=True):
            state["momentum_buffer"] = buffer

    def _step_on_manifold(self, step: Step, grad: Tensor, group: Group) -> None:
        if group["weight_decay"]:
            grad = grad.clone()
            step.add_decay(grad, group["weight_decay"])
        if momentum := group["momentum"]:
            state = self.state[step.point]
            if first := state.get("momentum_buffer") is None:
                with torch.inference_mode(False):
                    state["momentum_buffer"] = torch.zeros_like(step.point)
            buffer = step.carry(state["momentum_buffer"])
            buffer.mul_(momentum).add_(grad, alpha=1 if first else 1 - group["dampening"])
            grad = grad.add(buffer, alpha=momentum) if group["nesterov"] else buffer
        step.move(grad * -group["lr"])
