"""At full rank the model is an ordinary penalised GLM, which others can fit too."""

import cvxpy as cp
import numpy as np
import pytest
import torch
from sklearn import linear_model

from torch_lowrank import LowRankClassifier, LowRankRegressor, pack
from torch_lowrank.datasets import make_low_rank
from torch_lowrank.losses import Huber, Loss
from torch_lowrank.penalties import L1, Norm, Penalty, Ridge, TotalVariation

SOLVERS = ["auto", "steepest"]
EXACT = {"rank": None, "tol": 1e-6}


def assert_same_model(ours, theirs, atol=1e-4):
    np.testing.assert_allclose(ours.coef_.ravel(), theirs.coef_.ravel(), atol=atol)
    np.testing.assert_allclose(ours.intercept_, np.squeeze(theirs.intercept_), atol=atol)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_ridge(data, solver, fit_intercept, device):
    X, y, weights = data.X + 0.3, data.y + 2, np.random.default_rng(0).random(200)
    options = {"solver": solver, "fit_intercept": fit_intercept, "device": device}
    ours = LowRankRegressor(alpha=0.2, **options, **EXACT).fit(X, y, sample_weight=weights)
    theirs = linear_model.Ridge(0.2 * weights.sum(), fit_intercept=fit_intercept)
    assert_same_model(ours, theirs.fit(X.reshape(200, -1), y, weights))


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("tol", "atol"), [(1e-8, 1e-4), (3e-3, 1e-2)])
def test_lasso(data, solver, tol, atol):
    ours = LowRankRegressor(None, penalty="l1", alpha=0.15, solver=solver, tol=tol).fit(
        data.X, data.y
    )
    theirs = linear_model.Lasso(0.15, tol=1e-12).fit(data.X.reshape(200, -1), data.y)
    assert_same_model(ours, theirs, atol)
    assert 0 < ours.support_.sum() < 30
    np.testing.assert_array_equal(ours.support_.ravel(), theirs.coef_ != 0)
    np.testing.assert_array_equal(ours.coef_ != 0, ours.support_)


def test_more_covariates_than_samples_under_gamma_l1(data):
    z = np.random.default_rng(0).normal(size=(60, 100)) * np.geomspace(0.5, 2, 100)
    X, y = data.X[:60], data.y[:60] + 2 * z[:, 50]
    ours = LowRankRegressor(None, penalty="l1", alpha=0.2, gamma_l1=0.2, tol=1e-6).fit(X, y, z=z)
    theirs = linear_model.Lasso(0.2, tol=1e-12).fit(pack(X, z), y)
    np.testing.assert_allclose(np.r_[ours.coef_.ravel(), ours.gamma_], theirs.coef_, atol=1e-3)
    np.testing.assert_array_equal(ours.gamma_ != 0, theirs.coef_[30:] != 0)


def test_elastic_net(data):
    ours = LowRankRegressor(penalty=0.3 * L1() + 0.7 * Ridge(), alpha=0.2, **EXACT).fit(
        data.X, data.y
    )
    theirs = linear_model.ElasticNet(0.2, l1_ratio=0.3, tol=1e-12)
    assert_same_model(ours, theirs.fit(data.X.reshape(200, -1), data.y))


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_logistic_regression(data, solver, n_classes, class_weight):
    y = np.digitize(data.y, [1, 2, 3][: n_classes - 1])
    ours = LowRankClassifier(alpha=0.05, solver=solver, class_weight=class_weight, **EXACT).fit(
        data.X, y
    )
    theirs = linear_model.LogisticRegression(
        C=1 / (0.05 * 200), tol=1e-10, class_weight=class_weight
    )
    table = data.X.reshape(200, -1)
    assert_same_model(ours, theirs.fit(table, y), 3e-4)
    np.testing.assert_allclose(ours.predict_proba(data.X), theirs.predict_proba(table), atol=1e-4)


@pytest.mark.parametrize("level", [0.2, 500])
def test_poisson(data, level):
    y = np.random.default_rng(0).poisson(level * np.exp(data.y / 4))
    ours = LowRankRegressor(loss="poisson", alpha=0.1, **EXACT).fit(data.X, y)
    theirs = linear_model.PoissonRegressor(alpha=0.1, solver="newton-cholesky", tol=1e-10)
    assert_same_model(ours, theirs.fit(data.X.reshape(200, -1), y))
    np.testing.assert_allclose(
        ours.predict(data.X), theirs.predict(data.X.reshape(200, -1)), rtol=1e-3
    )


