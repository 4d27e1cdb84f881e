"""The search over ranks, penalties and alphas, as batched fits along paths of falling alpha."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_lowrank.estimators import plug_in
from torch_lowrank.estimators.base import Task
from torch_lowrank.penalties import Penalty
from torch_lowrank.solver import Estimate, Fits, Problem, Solver

Score = Callable[[Tensor], NDArray]
"""From η (folds, K, n) to each fold's score on the samples that it held out."""


class Folds(NamedTuple):
    """The samples' weights (folds, n) on each side of each split."""

    train: Tensor
    test: Tensor

    def fits(self, whole: Fits) -> Fits:
        """The fit `whole` once for each fold."""
        fits = whole.map(lambda tensor: tensor.expand(len(self.train), *tensor.shape[1:]))
        return replace(fits, weights=(self.train / self.train.sum(1, keepdim=True))[:, None])

    def held_out(self, values: Tensor) -> Tensor:
        """The held-out mean of each fold, summed over outputs: (folds, K, n) -> (folds,)."""
        return (values.sum(-2) * self.test).sum(1) / self.test.sum(1)


@dataclass
class Candidate:
    penalty: int  # its place among the penalties
    rank: int
    alpha: float
    scores: NDArray  # (folds,)
    size: float  # of C, in the Frobenius norm
    overfits: bool  # whether its loss is twice as high on the held-out samples

    @property
    def score(self) -> float:
        return float(np.nan_to_num(self.scores.mean(), nan=-math.inf, neginf=-math.inf))

    @property
    def standard_error(self) -> float:
        return _standard_error(self.scores)

    def beats(self, other: "Candidate", margin: float) -> bool:
        """Whether it leads by more than `margin` standard errors of the folds' differences."""
        leads = self.scores - other.scores
        return bool(leads.mean() > margin * _standard_error(leads))


class Leader(NamedTuple):
    """The best candidate so far, with what a refit needs of it."""

    candidate: Candidate
    start: Estimate  # the mean of its folds' fits
    threshold: Tensor | None
    eta: Tensor  # (folds, K, n)


