"""The default solver: preconditioned L-BFGS on a batch of fits, one pass over X an iteration."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_lowrank.optim.rules import sufficient_decrease
from torch_lowrank.solver.arrays import Array, add_scaled, library_of, like, sum_by_fit, to_host
from torch_lowrank.solver.batch import Estimate, PerFit, Solution, join
from torch_lowrank.solver.charts import Chart, Factors
from torch_lowrank.solver.memory import Memory
from torch_lowrank.solver.metric import Metric
from torch_lowrank.solver.objective import Objective, Terms
from torch_lowrank.solver.progress import Progress


@dataclass
class Iterate(PerFit):
    """A point with all that the solver knows there. `value` is smoothed, `true_value` is not."""

    point: Array
    coef: Tensor
    eta: Tensor
    loss: Terms
    value: NDArray
    true_value: NDArray
    gradient: Array


def minimise(
    objective: Objective,
    chart: Chart,
    point: Array,
    eta: Tensor | None,
    null_loss: NDArray,
    tol: float,
    max_iter: int,
) -> Solution:
    """Run each fit from its `point` until it converges, when it leaves the batch."""
    current, memory = _evaluate(objective, chart, point, eta), Memory.empty(point)
    progress = Progress.begin(objective, current.true_value, null_loss, tol)
    is_curved = has_curved_valleys(objective, chart)
    xp, gain, metric = library_of(point), abs(current.value), None
    finished: list[tuple[NDArray, Solution]] = []
    while True:
        if metric is None:
            metric = Metric(
                objective, chart, current.point, current.eta, gain + progress.negligible
            )
        step = memory.direction(current.gradient, metric)
        # Half the slope is the decrease that the quadratic model expects.
        gain = 0.5 * abs(sum_by_fit(step * current.gradient))

        # One steep direction can shrink the whole model, and so hide what the others could gain.
        hidden = gain / np.minimum(5 * to_host(memory.scale)[:, 0, 0], 1)
        converged, leaving = _verdict(progress, current, hidden, max_iter)
        if leaving is not None:
            if leaving.all():
                last = _solution(objective, chart, current, progress, converged)
                return join([*finished, (progress.places, last)])
            gone, kept = np.flatnonzero(leaving), np.flatnonzero(~leaving)
            part = objective.take(gone), chart, current.take(gone), progress.take(gone)
            finished.append((progress.places[gone], _solution(*part, converged[gone])))
            objective, current = objective.take(kept), current.take(kept)
            memory, progress = memory.take(kept), progress.take(kept)
            step, gain, metric = step[kept], gain[kept], None

        path = [current.point, step]
        if is_curved:
            ahead = current.point + step
            metric = Metric(objective, chart, ahead, current.eta, gain + progress.negligible)
            path.append(metric.bend(step))
            memory.forget(slice(None))  # older steps point out of a valley that has turned since
        trial = _evaluate(objective, chart, sum(path[1:], path[0]))
        accepted = sufficient_decrease(progress.with_rounding(current.value), trial.value, -2, gain)
        if not accepted.all():
            index = np.flatnonzero(~accepted)
            path = [xp.where(xp.isfinite(term), term, 0)[index] for term in path]
            origin = objective.take(index), chart, current.take(index)
            trial.put(index, _search(*origin, path, -2 * gain[index], trial.value[index]))
            memory.forget(index)
            metric = None if is_curved else metric
        memory.push(trial.point - current.point, trial.gradient - current.gradient)
        current = trial

        ends_round = progress.record(current.true_value)
        if ends_round and objective.norms:
            gained = progress.round_start - current.value
            objective.advance(
                current.coef, chart.offset(current.point), gained, progress.allowance()
            )
            current = _complete(
                objective, chart, current.point, current.coef, current.eta, current.loss
            )
            progress.round_start = current.value
        if ends_round and not is_curved:
            metric = None


def has_curved_valleys(objective: Objective, chart: Chart) -> bool:
    """Whether a few steep directions of X bend the way of both factors. A norm hides them."""
    is_spiked = objective.problem.design.covariance.spikes is not None
    return is_spiked and isinstance(chart, Factors) and not objective.norms


def _verdict(
    progress: Progress, current: Iterate, gain: NDArray, max_iter: int
) -> tuple[NDArray, NDArray | None]:
    """Which fits have converged, and which leave the batch, if any do."""
    converged = gain <= progress.allowance()
    is_last, checks_stall = progress.iteration >= max_iter, progress.iteration % 16 == 15
    if not (is_last or checks_stall or converged.any()):
        return converged, None
    leaving = converged = converged & progress.has_settled(current.value)
    if checks_stall:
        stalled = progress.has_stalled(gain)
        at_rounding = (
            gain <= 10 * progress.eps**0.5 * abs(current.value) + 1e3 * progress.negligible
        )
        converged, leaving = converged | stalled & at_rounding, leaving | stalled
    leaving = leaving | is_last
    return converged, leaving if leaving.any() else None


def _solution(
    objective: Objective, chart: Chart, last: Iterate, progress: Progress, converged: NDArray
) -> Solution:
    estimate = Estimate(last.coef, chart.offset(last.point), last.eta)
    if objective.norms or objective.nuclear is not None:
        estimate, progress.history[:, -1] = objective.settle(estimate.coef, estimate.offset)
    return progress.solution(estimate, objective.floor, converged)


def _evaluate(
    objective: Objective, chart: Chart, point: Array, eta: Tensor | None = None
) -> Iterate:
    coef = chart.coef(point)
    return _complete(
        objective, chart, point, coef, *objective.loss_terms(coef, chart.offset(point), eta)
    )


def _complete(
    objective: Objective, chart: Chart, point: Array, coef: Tensor, eta: Tensor, loss: Terms
) -> Iterate:
    """Add the penalties to the `loss`, and take the gradient into the chart."""
    terms, true_value = objective.penalise(coef, chart.offset(point), loss)
    value = terms.value
    pieces = [*chart.pull_back(point, terms.coef_gradient), like(point, terms.offset_gradient)]
    gradient = library_of(point).concat(pieces, axis=-1)
    if objective.nuclear is not None:
        # ‖C‖* is the least value of ½ (‖L‖² + ‖R‖²) over the factors of C.
        factors, in_factors = point[..., : chart.size], gradient[..., : chart.size]
        bound = 0.5 * objective.nuclear * sum_by_fit(factors * factors)
        value, true_value = value + bound, true_value + bound
        in_factors[:] = add_scaled(in_factors, objective.nuclear, factors)
    return Iterate(point, coef, eta, loss, value, true_value, gradient)


def _search(
    objective: Objective,
    chart: Chart,
    origin: Iterate,
    path: list[Array],
    slope: NDArray,
    value: NDArray,
) -> Iterate:
    """Backtrack along Σ tⁱ path[i] until Armijo's test passes, where t = 1 gave `value` and failed.

    Along the path η is a polynomial in t, so one pass over X serves every trial.
    """
    design, covariates = objective.problem.design, objective.problem.covariates
    etas = [origin.eta, *design.apply(torch.stack(chart.expand(path)))]
    etas[1] = etas[1] + covariates.apply(chart.offset(path[1]))
    length, failing = np.ones_like(value), np.ones_like(value, dtype=bool)
    for _ in range(12):
        parabola = -0.5 * slope * length / (value - origin.value - slope * length)
        length = np.where(failing, length * np.minimum(np.fmax(parabola, 0.05), 0.5), length)
        point, eta = _polynomial(path, length), _polynomial(etas, length)
        loss = replace(origin.loss, value=objective.mean_loss(eta))
        value = _complete(objective, chart, point, chart.coef(point), eta, loss).value
        failing = ~sufficient_decrease(origin.value, value, length, slope)
        if not failing.any():
            break
    else:
        point[failing], eta[failing] = origin.point[failing], origin.eta[failing]
    return _evaluate(objective, chart, point, eta)


def _polynomial(coefficients: list[Array], at: NDArray) -> Array:
    result = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        result = add_scaled(coefficient, at, result)
    return result