def test_several_responses_in_different_units(data):
    y = np.c_[1e4 * data.y, 1e-4 * data.y[::-1]]
    ours = LowRankRegressor(None, alpha=0.1).fit(data.X, y)
    theirs = linear_model.Ridge(20).fit(data.X.reshape(200, -1), y)
    np.testing.assert_allclose(
        ours.coef_.reshape(2, -1) / y.std(0)[:, None], theirs.coef_ / y.std(0)[:, None], atol=1e-3
    )


class LogCosh(Loss):
    def value(self, y, eta):
        return torch.logaddexp(y - eta, eta - y)

    def floor(self, y):
        return torch.full_like(y, np.log(2))


class Quartic(Penalty):
    def value(self, coef):
        return coef.pow(4).sum((-2, -1))


class RowCurvature(Norm):
    def transform(self, coef):
        return coef.diff(n=2, dim=-2).flatten(-2)


def total_variation(C):
    return cp.sum(cp.abs(cp.diff(C, axis=0))) + cp.sum(cp.abs(cp.diff(C, axis=1)))


LOSSES = {
    "squared": ("squared", lambda r: cp.square(r) / 2),
    "huber": (Huber(0.8), lambda r: cp.huber(r, 0.8) / 2),
    "own": (LogCosh(), lambda r: cp.logistic(2 * r) - r),
}
PENALTIES = {
    "tv": ("tv", total_variation),
    "nuclear": ("nuclear", cp.normNuc),
    "fused": (L1() + 0.5 * TotalVariation(), lambda C: cp.sum(cp.abs(C)) + total_variation(C) / 2),
    "l1+nuclear": ("l1+nuclear", lambda C: cp.sum(cp.abs(C)) + cp.normNuc(C)),
    "own smooth": (Quartic(), lambda C: cp.sum(C**4)),
    "own norm": (RowCurvature(), lambda C: cp.sum(cp.abs(cp.diff(C, 2, axis=0)))),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("penalty", PENALTIES)
def test_cvxpy(data, loss, penalty):
    X, y = data.X, data.y
    z = np.c_[data.z * [3, 0.5] + 5, 0.1 * np.random.default_rng(1).normal(size=200)]
    C, gamma, b = cp.Variable((6, 5)), cp.Variable(3), cp.Variable()
    residual = y - X.reshape(200, -1) @ cp.vec(C, "C") - z @ gamma - b
    objective = cp.sum(LOSSES[loss][1](residual)) / 200
    objective += 0.1 * PENALTIES[penalty][1](C) + 0.05 * cp.norm1(gamma)
    best = cp.Problem(cp.Minimize(objective)).solve("CLARABEL")
    expected = gamma.value.copy()

    options = {"loss": LOSSES[loss][0], "penalty": PENALTIES[penalty][0], "gamma_l1": 0.05}
    model = LowRankRegressor(None, alpha=0.1, **options).fit(X, y, z=z)
    C.value, gamma.value, b.value = model.coef_, model.gamma_, model.intercept_
    assert objective.value == pytest.approx(best, rel=3e-4)
    assert model.objective_history_[-1] == pytest.approx(objective.value, rel=1e-8)
    np.testing.assert_array_equal(model.gamma_ == 0, abs(expected) < 1e-5)
    assert model.gamma_[2] == 0


@pytest.mark.parametrize("seed", range(12))
def test_solvers_agree_and_steepest_descent_never_rises(seed):
    rng = np.random.default_rng(seed)
    shape, rank = tuple(rng.integers(3, 10, 2)), int(rng.integers(1, 3))
    kind, response = [(LowRankRegressor, "continuous"), (LowRankClassifier, "binary")][seed % 2]
    X, y, z, *_ = make_low_rank(
        400,
        shape,
        rank=rank,
        singular_values=(3, 2),
        response=response,
        n_covariates=seed % 3,
        correlation=rng.uniform(0, 0.6),
        dtype=[np.float32, np.float64][seed // 6],
        random_state=rng,
    )
    options = {"penalty": ["ridge", "l1", "tv"][seed // 2 % 3], "alpha": 0.005}
    auto, steepest = (kind(rank, solver=name, **options).fit(X, y, z=z) for name in SOLVERS)
    assert (np.diff(steepest.objective_history_) <= 0).all()
    assert steepest.objective_history_[-1] == pytest.approx(auto.objective_history_[-1], rel=1e-3)
    np.testing.assert_allclose(steepest.coef_, auto.coef_, atol=0.03)
    assert np.linalg.matrix_rank(auto.coef_, 1e-5) <= rank
