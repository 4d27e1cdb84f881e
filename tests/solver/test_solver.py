import warnings
from copy import deepcopy

import numpy as np
import pytest
import torch
from sklearn.exceptions import ConvergenceWarning

from torch_lowrank import LowRankRegressor
from torch_lowrank.datasets import make_low_rank
from torch_lowrank.losses import Squared
from torch_lowrank.penalties import PENALTIES
from torch_lowrank.solver import Covariates, Design, Fits, Problem, Solver
from torch_lowrank.solver.memory import LENGTH, Memory


@pytest.mark.parametrize("kind", [torch.asarray, torch.Tensor.numpy])
def test_memory_equals_the_bfgs_recursion(kind):
    size, metric = 12, torch.rand(12, dtype=torch.float64) + 0.5
    root = torch.randn(size, size, dtype=torch.float64)
    steps = torch.randn(LENGTH + 3, size, dtype=torch.float64)
    changes = steps @ (root @ root.T + torch.eye(size))
    changes[-2] *= -1  # negative curvature: this pair must be left out
    memory = Memory.empty(kind(steps[:1, None]))
    for step, change in zip(steps, changes, strict=True):
        memory.push(kind(step[None, None]), kind(change[None, None]))

    inverse = metric.diag() * (steps[-1] @ changes[-1]) / (changes[-1] ** 2 @ metric)
    for step, change in zip(steps[-LENGTH:], changes[-LENGTH:], strict=True):
        if (product := step @ change) > 0:
            turn = torch.eye(size) - torch.outer(step, change) / product
            inverse = turn @ inverse @ turn.T + torch.outer(step, step) / product
    gradient = torch.randn(size, dtype=torch.float64)
    direction = memory.direction(kind(gradient[None, None]), lambda stack: stack * kind(metric))
    torch.testing.assert_close(torch.asarray(direction[0, 0]), -inverse @ gradient)


@pytest.mark.parametrize("name", PENALTIES)
@pytest.mark.parametrize("budget", [2**26, 60_000])
def test_a_batch_equals_its_fits_run_alone(name, budget, monkeypatch):
    monkeypatch.setattr("torch_lowrank.solver.design._SPARE_BYTES", {"cpu": budget})
    X, y, z, *_ = make_low_rank(
        150, (7, 6), correlation=0.5, n_covariates=1, dtype=float, random_state=0
    )
    design, ones = (
        Design(X, torch.float64, torch.device("cpu")),
        torch.ones(150, dtype=torch.float64),
    )
    design.prepare(ones, centre=True)
    covariates = Covariates(torch.tensor(z), ones, intercept=True, dtype=torch.float64)
    problem = Problem(design, covariates, Squared(), PENALTIES[name])
    weights = (torch.rand(4, 1, 150) < 0.8).double()
    fits = Fits(
        torch.tensor(y).expand(4, 1, -1),
        weights / weights.sum(2, keepdim=True),
        torch.tensor([0.1, 0.01, 0.03, 0.1], dtype=torch.float64),
        torch.tensor([1, 3, 2, 3]),
    )
    together = Solver(tol=1e-6)(problem, fits)
    assert together.converged.all()
    for index in range(4):
        rows = weights[index, 0].bool().numpy()
        options = {"penalty": name, "alpha": float(fits.alpha[index]), "tol": 1e-6}
        alone = LowRankRegressor(int(fits.rank[index]), **options).fit(X[rows], y[rows], z=z[rows])
        np.testing.assert_allclose(together.estimate.coef[index, 0], alone.coef_, atol=2e-3)
        np.testing.assert_allclose(
            together.estimate.eta[index, 0], alone.predict(X, z=z), atol=1e-2
        )
    again = Solver(tol=1e-3)(problem, fits, together.estimate)
    np.testing.assert_allclose(again.history[:, -1], together.history[:, -1], rtol=1e-4)


def spectra(n=150):
    """A few smooth bumps in varying amounts: nearly of low dimension, and far from Kronecker."""
    rng = np.random.default_rng(0)
    bumps = [
        np.exp(-((np.linspace(0, 1, side) - rng.random((12, 1))) ** 2) / 0.02) for side in (300, 6)
    ]
    amounts = rng.normal(size=(n, 12)) * np.geomspace(10, 0.1, 12)
    X = np.einsum("nk,ki,kj->nij", amounts, *bumps) + 0.01 * rng.normal(size=(n, 300, 6))
    return X.astype(np.float32), amounts[:, 5] + amounts[:, 8] + 0.1 * rng.normal(size=n)


@pytest.mark.parametrize("rank", [2, None])
@pytest.mark.parametrize("data", ["correlated", "spectra"])
def test_ill_conditioned_data_takes_few_passes_to_a_stationary_point(data, rank):
    X, y = (
        spectra()
        if data == "spectra"
        else make_low_rank(1500, (24, 20), correlation=0.95, random_state=0)[:2]
    )
    model = LowRankRegressor(rank, alpha=0.01).fit(X, y)
    tight = deepcopy(model).set_params(tol=1e-7, warm_start=True).fit(X.astype(float), y)
    assert model.n_passes_ < (150 if data == "spectra" else 50)
    assert model.objective_history_[-1] == pytest.approx(tight.objective_history_[-1], rel=1e-3)
    gradient = np.tensordot(tight.predict(X.astype(float)) - y, X, 1) / len(y) + 0.01 * tight.coef_
    assert abs(tight.row_profiles_.T @ gradient).max() < 1e-4
    assert abs(gradient @ tight.column_profiles_).max() < 1e-4


@pytest.mark.parametrize("penalty", ["ridge", "tv", "nuclear"])
@pytest.mark.parametrize("rank", [2, None])
@pytest.mark.parametrize("data", ["white", "correlated", "long", "spectra"])
def test_tensors_take_the_same_steps_as_numpy_arrays(data, rank, penalty, monkeypatch):
    shape, rho = {"correlated": ((7, 6), 0.7), "long": ((3, 300), 0)}.get(data, ((7, 6), 0))
    X, y = make_low_rank(200, shape, correlation=rho, random_state=0)[:2]
    X, y = spectra() if data == "spectra" else (X, y)
    X, z = X.astype(float), np.random.default_rng(0).normal(size=(len(y), 2))
    model = LowRankRegressor(rank, penalty=penalty, alpha=0.1, max_iter=6)
    histories = []
    for largest in 10**6, 0:
        monkeypatch.setattr("torch_lowrank.solver.arrays._SMALL", largest)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            histories.append(model.fit(X, np.c_[y, -y], z=z).objective_history_)
    np.testing.assert_allclose(*histories, rtol=1e-5)
