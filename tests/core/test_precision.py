"""Autocast, half precision and CUDA's own modes."""

import copy
from functools import partial

import geoopt
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from torch_lowrank import LowRankBilinearLayer
from torch_lowrank.optim import RiemannianAdamW, RiemannianSGD, clip_grad_norm_

HALVES = [torch.bfloat16, torch.float16]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.fixture(params=["sgd", "adamw"])
def first_order(request):
    if request.param == "sgd":
        return partial(RiemannianSGD, lr=0.05, momentum=0.8, nesterov=True, weight_decay=1e-3)
    return partial(RiemannianAdamW, lr=0.03, amsgrad=True)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("fused", [None, True])
def test_autocast_with_a_scaler(problem, first_order, dtype, fused, on_manifold):
    layer, device = problem.layer(), problem.x.device.type
    optimizer = first_order(layer.parameters(), fused=fused)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**24)  # the first steps overflow float16
    for _ in range(120):
        optimizer.zero_grad()
        with torch.autocast(device, dtype):
            assert layer(problem.x).dtype == dtype and layer.coef().dtype == torch.float32
            loss = problem.loss(layer)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        clip_grad_norm_(layer.parameters(), 10.0)
        scaler.step(optimizer)
        scaler.update()
    assert problem.loss(layer) < 1e-3 and on_manifold(layer)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_whole_loop_inside_autocast(problem, make_optimizer, dtype, on_manifold):
    layer = problem.layer()
    problem.y += 1  # for the bias, whose cast autocast would keep from the first pass
    outputs = []
    layer.register_forward_hook(lambda _, __, eta: outputs.append(eta.dtype))
    with torch.autocast(problem.x.device.type, dtype):
        assert problem.train(layer, make_optimizer(layer.parameters()), 100) < 5e-3
    assert on_manifold(layer) and set(outputs) == {dtype}


def test_autocast_leaves_other_manifolds_exact(make_optimizer):
    stiefel, target = geoopt.Stiefel(), torch.randn(6, 3)
    point = geoopt.ManifoldParameter(stiefel.random(6, 3), manifold=stiefel)

    def closure():
        point.grad = None
        loss = (point - target).square().sum()
        loss.backward()
        return loss

    with torch.autocast("cpu", torch.bfloat16):
        make_optimizer([point]).step(closure)
    assert stiefel.check_point_on_manifold(point)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_half_precision_layer_predicts_and_steps(problem, make_optimizer, dtype):
    layer = problem.layer()
    half = copy.deepcopy(layer).to(dtype)
    close = partial(assert_close, atol=0.05, rtol=0, check_dtype=False)
    for model in half, half.to_dense(), half.with_rank(3):
        close(model(problem.x.to(dtype)), layer(problem.x))
    close(half.svd()[1], layer.svd()[1])
    problem.x = problem.x.to(dtype)
    fresh = problem.layer()
    assert problem.loss(fresh) > 2 * problem.train(fresh, make_optimizer(fresh.parameters()), 20)


def full_step(model, optimizer, x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


def small_model(device, outputs=3):
    return nn.Sequential(nn.Linear(6, 6), LowRankBilinearLayer((8, 6), outputs, rank=2)).to(device)


def test_a_step_reads_no_value(first_order):
    """Meta tensors have no values, so `item`, a branch on a tensor or a copy to the host raises."""
    names = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            names.add(function.overloadpacket.__name__)
            return function(*args, **(kwargs or {}))

    model = small_model("meta")
    optimizer = first_order(model.parameters())
    with Recorder():
        for _ in range(2):
            full_step(model, optimizer, torch.empty(5, 8, 6, device="meta"))
    # The other factorisations check their result on the host.
    allowed = {"linalg_cholesky_ex", "linalg_solve_triangular", "linalg_vector_norm"}
    assert {name for name in names if "linalg" in name} == allowed


@needs_cuda
@pytest.mark.parametrize("outputs", [1, 100])
def test_cuda_step_needs_no_synchronisation_and_replays_from_a_graph(first_order, outputs):
    model, x = small_model("cuda", outputs), torch.randn(5, 8, 6, device="cuda")
    eager = copy.deepcopy(model)
    options = {"capturable": True} if first_order.func is RiemannianAdamW else {}
    optimizer, eager_optimizer = (first_order(m.parameters(), **options) for m in (model, eager))

    full_step(eager, eager_optimizer, x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(7):
            full_step(eager, eager_optimizer, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            full_step(model, optimizer, x)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        full_step(model, optimizer, x)
    for _ in range(5):
        graph.replay()
    assert_close(model(x), eager(x), atol=1e-4, rtol=1e-4)


@needs_cuda
def test_tf32_keeps_the_bases_orthonormal(make_problem, first_order, on_manifold, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    problem = make_problem(device="cuda")
    layer = problem.layer()
    assert problem.train(layer, first_order(layer.parameters()), 150) < 1e-3
    assert on_manifold(layer)
