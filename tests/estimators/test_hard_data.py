"""Default settings give a sensible fit, or say why there is none."""

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

from torch_lowrank import (
    LowRankClassifier,
    LowRankClassifierCV,
    LowRankRegressor,
    LowRankRegressorCV,
)
from torch_lowrank.datasets import make_low_rank

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize("n", [3, 30, 100, 130])
def test_fewer_samples_than_parameters(n):
    X, y, _, coef, _ = make_low_rank(n, (24, 24), random_state=n)
    assert np.linalg.norm(LowRankRegressor().fit(X, y).coef_ - coef) < 1.3 * np.linalg.norm(coef)


@pytest.mark.parametrize("penalty", ["ridge", "l1", "tv", "nuclear"])
def test_pure_noise_predicts_little(penalty):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(1200, 12, 12)), rng.normal(size=1200)
    assert LowRankRegressor(penalty=penalty).fit(X[:200], y[:200]).score(X[200:], y[200:]) > -0.4


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_noiseless_data_is_recovered(dtype):
    X, y, _, coef, _ = make_low_rank(600, (16, 12), noise=0, dtype=dtype, random_state=0)
    for alpha in "auto", 0:
        np.testing.assert_allclose(LowRankRegressor(alpha=alpha).fit(X, y).coef_, coef, atol=1e-3)


@pytest.mark.parametrize("noise", [0.3, 3, 15])
def test_automatic_alpha_is_nearly_the_best(noise):
    X, y, *_ = make_low_rank(2400, (16, 16), noise=noise, correlation=0.6, random_state=0)

    def error(alpha):
        return np.mean(
            (LowRankRegressor(alpha=alpha).fit(X[:400], y[:400]).predict(X[400:]) - y[400:]) ** 2
        )

    assert error("auto") < 1.1 * min(map(error, np.geomspace(1e-4, 10, 11)))


def test_separable_classes(data):
    y = np.tensordot(data.X, data.coef) > 0
    model = LowRankClassifier(2).fit(data.X[:150], y[:150])
    assert model.score(data.X[150:], y[150:]) > 0.85
    with pytest.warns(ConvergenceWarning, match="separable"):
        LowRankClassifier(2, alpha=0).fit(data.X, y)


@pytest.mark.parametrize("cuts", [[0], [-0.5, 0.5]])
@pytest.mark.parametrize("kind", [LowRankClassifier, LowRankClassifierCV])
def test_classes_that_z_separates_warn_and_stop(data, cuts, kind):
    y = np.digitize(data.z[:, 0], cuts)
    with pytest.warns(ConvergenceWarning, match="z alone separates"):
        model = kind().fit(data.X, y, z=data.z)
    assert model.n_iter_ < 500
    assert model.score(data.X, y, z=data.z) == 1


def test_constant_pixels_get_no_weight(data):
    X = data.X.copy()
    X[:, 0], X[:, :, 2] = 7, 7
    model = LowRankRegressor().fit(X, data.y)
    assert max(abs(model.coef_[0]).max(), abs(model.coef_[:, 2]).max()) < 1e-2
    assert model.score(X, data.y) > 0.3


@pytest.mark.parametrize("penalty", ["ridge", "l1"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_constant_x_or_y(data, penalty, dtype):
    X = data.X.astype(dtype)
    for model in LowRankRegressor(penalty=penalty), LowRankRegressorCV(penalties=[penalty]):
        np.testing.assert_allclose(model.fit(X, np.full(200, 0.7)).predict(X), 0.7, atol=1e-6)
        np.testing.assert_allclose(
            model.fit(0 * X + 0.3, data.y).predict(X), data.y.mean(), atol=1e-4
        )


def test_constant_and_duplicated_covariates(data):
    z = np.c_[data.z, data.z[:, 0], np.full(200, 0.1)]
    clean = LowRankRegressor(2).fit(data.X, data.y, z=data.z)
    model = LowRankRegressor(2).fit(data.X, data.y, z=z)
    half = clean.gamma_[0] / 2
    np.testing.assert_allclose(model.gamma_, [half, clean.gamma_[1], half, 0], atol=1e-2)


def test_symmetric_matrices():
    X, _, _, coef, _ = make_low_rank(600, (10, 10), rank=1, random_state=0)
    X = X + X.transpose(0, 2, 1)
    y = np.tensordot(X, coef) + np.random.default_rng(0).normal(size=600)
    model = LowRankRegressor().fit(X[:300], y[:300])
    assert model.score(X[300:], y[300:]) > 0.98
    assert np.linalg.norm(model.coef_) < 1.1 * np.linalg.norm(coef)


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (300, 2)])
@pytest.mark.parametrize("penalty", ["ridge", "tv"])
def test_thin_matrices(shape, penalty):
    X, y, *_ = make_low_rank(800, shape, rank=1, random_state=0)
    model = LowRankRegressor(penalty=penalty).fit(X, y)
    assert (model.rank_, model.coef_.shape) == (min(shape), shape)
    assert model.score(X, y) > 0.9


@pytest.mark.parametrize("kind", [LowRankRegressor, LowRankRegressorCV])
def test_huber_withstands_gross_outliers(kind):
    X, y, _, coef, _ = make_low_rank(400, (12, 12), rank=2, random_state=0)
    y[::20] += 500
    model = kind(loss="huber").fit(X, y)
    assert np.linalg.norm(model.coef_ - coef) < 0.08 * np.linalg.norm(coef)
    assert 1 < model.threshold_ < 3


def test_a_strong_l1_selects_nothing_and_a_moderate_one_the_truth():
    coef = np.zeros((12, 10))
    coef[2:5, 3:6] = 1
    X = np.random.default_rng(0).normal(size=(400, 12, 10))
    y = np.tensordot(X, coef) + np.random.default_rng(1).normal(size=400)
    assert not LowRankRegressor(1, penalty="l1", alpha=10).fit(X, y).coef_.any()
    model = LowRankRegressor(1, penalty="l1", alpha=0.2).fit(X, y)
    np.testing.assert_array_equal(model.support_, coef != 0)
    np.testing.assert_array_equal(model.coef_ != 0, coef != 0)


@pytest.mark.parametrize("solver", ["auto", "steepest"])
def test_stopping_short_warns(data, solver):
    with pytest.warns(ConvergenceWarning, match="after 2 iterations"):
        LowRankRegressor(alpha=0.01, max_iter=2, solver=solver).fit(data.X, data.y)
