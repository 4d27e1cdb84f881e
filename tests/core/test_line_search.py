import copy
import gc
import itertools
import math
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from torch_lowrank.optim import RiemannianLineSearch
from torch_lowrank.optim.rules import conjugate_coefficient, sufficient_decrease


@pytest.fixture(params=["steepest", "cg"])
def direction(request):
    return request.param


def counted(closure, calls):
    def evaluate():
        calls.append(closure())
        return calls[-1]

    return evaluate


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("scale", [1e-4, 1, 1e6])
def test_never_rises_returns_the_true_loss_and_rests_cheaply(direction, dtype, scale, make_problem):
    problem = make_problem(dtype=dtype)
    problem.y = scale * (problem.y + torch.randn_like(problem.y) / 10)
    layer = problem.layer()
    optimizer = RiemannianLineSearch(layer.parameters(), direction)
    for _ in range(80):
        before, calls = problem.loss(layer), []
        assert optimizer.step(counted(problem.closure(layer), calls)) == before
        assert optimizer.last_step.loss == problem.loss(layer).item() <= before
    assert optimizer.last_step.step_size == 0 and len(calls) <= 5
    assert (layer.coef() / scale - problem.C).norm() < 0.05


def test_steepest_follows_the_projected_gradient(make_problem):
    problem = make_problem(dtype=torch.float64)
    layer = problem.layer(bias=False)
    dense, expected = layer.to_dense(), copy.deepcopy(layer)
    problem.closure(dense)()
    G, (U, _, V) = dense.weight.grad.view(1, 8, 6), layer.svd()
    projected = U @ U.mT @ G + G @ V @ V.mT - U @ U.mT @ G @ V @ V.mT
    optimizer = RiemannianLineSearch(layer.parameters())
    problem.train(layer, optimizer, 1)
    assert optimizer.last_step.grad_norm == pytest.approx(projected.norm().item())
    # Projector splitting, written densely.
    Y = expected.coef() - optimizer.last_step.step_size * projected
    basis = torch.linalg.qr(Y @ V).Q
    assert_close(layer.coef(), basis @ basis.mT @ Y, atol=1e-6, rtol=0)


def test_cg_beats_steepest_on_correlated_data(make_problem):
    problem = make_problem(dtype=torch.float64)
    problem.x = problem.x.cumsum(1).cumsum(2)
    problem.y = (problem.x * problem.C).sum((1, 2))[:, None]
    layer = problem.layer(rank=6)
    steepest, cg = (
        problem.train(
            twin := copy.deepcopy(layer), RiemannianLineSearch(twin.parameters(), name), 200
        )
        for name in ("steepest", "cg")
    )
    assert cg < steepest / 10


def test_forward_only_trials_take_the_same_steps(direction, problem):
    layer = problem.layer()
    twin, calls = copy.deepcopy(layer), []
    problem.train(layer, RiemannianLineSearch(layer.parameters(), direction), 5)
    optimizer = RiemannianLineSearch(twin.parameters(), direction, forward_only=True)
    for _ in range(5):
        optimizer.step(counted(problem.closure(twin), calls))
    assert sum(loss.requires_grad for loss in calls) == 5
    assert_close(twin.coef(), layer.coef())


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("bad_trials", [2, 1000])
def test_survives_trials_that_are_not_finite(bad, bad_trials, direction, problem):
    layer = problem.layer()
    closure, count, before = problem.closure(layer), itertools.count(), problem.loss(layer)
    optimizer = RiemannianLineSearch(layer.parameters(), direction)
    optimizer.step(lambda: closure() + (bad if 0 < next(count) <= bad_trials else 0))
    assert problem.loss(layer) < before if bad_trials == 2 else problem.loss(layer) == before
    assert next(count) <= 21
    assert problem.train(layer, optimizer, 40) < 1e-4


