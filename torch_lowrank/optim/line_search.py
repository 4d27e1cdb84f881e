"""Steepest descent and conjugate gradients with an Armijo line search."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT

from torch_lowrank._modes import never_compiled, without_autocast
from torch_lowrank.manifold import FixedRank, check_count
from torch_lowrank.optim._geometry import gradient, inner, manifold_of
from torch_lowrank.optim._objective import Objective
from torch_lowrank.optim.rules import conjugate_coefficient, sufficient_decrease

Vector = dict[Tensor, Tensor]  # a tensor for each parameter

# The most that the step size grows or shrinks from one trial to the next.
_WIDEST_RATIO = 10.0


class StepReport(NamedTuple):
    """What one step found. A `step_size` of 0 means that no trial lowered the loss."""

    loss: float  # after the step
    step_size: float
    grad_norm: float  # before the step


class _Origin(NamedTuple):
    """Where a step starts."""

    point: Vector
    value: float
    rounding: float  # of the value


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
        last_step: the `StepReport` of the latest step, all NaN before the first.
    """

    last_step = StepReport(math.nan, math.nan, math.nan)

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

    @never_compiled
    @torch.no_grad()
    def step(self, closure: Callable[[], Any]) -> Tensor:  # type: ignore[override]
        """Take one step and return the loss before it, as `torch.optim.LBFGS` does.

        `closure` computes the loss, calls `backward` and returns the loss.
        """
        params = self._params()
        objective = Objective(closure, params, self.module)
        with without_autocast(params[0]):
            for parameter in params:
                _return_to_manifold(parameter)
            loss = objective.start()
            self.last_step = self._descend(objective, loss)
        return loss

    def _params(self) -> list[Tensor]:
        return [p for group in self.param_groups for p in group["params"]]

    @property
    def _memory(self) -> dict[str, Any]:
        """The numbers that outlive a step. They lie with a parameter so as to be saved."""
        return self.state[self._params()[0]]

    def _descend(self, objective: Objective, loss: Tensor) -> StepReport:
        rates = {p: float(group["lr"]) for group in self.param_groups for p in group["params"]}
        moving = [p for p in rates if rates[p] and p.grad is not None]
        grads = {p: gradient(p).to_dense().clone() for p in moving}
        steepest = {p: -rates[p] * grads[p] for p in moving}
        value, square = float(loss), -_dot(grads, steepest)
        grad_norm = math.sqrt(_dot(grads, grads))
        if not math.isfinite(value + square):
            raise FloatingPointError(
                f"the line search needs a finite start, got a loss of {value} and a gradient of "
                f"norm {grad_norm}"
            )
        rounding = torch.finfo(loss.dtype).eps * abs(value)
        origin = _Origin({p: p.clone() for p in moving}, value, rounding)

        for direction in [*self._conjugate(origin, steepest, square), steepest]:
            slope = -square if direction is steepest else _dot(grads, direction)
            size, value = self._search(objective, origin, direction, slope)
            if size:
                break

        carries = size and self.param_groups[0]["direction"] == "cg"
        for p in rates:
            for name, vector in ("grad", grads), ("direction", direction):
                self.state[p].pop(name, None)
                if carries and p in vector:
                    self.state[p][name] = _transport(
                        p, origin.point[p], size * direction[p], vector[p]
                    )
        self._memory.update(loss=value, square=square)
        return StepReport(value, size, grad_norm)

    def _conjugate(self, origin: _Origin, steepest: Vector, square: float) -> list[Vector]:
        """The conjugate direction, or none at a restart."""
        past = {p: self.state[p] for p in steepest}
        if not past or any("direction" not in state for state in past.values()):
            return []
        # Another loss at the same point means another minibatch, to which the past is no guide.
        if abs(origin.value - self._memory["loss"]) > 100 * origin.rounding:
            return []
        cross = -_dot({p: past[p]["grad"] for p in past}, steepest)
        beta = conjugate_coefficient(square, cross, self._memory["square"])
        return [{p: steepest[p] + beta * past[p]["direction"] for p in past}] if beta else []

    def _search(
        self, objective: Objective, origin: _Origin, direction: Vector, slope: float
    ) -> tuple[float, float]:
        """Move to a point that passes Armijo's test. Return the step size, or 0, and the loss.

        Each trial fits a parabola, whose minimum is the next size to try. The last minimum opens
        the next search, which for steepest descent is Barzilai and Borwein's step size.
        """
        if slope >= 0:
            return 0.0, origin.value
        options, memory = self.param_groups[0], self._memory
        # Conjugacy needs the minimum along the line. Steepest descent is faster without it.
        tolerance = 1.2 if options["direction"] == "cg" else math.inf
        least = max(origin.rounding / -slope, _least_move(origin.point, direction))
        size = max(memory.get("next_size") or 1 / math.sqrt(-slope), 16 * least)
        best_size, best_value, best_point = 0.0, origin.value, origin.point
        try:
            for _ in range(options["max_trials"]):
                point = {p: _retract(p, origin.point[p], size * direction[p]) for p in direction}
                _assign(point)
                trial = objective.trial(with_grad=not options["forward_only"])
                ratio = _parabola_minimum(trial - origin.value, size * slope)
                if trial < best_value and sufficient_decrease(origin.value, trial, size, slope):
                    settled = best_size > 0 or 1 / tolerance < ratio < tolerance
                    best_size, best_value, best_point = size, trial, point
                    memory["next_size"] = size = size * ratio
                    if settled and ratio < _WIDEST_RATIO:
                        break
                elif best_size:
                    memory["next_size"] = best_size
                    break
                else:
                    memory["next_size"] = size = size * min(ratio, 0.5)
                    if size <= least:
                        break
        except BaseException:
            best_point = origin.point
            raise
        finally:
            _assign(best_point)
        return best_size, best_value


