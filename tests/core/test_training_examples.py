import runpy
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"


def figures(output):
    return [float(line.split(": ")[1]) for line in output.splitlines() if line[:1].isalpha()]


@pytest.mark.parametrize(("name", "bound"), [("minibatch.py", 0.05), ("cnn_head.py", 0.05)])
def test_the_example_learns(name, bound, capsys):
    runpy.run_path(EXAMPLES / name, run_name="__main__")
    (error,) = figures(capsys.readouterr().out)
    assert error < bound


def test_unequal_shards_give_the_one_process_fit(torchrun):
    example = runpy.run_path(EXAMPLES / "sharded_fit.py")
    shards = [example["load_shard"](index) for index in range(2)]
    assert len(shards[0][1]) != len(shards[1][1])
    X, y = map(torch.cat, zip(*shards, strict=True))
    U, V = (torch.randn(side, 2, dtype=X.dtype, requires_grad=True) for side in X.shape[1:])
    optimizer = torch.optim.LBFGS(
        [U, V], max_iter=300, tolerance_change=1e-14, line_search_fn="strong_wolfe"
    )

    def closure():
        optimizer.zero_grad()
        residual = (X * (U @ V.T)).sum((1, 2)) - y  # the bias takes its mean
        loss = (residual.var(correction=0) + example["ALPHA"] * (U @ V.T).square().sum()) / 2
        loss.backward()
        return loss

    optimizer.step(closure)
    objective, error = figures(torchrun(EXAMPLES / "sharded_fit.py"))
    assert objective == pytest.approx(closure().item(), abs=1e-8)
    truth = example["TRUTH"]
    assert error == pytest.approx(((U @ V.T - truth).norm() / truth.norm()).item(), abs=1e-5)
