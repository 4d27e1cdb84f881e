"""The geometry, against the dense formulas and pymanopt."""

import numpy as np
import pytest
import torch
from pymanopt.manifolds import FixedRankEmbedded
from torch.testing import assert_close

from torch_lowrank import FixedRank

SIZES = [(9, 7, 2), (5, 11, 4), (6, 4, 4), (7, 1, 1), (3, 3, 3)]


def as_matrix(manifold, x, tangent):
    (U, _, V), (Up, M, Vp) = manifold.unpack_tensor(x), manifold.unpack_tensor(tangent)
    return U @ M @ V.mT + Up @ V.mT + U @ Vp.mT


def project(manifold, x, G):
    U, _, V = manifold.svd(x)
    return U @ U.mT @ G + G @ V @ V.mT - U @ U.mT @ G @ V @ V.mT


def gradient_of_inner(manifold, x, G):
    """The Riemannian gradient of ⟨C, G⟩."""
    x = x.clone().requires_grad_()
    return manifold.egrad2rgrad(x, torch.autograd.grad((manifold.dense(x) * G).sum(), x)[0])


def point_with(manifold, values, dtype=torch.float64):
    """A point with the given singular values and a core that is not diagonal."""
    U, _, V = manifold.unpack_tensor(manifold.random(dtype=torch.float64))
    left, right = torch.linalg.qr(torch.randn(2, len(values), len(values)).double()).Q
    S = left * torch.tensor(values, dtype=torch.float64) @ right
    return manifold.pack_point(U, S, V).to(dtype)


@pytest.fixture(params=SIZES, ids=str)
def case(request, device):
    """A manifold, a batch of points, two tangents and a dense matrix."""
    m, q, rank = request.param
    manifold = FixedRank((m, q), rank)
    values = np.linspace(3, 0.5, rank).tolist()
    x = (
        torch.stack([point_with(manifold, values) for _ in range(6)])
        .unflatten(0, (2, 3))
        .to(device)
    )
    u, v = (manifold.proju(x, torch.randn_like(x)) for _ in range(2))
    return manifold, x, u, v, torch.randn(2, 3, m, q, dtype=x.dtype, device=device)


def test_tangents_are_isometric_to_their_matrices(case):
    manifold, x, u, v, _ = case
    first, second = as_matrix(manifold, x, u), as_matrix(manifold, x, v)
    assert manifold.check_vector_on_tangent(x, u)
    assert not manifold.check_vector_on_tangent(x, u + x)
    assert_close(manifold.proju(x, u), u)
    assert_close(project(manifold, x, first), first)
    assert_close(manifold.inner(x, u, v), (first * second).sum((-2, -1)))


def test_gradient_is_the_projection_of_the_dense_gradient(case):
    manifold, x, _, _, G = case
    grad = as_matrix(manifold, x, gradient_of_inner(manifold, x, G))
    assert_close(grad, project(manifold, x, G), atol=1e-12, rtol=0)


def test_retraction_is_of_second_order(case):
    manifold, x, u, _, _ = case
    C, Z = manifold.dense(x), as_matrix(manifold, x, u)

    def distance_to_truncated_svd(t):
        U, values, Vt = torch.linalg.svd(C + t * Z, full_matrices=False)
        values[..., manifold.rank :] = 0
        return (manifold.dense(manifold.retr(x, t * u)) - U * values[..., None, :] @ Vt).norm()

    assert_close(manifold.retr(x, 0 * u), x, atol=1e-13, rtol=0)
    # Tenfold shorter steps: a third-order error falls a thousandfold.
    assert distance_to_truncated_svd(1e-3) < distance_to_truncated_svd(1e-2) / 700 + 1e-12


@pytest.mark.parametrize("length", [1e-2, 1, 10])
def test_retraction_is_projector_splitting(case, length):
    manifold, x, u, _, _ = case
    Y = manifold.dense(x) + as_matrix(manifold, x, length * u)
    U1 = torch.linalg.qr(Y @ manifold.unpack_tensor(x)[2]).Q
    error = manifold.dense(manifold.retr(x, length * u)) - U1 @ U1.mT @ Y
    assert error.norm() < 1e-4 * length * u.norm()  # damping accounts for the rest


def test_transport_is_the_projection_at_the_new_point(case):
    manifold, x, u, v, _ = case
    y, carried = manifold.retr_transp(x, u, v)
    assert manifold.check_point_on_manifold(y, atol=1e-10)
    assert manifold.check_vector_on_tangent(y, carried)
    assert_close(as_matrix(manifold, y, carried), project(manifold, y, as_matrix(manifold, x, v)))
    assert_close(manifold.transp(x, manifold.retr(x, u), v), carried)


