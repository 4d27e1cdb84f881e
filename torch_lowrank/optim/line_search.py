"""Steepest descent and conjugate gradients with an Armijo line search."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT

from torch_lowrank.manifold import FixedRank, check_count
from torch_lowrank.optim._geometry import gradient, inner, manifold_of
from torch_lowrank.optim._objective import Objective
from torch_lowrank.optim.rules import conjugate_coefficient, sufficient_decrease

Vector = dict[Tensor, Tensor]  # a tensor for each parameter


class StepReport(NamedTuple):
    """What one step found. A `step_size` of 0 means that no trial lowered the loss."""

    loss: float  # after the step
    step_size: float
    grad_norm: float  # before the step


class RiemannianLineSearch(Optimizer):
    """Descent along the Riemannian gradient, with a step size that never raises the loss.

    Args:
        params: parameters, ordinary or on any geoopt manifold. One search moves all groups.
        direction: "steepest", or "cg" for conjugate gradients.
        module: the model. Its buffers advance once a step and, under `DistributedDataParallel`,
            the loss is averaged over the processes. By default, whatever the closure calls.
        lr: scales a group's share of the direction. Only ratios between groups matter.
        forward_only: run the trials without gradients. The closure must then call `backward`
            only `if loss.requires_grad`.
        max_trials: the most trials along one direction.

    Attributes:
        last_step: the `StepReport` of the latest step, or None before the first.
    """

    module: nn.Module | None = None
    last_step: StepReport | None = None

    def __init__(
        self,
        params: ParamsT,
        direction: str = "steepest",
        module: nn.Module | None = None,
        *,
        lr: float = 1.0,
        forward_only: bool = False,
        max_trials: int = 20,
    ) -> None:
        if direction not in ("steepest", "cg"):
            raise ValueError(f"direction must be 'steepest' or 'cg', got {direction!r}")
        check_count("max_trials", max_trials, 1)
        options = {"direction": direction, "forward_only": forward_only, "max_trials": max_trials}
        super().__init__(params, {"lr": lr, **options})
        self.module = module

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"module": self.module}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        for name in "direction", "forward_only", "max_trials":
            if param_group.get(name, self.defaults[name]) != self.defaults[name]:
                raise ValueError(f"{name} holds for the whole search: a group cannot set its own")
        if not (lr := param_group.get("lr", self.defaults["lr"])) >= 0:
            raise ValueError(f"lr must not be negative, got {lr}")
        super().add_param_group(param_group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any]) -> Tensor:  # type: ignore[override]
        """Take one step and return the loss before it, as `torch.optim.LBFGS` does.

        `closure` computes the loss, calls `backward` and returns the loss.
        """
        rates = {p: float(group["lr"]) for group in self.param_groups for p in group["params"]}
        memory = self.state[next(iter(rates))]
        for parameter in rates:
            _return_to_manifold(parameter)
        objective = Objective(closure, list(rates), self.module)
        loss = objective.start()
        value, rounding = float(loss), torch.finfo(loss.dtype).eps * abs(float(loss))

        grads = {
            p: gradient(p).to_dense().clone() for p in rates if rates[p] and p.grad is not None
        }
        steepest = {p: -rates[p] * grad for p, grad in grads.items()}
        square = -_dot(grads, steepest)
        if not math.isfinite(value + square):
            raise FloatingPointError(
                f"the line search needs a finite start, got a loss of {value} and a gradient of "
                f"norm {math.sqrt(abs(square))}"
            )
        grad_norm = math.sqrt(square if set(rates.values()) == {1} else _dot(grads, grads))

        directions = [steepest]
        # Another loss at the same point means another minibatch, to which the past is no guide.
        if abs(value - memory.get("loss", math.inf)) <= 100 * rounding:
            directions = self._conjugate(grads, steepest, square, memory) + directions

        start = {p: p.clone() for p in grads}
        size, new_value = 0.0, value
        try:
            for direction in directions:
                slope = -square if direction is steepest else _dot(grads, direction)
                if slope < 0:
                    size, new_value = self._search(
                        objective, start, direction, value, slope, rounding, memory
                    )
                if size:
                    break
        finally:
            if not size:
                for parameter, point in start.items():
                    parameter.copy_(point)

        for parameter in rates:
            state = self.state[parameter]
            for name, vector in ("grad", grads), ("direction", direction):
                state.pop(name, None)
                if size and parameter in grads and self.param_groups[0]["direction"] == "cg":
                    state[name] = _transport(parameter, start[parameter], vector[parameter])
        memory.update(loss=new_value, square=square)
        self.last_step = StepReport(new_value, size, grad_norm)
        return loss

    def _conjugate(
        self, grads: Vector, steepest: Vector, square: float, memory: dict[str, Any]
    ) -> list[Vector]:
        """The conjugate direction, or none at a restart."""
        if not grads or any("direction" not in self.state[p] for p in grads):
            return []
        cross = -_dot({p: self.state[p]["grad"] for p in grads}, steepest)
        beta = conjugate_coefficient(square, cross, memory["square"])
        return [{p: steepest[p] + beta * self.state[p]["direction"] for p in grads}] if beta else []

    def _search(
        self,
        objective: Objective,
        start: Vector,
        direction: Vector,
        value: float,
        slope: float,
        rounding: float,
        memory: dict[str, Any],
    ) -> tuple[float, float]:
        """Move to a point that passes Armijo's test. Return the step size, or 0, and the loss.

        Each trial fits a parabola, whose minimum is the next size to try. The last minimum opens
        the next search, which for steepest descent is Barzilai and Borwein's step size.
        """
        options = self.param_groups[0]
        # Conjugacy needs the minimum along the line. Steepest descent is faster without it.
        tolerance = 1.2 if options["direction"] == "cg" else math.inf
        size = memory.get("next_size") or 1 / math.sqrt(-slope)
        size = max(size, 16 * rounding / -slope)
        best_size, best_value, best_point = 0.0, value, start
        for _ in range(options["max_trials"]):
            point = {p: _retract(p, start[p], size * direction[p]) for p in start}
            for parameter in start:
                parameter.copy_(point[parameter])
            trial = objective.trial(with_grad=not options["forward_only"])
            ratio = _parabola_minimum(trial - value, size * slope)
            if trial < best_value and sufficient_decrease(value, trial, size, slope):
                refined = best_size > 0
                best_size, best_value, best_point = size, trial, point
                memory["next_size"] = size * ratio
                if ratio < _WIDEST_RATIO and (refined or 1 / tolerance < ratio < tolerance):
                    break
                size *= ratio
            else:
                size *= min(ratio, 0.5)
                if best_size or size * -slope <= rounding:
                    break
        for parameter in start:
            parameter.copy_(best_point[parameter])
        return best_size, best_value


_WIDEST_RATIO = 10.0


def _parabola_minimum(change: float, linear_change: float) -> float:
    """Where the parabola through a trial is lowest, as a bounded multiple of the trial's step."""
    if not math.isfinite(change):
        return 1 / _WIDEST_RATIO
    curvature = change - linear_change
    ratio = -linear_change / (2 * curvature) if curvature > 0 else math.inf
    return min(max(ratio, 1 / _WIDEST_RATIO), _WIDEST_RATIO)


def _dot(u: Vector, v: Vector) -> float:
    return sum(float(inner(p, u[p], v[p])) for p in u)


def _retract(parameter: Tensor, start: Tensor, step: Tensor) -> Tensor:
    manifold = manifold_of(parameter)
    return start + step if manifold is None else manifold.retr(start, step)


def _transport(parameter: Tensor, start: Tensor, tangent: Tensor) -> Tensor:
    manifold = manifold_of(parameter)
    return tangent if manifold is None else manifold.transp(start, parameter, tangent)


def _return_to_manifold(parameter: Tensor) -> None:
    """Slopes are true only with orthonormal factors, which other optimizers do not keep."""
    manifold = manifold_of(parameter)
    if isinstance(manifold, FixedRank) and parameter.requires_grad:
        tolerance = max(1e-5, 4 * torch.finfo(parameter.dtype).eps)
        if not manifold.check_point_on_manifold(parameter, atol=tolerance):
            parameter.copy_(manifold.projx(parameter))
