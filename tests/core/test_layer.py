"""What the layer computes, at every shape, and how it is built from other layers and matrices."""

import pytest
import torch
from torch.func import functional_call
from torch.testing import assert_close

from torch_lowrank import LowRankBilinearLayer, penalties
from torch_lowrank.optim import RiemannianLineSearch


def reference(layer, x, z=None):
    U, S, V = layer.manifold.unpack_tensor(layer.factors)
    eta = torch.einsum("...ij,kij->...k", x, U @ S @ V.mT) + layer.bias
    return eta if z is None else eta + z @ layer.gamma.T


def full_layer(shape=(8, 6), outputs=3, rank=2, **options):
    layer = LowRankBilinearLayer(shape, outputs, rank=rank, n_covariates=2, **options)
    torch.nn.init.normal_(layer.bias)
    return layer


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("shape", "outputs", "rank", "batch"),
    [
        *[((8, 6), 3, 2, batch) for batch in [(), (0,), (5,), (2, 3), (2, 0, 3)]],
        ((8, 6), 1, 6, (5,)),
        ((8, 6), 2, 4, (5,)),
        ((8, 1), 2, 1, (5,)),
        ((1, 1), 1, 1, (5,)),
        # Sizes at which the CPU goes through the factors, and in blocks.
        ((96, 40), 30, 2, (2, 2)),
        ((40, 96), 30, 3, ()),
        ((96, 40), 30, 2, (0,)),
        ((64, 33), 3, 2, (2, 130)),
    ],
)
@pytest.mark.parametrize("as_head", [False, True])
@pytest.mark.usefixtures("two_threads")
def test_values_and_gradients_follow_the_formula(shape, outputs, rank, batch, as_head, device):
    options = {"device": device, "dtype": torch.float64}
    layer = full_layer(shape, outputs, rank, **options)
    x = torch.randn(*batch, *shape[::-1], requires_grad=as_head, **options).mT  # not contiguous
    z = torch.randn(*batch, 2, requires_grad=True, **options)
    eta, expected = layer(x, z), reference(layer, x, z)
    assert_close(eta, expected)
    assert eta.is_contiguous()
    assert_close(layer.to_dense()(x, z), expected)
    inputs, weights = [x] * as_head + [z, *layer.parameters()], torch.randn_like(eta)
    assert_close(*(torch.autograd.grad(output, inputs, weights) for output in (eta, expected)))


def test_channels_last_feature_maps(device):
    layer = LowRankBilinearLayer((8, 6), 3, rank=2, device=device)
    maps = torch.randn(4, 8, 2, 3, device=device)
    assert_close(
        layer(maps.to(memory_format=torch.channels_last).flatten(2)), layer(maps.flatten(2))
    )


def test_a_long_side_allocates_nothing_square(make_optimizer):
    with torch.profiler.profile(profile_memory=True) as profile:
        layer, x = LowRankBilinearLayer((30_000, 50), rank=3), torch.randn(2, 30_000, 50)

        def closure():
            loss = layer(x).square().mean()
            loss.backward()
            return loss

        make_optimizer(layer.parameters()).step(closure)
        LowRankBilinearLayer.from_dense(layer.with_rank(4).coef(), rank=2)
    assert x.nbytes <= max(event.cpu_memory_usage for event in profile.events()) <= 8 * x.nbytes


@pytest.mark.parametrize(("shape", "rank"), [((2, 2), 1), ((512, 49), 2), ((64, 64), 64)])
def test_outputs_start_at_order_one(shape, rank, device):
    layer = LowRankBilinearLayer(shape, 4, rank=rank, n_covariates=50, device=device)
    eta = layer(torch.randn(200, *shape, device=device), torch.randn(200, 50, device=device))
    assert 0.7 < eta.std() < 1.5


def test_every_seed_and_scale_is_on_the_manifold(on_manifold):
    for seed in range(100):
        torch.manual_seed(seed)
        layer = LowRankBilinearLayer((5, 4), 3, rank=1 + seed % 4)
        C = 10.0 ** (seed % 13 - 6) * layer.coef()
        scaled = LowRankBilinearLayer.from_dense(C, rank=layer.rank)
        assert on_manifold(layer) and on_manifold(scaled)
        assert (scaled.coef() - C).norm() < 1e-6 * C.norm()


def test_svd_is_right_off_the_manifold_too(device):
    layer = full_layer(device=device)
    torch.nn.init.normal_(layer.factors)
    U, values, V = layer.svd()
    assert_close(values, torch.linalg.svdvals(layer.coef())[:, :2])
    assert_close(U * values[:, None] @ V.mT, layer.coef())
    for basis in U, V:
        assert_close(basis.mT @ basis, torch.eye(2, device=device).expand(3, 2, 2))


