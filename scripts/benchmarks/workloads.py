"""The problems that the fits are timed on, and their objective, written without the library."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit
from torch import Tensor

from torch_lowrank.datasets import make_low_rank, make_shape, simulate


@dataclass
class Workload:
    """float32 X (n, m, q) and y (n,), fitted without an intercept."""

    name: str
    X: NDArray
    y: NDArray
    rank: int
    alpha: float = 0.0
    penalty: str = "ridge"
    logistic: bool = False
    device: str = "cpu"

    def __post_init__(self) -> None:
        self.y = self.y.astype(np.float32)
        self.flat = self.X.reshape(len(self.X), -1)

    @cached_property
    def tensors(self) -> tuple[Tensor, Tensor]:
        """X (n, m·q) and y on the device."""
        return torch.from_numpy(self.flat).to(self.device), torch.from_numpy(self.y).to(self.device)

    def loss(self, eta: NDArray) -> float:
        eta = eta.astype(np.float64)
        values = np.logaddexp(0, eta) - self.y * eta if self.logistic else (eta - self.y) ** 2 / 2
        return float(values.mean())

    def residual(self, eta: NDArray) -> NDArray:
        return ((expit(eta) if self.logistic else eta) - self.y) / len(eta)

    def penalty_value(self, coef: NDArray) -> float:
        if not self.alpha:
            return 0.0
        coef = coef.astype(np.float64)
        if self.penalty == "ridge":
            return self.alpha * float((coef**2).sum()) / 2
        parts = [coef] if self.penalty == "l1" else [np.diff(coef, axis=axis) for axis in (0, 1)]
        return self.alpha * sum(float(abs(part).sum()) for part in parts)

    def objective(self, coef: NDArray) -> float:
        return self.loss(self.flat @ coef.astype(np.float32).ravel()) + self.penalty_value(coef)


def simulated(name: str, n: int, shape: tuple[int, int], rank: int, **options: Any) -> Workload:
    alpha = options.pop("alpha", 0.0)
    data = make_low_rank(n, shape, rank=rank, **options)
    label = f"n={n} {shape[0]}×{shape[1]} r={rank} {name}".strip()
    return Workload(
        label, data.X, data.y, rank, alpha, logistic=options.get("response") == "binary"
    )


def smooth(seed: int, scale: float, data: Path | None) -> Iterator[Workload]:
    """Five simulations and, given the folder that holds them, two real data sets."""
    logistic = {"response": "binary", "singular_values": (2.5, 2.5 / 3), "alpha": 0.01}
    for name, n, side, rank, options in [
        ("", 1000, 64, 3, {}),
        ("ρ=0.9", 2000, 64, 3, {"correlation": 0.9}),
        ("", 8000, 128, 5, {}),
        ("σ 10 to 1/3", 3000, 64, 5, {"singular_values": (10, 1 / 3), "noise": 0.1}),
        ("logistic ρ=0.8", 4000, 64, 2, {"correlation": 0.8, **logistic}),
    ]:
        yield simulated(name, round(n * scale), (side, side), rank, random_state=seed, **options)
    for name, rank, is_binary in [("eeg_alcoholism", 3, True), ("sugar_fluorescence", 2, False)]:
        for path in list(data.rglob(f"{name}.npz"))[:1] if data else []:
            with np.load(path) as file:
                X, y = file["X"] - file["X"].mean(0), file["y"]
            y = y if is_binary else y - y.mean()
            yield Workload(f"{name} r={rank}", X / X.std(), y, rank, 0.1, logistic=is_binary)


def fresh(seed: int, scale: float) -> Iterator[Workload]:
    """Shapes, ranks, correlations and losses drawn from the seed."""
    rng = np.random.default_rng(seed)
    for _ in range(6):
        m, q = (round(2 ** rng.uniform(4, 7.5)) for _ in range(2))
        rank, correlation = int(rng.integers(1, 7)), float(rng.choice([0, 0.5, 0.8, 0.95]))
        n = round(rank * (m + q) * rng.uniform(2.5, 8) * scale)
        options: dict[str, Any] = {"correlation": correlation, "alpha": rng.choice([0, 0.01])}
        name = f"ρ={correlation}"
        if rng.random() < 0.35:
            options |= {"response": "binary", "singular_values": (2.5, 1), "alpha": 0.01}
            name = f"logistic {name}"
        yield simulated(name, n, (m, q), rank, random_state=rng, **options)


def nonsmooth(seed: int, scale: float) -> Iterator[Workload]:
    n, rng = round(500 * scale), np.random.default_rng(seed)
    sparse = rng.binomial(1, 0.1, (64, 3)) @ rng.binomial(1, 0.1, (3, 64))
    for name, data, rank, penalty in [
        ("sparse", simulate(sparse, n, random_state=rng), 3, "l1"),
        ("sparse ρ=0.8", simulate(sparse, 4 * n, correlation=0.8, random_state=rng), 3, "l1"),
        ("cross", make_shape("cross", n, random_state=rng), 2, "tv"),
        ("disk", make_shape("disk", 4 * n, random_state=rng), 5, "tv"),
    ]:
        label = f"n={len(data.y)} 64×64 r={rank} {penalty} {name}"
        yield Workload(label, data.X, data.y, rank, 0.03, penalty)


def card_filling(seed: int, scale: float) -> Iterator[Workload]:
    """10 GB of X, for a GPU."""
    yield simulated("", round(153_000 * scale), (128, 128), 5, random_state=seed)
