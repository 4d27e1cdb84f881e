import numpy as np
import pytest
import torch
from scipy import special

from torch_lowrank import LowRankBilinearLayer, losses, penalties

LOSSES = [
    losses.Squared(),
    losses.Huber(0.7),
    losses.Poisson(),
    losses.Logistic(),
    losses.Softmax(),
]
PENALTIES = [*penalties.PENALTIES.values(), penalties.L1() + 2 * penalties.TotalVariation()]


def one_hot_and_eta():
    y = torch.eye(3, dtype=torch.float64)[torch.randint(3, (20,))].T
    return y, 2 * torch.randn(3, 20, dtype=torch.float64)


@pytest.mark.parametrize(
    ("loss", "formula"),
    list(
        zip(
            LOSSES,
            [
                lambda y, eta: (y - eta) ** 2 / 2,
                lambda y, eta: special.huber(0.7, y - eta),
                lambda y, eta: np.exp(eta) - y * eta,
                lambda y, eta: np.logaddexp(0, eta) - y * eta,
                lambda y, eta: y * (special.logsumexp(eta, 0) - eta),
            ],
            strict=True,
        )
    ),
)
def test_loss_values(loss, formula):
    y, eta = one_hot_and_eta()
    np.testing.assert_allclose(loss.value(y, eta), formula(y.numpy(), eta.numpy()), atol=1e-12)


@pytest.mark.parametrize("loss", LOSSES, ids=repr)
def test_loss_gradient_matches_autograd(loss):
    y, eta = one_hot_and_eta()
    torch.testing.assert_close(loss.gradient(y, eta), losses.Loss.gradient(loss, y, eta))


@pytest.mark.parametrize("loss", [LOSSES[0], *LOSSES[2:]], ids=repr)
def test_loss_curvature_is_the_diagonal_of_the_hessian(loss):
    y, eta = one_hot_and_eta()
    hessian = torch.autograd.functional.hessian(lambda eta: loss.value(y, eta).sum(), eta)
    torch.testing.assert_close(loss.curvature(y, eta).flatten(), hessian.view(60, 60).diagonal())


def test_poisson_floor_is_its_least_value():
    y, loss = torch.tensor([1.0, 4.0, 30.0]), losses.Poisson()
    torch.testing.assert_close(loss.floor(y), loss.value(y, y.log()))


def test_penalty_values():
    C = np.random.default_rng(0).normal(size=(5, 4))
    l1, tv = abs(C).sum(), abs(np.diff(C, axis=0)).sum() + abs(np.diff(C, axis=1)).sum()
    expected = [(C**2).sum() / 2, l1, tv, np.linalg.norm(C, "nuc"), l1 + 2 * tv]
    np.testing.assert_allclose([penalty(torch.tensor(C)) for penalty in PENALTIES], expected)


@pytest.mark.parametrize("norm", [penalties.L1(), penalties.TotalVariation()], ids=repr)
@pytest.mark.parametrize("shape", [(5, 4), (1, 6), (6, 1), (1, 1)])
def test_adjoint_matches_autograd(norm, shape):
    coef = torch.randn(2, 3, *shape)
    dual = torch.randn_like(norm.transform(coef))
    torch.testing.assert_close(norm.adjoint(dual, coef), penalties.Norm.adjoint(norm, dual, coef))


@pytest.mark.parametrize("penalty", PENALTIES, ids=repr)
def test_gradient_through_a_layer_is_finite_at_zero(penalty, device):
    layer = LowRankBilinearLayer.from_dense(torch.zeros(2, 5, 4, device=device), rank=2)
    value = penalty(layer.coef())
    value.backward()
    assert value == 0
    assert layer.factors.grad.isfinite().all()


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"weight of a penalty.*-1"):
        -1 * penalties.L1()
    with pytest.raises(ValueError, match=r"threshold.*0"):
        losses.Huber(0)
