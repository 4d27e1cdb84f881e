"""Transforms, compilers and exporters agree with eager execution."""

import onnxruntime
import pytest
import torch
from torch.func import functional_call, grad, vmap
from torch.testing import assert_close

from torch_lowrank import LowRankBilinearLayer
from torch_lowrank.optim import RiemannianLineSearch, clip_grad_norm_

BATCH = {"x": {0: torch.export.Dim.DYNAMIC}, "z": {0: torch.export.Dim.DYNAMIC}}


@pytest.fixture
def layer():
    layer = LowRankBilinearLayer((8, 6), 3, rank=2, n_covariates=2)
    torch.nn.init.normal_(layer.bias)
    return layer.eval()


def inputs(batch, device="cpu"):
    return torch.randn(batch, 8, 6, device=device), torch.randn(batch, 2, device=device)


@pytest.mark.parametrize(("shape", "outputs"), [((8, 6), 3), ((96, 40), 30)])
def test_gradients_for_each_sample(shape, outputs, device):
    layer = LowRankBilinearLayer(shape, outputs, rank=2, device=device)
    x, parameters = torch.randn(4, *shape, device=device), dict(layer.named_parameters())
    assert_close(vmap(layer)(x), layer(x))
    each = vmap(grad(lambda p, one: functional_call(layer, p, one).square().sum()), (None, 0))
    layer(x[2]).square().sum().backward()
    assert_close(each(parameters, x)["factors"][2], layer.factors.grad, atol=1e-4, rtol=1e-4)


def test_compile_as_one_graph(layer, device):
    layer.to(device)
    compiled, (x, z) = torch.compile(layer, fullgraph=True), inputs(5, device)
    outputs = compiled(x, z), layer(x, z)
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(eta.square().sum(), layer.parameters()) for eta in outputs))


@pytest.mark.filterwarnings("ignore:.*global hooks")
def test_a_compiled_model_trains_like_an_eager_one(problem, make_optimizer):
    eager, layer = (LowRankBilinearLayer.from_dense(problem.x[0], rank=2) for _ in range(2))
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for model in eager, compiled:
        problem.train(model, make_optimizer(model.parameters()), 3)
    assert_close(layer.coef(), eager.coef())


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_training_step_equals_an_eager_one(problem, make_optimizer):
    def train(wrap):
        layer = LowRankBilinearLayer.from_dense(problem.x[0], rank=2)
        optimizer = make_optimizer(layer.parameters())

        def step():
            optimizer.step(problem.closure(layer))
            return clip_grad_norm_(layer.parameters(), 1.0)

        step = wrap(step)
        return [step() for _ in range(12)], layer.factors

    assert_close(train(torch.compile(backend="eager")), train(lambda step: step))


@pytest.mark.filterwarnings("error")
def test_the_line_search_is_silent_on_a_compiled_module_that_it_is_given(problem):
    model = torch.compile(problem.layer(), fullgraph=True, backend="eager")
    assert problem.train(model, RiemannianLineSearch(model.parameters(), module=model), 30) < 1e-3


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("strict", [False, True])
def test_export_saves_and_serves_any_batch(layer, dense, strict, tmp_path):
    model = layer.to_dense() if dense else layer
    program = torch.export.export(model, inputs(5), dynamic_shapes=BATCH, strict=strict)
    torch.export.save(program, tmp_path / "layer.pt2")
    x, z = inputs(9)
    assert_close(torch.export.load(tmp_path / "layer.pt2").module()(x, z), layer(x, z))


@pytest.mark.parametrize("dense", [False, True])
def test_onnx_runtime_with_c_folded_to_a_constant(layer, dense):
    model = layer.to_dense() if dense else layer
    proto = torch.onnx.export(model, inputs(5), dynamic_shapes=BATCH, verbose=False).model_proto
    assert not {"Split", "Slice", "MatMul"} & {node.op_type for node in proto.graph.node}
    session = onnxruntime.InferenceSession(
        proto.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    x, z = inputs(9)
    (eta,) = session.run(None, {"x": x.numpy(), "z": z.numpy()})
    assert_close(torch.from_numpy(eta), layer(x, z))
