"""AdamW on manifolds."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from torch_lowrank._geoopt import ManifoldTensor
from torch_lowrank.optim._first_order import FirstOrderOptimizer, Group
from torch_lowrank.optim._step import Step

_PASSED_ON = "lr", "eps", "weight_decay", "amsgrad", "maximize", "foreach", "capturable", "fused"


class RiemannianAdamW(FirstOrderOptimizer):
    """`torch.optim.AdamW`, with its options and defaults, for a model with manifold parameters.

    On a manifold the first moment is a tangent, transported at each step. The second is the
    manifold's `component_inner`: for `FixedRank`, one number for each matrix. Weight decay
    multiplies C by 1 − lr · weight_decay. A CUDA graph needs `capturable=True`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(
            params,
            torch.optim.AdamW,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            fused=fused,
        )

    def _state_of(self, parameter: Tensor, square: Tensor, group: Group) -> dict[str, Any]:
        """The parameter's state, whose second moments have the shape of `square`."""
        state = self.state[parameter]
        if state:
            return state
        with torch.inference_mode(False):
            if isinstance(parameter, ManifoldTensor) and not group["capturable"]:
                state["step"] = 0
            else:
                device = parameter.device if group["capturable"] or group["fused"] else "cpu"
                state["step"] = torch.zeros((), dtype=torch.float32, device=device)
            state["exp_avg"] = torch.zeros_like(parameter)
            for name in ["exp_avg_sq", "max_exp_avg_sq"][: 1 + group["amsgrad"]]:
                state[name] = torch.zeros_like(square)
        return state

    def _step_ordinary(self, params: list[Any], group: Group) -> None:
        _check_capture(params[0], group)
        grads = [p.grad for p in params]
        if any(grad.is_sparse for grad in grads):
            raise RuntimeError("RiemannianAdamW takes no sparse gradients: use SparseAdam for them")
        states = [self._state_of(p, p, group) for p in params]
        adamw(
            params,
            grads,
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [state["max_exp_avg_sq"] for state in states] if group["amsgrad"] else [],
            [state["step"] for state in states],
            has_complex=any(p.is_complex() for p in params),
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{name: group[name] for name in _PASSED_ON},
        )

    def _step_on_manifold(self, step: Step, grad: Tensor, group: Group) -> None:
        point = step.point
        _check_capture(point, group)
        beta1, beta2 = group["betas"]
        square = point.manifold.component_inner(point, grad).to(point.dtype)
        state = self._state_of(point, square, group)
        state["step"] += 1
        mean = step.carry(state["exp_avg"]).lerp_(grad, 1 - beta1)
        square = state["exp_avg_sq"].lerp_(square, 1 - beta2)
        if group["amsgrad"]:
            square = state["max_exp_avg_sq"].clamp_(min=square)
        correction = (1 - beta2 ** state["step"]) ** 0.5
        rate = group["lr"] * correction / (1 - beta1 ** state["step"])
        update = (mean / square.sqrt().add_(group["eps"] * correction)).mul_(-rate)
        if group["weight_decay"]:
            step.add_decay(update, -group["lr"] * group["weight_decay"])
        step.move(update)


def _check_capture(parameter: Tensor, group: Group) -> None:
    # A step count on the host would stand still in every replay.
    if parameter.is_cuda and not group["capturable"] and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("capturing RiemannianAdamW in a CUDA graph needs capturable=True")