class Search:
    """Collects `candidates`, and keeps the `leader` among them."""

    leader: Leader

    def __init__(self, task: Task, folds: Folds, score: Score, solver: Solver, prune: bool) -> None:
        self.task, self.folds, self.score, self.solver, self.prune = (
            task,
            folds,
            score,
            solver,
            prune,
        )
        self.whole, null = plug_in.null_fit(task.problem, task.fits)
        loss, y, eta = self.whole.bind(task.problem.loss), self.whole.y, null.eta.double()
        self._null_residual = (self.whole.weights * loss.gradient(y, eta)).to(null.eta.dtype)
        self._null_curvature = max(float(self.whole.mean(loss.curvature(y, eta)).mean()), 1e-12)
        self._scored: dict[tuple[int, int, float], Candidate] = {}

    @property
    def candidates(self) -> list[Candidate]:
        return list(self._scored.values())

    def default_alphas(self, penalty: Penalty) -> NDArray:
        """A falling grid, from where C is small to where the penalty hardly matters."""
        top, quiet = self._alpha_scales(penalty)
        if plug_in.is_sparse(penalty):
            return top / 2.5 ** np.arange(np.clip(math.log(top / quiet, 2.5) + 6, 12, 24))
        return top / 10 ** np.arange(0, np.clip(math.log10(top / quiet) + 3, 6.5, 16), 0.5)

    def _alpha_scales(self, penalty: Penalty) -> tuple[float, float]:
        """The alphas at which the loudest direction of X comes into play, and a median one."""
        design = self.task.problem.design
        covariance = design.covariance
        quiet = covariance.quiet_variance / covariance.variance
        if plug_in.is_sparse(penalty):
            top = 1.2 * plug_in.norm_scale(penalty, design.adjoint(self._null_residual))
            return top, top * quiet**0.5
        largest = float(covariance.rows.eigenvalues()[0] * covariance.columns.eigenvalues()[0])
        unit = self._null_curvature * covariance.variance * plug_in.quadratic_scale(penalty)
        return unit * max(largest, 10 * design.n_entries / self.task.n_effective, 10), unit * quiet

    def batches(self, ranks: Sequence[int]) -> list[list[int]]:
        """The ranks that run together: as many as memory allows, and full rank on its own."""
        design = self.task.problem.design
        # A path holds two generations of C and of its multipliers, for each fold and output.
        matrices = 8 * len(self.folds.test) * self.whole.y.shape[1]
        size = max(design.spare_bytes // (matrices * design.n_entries * design.dtype.itemsize), 1)
        low = [rank for rank in ranks if rank < min(design.shape)]
        groups = [low[start : start + size] for start in range(0, len(low), size)]
        return groups + [[rank] for rank in ranks[len(low) :]]

    def follow(
        self,
        index: int,
        penalty: Penalty,
        ranks: Sequence[int],
        alphas: NDArray,
        start: Estimate | None = None,
    ) -> Iterator[None]:
        """Score every rank along the path, all in one batch. Yields after each alpha."""
        problem, n_folds = replace(self.task.problem, penalty=penalty), len(self.folds.test)
        paths: list[list[Candidate]] = [[] for _ in ranks]
        fits = self.folds.fits(self.whole).map(lambda tensor: torch.cat([tensor] * len(ranks)))
        fits.rank = fits.rank.new_tensor(ranks).repeat_interleave(n_folds)
        estimate = start.take(torch.zeros_like(fits.rank)) if start else None
        _, quiet = self._alpha_scales(penalty)
        for alpha in alphas:
            fits.alpha = torch.full_like(fits.alpha, alpha)
            estimate = self.fit_roughly(problem, fits, estimate)
            blocks = torch.arange(len(fits.y), device=fits.y.device).view(-1, n_folds)
            for path, block in zip(paths, blocks, strict=True):
                path.append(self._record(index, fits, estimate, block))
            yield
            alive = [not (self.prune and self._is_hopeless(path, quiet)) for path in paths]
            if not any(alive):
                return
            if not all(alive):
                paths, kept = list(compress(paths, alive)), blocks[alive].flatten()
                fits, estimate = fits.take(kept), estimate.take(kept)

    def fit_roughly(self, problem: Problem, fits: Fits, start: Estimate | None) -> Estimate:
        """Scores need less precision than the final fit, and a norm's last digits come slowly."""
        slack = 10 if plug_in.is_sparse(problem.penalty) else 3
        rough = Solver(tol=slack * self.solver.tol, max_iter=min(self.solver.max_iter, 60))
        return rough(problem, fits, start).estimate

    def errors(self, eta: Tensor) -> Tensor:
        """The loss above its floor at each entry of η."""
        return self.whole.bind(self.task.problem.loss).excess(self.whole.y, eta.double())

    def is_worth_trying(self, penalty: Penalty, penalties: Sequence[Penalty]) -> bool:
        """A sum is not, if each of its terms has been tried alone and none of them leads."""
        terms = [term for _, term in penalty.terms()]
        tried = [penalties[candidate.penalty] for candidate in self.candidates]
        if not self.prune or len(terms) == 1 or not all(term in tried for term in terms):
            return True
        return penalties[self.leader.candidate.penalty] in [penalty, *terms]

    def _record(self, index: int, fits: Fits, estimate: Estimate, block: Tensor) -> Candidate:
        eta, first = estimate.eta[block], block[:1]
        size = float(torch.linalg.vector_norm(estimate.coef[block], dtype=torch.float64))
        rank, alpha = int(fits.rank[first]), float(fits.alpha[first])
        errors = self.errors(eta)
        fitted = (fits.weights[block] * errors).sum()
        overfits = bool(self.folds.held_out(errors).sum() > 2 * fitted)
        candidate = Candidate(index, rank, alpha, self.score(eta), size, overfits)
        if not self._scored or candidate.score > self.leader.candidate.score:
            threshold = None if fits.threshold is None else fits.threshold[first]
            mean = replace(estimate, support=None).map(lambda t: t[block].mean(0, keepdim=True))
            self.leader = Leader(candidate, mean, threshold, eta)
        earlier = self._scored.get((index, rank, alpha), candidate)
        self._scored[index, rank, alpha] = max(earlier, candidate, key=lambda entry: entry.score)
        if fits.threshold is not None:
            # The next alpha takes its threshold from the residuals that were just held out.
            residuals = (fits.y[block] - eta).transpose(0, 1).flatten(1)
            fits.threshold[block] = plug_in.huber_threshold(residuals, self.folds.test.flatten())
        return candidate

    def _is_hopeless(self, path: list[Candidate], quiet: float) -> bool:
        """Whether a lower alpha would only overfit, change nothing, or fail to catch up."""
        if len(path) < 3 or path[-1].size == 0:
            return False
        before, previous, last = path[-3:]
        if last.alpha > quiet and not last.overfits:  # the signal may lie where X is quiet
            return False
        gain, earlier_gain = last.score - previous.score, previous.score - before.score
        peak = max(path, key=lambda candidate: candidate.score)
        if gain < 0 and peak is not previous and peak.beats(last, 1):
            return True
        if last.size > 1.25 * previous.size:  # the penalty is still letting go
            return False
        hope = 3 * max(gain, 0)
        if hope <= 0.1 * last.standard_error:
            return True
        return gain <= earlier_gain and last.score + hope < self.leader.candidate.score


def _standard_error(values: NDArray) -> float:
    return float(values.std() / max(len(values) - 1, 1) ** 0.5)
