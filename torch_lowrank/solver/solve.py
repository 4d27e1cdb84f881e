"""From a batch of fits to their solutions: outputs apart, chunks, a start, and a solver."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_lowrank.penalties import Norm
from torch_lowrank.solver import memory
from torch_lowrank.solver.arrays import Array, cheapest, solving
from torch_lowrank.solver.batch import Estimate, Fits, Problem, Solution, join
from torch_lowrank.solver.charts import Dense, Factors
from torch_lowrank.solver.design import Design
from torch_lowrank.solver.objective import Known, Objective
from torch_lowrank.solver.quasi_newton import has_curved_valleys, minimise
from torch_lowrank.solver.start import cold_factors, warm_factors
from torch_lowrank.solver.steepest import descend

SOLVERS = ("auto", "steepest")


@dataclass(frozen=True)
class Solver:
    """`tol` is the accuracy of η, relative to the residuals: tol² of a smooth objective."""

    method: str = "auto"
    tol: float = 3e-3
    max_iter: int = 5000

    @solving()
    def __call__(self, problem: Problem, fits: Fits, start: Estimate | None = None) -> Solution:
        """Solve every fit, from `start` if there is one."""
        n_fits, n_outputs = fits.y.shape[:2]
        if n_outputs == 1 or problem.loss.couples_outputs:
            return self._in_chunks(problem, fits, start)

        # Outputs that share nothing are fits of their own, each with a tolerance in its own units.
        def apart(tensor: Tensor) -> Tensor:
            if tensor.ndim == 1:
                return tensor.repeat_interleave(n_outputs)
            return tensor.expand(-1, n_outputs, *tensor.shape[2:]).flatten(0, 1)[:, None]

        def together(array: Array) -> Array:
            return array.reshape(n_fits, n_outputs, *array.shape[1:])

        result = self._in_chunks(problem, fits.map(apart), start.map(apart) if start else None)
        return Solution(
            result.estimate.map(lambda tensor: together(tensor)[:, :, 0]),
            together(result.history).sum(1),
            together(result.n_iter).max(1),
            together(result.converged).all(1),
        )

    def _in_chunks(self, problem: Problem, fits: Fits, start: Estimate | None) -> Solution:
        size = 1 if len(fits.y) == 1 or self.method == "steepest" else _chunk_size(problem, fits)
        if len(fits.y) <= size:
            return self._solve(problem, fits, start)
        places = np.arange(len(fits.y))
        return join(
            [
                (
                    chunk,
                    self._solve(problem, fits.take(chunk), start.take(chunk) if start else None),
                )
                for chunk in np.array_split(places, -(-len(places) // size))
            ]
        )

    def _solve(
        self, problem: Problem, fits: Fits, start: Estimate | None, eases_in: bool = True
    ) -> Solution:
        objective, shape = Objective.of(problem, fits), problem.design.shape
        ranks = fits.rank.tolist()
        is_dense = min(ranks) == min(shape) and objective.nuclear is None and self.method == "auto"
        chart = Dense(shape) if is_dense else Factors(shape, max(ranks))
        if eases_in and not start and has_curved_valleys(objective, chart):
            # Curved valleys hold local minima, and a stronger penalty has fewer of them.
            firmer = replace(fits, alpha=10 * fits.alpha)
            start = (
                Solver(tol=0.03, max_iter=8)._solve(problem, firmer, None, eases_in=False).estimate
            )
        constant = _constant_model(problem, fits)
        null_loss = objective.mean_loss(constant.eta)
        if start:
            origin = _no_worse(objective, start, constant, null_loss)
        else:
            origin = _null(problem, fits, constant)
        objective.begin(origin, null_loss)
        known = None
        if not isinstance(chart, Factors):
            coordinates, known = origin.coef.flatten(2), Known(origin.eta)
        elif start:
            coordinates = warm_factors(objective, chart, origin)
        else:
            coordinates, known = cold_factors(objective, chart, origin)
        point = torch.cat([coordinates, origin.offset], -1)
        if self.method == "steepest":
            coef = chart.coef(point)
            return descend(objective, coef, origin.offset, null_loss, self.tol, self.max_iter)
        result = minimise(
            objective, chart, cheapest(point), known, null_loss, self.tol, self.max_iter
        )
        # The step that revives a warm start can overshoot beyond repair.
        first, last = result.history[:, [0, -1]].T - objective.floor
        is_lost = ~((first <= 2 * abs(null_loss)) | (last <= null_loss))
        if not (start and is_lost.any()):
            return result
        lost, kept = np.flatnonzero(is_lost), np.flatnonzero(~is_lost)
        afresh = self._solve(problem, fits.take(lost), None, eases_in=False)
        return join([(lost, afresh), (kept, result.take(kept))])

    @solving()
    def null_model(self, problem: Problem, fits: Fits) -> Estimate:
        """The best model with C = 0."""
        return _null(problem, fits, _constant_model(problem, fits))


def _null(problem: Problem, fits: Fits, constant: Estimate) -> Estimate:
    """The `constant` model, with γ fitted."""
    if not problem.covariates.n_covariates:
        return constant
    design = problem.design
    nothing = Design(constant.eta.new_zeros(design.n_samples, 1, 1), design.dtype, design.device)
    unpenalised = replace(fits, alpha=0 * fits.alpha, rank=torch.ones_like(fits.rank))
    start = replace(constant, coef=constant.coef[..., :1, :1])
    best = Solver(tol=1e-2, max_iter=100)(replace(problem, design=nothing), unpenalised, start)
    return Estimate(constant.coef, best.estimate.offset, best.estimate.eta)


def _no_worse(
    objective: Objective, start: Estimate, constant: Estimate, null_loss: NDArray
) -> Estimate:
    """`start`, with the `constant` model for the fits where that is the better beginning."""
    worse = ~(objective.true_value(start) <= null_loss)
    if not worse.any():
        return start
    index, start = np.flatnonzero(worse), replace(start, support=None).map(torch.clone)
    blank = replace(constant, duals=[torch.zeros_like(dual) for dual in start.duals])
    start.put(index, blank.take(index))
    return start


def _constant_model(problem: Problem, fits: Fits) -> Estimate:
    design, covariates = problem.design, problem.covariates
    offset = covariates.rows.new_zeros(*fits.y.shape[:2], len(covariates))
    if covariates.has_intercept:
        offset[..., -1] = problem.loss.link(fits.mean(fits.y))
    coef = offset.new_zeros(()).expand(*offset.shape[:2], *design.shape)
    return Estimate(coef, offset, covariates.apply(offset))


def _chunk_size(problem: Problem, fits: Fits) -> int:
    """The fits that can run at once in the design's spare memory."""
    design, rank = problem.design, int(fits.rank.max())
    coordinates = min(rank * sum(design.shape), design.n_entries)
    vectors = 2 * memory.LENGTH + 12
    if design.covariance.spikes is not None:
        vectors += 4 * len(design.covariance.spikes)
    dense = 10 + 10 * sum(isinstance(term, Norm) for _, term in problem.penalty.terms())
    numbers = vectors * coordinates + dense * design.n_entries + 16 * design.n_samples
    return max(design.spare_bytes // (fits.y.shape[1] * numbers * design.dtype.itemsize), 1)
