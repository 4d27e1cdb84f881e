"""What all three optimizers promise, and the arithmetic of SGD and AdamW."""

import copy
import io
from functools import partial

import geoopt
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

from torch_lowrank import FixedRank, LowRankBilinearLayer
from torch_lowrank.optim import RiemannianAdamW, RiemannianSGD, clip_grad_norm_
from torch_lowrank.optim._step import Step

PAIRS = {"sgd": (RiemannianSGD, torch.optim.SGD), "adamw": (RiemannianAdamW, torch.optim.AdamW)}
OPTIONS = [
    ("sgd", {}),
    ("sgd", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1, "foreach": True}),
    ("sgd", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "maximize": True, "weight_decay": 0.1}),
    ("sgd", {"lr": 0.1, "momentum": 0.9, "fused": True}),
    ("adamw", {}),
    ("adamw", {"lr": 0.1, "betas": (0.5, 0.6), "amsgrad": True, "eps": 0.1, "foreach": True}),
    ("adamw", {"lr": torch.tensor(0.1), "maximize": True, "weight_decay": 0.3, "fused": True}),
]


@pytest.mark.parametrize(("name", "options"), OPTIONS)
def test_match_torch_step_for_step(name, options, device):
    """Exactly on ordinary parameters, and to rounding on the flat manifold."""
    start = torch.randn(4, 3, device=device)
    plain, theirs = nn.Parameter(start.clone()), nn.Parameter(start.clone())
    flat = geoopt.ManifoldParameter(start.clone(), manifold=geoopt.Euclidean())
    ours, reference = PAIRS[name]
    optimizers = ours([plain, flat], **options), reference([theirs], **options)
    for _ in range(10):
        grad = torch.randn_like(start)
        plain.grad, flat.grad, theirs.grad = grad.clone(), grad.clone(), grad.clone()
        for optimizer in optimizers:
            optimizer.step()
        assert torch.equal(plain, theirs) and torch.equal(flat.grad, grad)
        assert_close(flat, theirs)


@pytest.mark.parametrize("options", [options for name, options in OPTIONS if name == "sgd"])
@pytest.mark.parametrize("scale", [1e-3, 100])
def test_sgd_at_full_rank_is_sgd_on_the_dense_matrix(options, scale, make_problem):
    problem = make_problem(dtype=torch.float64)
    layer = LowRankBilinearLayer.from_dense(scale * problem.x[0], rank=6)
    dense = layer.to_dense()
    problem.train(layer, RiemannianSGD(layer.parameters(), **options), 5)
    problem.train(dense, torch.optim.SGD(dense.parameters(), **options), 5)
    assert (layer.coef() - dense.coef()).norm() < 1e-6 * dense.coef().norm()


@pytest.mark.parametrize("optimizer_class", [RiemannianSGD, RiemannianAdamW])
def test_weight_decay_shrinks_c_once(optimizer_class, problem):
    layer = problem.layer()
    before = layer.coef()
    layer.factors.grad = torch.zeros_like(layer.factors)
    optimizer_class(layer.parameters(), lr=0.1, weight_decay=0.5).step()
    assert_close(layer.coef(), 0.95 * before)


@pytest.mark.parametrize(("name", "options"), OPTIONS)
@pytest.mark.parametrize("batch", [(), (3,), (2, 3)])
def test_fixed_rank_steps_as_through_its_public_methods(name, options, batch, device, monkeypatch):
    manifold = FixedRank((7, 5), 2)
    start = manifold.random(*batch, 14, 2, dtype=torch.float64, device=device)
    grads = torch.randn(5, *start.shape, dtype=start.dtype, device=device)

    def train():
        point = geoopt.ManifoldParameter(start.clone(), manifold=manifold)
        optimizer = PAIRS[name][0]([point], **options)
        for grad in grads:
            point.grad = grad.clone()
            optimizer.step()
        return point, optimizer.state[point]

    fast = train()
    monkeypatch.setattr("torch_lowrank.optim._first_order.FixedRankStep", Step)
    assert_close(fast, train())


def test_autograd_sees_a_step_and_the_state_stays_editable(problem, make_optimizer):
    layer = problem.layer()
    optimizer, stale = make_optimizer(layer.parameters()), layer.coef().sum()
    problem.train(layer, optimizer, 1)
    with pytest.raises(RuntimeError, match=r"modified.*inplace"):
        stale.backward()
    tensors = filter(torch.is_tensor, optimizer.state[layer.factors].values())
    assert not any(tensor.is_inference() for tensor in tensors)


def test_adamw_first_moves_each_free_parameter_by_the_rate(problem):
    layer = problem.layer()
    before = layer.coef()
    problem.train(layer, RiemannianAdamW(layer.parameters(), lr=1e-3, weight_decay=0), 1)
    assert (layer.coef() - before).norm().item() == pytest.approx(1e-3 * 24**0.5, rel=1e-2)


