"""The experiments. Each yields records of plain data, and ours always runs with its defaults."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import rivals
from numpy.typing import NDArray
from sklearn.model_selection import KFold, StratifiedShuffleSplit

from torch_lowrank import (
    LowRankClassifier,
    LowRankClassifierCV,
    LowRankRegressor,
    LowRankRegressorCV,
)
from torch_lowrank.datasets import SHAPES, make_low_rank, make_shape, simulate

Records = Iterator[dict[str, Any]]
FIRST_SEED = 1000


def distance(coef: NDArray, truth: NDArray) -> float:
    return float(np.linalg.norm(coef - truth))


def published(data: Path) -> Records:
    """Zhou and Li's sparse design. With standard normal X and z, the test RMSE is known exactly."""
    rows = [(1, 0.05), (5, 0.01), (5, 0.05), (5, 0.1), (10, 0.05)]
    for (rank, share), seed in product(rows, range(FIRST_SEED, FIRST_SEED + 7)):
        rng, chance = np.random.default_rng(seed), (1 - (1 - share) ** (1 / rank)) ** 0.5
        truth = rng.binomial(1, chance, (64, rank)) @ rng.binomial(1, chance, (rank, 64))
        X, y, z, _, gamma = simulate(truth, 500, n_covariates=5, random_state=rng)
        model = LowRankRegressorCV(progress=False).fit(X, y, z=z)
        misses = distance(model.coef_, truth), distance(model.gamma_, gamma), model.intercept_
        errors = {"ours": float(np.linalg.norm([1, *misses]))}
        for name, coef in rivals.on_simulation(
            X, y - z @ gamma, sorted({1, 2, min(rank, 5)})
        ).items():
            errors[name] = float(np.hypot(1, distance(coef, truth)))
        yield {"case": f"R = {rank}, s = {share:.0%}", "errors": errors}


def shapes(data: Path) -> Records:
    for n, name, seed in product((300, 500), SHAPES, range(FIRST_SEED, FIRST_SEED + 3)):
        X, y, z, truth, gamma = make_shape(name, n, n_covariates=5, random_state=seed)
        coefs = {"ours": LowRankRegressorCV(progress=False).fit(X, y, z=z).coef_}
        coefs |= rivals.on_simulation(X, y - z @ gamma, [1, 2, 3])
        yield _shape_record(f"{name}, n = {n}", truth, coefs)


def outliers(data: Path) -> Records:
    """5% of the responses are off by ten standard deviations of y."""
    for name in SHAPES:
        X, y, _, truth, _ = make_shape(name, 500, random_state=FIRST_SEED)
        y[::20] += 10 * y.std() * np.random.default_rng(FIRST_SEED).choice([-1, 1], 25)
        coefs = {
            loss: LowRankRegressorCV(loss=loss, progress=False).fit(X, y).coef_
            for loss in ("huber", "squared")
        }
        yield _shape_record(name, truth, coefs)


def binary(data: Path) -> Records:
    """The classes are nearly separable, so only the direction of C can be judged."""
    for name in SHAPES:
        X, y, _, truth, _ = make_shape(name, 1000, response="binary", random_state=FIRST_SEED)
        coefs = {"ours": LowRankClassifierCV(progress=False).fit(X, y).coef_}
        for label in "ridge", "lasso":
            model = rivals.logistic(X.reshape(len(X), -1), y, lasso=label == "lasso")
            coefs[label] = model.coef_.reshape(truth.shape)
        size = np.linalg.norm(truth)
        coefs = {label: coef * size / (np.linalg.norm(coef) or 1) for label, coef in coefs.items()}
        yield _shape_record(name, truth, coefs)


def _shape_record(case: str, truth: NDArray, coefs: dict[str, NDArray]) -> dict[str, Any]:
    errors = {name: distance(coef, truth) / distance(0, truth) for name, coef in coefs.items()}
    pictures = {name: coef.round(2).tolist() for name, coef in ({"true C": truth} | coefs).items()}
    return {"case": case, "errors": errors, "pictures": pictures}


def theory(data: Path) -> Records:
    """Unpenalised fits at the true rank and at full rank, with n > mq + p throughout."""
    by_n = [("n", n, 16, 2) for n in (1000, 2000, 4000, 8000, 16000, 32000)]
    by_size = [("size", 16000, side, rank) for side in (12, 20, 32, 48) for rank in (1, 2, 4)]
    for (sweep, n, side, rank), seed in product(by_n + by_size, range(FIRST_SEED, FIRST_SEED + 5)):
        X, y, z, truth, gamma = make_low_rank(
            n, (side, side), rank=rank, n_covariates=5, random_state=seed
        )
        errors = {}
        for name, bound in ("rank r", rank), ("unconstrained", None):
            model = LowRankRegressor(bound, alpha=0, fit_intercept=False).fit(X, y, z=z)
            errors[name] = float(
                np.hypot(distance(model.coef_, truth), distance(model.gamma_, gamma))
            )
        yield {"case": sweep, "x": n if sweep == "n" else 2 * rank * side + 5, "errors": errors}


def eeg(data: Path) -> Records:
    X, y = _load(data, "eeg_alcoholism")
    for train, test in StratifiedShuffleSplit(30, test_size=1 / 3, random_state=0).split(X, y):
        ours = {"ours": LowRankClassifierCV(progress=False), "ours, no CV": LowRankClassifier()}
        predicted = {
            name: model.fit(X[train], y[train]).predict(X[test]) for name, model in ours.items()
        }
        predicted |= rivals.on_real_data(X[train], y[train], X[test], is_binary=True)
        errors = {name: float(np.mean(labels != y[test])) for name, labels in predicted.items()}
        yield {"case": "EEG, error", "errors": errors}


def sugar(data: Path) -> Records:
    X, y = _load(data, "sugar_fluorescence")
    residuals: dict[str, list[float]] = {}
    for train, test in KFold(5).split(X):
        ours = {"ours": LowRankRegressorCV(progress=False), "ours, no CV": LowRankRegressor()}
        predicted = {
            name: model.fit(X[train], y[train]).predict(X[test]) for name, model in ours.items()
        }
        predicted |= rivals.on_real_data(X[train], y[train], X[test], is_binary=False)
        for name, values in predicted.items():
            residuals.setdefault(name, []).extend(values - y[test])
    errors = {name: float(np.mean(np.square(values)) ** 0.5) for name, values in residuals.items()}
    yield {"case": "sugar, RMSE", "errors": errors}


def _load(data: Path, name: str) -> tuple[NDArray, NDArray]:
    paths = list(data.rglob(f"{name}.npz"))
    if not paths:
        raise SystemExit(f"there is no {name}.npz under {data}")
    with np.load(paths[0]) as file:
        return file["X"], file["y"]


STUDIES = {
    study.__name__: study for study in (published, shapes, binary, outliers, theory, eeg, sugar)
}
