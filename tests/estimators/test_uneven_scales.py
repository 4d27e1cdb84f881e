"""A few loud rows, samples, covariates or responses must not drown the rest."""

import warnings

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from torch_lowrank import (
    LowRankClassifier,
    LowRankClassifierCV,
    LowRankRegressor,
    LowRankRegressorCV,
)

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
TRAIN, TEST = slice(400), slice(400, None)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def square(rng):
    """The best possible R² is 0.92."""
    X = rng.normal(size=(800, 8, 8))
    return X, X[:, 2:6, 2:6].sum((1, 2)) / 4 + 0.3 * rng.normal(size=800)


@pytest.mark.parametrize(
    "kind", [LowRankRegressor, LowRankRegressorCV, LowRankClassifier, LowRankClassifierCV]
)
@pytest.mark.parametrize("loud", ["row", "sample", "baseline"])
@pytest.mark.parametrize(("factor", "dtype"), [(100, np.float32), (1000, np.float64)])
def test_loud_parts_of_x(square, rng, kind, loud, factor, dtype):
    if (kind, loud) == (LowRankRegressorCV, "sample"):
        pytest.skip("the squared error of one wild held-out sample rightly decides the search")
    X, y = square
    if loud == "baseline":
        y = y - X[:, :2].sum((1, 2)) / 4  # a contrast, which a common level leaves alone
        X += factor * rng.normal(size=(800, 1, 1))
    else:
        X[np.s_[:, 0] if loud == "row" else 7] *= factor
    X, y = X.astype(dtype), y > 0 if "Classifier" in kind.__name__ else y
    assert kind().fit(X[TRAIN], y[TRAIN]).score(X[TEST], y[TEST]) > 0.8


@pytest.mark.parametrize("sample", [6, 7])  # in the subsample that preconditions, and not
def test_a_wild_sample_does_not_fake_convergence(square, sample):
    X, y = (part[TRAIN] for part in square)
    X[sample] *= 1e4
    expected = Ridge(0.02 * 400).fit(X.reshape(400, -1), y).coef_
    np.testing.assert_allclose(
        LowRankRegressor(None, alpha=0.02).fit(X, y).coef_.ravel(), expected, atol=5e-3
    )


def test_a_year_and_its_square_beside_float32(square, rng):
    year = rng.uniform(1990, 2020, 800)
    X, y, z = (
        square[0].astype(np.float32),
        square[1] + ((year - 2005) / 8) ** 2,
        np.c_[year, year**2],
    )
    assert LowRankRegressor().fit(X, y, z=z).gamma_[1] == pytest.approx(1 / 64, rel=0.05)


@pytest.mark.parametrize(
    "model", [LowRankRegressor(), LowRankRegressor(penalty="tv"), LowRankRegressorCV()], ids=repr
)
@pytest.mark.parametrize("others", ["noise", "larger"])
def test_other_responses_do_not_spoil_a_good_one(square, rng, model, others):
    X, y = square
    Y = np.c_[y, rng.normal(size=(800, 3)) if others == "noise" else 1000 * y]
    assert np.mean((model.fit(X[TRAIN], Y[TRAIN]).predict(X[TEST])[:, 0] - y[TEST]) ** 2) < 0.25


def test_uneven_fractional_weights_are_not_counts(square, rng):
    X, y = square
    model = LowRankRegressor(loss="huber").fit(
        X[:100], y[:100], sample_weight=rng.lognormal(0, 2, 100)
    )
    assert model.threshold_ > 0.1


def test_a_warm_start_survives_a_leap_in_alpha(square):
    X, labels = square[0] * (abs(square[0]) > 2), np.digitize(square[1], [-0.5, 0.5])
    model = LowRankClassifier(penalty="l1", alpha=0.005, warm_start=True).fit(X, labels)
    first = model.objective_history_[-1]
    assert not model.set_params(alpha=1000).fit(X, labels).coef_.any()
    assert model.set_params(alpha=0.005).fit(X, labels).objective_history_[-1] == pytest.approx(
        first, rel=0.01
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_constant_counts(square, dtype):
    X = square[0].astype(dtype)
    np.testing.assert_allclose(
        LowRankRegressor(loss="poisson").fit(X, np.full(800, 3)).predict(X), 3, rtol=1e-4
    )


@pytest.mark.parametrize("rank", [2, None])
@pytest.mark.parametrize("n_outputs", [1, 2])
def test_an_overwhelming_tv_leaves_the_best_constant(rng, rank, n_outputs):
    X = rng.normal(size=(60, 7, 8)).cumsum(1).cumsum(2)
    totals = X.sum((1, 2))
    y = 0.01 * totals + rng.normal(size=60)
    model = LowRankRegressor(rank, penalty="tv", alpha=1e8)
    model.fit(X, np.c_[y, 1e9 * X[:, 3, 3]][:, :n_outputs])  # it does not overwhelm the second
    np.testing.assert_allclose(
        model.coef_.reshape(-1, 7, 8)[0], np.polyfit(totals, y, 1)[0], rtol=0.01
    )


def test_a_hot_pixel_does_not_throw_a_warm_start_away(rng):
    for _ in range(8):
        X = rng.normal(size=(12, 6, 6)).astype(np.float32)
        X[:, 0, 0] *= 1000
        y = rng.poisson(np.exp(X[:, 0, 0] / 1000))
        model = LowRankRegressor(None, loss="poisson", penalty="nuclear", max_iter=50)
        with warnings.catch_warnings(action="ignore"):
            model.fit(X, y)
        at_the_mean = y.mean() - y.mean() * np.log(y.mean())
        assert model.objective_history_[-1] <= at_the_mean + 0.01


@pytest.mark.parametrize("rank", [2, None])
def test_a_high_level_without_an_intercept_in_float32(square, rank):
    X, y = (square[0] + 3000).astype(np.float32), square[1]
    model = LowRankRegressor(rank, alpha=0.01, fit_intercept=False)
    rough = model.fit(X, y).predict(X)
    exact = model.set_params(warm_start=True).fit(X.astype(float), y).predict(X.astype(float))
    np.testing.assert_allclose(rough, exact, atol=0.05)
