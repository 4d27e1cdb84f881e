"""The default solver: preconditioned L-BFGS on a batch of fits, one pass over X an iteration."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from torch_lowrank.optim.rules import sufficient_decrease
from torch_lowrank.solver.arrays import (
    Array,
    add_scaled,
    library_of,
    like,
    sum_by_fit,
    to_aligned_tensor,
    to_host,
)
from torch_lowrank.solver.batch import Estimate, PerFit, Solution, join
from torch_lowrank.solver.charts import Chart, Factors
from torch_lowrank.solver.memory import Memory
from torch_lowrank.solver.metric import Metric
from torch_lowrank.solver.objective import Known, Objective, Terms
from torch_lowrank.solver.progress import Progress


@dataclass
class Iterate(PerFit):
    """A point with all that the solver knows there. `value` is smoothed, `true_value` is not."""

    point: Array
    coef: Array
    eta: Array
    loss: Terms
    value: NDArray
    true_value: NDArray
    gradient: Array


def minimise(
    objective: Objective,
    chart: Chart,
    point: Array,
    known: Known | None,
    null_loss: NDArray,
    tol: float,
    max_iter: int,
) -> Solution:
    """Run each fit from its `point` until it converges, when it leaves the batch."""
    current, memory = _evaluate(objective, chart, point, known), Memory.empty(point)
    progress = Progress.begin(objective, current.true_value, null_loss, tol)
    is_curved = has_curved_valleys(objective, chart)
    gain, metric = abs(current.value), None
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

        path = [step]
        if is_curved:
            ahead = current.point + step
            metric = Metric(objective, chart, ahead, current.eta, gain + progress.negligible)
            path.append(metric.bend(step))
            memory.forget(slice(None))  # older steps point out of a valley that has turned since
        ceiling = progress.with_rounding(current.value)
        trial, shortened = _line_search(objective, chart, current, path, -2 * gain, ceiling)
        if len(shortened):
            memory.forget(shortened)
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
    estimate = Estimate(last.coef, chart.offset(last.point), last.eta).map(to_aligned_tensor)
    if objective.norms or objective.nuclear is not None:
        estimate, progress.history[:, -1] = objective.settle(estimate.coef, estimate.offset)
    return progress.solution(estimate, objective.floor, converged)


def _evaluate(
    objective: Objective, chart: Chart, point: Array, known: Known | None = None
) -> Iterate:
    coef = chart.coef(point)
    eta, loss = objective.loss_terms(coef, chart.offset(point), known)
    return _complete(objective, chart, point, coef, eta, loss)


def _complete(
    objective: Objective, chart: Chart, point: Array, coef: Array, eta: Array, loss: Terms
) -> Iterate:
    """Add the penalties to the `loss`, and take the gradient into the chart."""
    terms, true_value = objective.penalise(coef, chart.offset(point), loss)
    value = terms.value
    pieces = [*chart.pull_back(point, terms.coef_gradient), terms.offset_gradient]
    gradient = library_of(point).concat(pieces, axis=-1)
    if objective.nuclear is not None:
        # ‖C‖* is the least value of ½ (‖L‖² + ‖R‖²) over the factors of C.
        factors, in_factors = point[..., : chart.size], gradient[..., : chart.size]
        bound = 0.5 * objective.nuclear * sum_by_fit(factors * factors)
        value, true_value = value + bound, true_value + bound
        in_factors[:] = add_scaled(in_factors, objective.nuclear, factors)
    return Iterate(point, coef, eta, loss, value, true_value, gradient)


def _line_search(
    objective: Objective,
    chart: Chart,
    origin: Iterate,
    path: list[Array],
    slope: NDArray,
    ceiling: NDArray,
    attempts: int = 12,
) -> tuple[Iterate, NDArray]:
    """A point of origin + t · path[0] + t² · path[1] that passes Armijo's test below `ceiling`.

    Also returns the fits for which t = 1 failed. They try the least point of a parabola through
    that trial, and so on. One that runs out of attempts stays at `origin`.
    """
    trial = _evaluate(objective, chart, sum(path, origin.point))
    (failed,) = (~sufficient_decrease(ceiling, trial.value, 1, slope)).nonzero()
    if not len(failed):
        return trial, failed
    length = np.minimum(np.fmax(-0.5 * slope / (trial.value - origin.value - slope), 0.05), 0.5)
    shorter = [like(term, length[:, None, None] ** t) * term for t, term in enumerate(path, 1)]
    part = origin.take(failed)
    if attempts > 1 and np.isfinite(slope[failed]).any():
        line = [term[failed] for term in shorter], (length * slope)[failed], ceiling[failed]
        part, _ = _line_search(objective.take(failed), chart, part, *line, attempts - 1)
    trial.put(failed, part)
    return trial, failed
