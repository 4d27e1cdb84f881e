import sys

import numpy as np
import pytest
import torch

from torch_lowrank.datasets import make_low_rank
from torch_lowrank.losses import Huber, Logistic, Poisson, Softmax, Squared
from torch_lowrank.solver import Design, blas, design, reader
from torch_lowrank.solver.residual import Residual


@pytest.fixture(params=["one block", "many blocks"])
def blocks(request, monkeypatch):
    if request.param == "many blocks":
        monkeypatch.setattr(reader, "_BUFFER_BYTES", {"cpu": 3000})
        monkeypatch.setattr(reader, "_CACHED_BYTES", 1000)


@pytest.fixture(params=["fastest", "blas"])
def products(request, monkeypatch):
    if request.param == "blas":
        monkeypatch.setattr(design, "_fastest_on_cpu", lambda *_: blas)


@pytest.fixture(params=[1, 3])
def threads(request, monkeypatch):
    if sys.platform == "linux":
        monkeypatch.setattr("torch_lowrank.solver.compiled._LANE_BYTES", 1)
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def prepared(X, device="cpu", centre=True):
    result = Design(X, torch.float32, torch.empty(0, device=device).device)
    result.prepare(torch.ones(len(X), dtype=torch.float64), centre=centre)
    return result


@pytest.mark.parametrize("dtype", ["f4", "f2", "u1", ">f4"])
@pytest.mark.parametrize("n_fits", [1, 5])
def test_products_equal_the_dense_ones(blocks, products, threads, dtype, n_fits, device, tmp_path):
    np.save(
        tmp_path / "X.npy", np.random.default_rng(0).integers(200, size=(101, 6, 5)).astype(dtype)
    )
    X = np.load(tmp_path / "X.npy", mmap_mode="r")
    centred = torch.tensor(X - X.mean(0, dtype=float), dtype=torch.float32, device=device)
    coef, base = (
        torch.randn(n_fits, 2, 6, 5, device=device),
        torch.randn(n_fits, 2, 101, device=device),
    )
    scales = torch.linspace(0, 1e-2, 101, device=device)

    operator = prepared(X, device)
    scaling = Residual(Squared(), torch.zeros_like(base).double(), scales.double()[None, None])
    eta, residual, gradient = operator.sweep(coef, base, scaling)
    expected = base + torch.einsum("nij,bkij->bkn", centred, coef)
    close = {"rtol": 1e-4, "atol": 0.05}
    torch.testing.assert_close(eta, expected, **close)
    torch.testing.assert_close(operator.apply(coef) + base, expected, **close)
    expected = torch.einsum("nij,bkn->bkij", centred, expected * scales)
    torch.testing.assert_close(gradient, expected, **close)
    torch.testing.assert_close(operator.adjoint(residual), expected, **close)


class Doubled(Squared):
    def gradient(self, y, eta):
        return 2 * (eta - y)


@pytest.mark.parametrize("loss", [Squared(), Logistic(), Poisson(), Softmax(), Huber(1), Doubled()])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_sweep_follows_the_loss_at_any_size_and_row_spacing(blocks, threads, loss, dtype):
    rng = np.random.default_rng(0)
    for _ in range(12):
        n, m, q, gap, n_fits, n_outputs = rng.integers(1, [70, 9, 9, 3, 5, 4])
        table = torch.full((n, m * q + gap - 1), torch.nan, dtype=dtype)
        X = table[:, : m * q].normal_().view(n, m, q)
        operator = Design(X, dtype, X.device)
        operator.prepare(torch.ones(n, dtype=torch.float64), centre=False)
        coef = torch.randn(n_fits, n_outputs, m, q, dtype=dtype) / 9
        base = torch.randn(n_fits, n_outputs, n, dtype=dtype)
        y, weights = torch.rand_like(base).double(), torch.rand(n_fits, 1, n).double()

        eta = base + torch.einsum("nij,bkij->bkn", X, coef)
        residual = (weights * loss.gradient(y, eta)).to(dtype)
        torch.testing.assert_close(
            operator.sweep(coef, base, Residual(loss, y, weights)),
            (eta, residual, torch.einsum("nij,bkn->bkij", X, residual)),
            rtol=1e3 * torch.finfo(dtype).eps,
            atol=1e3 * torch.finfo(dtype).eps,
        )


@pytest.mark.parametrize("centre", [True, False])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_entry_is_located(blocks, products, centre, value):
    X = np.ones((101, 6, 5), np.float32)
    X[77, 4, 3] = value
    with pytest.raises(ValueError, match=rf"X\[77, 4, 3\] is {value}"):
        prepared(X, centre=centre).apply(torch.zeros(6, 5))


def test_float32_samples_are_read_in_place():
    X = np.zeros((10, 6, 5), np.float32)
    operator = prepared(X, centre=False)
    X[3] = 1
    assert operator.apply(torch.ones(6, 5))[3] == 30


@pytest.mark.parametrize("shape", [(20, 12), (400, 3), (3, 400)])
def test_correlation_is_found_only_where_it_is(shape):
    white, correlated = (
        prepared(make_low_rank(300, shape, rank=1, correlation=rho, random_state=0).X).covariance
        for rho in (0, 0.8)
    )
    assert white.is_white
    assert white.variance == pytest.approx(1, rel=0.1)
    for spectrum in correlated.rows, correlated.columns:
        lags = abs(np.subtract.outer(*[np.arange(spectrum.size)] * 2))
        largest = np.linalg.eigvalsh(0.8**lags)[-1]
        assert 0.7 * largest < spectrum.eigenvalues()[0] < 2 * largest
