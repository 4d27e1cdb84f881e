"""The search over ranks, penalties and alphas, as batched fits along paths of falling alpha."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_lowrank.estimators import plug_in
from torch_lowrank.estimators.base import Task
from torch_lowrank.penalties import Penalty
from torch_lowrank.solver import Estimate, Fits, Solver
from torch_lowrank.estimators.plug_in import K

Score = Callable[[Tensor], NDArray]
"""From η (folds, K, n) to each fold's score on the samples that it held out."""


@dataclass
class Candidate:
    penalty: int  # its place among the penalties
    rank: int
    alpha: float
    scores: NDArray  # (folds,)
    size: float  # of C, in the Frobenius norm

    @property
    def score(self) -> float:
        return float(np.nan_to_num(self.scores.mean(), nan=-math.inf))

    @property
    def standard_error(self) -> float:
        return float(self.scores.std() / max(len(self.scores) - 1, 1) ** 0.5)


class Search:
    """`train` and `test` (folds, n) are the samples' weights in each fold."""

    def __init__(self, task: Task, train: Tensor, test: Tensor, score: Score, solver: Solver, prune: bool) -> None:
        self.task, self.test, self.score, self.solver, self.prune = task, test, score, solver, prune
        self.whole, null = plug_in.null_fit(task.problem, task.fits)
        self.folds = self.whole.map(lambda tensor: tensor.expand(len(train), *tensor.shape[1:]))
        self.folds.weights = (train / train.sum(1, keepdim=True))[:, None]
        loss, eta = self.whole.bind(task.problem.loss), null.eta.double()
        self._null_residual = (self.whole.weights * loss.gradient(self.whole.y, eta)).to(null.eta.dtype)
        self._null_curvature = float(self.whole.mean(loss.curvature(self.whole.y, eta)).mean().clamp(min=1e-12))
        self.candidates: list[Candidate] = []
        self.best: Candidate | None = None
        self.best_fit: tuple[Tensor | None, Estimate] | None = None

    def default_alphas(self, penalty: Penalty) -> NDArray:
        """A falling grid, from where C is about 0 to where the penalty hardly matters."""
        design = self.task.problem.design
        if plug_in.is_sparse(penalty):
            top = K('TOP',1.5) * plug_in.norm_scale(penalty, design.adjoint(self._null_residual))
            return top / K('RAT',2.5) ** np.arange(12)
        covariance = design.covariance
        largest = float(covariance.rows.eigenvalues()[0] * covariance.columns.eigenvalues()[0])
        top = 10 * max(largest / 10, design.n_entries / self.task.n_effective, 1)
        unit = self._null_curvature * covariance.variance * plug_in.quadratic_scale(penalty)
        return unit * top / 10 ** np.arange(0, math.log10(top) + 5, 0.5)

    def follow(self, index: int, penalty: Penalty, ranks: Sequence[int], alphas: NDArray) -> Iterator[None]:
        """Score every rank along the path, all in one batch. Yields after each alpha."""
        problem, n_folds = replace(self.task.problem, penalty=penalty), len(self.test)
        paths: dict[int, list[Candidate]] = {rank: [] for rank in ranks}
        fits = self.folds.map(lambda tensor: torch.cat([tensor] * len(ranks)))
        fits.rank = fits.rank.new_tensor(ranks).repeat_interleave(n_folds)
        estimate = None
        for step, alpha in enumerate(alphas):
            fits.alpha = torch.full_like(fits.alpha, alpha)
            sol = self.solver(problem, fits, estimate)
            estimate = sol.estimate
            blocks = torch.arange(len(fits.y), device=fits.y.device).view(-1, n_folds)
            for (rank, path), block in zip(paths.items(), blocks, strict=True):
                path.append(self._record(index, rank, float(alpha), fits, estimate, block))
            if K('V',0): print(penalty,'%.3g'%alpha,int(sol.n_iter.float().mean()),int(sol.n_iter.max()),{r:'%.4g'%-p[-1].score for r,p in paths.items()})
            yield
            remaining = len(alphas) - step - 1
            alive = [not (self.prune and self._is_hopeless(path, remaining)) for path in paths.values()]
            if not any(alive):
                return
            if not all(alive):
                paths = {rank: path for (rank, path), keep in zip(paths.items(), alive, strict=True) if keep}
                fits, estimate = fits.take(blocks[alive].flatten()), estimate.take(blocks[alive].flatten())

    def _record(self, index: int, rank: int, alpha: float, fits: Fits, estimate: Estimate, block: Tensor) -> Candidate:
        eta = estimate.eta[block]
        size = float(torch.linalg.vector_norm(estimate.coef[block], dtype=torch.float64))
        candidate = Candidate(index, rank, alpha, self.score(eta), size)
        self.candidates.append(candidate)
        if self.best is None or candidate.score > self.best.score:
            threshold = None if fits.threshold is None else fits.threshold[block[:1]]
            mean = replace(estimate, support=None).map(lambda t: t[block].mean(0, keepdim=True))
            self.best, self.best_fit = candidate, (threshold, mean)
        if fits.threshold is not None:
            # The next alpha takes its threshold from the residuals that were just held out.
            residuals = (fits.y[block] - eta).transpose(0, 1).flatten(1)
            fits.threshold[block] = plug_in.huber_threshold(residuals, self.test.flatten())
        return candidate

    def _is_hopeless(self, path: list[Candidate], remaining: int) -> bool:
        if len(path) < 3:
            return False
        assert self.best is not None
        before, previous, last = path[-3:]
        peak = max(path, key=lambda candidate: candidate.score)
        if peak is not last and peak is not previous and last.score < previous.score and _is_worse(last, peak):
            return True  # it overfits
        if last.size > 1.25 * previous.size:
            return False  # the penalty is still letting go
        gain, earlier_gain = last.score - previous.score, previous.score - before.score
        if last.size == 0:
            return False
        slowing = gain <= max(earlier_gain, 0) or gain < 0.02 * last.standard_error
        hope = K('HOPE',3) * max(gain, 0)
        return slowing and (last.score + hope < self.best.score or hope <= 0.1 * last.standard_error)


def _is_worse(candidate: Candidate, other: Candidate) -> bool:
    """Whether it scores lower by more than a standard error of the paired differences."""
    differences = other.scores - candidate.scores
    return not differences.mean() <= differences.std() / max(len(differences) - 1, 1) ** 0.5
