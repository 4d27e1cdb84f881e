"""The estimators that choose their rank, penalty and alpha by cross-validation."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.stats import rankdata
from sklearn.base import is_classifier
from sklearn.metrics import check_scoring
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold, check_cv
from torch import Tensor
from tqdm.auto import tqdm

from torch_lowrank.estimators import inputs, options
from torch_lowrank.estimators.base import LowRankModel, Task, full_precision
from torch_lowrank.estimators.responses import Classification, Regression
from torch_lowrank.estimators.search import Candidate, Score, Search, K
from torch_lowrank.losses import Huber, Loss, Squared
from torch_lowrank.penalties import Penalty
from torch_lowrank.solver import Solver

RANKS = (1, 2, 3, 5, 10, None)
PENALTIES = ("ridge", "l1", "tv", "l1+tv")


class CrossValidated(LowRankModel):
    ranks: Sequence[int | None]
    penalties: Sequence[str | Penalty]
    alphas: Sequence[float] | None
    cv: Any
    scoring: Any
    one_standard_error: bool
    prune: bool
    progress: bool

    def fit(self, X: Any, y: Any, *, z: Any = None, groups: Any = None, sample_weight: Any = None) -> Self:
        """Choose a model and fit it to all the data. Samples of one group stay in one fold."""
        solver = self._solver()
        for name in "one_standard_error", "prune", "progress":
            options.check_choice(name, getattr(self, name), (True, False))
        choices = _listed("penalties", self.penalties)
        penalties = [options.resolve_penalty("penalties", choice) for choice in choices]
        with full_precision():
            task = self._task(X, y, z, sample_weight)
            search = self._search(task, np.asarray(inputs.to_numpy(y)), groups, sample_weight)
            self._explore(search, penalties)
            chosen = self._choose(search)
            assert search.best_fit is not None
            threshold, start = search.best_fit
            fits = replace(task.fits, threshold=threshold)
            fits.rank.fill_(chosen.rank)
            fits.alpha.fill_(chosen.alpha)
            task.problem = replace(task.problem, penalty=penalties[chosen.penalty])
            task.attributes["penalty_"] = choices[chosen.penalty]
            task.attributes["cv_results_"] = _table(search.candidates, choices)
            self._adopt(task, fits, solver(task.problem, fits, start))
        return self

    def _search(self, task: Task, y: NDArray, groups: Any, sample_weight: Any) -> Search:
        splitter = self.cv
        if groups is not None:
            groups = inputs.to_numpy(groups)
            inputs.check_length("groups", groups, len(y))
            if isinstance(splitter, int | np.integer) or splitter is None:
                kind = StratifiedGroupKFold if is_classifier(self) else GroupKFold
                splitter = kind(5 if splitter is None else splitter)
        y = y.ravel() if is_classifier(self) else y
        rows = np.arange(len(y))
        splitter = check_cv(splitter, y, classifier=is_classifier(self))
        splits = [(rows[train], rows[test]) for train, test in splitter.split(rows[:, None], y, groups)]
        weights = task.fits.weights[0, 0]
        counts = np.array([[np.bincount(part, minlength=len(y)) for part in split] for split in splits])
        counts = weights.new_tensor(counts).view(-1, 2, len(y)) * weights
        usable = counts.sum(2).amin(1) > 0
        if not usable.any():
            raise ValueError(f"cv gives no split with samples of some weight on both sides: {self.cv!r}")
        train, test = counts[usable].unbind(1)
        if self.scoring is None:
            score = _default_score(task, test)
        else:
            held_out = [split[1] for split, keep in zip(splits, usable, strict=True) if keep]
            score = self._custom_score(task, y, held_out, sample_weight)
        rough = Solver(tol=max(self.tol, K('CT',1e-3)), max_iter=min(self.max_iter, int(K('CI',150))))
        return Search(task, train, test, score, rough, self.prune)

    def _explore(self, search: Search, penalties: list[Penalty]) -> None:
        shape = search.task.problem.design.shape
        ranks = sorted({options.resolve_rank("ranks", rank, shape) for rank in _listed("ranks", self.ranks)})
        given = None
        if self.alphas is not None:
            for alpha in _listed("alphas", self.alphas):
                options.check_number("alphas", alpha, 0)
            given = np.unique(self.alphas)[::-1]
        # Full rank has a chart of its own, so it runs as a batch of its own.
        batches = [[rank for rank in ranks if (rank == min(shape)) == full] for full in (False, True)]
        paths = [(index, batch) for index in range(len(penalties)) for batch in batches if batch]
        grids = [search.default_alphas(penalty) if given is None else given for penalty in penalties]
        total = sum(len(grids[index]) for index, _ in paths)
        with tqdm(total=total, desc="cross-validation", delay=2, leave=False, disable=not self.progress) as bar:
            for index, batch in paths:
                end = bar.n + len(grids[index])
                for _ in search.follow(index, penalties[index], batch, grids[index]):
                    bar.update()
                bar.update(end - bar.n)

    def _choose(self, search: Search) -> Candidate:
        best = search.best
        assert best is not None
        if not np.isfinite(best.scores).all():
            raise ValueError(f"scoring={self.scoring!r} gave no finite score on these folds")
        if not self.one_standard_error:
            return best
        near = [
            candidate
            for candidate in search.candidates
            if candidate.penalty == best.penalty and candidate.score >= best.score - best.standard_error
        ]
        return min(near, key=lambda candidate: (candidate.rank, -candidate.alpha))

    def _custom_score(self, task: Task, y: NDArray, held_out: list[NDArray], sample_weight: Any) -> Score:
        """A scikit-learn scorer, run on a stand-in for the model that takes η in place of X."""
        scorer = check_scoring(self, self.scoring)
        stand_in = copy.copy(self)
        vars(stand_in).update(task.attributes, _linear_predictor=lambda eta, z: eta)
        weights = None if sample_weight is None else inputs.read_weights(sample_weight, len(y))

        def score_fold(eta: NDArray, rows: NDArray) -> float:
            if weights is None:
                return scorer(stand_in, eta[rows], y[rows])
            rows = rows[weights[rows] > 0]
            return scorer(stand_in, eta[rows], y[rows], sample_weight=weights[rows])

        def score(eta: Tensor) -> NDArray:
            return np.array(list(map(score_fold, eta.mT.numpy(force=True) + task.y_shift, held_out)))

        return score


def _default_score(task: Task, test: Tensor) -> Score:
    """Minus the held-out loss: the squared error, the absolute error for Huber, or the deviance."""
    loss, y, shares = task.problem.loss, task.fits.y, test / test.sum(1, keepdim=True)

    def score(eta: Tensor) -> NDArray:
        if isinstance(loss, Huber):
            errors = (y - eta).abs()
        else:
            errors = (loss.value(y, eta.double()) - loss.floor(y)) * (1 + isinstance(loss, Squared))
        return -(errors.sum(1) * shares).sum(1).numpy(force=True)

    return score


def _listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not np.iterable(values) or not len(values):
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

    The scores in `cv_results_` chose the model, so the best of them is optimistic. To estimate the
    error, score the fitted model on other data.

    Args:
        ranks: the ranks to try; None is full rank.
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
        ranks: Sequence[int | None] = RANKS,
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
        tol: float = 1e-5,
        max_iter: int = 3000,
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
        ranks: Sequence[int | None] = RANKS,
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
        tol: float = 1e-5,
        max_iter: int = 3000,
        matrix_shape: tuple[int, int] | None = None,
        n_covariates: int = 0,
        device: str | torch.device | None = None,
    ) -> None:
        self._keep(locals())