def test_everything_holds_off_the_manifold(case):
    manifold, x, _, _, G = case
    x = 3 * x + 0.3 * torch.randn_like(x)
    assert not manifold.check_point_on_manifold(x)
    for back in manifold.projx(x), manifold.retr(x, 0 * x):
        assert manifold.check_point_on_manifold(back)
        assert_close(manifold.dense(back), manifold.dense(x))
    grad = gradient_of_inner(manifold, x, G)
    assert_close(as_matrix(manifold, x, grad), project(manifold, x, G))
    velocity = (manifold.dense(manifold.retr(x, 1e-6 * grad)) - manifold.dense(x)) / 1e-6
    assert_close(velocity, project(manifold, x, G), atol=1e-4, rtol=0)


def test_projx_keeps_the_basis(case):
    manifold, x, *_ = case
    assert_close(manifold.projx(x), x)


def test_points_broadcast_against_tangents(case):
    manifold, x, *_ = case
    u = manifold.proju(x[0, 0], torch.randn_like(x))
    assert_close(manifold.retr(x[0, 0], u)[1, 2], manifold.retr(x[0, 0], u[1, 2]))


def test_agrees_with_pymanopt():
    manifold, theirs = FixedRank((9, 7), 3), FixedRankEmbedded(9, 7, 3)
    x, G = point_with(manifold, [4, 2, 1]), torch.randn(9, 7, dtype=torch.float64)

    def convert(point):
        U, values, V = manifold.svd(point)
        return U.numpy(), values.numpy(), V.T.numpy()

    def embed(point, tangent):
        U, S, V = theirs.embedding(convert(point), tangent)
        return torch.from_numpy(U @ S @ V.T)

    grad, their_grad = gradient_of_inner(manifold, x, G), theirs.projection(convert(x), G.numpy())
    assert_close(as_matrix(manifold, x, grad), embed(x, their_grad))
    assert manifold.norm(x, grad).item() == pytest.approx(theirs.norm(convert(x), their_grad))
    assert manifold.dimension == theirs.dim

    y, carried = manifold.retr_transp(x, 1e-3 * grad, grad)
    U, values, Vt = theirs.retraction(convert(x), 1e-3 * their_grad)
    assert_close(manifold.dense(y), torch.from_numpy(U * values @ Vt), atol=1e-7, rtol=0)
    their_carried = theirs.transport(convert(x), convert(y), their_grad)
    assert_close(as_matrix(manifold, y, carried), embed(y, their_carried))


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
@pytest.mark.parametrize(
    ("values", "dtype"),
    [([1, 1, 1], torch.float32), ([1, 0.1, 1e-3], torch.float32), ([1, 1e-3, 1e-5], torch.float64)],
)
def test_gradient_is_right_at_tied_and_tiny_singular_values(values, dtype, scale):
    manifold = FixedRank((9, 7), 3)
    x, G = point_with(manifold, [scale * s for s in values], dtype), torch.randn(9, 7, dtype=dtype)
    grad = as_matrix(manifold, x, gradient_of_inner(manifold, x, G))
    assert_close(
        grad, project(manifold, x, G), atol=1e-3 if dtype == torch.float32 else 1e-7, rtol=0
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("values", [[1, 1, 0], [1, 1e-9, 1e-20], [1e-30, 0, 0], [0, 0, 0]])
def test_singular_cores_give_bounded_steps(values, dtype):
    manifold = FixedRank((9, 7), 3)
    for length in np.logspace(-12, 6, 19):
        x, G = point_with(manifold, values, dtype), torch.randn(9, 7, dtype=dtype)
        grad = gradient_of_inner(manifold, x, G)
        U, _, V = manifold.unpack_tensor(x)
        assert_close(manifold.unpack_tensor(grad)[1], U.T @ G @ V, atol=1e-5, rtol=0)
        assert manifold.norm(x, grad) <= 1.01 * G.norm()

        u = manifold.proju(x, length * torch.randn_like(x))
        y = manifold.retr(x, u)
        assert manifold.check_point_on_manifold(y)
        assert (manifold.dense(y) - manifold.dense(x)).norm() <= 2 * manifold.norm(x, u) + 1e-6


def test_results_can_be_edited_and_differentiated_through(case):
    manifold, x, u, *_ = case
    y = manifold.retr(x, u).mul_(1).requires_grad_()
    y.square().sum().backward()
    assert_close(y.grad, 2 * y.detach())


@pytest.mark.parametrize(
    ("shape", "rank", "message"),
    [
        ((4, 3), 0, "rank must be an integer of at least 1, got 0"),
        ((4, 3), 1.5, "rank must be an integer"),
        ((4, 3), 4, r"at most 3 for matrices of shape \(4, 3\), got 4"),
        ((4, 0), 1, "each side of shape"),
        (4, 1, r"a pair \(m, q\)"),
    ],
)
def test_bad_sizes_are_named(shape, rank, message):
    with pytest.raises(ValueError, match=message):
        FixedRank(shape, rank)