def _parabola_minimum(change: float, linear_change: float) -> float:
    """Where the parabola through a trial is lowest, as a bounded multiple of the trial's step."""
    if not math.isfinite(change):
        return 1 / _WIDEST_RATIO
    curvature = change - linear_change
    ratio = -linear_change / (2 * curvature) if curvature > 0 else math.inf
    return min(max(ratio, 1 / _WIDEST_RATIO), _WIDEST_RATIO)


def _least_move(point: Vector, direction: Vector) -> float:
    """The step size below which rounding hides the move of every parameter."""
    sizes = (
        torch.finfo(p.dtype).eps / 4 * float(point[p].norm() / direction[p].norm()) for p in point
    )
    return min((size for size in sizes if math.isfinite(size)), default=0.0)


def _dot(u: Vector, v: Vector) -> float:
    return sum(float(inner(p, u[p], v[p])) for p in u)


def _assign(point: Vector) -> None:
    for parameter, value in point.items():
        parameter.copy_(value)


def _retract(parameter: Tensor, start: Tensor, step: Tensor) -> Tensor:
    manifold = manifold_of(parameter)
    return start + step if manifold is None else manifold.retr(start, step)


def _transport(parameter: Tensor, start: Tensor, step: Tensor, tangent: Tensor) -> Tensor:
    """Carry `tangent` from `start` to the parameter, which `step` has moved."""
    manifold = manifold_of(parameter)
    if manifold is None:
        return tangent
    try:
        return manifold.transp(start, parameter, tangent)
    except NotImplementedError:  # some manifolds need the step, and retract again
        return manifold.transp_follow_retr(start, step, tangent)


def _return_to_manifold(parameter: Tensor) -> None:
    """Slopes are true only with orthonormal factors, which other optimizers do not keep."""
    manifold = manifold_of(parameter)
    if isinstance(manifold, FixedRank) and parameter.requires_grad:
        tolerance = max(1e-5, 4 * torch.finfo(parameter.dtype).eps)
        if not manifold.check_point_on_manifold(parameter, atol=tolerance):
            parameter.copy_(manifold.projx(parameter))