def test_first_and_second_derivatives():
    layer = full_layer((4, 3), 2, dtype=torch.float64)
    names, parameters = zip(*layer.named_parameters(), strict=True)
    data = [
        torch.randn(size, dtype=torch.float64, requires_grad=True) for size in [(2, 4, 3), (2, 2)]
    ]

    def forward(x, z, *values):
        return functional_call(layer, dict(zip(names, values, strict=True)), (x, z))

    assert torch.autograd.gradcheck(forward, (*data, *parameters), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(forward, (*data, *parameters))
    assert torch.autograd.gradcheck(lambda _: layer.svd()[1], layer.factors)


@pytest.mark.parametrize("name", ["Ridge", "L1", "TotalVariation", "Nuclear"])
def test_penalties_train_from_zero_and_shrink(name, problem):
    penalty = getattr(penalties, name)()
    layer = LowRankBilinearLayer.from_dense(0 * problem.C, rank=3)
    penalty(layer.coef()).backward()
    assert layer.factors.grad.isfinite().all()

    def closure():
        loss = problem.loss(layer) + 0.02 * penalty(layer.coef())
        loss.backward()
        return loss

    optimizer = RiemannianLineSearch(layer.parameters())
    for _ in range(40):
        optimizer.step(closure)
    assert closure() < 0.02 * penalty(problem.C[None])  # the objective at the truth


@pytest.mark.parametrize(
    ("covariates", "x", "z", "message"),
    [
        (0, (5, 6, 8), None, r"\(8, 6\), got \(5, 6, 8\)"),
        (0, (48,), None, r"\(8, 6\), got \(48,\)"),
        (0, (5, 8, 6), (5, 2), r"no z for x of shape \(5, 8, 6\), got z of shape \(5, 2\)"),
        (2, (5, 8, 6), None, r"z of shape \(5, 2\) for x of shape \(5, 8, 6\), got no z"),
        (2, (5, 8, 6), (1, 2), r"z of shape \(5, 2\) .* got z of shape \(1, 2\)"),
    ],
)
def test_wrong_inputs_name_both_shapes(covariates, x, z, message):
    layer = LowRankBilinearLayer((8, 6), rank=2, n_covariates=covariates)
    for module in layer, layer.to_dense():
        with pytest.raises(ValueError, match=message):
            module(torch.zeros(x), z and torch.zeros(z))


@pytest.mark.parametrize(
    "options", [{"out_features": 0}, {"n_covariates": -1}, {"dtype": torch.int64}]
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        LowRankBilinearLayer((8, 6), rank=2, **options)


def test_from_dense_truncates_and_draws_no_random_numbers(device):
    C, gamma, bias = (torch.randn(size, device=device).double() for size in [(3, 8, 6), (3, 2), 3])
    state = torch.get_rng_state()
    layer = LowRankBilinearLayer.from_dense(C, rank=2, gamma=gamma, bias=bias)
    assert torch.equal(torch.get_rng_state(), state)
    U, values, Vt = torch.linalg.svd(C)
    assert_close(layer.coef(), U[..., :2] * values[:, None, :2] @ Vt[:, :2])
    assert torch.equal(layer.gamma, gamma) and torch.equal(layer.bias, bias)
    assert LowRankBilinearLayer.from_dense(C[0], rank=2, bias=False).bias is None


@pytest.mark.parametrize(
    ("C", "options", "message"),
    [
        (torch.zeros(6), {}, r"got \(6,\)"),
        (torch.full((4, 3), torch.nan), {}, "NaN"),
        (
            torch.zeros(2, 4, 3),
            {"bias": torch.zeros(1)},
            r"bias must have shape \(2,\), got \(1,\)",
        ),
        (torch.zeros(2, 4, 3), {"gamma": torch.zeros(5)}, r"gamma must have shape \(2, 5\)"),
    ],
)
def test_from_dense_names_bad_input(C, options, message):
    with pytest.raises(ValueError, match=message):
        LowRankBilinearLayer.from_dense(C, rank=1, **options)


def test_zero_start_trains_where_the_border_is_blank(problem, make_optimizer):
    problem.x[:, :2] = problem.x[:, :, :2] = 0
    problem.y = (problem.x * problem.C).sum((1, 2))[:, None]
    layer = LowRankBilinearLayer.from_dense(0 * problem.C, rank=2)
    assert problem.train(layer, make_optimizer(layer.parameters()), 120) < 1e-3


def test_growing_keeps_the_output_and_then_gains(problem, make_optimizer, on_manifold):
    layer = problem.layer(rank=1)
    assert problem.train(layer, RiemannianLineSearch(layer.parameters()), 30) > 0.2
    grown = layer.with_rank(3)
    assert grown.rank == 3 and on_manifold(grown)
    assert_close(grown(problem.x), layer(problem.x))
    assert problem.train(grown, make_optimizer(grown.parameters()), 120) < 1e-3


def test_truncating_keeps_the_largest_singular_values(device):
    layer = full_layer(rank=4, device=device).eval()
    layer.gamma.requires_grad_(False)
    smaller = layer.with_rank(2)
    assert_close(smaller.coef(), LowRankBilinearLayer.from_dense(layer.coef(), rank=2).coef())
    assert torch.equal(smaller.gamma, layer.gamma) and torch.equal(smaller.bias, layer.bias)
    assert not smaller.training and not smaller.gamma.requires_grad


def test_to_dense_is_an_independent_copy():
    layer = full_layer()
    dense, x, z = layer.to_dense(), torch.randn(5, 8, 6), torch.randn(5, 2)
    before = layer(x, z)
    assert_close(dense.coef(), layer.coef())
    for parameter in layer.parameters():
        torch.nn.init.zeros_(parameter)
    assert_close(dense(x, z), before)
    assert {type(p) for p in dense.parameters()} == {torch.nn.Parameter}
