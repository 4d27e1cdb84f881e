"""The methods that ours is compared with, each tuned, on flattened X where it needs that."""

from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import LassoCV, LogisticRegressionCV, RidgeCV
from sklearn.model_selection import KFold, StratifiedKFold
from tensorly.regression import CPRegressor

RIDGE_GRID = np.geomspace(1e-2, 1e6, 17)  # for X of unit variance


def tensorly(X: NDArray, y: NDArray, rank: int, reg_W: float) -> NDArray:
    model = CPRegressor(rank, tol=1e-4, reg_W=reg_W, n_iter_max=50, random_state=0, verbose=0)
    return model.fit(X, y.astype(X.dtype)).weight_tensor_


def on_simulation(X: NDArray, y: NDArray, truth: NDArray, ranks: list[int]) -> dict[str, NDArray]:
    """Each rival's C. TensorLy is given its best setting with hindsight, which no tuning beats."""
    table = X.reshape(len(X), -1)
    fits = [tensorly(X, y, *setting) for setting in product(ranks, (3, 30, 300))]
    return {
        "TensorLy": min(fits, key=lambda coef: np.linalg.norm(coef - truth)),
        "ridge": RidgeCV(RIDGE_GRID).fit(table, y).coef_.reshape(truth.shape),
        "lasso": LassoCV(alphas=15, eps=0.01, tol=1e-3).fit(table, y).coef_.reshape(truth.shape),
    }


def logistic(table: NDArray, y: NDArray, *, lasso: bool) -> Any:
    grid = np.geomspace(0.03, 30, 7) if lasso else 1 / RIDGE_GRID
    options = {"l1_ratios": [1], "solver": "liblinear"} if lasso else {"l1_ratios": [0]}
    search = LogisticRegressionCV(Cs=grid, scoring="neg_log_loss", max_iter=300, **options)
    return search.set_params(random_state=0, use_legacy_attributes=False).fit(table, y)


def on_real_data(X: NDArray, y: NDArray, X_test: NDArray, *, is_binary: bool) -> dict[str, NDArray]:
    """Each rival's predictions, tuned by 5-fold cross-validation on X and y alone."""
    mean = X.mean(0)
    X, X_test = ((part - mean) / (X - mean).std() for part in (X, X_test))
    table, test_table = X.reshape(len(X), -1), X_test.reshape(len(X_test), -1)

    def tensorly_predicts(train: Any, new: NDArray, setting: tuple[int, float]) -> NDArray:
        centre, level = X[train].mean(0), y[train].mean()
        return (
            np.tensordot(new - centre, tensorly(X[train] - centre, y[train] - level, *setting))
            + level
        )

    folds = list((StratifiedKFold if is_binary else KFold)(5).split(table, y))
    best = min(
        product((1, 2), (10, 100, 1000) if is_binary else (10, 100)),
        key=lambda setting: sum(
            ((tensorly_predicts(train, X[test], setting) - y[test]) ** 2).sum()
            for train, test in folds
        ),
    )
    predicted = tensorly_predicts(slice(None), X_test, best)
    if is_binary:
        models = [logistic(table, y, lasso=lasso) for lasso in (False, True)]
    else:
        models = [
            RidgeCV(RIDGE_GRID, cv=5).fit(table, y),
            LassoCV(alphas=15, tol=1e-3).fit(table, y),
        ]
    return {
        "TensorLy": predicted > 0.5 if is_binary else predicted,
        "ridge": models[0].predict(test_table),
        "lasso": models[1].predict(test_table),
    }