@pytest.mark.parametrize("failing_call", [0, 1, 2])
def test_restores_the_parameters_if_the_closure_raises(failing_call, problem):
    problem.y *= 1e4  # so that the first trial, which succeeds, is not the last
    layer = problem.layer(rank=6)
    closure, count = problem.closure(layer), itertools.count()
    before = copy.deepcopy(layer.state_dict())

    def interrupted():
        if next(count) == failing_call:
            raise KeyboardInterrupt
        return closure()

    with pytest.raises(KeyboardInterrupt):
        RiemannianLineSearch(layer.parameters()).step(interrupted)
    assert_close(layer.state_dict(), before, atol=0, rtol=0)


def test_a_new_minibatch_gets_its_own_gradient(direction, make_problem):
    first, second = make_problem(dtype=torch.float64), make_problem(dtype=torch.float64)
    layer = first.layer(rank=6, bias=False)  # flat, so the step is a multiple of the gradient
    optimizer = RiemannianLineSearch(layer.parameters(), direction)
    first.train(layer, optimizer, 2)
    dense = layer.to_dense()
    second.closure(dense)()
    second.train(layer, optimizer, 1)
    expected = dense.weight - optimizer.last_step.step_size * dense.weight.grad
    assert_close(layer.coef().flatten(1), expected, atol=1e-4, rtol=0)


def test_holds_no_graph(direction, problem):
    layer = problem.layer()
    optimizer, calls = RiemannianLineSearch(layer.parameters(), direction), []
    loss = optimizer.step(counted(problem.closure(layer), calls))
    references = [weakref.ref(calls.pop()) for _ in range(len(calls))]
    gc.collect()
    assert loss.grad_fn is None and not any(reference() is not None for reference in references)
    values = [value for state in optimizer.state.values() for value in state.values()]
    assert not any(getattr(value, "requires_grad", False) for value in values)


@pytest.mark.parametrize("given", [True, False])
def test_buffers_and_dropout_advance_once_a_step(given, direction, problem):
    parts = nn.BatchNorm1d(8), nn.Dropout(0.5), problem.layer()
    model, masks = nn.Sequential(*parts).to(problem.x.device), []
    model[1].register_forward_hook(lambda _, __, output: masks.append(output == 0))
    optimizer = RiemannianLineSearch(model.parameters(), direction, model if given else None)
    for seed in range(3):
        once = copy.deepcopy(model)
        torch.manual_seed(seed)
        once(problem.x)
        next_draw = torch.rand(3, device=problem.x.device)
        torch.manual_seed(seed)
        masks.clear()
        optimizer.step(problem.closure(model))
        assert len(masks) > 1 and all(torch.equal(mask, masks[0]) for mask in masks)
        assert torch.equal(torch.rand(3, device=problem.x.device), next_draw)
        assert_close(dict(model.named_buffers()), dict(once.named_buffers()), atol=0, rtol=0)


def test_mistakes_are_named(problem):
    layer = problem.layer()
    with pytest.raises(ValueError, match="'newton'"):
        RiemannianLineSearch(layer.parameters(), "newton")
    with pytest.raises(ValueError, match="direction holds for the whole search"):
        RiemannianLineSearch([{"params": layer.parameters(), "direction": "cg"}])
    optimizer = RiemannianLineSearch(layer.parameters())
    with pytest.raises(ValueError, match="must return the loss"):
        optimizer.step(lambda: problem.loss(layer).backward())
    with pytest.raises(ValueError, match="must call backward"):
        optimizer.step(lambda: problem.loss(layer))
    problem.x[0, 0, 0] = math.nan
    with pytest.raises(FloatingPointError, match="loss of nan"):
        optimizer.step(problem.closure(layer))


def test_rules_on_floats_and_tensors():
    trials, passes = [0.5, 0.99999, 2, math.nan, -math.inf], [True, False, False, False, False]
    assert [sufficient_decrease(1.0, trial, 1.0, -1.0) for trial in trials] == passes
    assert sufficient_decrease(1.0, torch.tensor(trials), 1.0, -1.0).tolist() == passes
    assert conjugate_coefficient(2.0, torch.tensor([1.0, 3.0]), 4.0).tolist() == [0.25, 0]
    assert conjugate_coefficient(2.0, 3.0, 4.0) == 0
