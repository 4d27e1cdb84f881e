"""Copies, checkpoints and conversions keep the outputs and the manifold."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

from torch_lowrank import LowRankBilinearLayer
from torch_lowrank.optim import RiemannianSGD


def through_torch_save(value, weights_only):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=weights_only)


def loaded(state, device, **options):
    layer = LowRankBilinearLayer((8, 6), rank=2, device=device)
    if device == "meta" and not options:
        layer.to_empty(device=state["factors"].device)
    layer.load_state_dict(state, **options)
    return layer


def through_safetensors(layer):
    state = safetensors.torch.load(safetensors.torch.save(layer.state_dict()))
    return loaded(state, layer.factors.device)


def reassigned(layer):
    twin = copy.deepcopy(layer)
    twin.factors = nn.Parameter(layer.factors.detach().clone())
    return twin


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda layer: pickle.loads(pickle.dumps(layer)),
    "torch.save": lambda layer: through_torch_save(layer, False),
    "weights_only": lambda layer: loaded(
        through_torch_save(layer.state_dict(), True), layer.factors.device
    ),
    "safetensors": through_safetensors,
    "to_empty": lambda layer: loaded(layer.state_dict(), "meta"),
    "assign": lambda layer: loaded(copy.deepcopy(layer.state_dict()), "meta", assign=True),
    "convert": lambda layer: copy.deepcopy(layer).double().float(),
    "setattr": reassigned,
}


@pytest.fixture(params=[None, "swap", "overwrite"])
def conversion_flag(request):
    switch = getattr(torch.__future__, f"set_{request.param}_module_params_on_conversion", bool)
    switch(True)
    yield
    switch(False)


@pytest.mark.parametrize("route", COPIES)
def test_a_copy_predicts_the_same_and_trains_alone(route, conversion_flag, problem, on_manifold):
    layer = problem.layer()
    before = layer(problem.x).detach()
    twin = COPIES[route](layer)
    assert torch.equal(twin(problem.x), before)
    assert problem.train(twin, RiemannianSGD(twin.parameters(), 0.1), 3) < problem.loss(layer)
    assert on_manifold(twin)
    assert torch.equal(layer(problem.x), before)


def test_meta_device(conversion_flag, on_manifold):
    with torch.device("meta"):
        built = LowRankBilinearLayer((8, 6), 3, rank=2)
    for layer in built, LowRankBilinearLayer((8, 6), 3, rank=2).to("meta"):
        assert layer(torch.empty(5, 8, 6, device="meta")).shape == (5, 3)
        nn.Sequential(layer).to_empty(device="cpu")
        layer.reset_parameters()
        assert on_manifold(layer)


def test_a_new_process_imports_silently_and_reads_a_saved_layer(make_problem, tmp_path):
    problem = make_problem()
    layer = problem.layer()
    torch.save((layer, problem.x, layer(problem.x).detach()), tmp_path / "layer.pt")
    script = """
import sys, torch
layer, x, eta = torch.load("layer.pt", weights_only=False)
assert torch.allclose(layer(x), eta, atol=1e-6)
from torch_lowrank.optim import RiemannianSGD
layer(x).square().mean().backward()
RiemannianSGD(layer.parameters(), lr=0.1).step()
assert layer.factors.manifold.check_point_on_manifold(layer.factors)
assert not {"sklearn", "torchvision", "matplotlib"} & set(sys.modules)
"""
    command = [sys.executable, "-W", "error", "-c", script]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("dense", [False, True])
def test_a_transposed_checkpoint_is_refused_and_changes_nothing(dense, strict):
    layers = [LowRankBilinearLayer(shape, rank=2) for shape in [(16, 12), (12, 16)]]
    source, target = (nn.Sequential(layer.to_dense() if dense else layer) for layer in layers)
    before = target[0].coef().clone()
    with pytest.raises(RuntimeError, match=r"\(16, 12\).*\(12, 16\)"):
        target.load_state_dict(source.state_dict(), strict=strict)
    assert torch.equal(target[0].coef(), before)


def test_the_checkpoint_format_is_fixed():
    factors = torch.tensor([[[0.6], [0.8], [0.0], [5.0], [0.0], [1.0]]])  # U, then S, then V
    state = {"factors": factors, "gamma": torch.ones(1, 1), "bias": torch.ones(1)}
    layer = LowRankBilinearLayer((3, 2), rank=1, n_covariates=1)
    layer.load_state_dict(state | {"_extra_state": torch.empty(3, 2, 0)})
    assert_close(layer.coef(), torch.tensor([[[0.0, 3], [0, 4], [0, 0]]]))
