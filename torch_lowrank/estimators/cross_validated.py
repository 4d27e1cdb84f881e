"""The estimators that choose their rank, penalty and alpha by cross-validation."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import product
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.stats import rankdata
from sklearn.base import is_classifier
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold, check_cv
from tqdm.auto import tqdm

from torch_lowrank.estimators import inputs, options, recovery, scoring
from torch_lowrank.estimators.base import LowRankModel, Task, full_precision
from torch_lowrank.estimators.responses import Classification, Regression
from torch_lowrank.estimators.search import Candidate, Folds, Search
from torch_lowrank.losses import Loss
from torch_lowrank.penalties import L1, Penalty, Ridge

_RANKS = (1, 2, 3, 4, 5, 7, 10)
PENALTIES = ("ridge", "l1", "tv", "l1+tv")


class CrossValidated(LowRankModel):
    ranks: Sequence[int | None] | None
    penalties: Sequence[str | Penalty]
    alphas: Sequence[float] | None
    cv: Any
    scoring: Any
    one_standard_error: bool
    prune: bool
    progress: bool

    def fit(
        self, X: Any, y: Any, *, z: Any = None, groups: Any = None, sample_weight: Any = None
    ) -> Self:
        """Choose a model and fit it to all the data. Samples of one group stay in one fold."""
        solver = self._solver()
        for name in "one_standard_error", "prune", "progress":
            options.check_choice(name, getattr(self, name), (True, False))
        choices = _listed("penalties", self.penalties)
        penalties = [options.resolve_penalty("penalties", choice) for choice in choices]
        with full_precision():
            task = self._task(X, y, z, sample_weight)
            y, groups = np.asarray(inputs.to_numpy(y)), inputs.to_numpy(groups)
            y = y.ravel() if is_classifier(self) else y
            if groups is not None:
                inputs.check_length("groups", groups, len(y))
            folds = self._folds(self.cv, task, y, groups)
            if self.scoring is None:
                score = scoring.by_loss(task, folds)
            else:
                score = scoring.by_scorer(task, folds, self, self.scoring, y, sample_weight)
            search = Search(task, folds, score, solver, self.prune)
            self._explore(search, penalties, y, groups)

            chosen = self._choose(search, penalties)
            fits = replace(task.fits, threshold=search.leader.threshold)
            fits.rank.fill_(chosen.rank)
            fits.alpha.fill_(chosen.alpha)
            task.problem = replace(task.problem, penalty=penalties[chosen.penalty])
            task.attributes["penalty_"] = choices[chosen.penalty]
            task.attributes["cv_results_"] = _table(search.candidates, choices)
            start = search.leader.start
            if chosen.penalty != search.leader.candidate.penalty:
                start = replace(start, duals=[])
            self._adopt(task, fits, solver(task.problem, fits, start))
        return self

    def _folds(self, cv: Any, task: Task, y: NDArray, groups: Any) -> Folds:
        if groups is not None and (cv is None or isinstance(cv, Integral)):
            cv = (StratifiedGroupKFold if is_classifier(self) else GroupKFold)(cv or 5)
        rows, weights = np.arange(len(y)), task.fits.weights[0, 0]
        splits = check_cv(cv, y, classifier=is_classifier(self)).split(rows[:, None], y, groups)
        counts = [[np.bincount(rows[side], minlength=len(y)) for side in split] for split in splits]
        sides = weights.new_tensor(np.array(counts)).view(-1, 2, len(y)) * weights
        usable = sides.sum(2).amin(1) > 0
        if not usable.any():
            raise ValueError(f"cv gives no split with samples of some weight on both sides: {cv!r}")
        return Folds(*sides[usable].unbind(1))

    def _explore(self, search: Search, penalties: list[Penalty], y: NDArray, groups: Any) -> None:
        shape = search.task.problem.design.shape
        ranks = self._ranks(shape)
        batches = search.batches(ranks)
        grids = [self._alphas(search, penalty) for penalty in penalties]
        total = len(batches) * sum(map(len, grids))
        with tqdm(
            total=total, desc="search", delay=2, leave=False, disable=not self.progress
        ) as bar:
            for (index, penalty), batch in product(enumerate(penalties), batches):
                end = bar.n + len(grids[index])
                if search.is_worth_trying(penalty, penalties):
                    for _ in search.follow(index, penalty, batch, grids[index]):
                        bar.update()
                bar.update(end - bar.n)
            # Folds of our own making would not respect the user's splitter.
            if isinstance(self.cv, Integral) and L1() in penalties and not is_classifier(self):
                low_ranks = [rank for rank in ranks if rank < min(shape)]
                index = penalties.index(L1())
                if low_ranks and recovery.may_recover(search, low_ranks):
                    self._look_again(search, index, low_ranks, grids[index], y, groups)

    def _ranks(self, shape: tuple[int, int]) -> list[int]:
        if self.ranks is None:
            return [rank for rank in _RANKS if 2 * rank <= min(shape)] + [min(shape)]
        return sorted(
            {options.resolve_rank("ranks", r, shape) for r in _listed("ranks", self.ranks)}
        )

    def _alphas(self, search: Search, penalty: Penalty) -> NDArray:
        if self.alphas is None:
            return search.default_alphas(penalty)
        for alpha in _listed("alphas", self.alphas):
            options.check_number("alphas", alpha, 0)
        return np.unique(self.alphas)[::-1]

    def _look_again(
        self, search: Search, index: int, ranks: list[int], alphas: NDArray, y: NDArray, groups: Any
    ) -> None:
        """Where small folds recover a sparse C, follow its path again from there."""
        most = min(recovery.MOST_SPLITS, len(y) // recovery.HELD_OUT)
        folds = self._folds(
            most if groups is None else min(most, len(set(groups))), search.task, y, groups
        )
        tried = slice(None, None, -(-len(folds.test) // recovery.N_TRIED))
        alpha = search.default_alphas(L1())[3]
        start = recovery.recover(search, Folds(folds.train[tried], folds.test[tried]), ranks, alpha)
        if start:
            lower = alphas[alphas <= max(alpha, alphas[-1])]
            for batch in search.batches(ranks):
                list(search.follow(index, L1(), batch, lower, start))

    def _choose(self, search: Search, penalties: list[Penalty]) -> Candidate:
        best, design = search.leader.candidate, search.task.problem.design
        if not np.isfinite(best.scores).all():
            raise ValueError(f"scoring={self.scoring!r} gave no finite score on these folds")
        if self.one_standard_error:
            least = best.score - best.standard_error
            near = [c for c in search.candidates if c.penalty == best.penalty and c.score >= least]
            return min(near, key=lambda candidate: (candidate.rank, -candidate.alpha))
        # With few samples the best of many candidates is often just the luckiest, so it has to
        # beat the steadiest model, the full-rank ridge, by a clear margin.
        plain = [
            candidate
            for candidate in search.candidates
            if penalties[candidate.penalty] == Ridge() and candidate.rank == min(design.shape)
        ]
        if not plain or search.task.n_effective >= design.n_entries:
            return best
        baseline = max(plain, key=lambda candidate: candidate.score)
        return best if best.beats(baseline, 1.5) else baseline


def _listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Collection) or not len(values):
        raise ValueError(f"{name} must be a list that is not empty, got {values!r}")
    return list(values)


def _table(candidates: list[Candidate], penalties: list[Any]) -> dict[str, NDArray]:
    scores = np.array([candidate.scores for candidate in candidates])
    return {
        "param_penalty": np.array([str(penalties[candidate.penalty]) for candidate in candidates]),
        "param_rank": np.array([candidate.rank for candidate in candidates]),
        "param_alpha": np.array([candidate.alpha for candidate in candidates]),
        "mean_test_score": scores.mean(1),
        "std_test_score": scores.std(1),
        "rank_test_score": rankdata([-candidate.score for candidate in candidates], "min"),
    } | {f"split{fold}_test_score": column for fold, column in enumerate(scores.T)}


class LowRankRegressorCV(Regression, CrossValidated):
    """`LowRankRegressor` with its rank, penalty and alpha chosen by cross-validation.

    With fewer samples than entries, the best candidate is chosen only if it beats the best
    full-rank ridge by 1.5 standard errors.

    The scores in `cv_results_` chose the model, so the best of them is optimistic. To estimate the
    error, score the fitted model on other data.

    Args:
        ranks: the ranks to try, among which None is full rank. By default full rank and those of
            1, 2, 3, 4, 5, 7 and 10 that are at most half of it.
        penalties: the penalties to try, each as `LowRankRegressor` takes it.
        alphas: the strengths to try. By default each penalty gets a grid made from the data.
        cv: a number of folds, a scikit-learn splitter, or (train, test) pairs. A number means
            folds in the order of the rows, stratified for a classifier, and grouped given `groups`.
        scoring: a scikit-learn scorer or its name. By default, minus the held-out loss.
        one_standard_error: among the models with the best one's penalty that score within a
            standard error of it, take the one of lowest rank, then of largest alpha.
        prune: stop lowering alpha for a rank that overfits or cannot catch up.
        progress: show a progress bar once the search has taken two seconds.

    The other options are those of `LowRankRegressor`, whose attributes it has too.

    Attributes:
        penalty_: the chosen penalty, beside `rank_` and `alpha_`.
        cv_results_: a table, as a dict of arrays, with a row for each candidate that was scored.
    """

    def __init__(
        self,
        *,
        ranks: Sequence[int | None] | None = None,
        penalties: Sequence[str | Penalty] = PENALTIES,
        alphas: Sequence[float] | None = None,
        cv: Any = 5,
        scoring: Any = None,
        one_standard_error: bool = False,
        prune: bool = True,
        progress: bool = True,
        loss: str | Loss = "squared",
        gamma_l1: float = 0.0,
        fit_intercept: bool = True,
        tol: float = 3e-3,
        max_iter: int = 5000,
        matrix_shape: tuple[int, int] | None = None,
        n_covariates: int = 0,
        device: str | torch.device | None = None,
    ) -> None:
        self._keep(locals())


class LowRankClassifierCV(Classification, CrossValidated):
    """`LowRankClassifier` with its rank, penalty and alpha chosen as in `LowRankRegressorCV`."""

    def __init__(
        self,
        *,
        ranks: Sequence[int | None] | None = None,
        penalties: Sequence[str | Penalty] = PENALTIES,
        alphas: Sequence[float] | None = None,
        cv: Any = 5,
        scoring: Any = None,
        one_standard_error: bool = False,
        prune: bool = True,
        progress: bool = True,
        class_weight: str | dict[Any, float] | None = None,
        gamma_l1: float = 0.0,
        fit_intercept: bool = True,
        tol: float = 3e-3,
        max_iter: int = 5000,
        matrix_shape: tuple[int, int] | None = None,
        n_covariates: int = 0,
        device: str | torch.device | None = None,
    ) -> None:
        self._keep(locals())
