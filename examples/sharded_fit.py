"""Fit the standalone model on data that is spread over processes, in shards of any size.

Run: torchrun --nproc-per-node 2 examples/sharded_fit.py
"""

import os

import torch

# Imported late, as DDP would, this module keeps the process group alive and can abort the exit.
import torch.distributed.nn
from torch import Tensor, distributed
from torch.nn.parallel import DistributedDataParallel

from torch_lowrank import LowRankBilinearLayer
from torch_lowrank.optim import RiemannianLineSearch

SHAPE = (24, 16)
TRUTH = torch.linspace(-1, 1, SHAPE[0])[:, None] + torch.linspace(0, 3, SHAPE[1]).sin()
ALPHA = 0.01


def load_shard(index: int) -> tuple[Tensor, Tensor]:
    """Simulate X and y. Read your own file here."""
    generator = torch.Generator().manual_seed(index + 1)
    X = torch.randn(200 + 300 * index, *SHAPE, generator=generator)
    y = (X * TRUTH).sum((1, 2)) + torch.randn(len(X), generator=generator)
    return X.double(), y.double()


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if on_gpus else "gloo")

    X, y = (tensor.to(device) for tensor in load_shard(distributed.get_rank()))
    total = torch.tensor(len(y), device=device)
    distributed.all_reduce(total)
    # DDP averages over processes. Dividing by the mean shard size makes that the mean over samples.
    mean_size = total.item() / distributed.get_world_size()

    torch.manual_seed(0)
    layer = LowRankBilinearLayer(SHAPE, rank=2, device=device, dtype=X.dtype)
    model = DistributedDataParallel(layer)
    optimizer = RiemannianLineSearch(model.parameters(), "cg", model, forward_only=True)

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = (model(X)[:, 0] - y).square().sum() / (2 * mean_size)
        loss = loss + ALPHA / 2 * layer.coef().square().sum()
        if loss.requires_grad:  # trials need no gradient and send only their loss
            loss.backward()
        return loss

    for _ in range(200):
        loss = optimizer.step(closure)
        if optimizer.last_step.grad_norm < 1e-6:  # the same number in every process
            break

    if distributed.get_rank() == 0:
        error = (layer.coef()[0].cpu() - TRUTH).norm() / TRUTH.norm()
        print(f"objective: {loss.item():.10f}")
        print(f"relative error of C: {error.item():.6f}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
