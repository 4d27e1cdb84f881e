"""Nested cross-validation: a model selection, and its error on rows that it never saw."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from sklearn import model_selection
from sklearn.base import clone, is_classifier
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.metrics import root_mean_squared_error, zero_one_loss

from torch_lowrank.io import Samples

FOLDS = 5


class Test(NamedTuple):
    """Responses of held-out rows, the model's predictions, and those of a constant model."""

    truth: np.ndarray
    predicted: np.ndarray
    constant: np.ndarray


@dataclass
class Selection:
    estimator: Any
    samples: Samples
    blocked: bool
    seed: int

    def split(self, rows: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Folds of `rows`: in blocks if asked, in whole groups if there are any."""
        y, groups = np.asarray(self.samples.y)[rows], self.samples.groups
        groups = rows if groups is None else groups[rows]
        _, first, ids = np.unique(groups, return_index=True, return_inverse=True)
        if len(first) < 2:
            raise ValueError("there are too few samples or groups to select and to test a model")
        count = min(FOLDS, len(first))
        if self.blocked:
            blocks = np.array_split(np.argsort(first), count)
            return [(rows[~np.isin(ids, block)], rows[np.isin(ids, block)]) for block in blocks]
        splitter = model_selection.GroupKFold
        if is_classifier(self.estimator):
            splitter = model_selection.StratifiedGroupKFold
        folds = splitter(count, shuffle=True, random_state=self.seed).split(rows, y, ids)
        return [(rows[rest], rows[held]) for rest, held in folds if len(held)]

    def fit(self, rows: np.ndarray) -> Any:
        """Select and fit on `rows`. The others get no weight, which spares a copy of X."""
        X, y, z = self.samples.X, self.samples.y, self.samples.z
        weight = None if len(rows) == len(X) else np.bincount(rows, minlength=len(X))
        model = clone(self.estimator).set_params(cv=self.split(rows))
        return model.fit(X, y, z=z, sample_weight=weight).set_params(cv=FOLDS)

    def test(self, rest: np.ndarray, held: np.ndarray) -> Test:
        y = np.asarray(self.samples.y)
        predicted = self.fit(rest).predict(self.samples.X, z=self.samples.z)
        dummy = DummyClassifier() if is_classifier(self.estimator) else DummyRegressor()
        return Test(y[held], predicted[held], dummy.fit(rest, y[rest]).predict(held))

    def summary(self, tests: list[Test], *, stated: bool = False) -> str:
        name, metric = "RMSE", root_mean_squared_error
        if is_classifier(self.estimator):
            name, metric = "error", zero_one_loss
        truth, predicted, constant = map(np.concatenate, zip(*tests, strict=True))
        kind = "blocked" if self.blocked else "shuffled"
        kind += "" if self.samples.groups is None else ", grouped"
        kind = "the folder's own" if stated else kind
        each = " ".join(f"{metric(test.truth, test.predicted):.3g}" for test in tests)
        return (
            f"Test {name} {metric(truth, predicted):.3g} on {len(truth)} samples that the "
            f"selection never saw ({kind} folds: {each})\n"
            f"A constant prediction has {name} {metric(truth, constant):.3g}"
        )
