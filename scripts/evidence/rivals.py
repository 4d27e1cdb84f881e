"""The methods that ours is compared with, each tuned, on flattened X where it needs that."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import LassoCV, LogisticRegressionCV, RidgeCV
from sklearn.model_selection import KFold, StratifiedKFold
from tensorly.regression import CPRegressor

RIDGE_GRID = np.geomspace(1e-2, 1e6, 17)  # for X of unit variance


def tensorly(
    X: NDArray, y: NDArray, ranks: Sequence[int], splitter: Any = KFold
) -> tuple[NDArray, float]:
    """C and b of `CPRegressor`, with its rank and `reg_W` chosen by 5-fold cross-validation."""

    def fit(rows: Any, rank: int, reg_W: float) -> tuple[NDArray, float]:
        centre, level = X[rows].mean(0), y[rows].mean()
        model = CPRegressor(rank, tol=1e-4, reg_W=reg_W, n_iter_max=50, random_state=0, verbose=0)
        coef = model.fit(X[rows] - centre, (y[rows] - level).astype(X.dtype)).weight_tensor_
        return coef, level - np.tensordot(centre, coef)

    def held_out_error(setting: tuple[int, float]) -> float:
        fits = [(fit(train, *setting), test) for train, test in splitter(5).split(X, y)]
        return sum(((np.tensordot(X[test], C) + b - y[test]) ** 2).sum() for (C, b), test in fits)

    return fit(slice(None), *min(product(ranks, (3, 30, 300)), key=held_out_error))


def on_simulation(X: NDArray, y: NDArray, ranks: Sequence[int]) -> dict[str, NDArray]:
    """Each rival's C."""
    table, shape = X.reshape(len(X), -1), X.shape[1:]
    return {
        "TensorLy": tensorly(X, y, ranks)[0],
        "ridge": RidgeCV(RIDGE_GRID).fit(table, y).coef_.reshape(shape),
        "lasso": LassoCV(alphas=15, eps=0.01, tol=1e-3).fit(table, y).coef_.reshape(shape),
    }


def logistic(table: NDArray, y: NDArray, *, lasso: bool) -> Any:
    grid = np.geomspace(0.03, 30, 7) if lasso else 1 / RIDGE_GRID
    options = {"l1_ratios": [1], "solver": "liblinear"} if lasso else {"l1_ratios": [0]}
    search = LogisticRegressionCV(Cs=grid, scoring="neg_log_loss", max_iter=300, **options)
    return search.set_params(random_state=0, use_legacy_attributes=False).fit(table, y)


def on_real_data(X: NDArray, y: NDArray, X_test: NDArray, *, is_binary: bool) -> dict[str, NDArray]:
    """Each rival's predictions, tuned by cross-validation on X and y alone."""
    mean = X.mean(0)
    X, X_test = ((part - mean) / (X - mean).std() for part in (X, X_test))
    table, test_table = X.reshape(len(X), -1), X_test.reshape(len(X_test), -1)

    coef, intercept = tensorly(X, y, (1, 2, 3), StratifiedKFold if is_binary else KFold)
    predicted = np.tensordot(X_test, coef) + intercept
    if is_binary:
        models = [logistic(table, y, lasso=lasso) for lasso in (False, True)]
    else:
        models = [
            RidgeCV(RIDGE_GRID).fit(table, y),
            LassoCV(alphas=15, tol=1e-3).fit(table, y),
        ]
    return {
        "TensorLy": predicted > 0.5 if is_binary else predicted,
        "ridge": models[0].predict(test_table),
        "lasso": models[1].predict(test_table),
    }
