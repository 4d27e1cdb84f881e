"""The layer beside its peers: one training step, and inference through `to_dense()`."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import geoopt
import tltorch
import torch
from torch import Tensor, nn
from torch.nn.functional import linear, mse_loss

from torch_lowrank import LowRankBilinearLayer
from torch_lowrank.optim import RiemannianAdamW

# (batch, m, q, outputs, rank)
HEADS = [(64, 512, 49, 10, 2), (32, 2048, 49, 100, 2)]
STANDALONE = (64, 64, 64, 1, 3)
# These do less than the layer, so the question is what it costs beyond them.
BASELINES = {"plain U Vᵀ", "nn.Linear"}
ROUNDS = 15
SECONDS_PER_ROUND = 0.04

Sizes = tuple[int, int, int, int, int]
Job = Callable[[], object]


class PlainFactors(nn.Module):
    """C = U Vᵀ with no constraint."""

    def __init__(self, m: int, q: int, outputs: int, rank: int) -> None:
        super().__init__()
        self.U = nn.Parameter(torch.randn(outputs, m, rank) / m**0.5)
        self.V = nn.Parameter(torch.randn(outputs, q, rank) / q**0.5)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return linear(x.flatten(1), (self.U @ self.V.mT).flatten(1), self.bias)


class StiefelFactors(nn.Module):
    """C = U diag(σ) Vᵀ with U and V on geoopt's Stiefel manifold."""

    def __init__(self, m: int, q: int, outputs: int, rank: int, *, canonical: bool) -> None:
        super().__init__()
        stiefel = geoopt.Stiefel(canonical=canonical)
        self.U = geoopt.ManifoldParameter(stiefel.random(outputs, m, rank), manifold=stiefel)
        self.V = geoopt.ManifoldParameter(stiefel.random(outputs, q, rank), manifold=stiefel)
        self.values = nn.Parameter(torch.ones(outputs, 1, rank))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return linear(x.flatten(1), (self.U * self.values @ self.V.mT).flatten(1), self.bias)


def rows(device: torch.device, seed: int, scale: float) -> Iterator[dict[str, Any]]:
    """Median seconds for one call. `scale` multiplies m."""
    torch.manual_seed(seed)
    workloads = [
        (batch, max(rank, round(m * scale)), q, outputs, rank)
        for batch, m, q, outputs, rank in [*HEADS, STANDALONE]
    ]
    for sizes in workloads:
        yield _row(f"training step, (B, m, q, K, r) = {sizes}", _training(sizes, device), device)
    for sizes in workloads[: len(HEADS)]:
        jobs = _training(sizes, device, input_grad=True)
        yield _row(f"training step with a gradient for x, {sizes}", jobs, device)
    for _, m, q, outputs, rank in workloads:
        for batch in 1, 256:
            jobs = _inference((batch, m, q, outputs, rank), device)
            yield _row(f"inference, (B, m, q, K) = {(batch, m, q, outputs)}", jobs, device)


def _training(sizes: Sizes, device: torch.device, *, input_grad: bool = False) -> dict[str, Job]:
    """`input_grad` is the case of a head whose backbone trains too."""
    batch, m, q, outputs, rank = sizes
    x, y = torch.randn(batch, m, q, device=device), torch.randn(batch, outputs, device=device)
    x.requires_grad_(input_grad)

    def job(model: nn.Module, optimizer_class: Callable[..., torch.optim.Optimizer]) -> Job:
        optimizer = optimizer_class(model.to(device).parameters(), lr=1e-3)

        def step() -> None:
            x.grad = None
            optimizer.zero_grad()
            mse_loss(model(x), y).backward()
            optimizer.step()

        return step

    trl = tltorch.TRL((m, q), (outputs,), bias=True, factorization="cp", rank=rank)
    trl.init_from_random()
    jobs = {
        "ours": job(LowRankBilinearLayer((m, q), outputs, rank=rank), RiemannianAdamW),
        "tensorly-torch TRL": job(trl, torch.optim.AdamW),
        "plain U Vᵀ": job(PlainFactors(m, q, outputs, rank), torch.optim.AdamW),
    }
    metrics = {"geoopt Stiefel, QR": False}
    if m <= 128:  # the default retraction solves m × m systems, far too slow for a head
        metrics["geoopt Stiefel, default"] = True
    for label, canonical in metrics.items():
        factors = StiefelFactors(m, q, outputs, rank, canonical=canonical)
        jobs[label] = job(factors, geoopt.optim.RiemannianAdam)
    return jobs


def _inference(sizes: Sizes, device: torch.device) -> dict[str, Job]:
    batch, m, q, outputs, rank = sizes
    x = torch.randn(batch, m, q, device=device)
    ours = LowRankBilinearLayer((m, q), outputs, rank=rank, device=device).to_dense()
    peer = nn.Linear(m * q, outputs, device=device)
    for model in ours, peer:
        model.eval().requires_grad_(False)
    return {"ours": lambda: ours(x), "nn.Linear": lambda: peer(x.flatten(1))}


def _row(name: str, jobs: dict[str, Job], device: torch.device) -> dict[str, Any]:
    """Time the jobs in turns, so that a slow spell of the machine falls on all alike."""
    calls = {}
    for label, job in jobs.items():
        _seconds(job, 3, device)
        calls[label] = max(1, round(SECONDS_PER_ROUND / _seconds(job, 2, device)))
    rounds = [
        {label: _seconds(job, calls[label], device) for label, job in jobs.items()}
        for _ in range(ROUNDS)
    ]
    medians = {label: statistics.median(times[label] for times in rounds) for label in jobs}
    ours = medians.pop("ours")
    note = "; ".join(_comparison(ours, label, seconds) for label, seconds in medians.items())
    return {"name": name, "ours": ours, "peers": medians, "note": note}


def _comparison(ours: float, label: str, seconds: float) -> str:
    if label in BASELINES:
        return f"{ours / seconds:.2f} times the time of {label}"
    return f"{seconds / ours:.2f} times as fast as {label}"


def _seconds(job: Job, calls: int, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        job()
    synchronize(device)
    return (time.perf_counter() - start) / calls
