import os
import socket
import subprocess
import sys
from functools import partial

import pytest
import torch

from torch_lowrank import LowRankBilinearLayer
from torch_lowrank.optim import RiemannianAdamW, RiemannianLineSearch, RiemannianSGD

OPTIMIZERS = {
    "sgd": partial(RiemannianSGD, lr=0.05, momentum=0.8),
    "adamw": partial(RiemannianAdamW, lr=0.03),
    "steepest": RiemannianLineSearch,
    "cg": partial(RiemannianLineSearch, direction="cg"),
}


@pytest.fixture(params=OPTIMIZERS)
def make_optimizer(request):
    return OPTIMIZERS[request.param]


class Problem:
    """Least squares without noise, on 8 × 6 matrices with a known C."""

    def __init__(self, values=(2.0, 1.0), dtype=torch.float32, device="cpu"):
        U, V = (torch.linalg.qr(torch.randn(side, len(values), dtype=dtype)).Q for side in (8, 6))
        self.C = (U * torch.tensor(values, dtype=dtype) @ V.T).to(device)
        self.x = torch.randn(300, 8, 6, dtype=dtype).to(device)
        self.y = (self.x * self.C).sum((1, 2))[:, None]

    def layer(self, rank=2, **options):
        return LowRankBilinearLayer(
            (8, 6), rank=rank, dtype=self.x.dtype, device=self.x.device, **options
        )

    def loss(self, model):
        return (model(self.x) - self.y).square().mean() / 2

    def closure(self, model):
        def evaluate():
            model.zero_grad()
            loss = self.loss(model)
            if loss.requires_grad:
                loss.backward()
            return loss

        return evaluate

    def train(self, model, optimizer, steps):
        """Return the final loss."""
        for _ in range(steps):
            optimizer.step(self.closure(model))
        return self.loss(model).item()


@pytest.fixture
def make_problem():
    return Problem


@pytest.fixture
def problem(device):
    return Problem(device=device)


@pytest.fixture
def on_manifold():
    return lambda layer: layer.factors.manifold.check_point_on_manifold(layer.factors)


@pytest.fixture(scope="session")
def torchrun():
    """Run a script in two CPU processes on loopback, and return what it printed."""

    def run(script, *arguments):
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        result = subprocess.run(
            [sys.executable, "-m", "torch.distributed.run", *options, script, *arguments],
            env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""},
            capture_output=True,
            text=True,
            timeout=400,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run
