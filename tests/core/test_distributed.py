"""Two gloo processes against one. The processes run this file as a script."""

import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed.nn  # early, for the reason given in examples/sharded_fit.py
from torch import distributed, nn
from torch.testing import assert_close

from torch_lowrank import LowRankBilinearLayer
from torch_lowrank.optim import RiemannianAdamW, RiemannianLineSearch, RiemannianSGD

RECIPES = {
    "sgd": lambda model, _: RiemannianSGD(model.parameters(), lr=0.05, momentum=0.9),
    "adamw": lambda model, _: RiemannianAdamW(model.parameters(), lr=0.05),
    "given the wrapper": lambda model, _: RiemannianLineSearch(model.parameters(), module=model),
    "given the inner module": lambda _, inner: RiemannianLineSearch(
        inner.parameters(), "cg", inner
    ),
    "given no module": lambda model, _: RiemannianLineSearch(model.parameters(), "cg"),
    "forward only": lambda model, _: RiemannianLineSearch(model.parameters(), forward_only=True),
}


def train(recipe, rows, wrap):
    torch.manual_seed(0)
    x, y = torch.randn(60, 8, 6).double()[rows], torch.randn(60, 2).double()[rows]
    inner = nn.Sequential(nn.Linear(6, 6), LowRankBilinearLayer((8, 6), 2, rank=2)).double()
    model = wrap(inner)
    optimizer = RECIPES[recipe](model, inner)

    def closure():
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        if loss.requires_grad:
            loss.backward()
        return loss

    for _ in range(8):
        optimizer.step(closure)
    return inner.state_dict()


@pytest.fixture(scope="module")
def replicas(torchrun, tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas")
    torchrun(__file__, folder)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("recipe", RECIPES)
def test_replicas_stay_identical_and_equal_one_process(recipe, replicas):
    assert_close(replicas[0][recipe], replicas[1][recipe], atol=0, rtol=0)
    assert_close(replicas[0][recipe], train(recipe, slice(None), lambda module: module))


if __name__ == "__main__":
    distributed.init_process_group("gloo", timeout=timedelta(seconds=300))
    rank, wrap = distributed.get_rank(), nn.parallel.DistributedDataParallel
    results = {recipe: train(recipe, slice(rank, None, 2), wrap) for recipe in RECIPES}
    torch.save(results, Path(sys.argv[1]) / f"{rank}.pt")
    distributed.destroy_process_group()