@pytest.mark.parametrize("rank", [3, 5])
def test_recover_an_ill_conditioned_matrix(rank, make_optimizer, make_problem, device, on_manifold):
    problem = make_problem([3, 0.3, 0.03], device=device)
    layer = problem.layer(rank)
    problem.train(layer, make_optimizer(layer.parameters()), 200)
    assert (layer.coef() - problem.C).norm() < 0.01 and on_manifold(layer)


@pytest.mark.parametrize("manifold", [geoopt.Sphere(), geoopt.Stiefel()], ids=str)
def test_other_manifolds(manifold, make_optimizer):
    shape = (5,) if isinstance(manifold, geoopt.Sphere) else (5, 1)
    point = geoopt.ManifoldParameter(manifold.random(*shape), manifold=manifold)
    target = torch.randn(shape)
    optimizer = make_optimizer([point])

    def closure():
        optimizer.zero_grad()
        loss = -(point * target).sum()
        loss.backward()
        return loss

    for _ in range(200):
        optimizer.step(closure)
    assert_close(point, target / target.norm(), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    "make",
    [
        partial(geoopt.optim.RiemannianSGD, lr=0.05, momentum=0.8, stabilize=10),
        partial(geoopt.optim.RiemannianAdam, lr=0.03, stabilize=10),
        geoopt.optim.RiemannianLineSearch,
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_geoopt_optimizers_train_the_layer(make, make_problem, on_manifold):
    problem = make_problem(dtype=torch.float64)
    layer = problem.layer()
    optimizer, closure = make(layer.parameters()), problem.closure(layer)
    for _ in range(100):
        optimizer.step(lambda: closure().item())
        if problem.loss(layer) < 1e-3:
            break
    assert problem.loss(layer) < 1e-3 and on_manifold(layer)


def test_torch_adamw_trains_the_layer_and_hands_it_back(problem, make_optimizer, on_manifold):
    problem.y *= 20
    layer = problem.layer()
    start = problem.loss(layer)
    loss = problem.train(layer, torch.optim.AdamW(layer.parameters(), lr=0.05), 300)
    assert loss < 1e-4 * start and not on_manifold(layer)
    problem.y += problem.x[:, 0, :1]  # moves the optimum by 1
    before = layer.coef()
    problem.train(layer, make_optimizer(layer.parameters()), 1)
    assert (layer.coef() - before).norm() < 0.05 * before.norm() and on_manifold(layer)


@pytest.mark.parametrize("entries", [slice(None), slice(0, 1)], ids=["all", "one column"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_zeroed_factors_stay_finite(entries, dtype, make_problem, make_optimizer):
    problem = make_problem(dtype=dtype)
    layer = problem.layer()
    nn.init.zeros_(layer.factors[:, :8, entries])
    start = problem.loss(layer)
    assert problem.train(layer, make_optimizer(layer.parameters()), 20) < start


def test_resuming_is_exact(problem, make_optimizer):
    layer, resumed = problem.layer(), problem.layer()
    optimizer, resumed_optimizer = (make_optimizer(m.parameters()) for m in (layer, resumed))
    problem.train(layer, optimizer, 4)
    file = io.BytesIO()
    torch.save([layer.state_dict(), optimizer.state_dict()], file)
    copied = copy.deepcopy((layer, optimizer))
    problem.train(layer, optimizer, 4)

    file.seek(0)
    weights, state = torch.load(file, weights_only=True)
    resumed.load_state_dict(weights)
    resumed_optimizer.load_state_dict(state)
    for model, its_optimizer in (resumed, resumed_optimizer), copied:
        problem.train(model, its_optimizer, 4)
        assert_close(model.state_dict(), layer.state_dict(), atol=0, rtol=0)


def test_groups_and_frozen_or_unused_parameters(problem, make_optimizer):
    layer, unused = problem.layer(), problem.layer()
    problem.y += 1
    layer.factors.requires_grad_(False)
    frozen, idle = layer.factors.clone(), unused.factors.clone()
    optimizer = make_optimizer([{"params": unused.parameters()}, {"params": [layer.factors]}])
    optimizer.add_param_group({"params": [layer.bias], "lr": 0.0})
    problem.train(layer, optimizer, 2)
    assert layer.bias == 0
    optimizer.param_groups[2]["lr"] = optimizer.defaults["lr"]
    problem.train(layer, optimizer, 2)
    assert torch.equal(layer.factors, frozen) and layer.bias > 0
    layer.factors.requires_grad_()
    assert problem.train(layer, optimizer, 120) < 1e-3
    assert torch.equal(unused.factors, idle)


def test_a_scheduler_sets_the_rate(problem, make_optimizer):
    layer = problem.layer()
    optimizer = make_optimizer(layer.parameters())
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(step == 0))
    start, first = problem.loss(layer), problem.train(layer, optimizer, 1)
    schedule.step()
    assert problem.train(layer, optimizer, 3) == pytest.approx(first, rel=1e-5) and first < start


@pytest.mark.parametrize("optimizer_class", [RiemannianSGD, RiemannianAdamW])
def test_accumulating_into_kept_gradients_under_one_cycle(optimizer_class, problem):
    whole = problem.layer()
    halves = copy.deepcopy(whole)
    for layer, parts in (whole, 1), (halves, 2):
        optimizer = optimizer_class(layer.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=10)
        for _ in range(10):
            optimizer.zero_grad(set_to_none=parts == 1)
            for x, y in zip(problem.x.chunk(parts), problem.y.chunk(parts), strict=True):
                ((layer(x) - y).square().mean() / parts).backward()
            optimizer.step()
            schedule.step()
    assert_close(halves.coef(), whole.coef())


def test_a_step_keeps_storage_and_calls_hooks_once(problem, make_optimizer):
    convolution = nn.Conv2d(8, 8, 3, padding=1).to(
        problem.x.device, memory_format=torch.channels_last
    )
    model = nn.Sequential(nn.Unflatten(2, (2, 3)), convolution, nn.Flatten(2), problem.layer())
    layout = [(p.data_ptr(), p.stride()) for p in model.parameters()]
    optimizer, calls = make_optimizer(model.parameters()), []
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    problem.train(model, optimizer, 3)
    assert [(p.data_ptr(), p.stride()) for p in model.parameters()] == layout and len(calls) == 3


def test_bases_stay_orthonormal_over_10000_steps():
    layer = LowRankBilinearLayer((8, 6), 2, rank=3, bias=False)
    optimizer = RiemannianSGD(layer.parameters(), lr=0.01, momentum=0.9)
    for grad in torch.randn(10_000, *layer.factors.shape):
        layer.factors.grad = grad
        optimizer.step()
    assert layer.manifold.check_point_on_manifold(layer.factors, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("rank", "share"), [(3, 0.05), (6, 0.35)])
def test_averaged_weights_give_the_average_matrix(rank, share):
    """The error is a small share of what averaging changes, even with the rank set too high."""
    truth = 2 * LowRankBilinearLayer((32, 24), rank=3).coef().detach()
    layer = LowRankBilinearLayer((32, 24), rank=rank)
    optimizer = RiemannianAdamW(layer.parameters(), lr=0.01)
    averages = [
        [AveragedModel(model, multi_avg_fn=rule) for model in (layer, layer.to_dense())]
        for rule in (None, get_ema_multi_avg_fn(0.99))
    ]
    for step in range(800):
        x = torch.randn(64, 32, 24)
        optimizer.zero_grad()
        (layer(x)[:, 0] - (x * truth).sum((1, 2)) - torch.randn(64) / 2).square().mean().backward()
        optimizer.step()
        for ours, dense in averages if step >= 200 else []:
            ours.update_parameters(layer)
            dense.update_parameters(layer.to_dense())
    for ours, dense in averages:
        C = dense.module.coef()
        assert (ours.module.coef() - C).norm() < share * (layer.coef() - C).norm()


@pytest.mark.parametrize("scale", [1e-3, 1, 100])
def test_clipping_bounds_the_change_of_c(scale, make_problem, device):
    problem = make_problem(dtype=torch.float64, device=device)
    layer = LowRankBilinearLayer.from_dense(scale * problem.x[0], rank=2)
    before = layer.coef()
    problem.closure(layer)()
    assert clip_grad_norm_(layer.parameters(), 1e-2) > 0.1
    assert clip_grad_norm_(layer.parameters(), 1.0).item() == pytest.approx(1e-2, rel=1e-4)
    RiemannianSGD(layer.parameters(), lr=1e-3).step()
    moved = torch.hypot((layer.coef() - before).norm(), layer.bias.norm())
    assert moved.item() == pytest.approx(1e-5, rel=1e-2)


def test_sparse_gradients_as_in_torch():
    ours = nn.Embedding(5, 3, sparse=True)
    theirs = copy.deepcopy(ours)
    for table, optimizer_class in (ours, RiemannianSGD), (theirs, torch.optim.SGD):
        table(torch.tensor([1, 3])).sum().backward()
        optimizer_class(table.parameters(), lr=0.1, momentum=0.9).step()
    assert torch.equal(ours.weight, theirs.weight)
    with pytest.raises(RuntimeError, match="sparse"):
        RiemannianAdamW(ours.parameters()).step()


def test_a_negative_rate_is_refused(make_optimizer):
    with pytest.raises(ValueError, match="-1"):
        make_optimizer([nn.Parameter(torch.zeros(1))], lr=-1)
