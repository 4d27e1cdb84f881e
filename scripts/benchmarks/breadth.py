"""Every loss, penalty, solver and interface on ordinary and odd sizes, with no peer beside it."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from fits import Row, rest, timed

from torch_lowrank import LowRankClassifier, LowRankRegressor, LowRankRegressorCV
from torch_lowrank.datasets import make_low_rank, make_shape


def rows(seed: int, scale: float, device: torch.device) -> Iterator[Row]:
    def draw(n: int, shape: tuple[int, int], rank: int = 3) -> tuple[Any, Any]:
        options = {
            "rank": rank,
            "correlation": 0.5,
            "singular_values": (2, 1),
            "random_state": seed,
        }
        return make_low_rank(round(n * scale), shape, **options)[:2]

    def row(name: str, X: Any, y: Any, kind: Any = LowRankRegressor, **options: Any) -> Row:
        model = kind(**{"alpha": 0.01, "device": device} | options)
        seconds, _ = timed(partial(model.fit, X, y), 0.2)
        return {"name": name, "ours": seconds, "passes": model.n_passes_}

    X, y = draw(2000, (64, 64))
    rng = np.random.default_rng(seed)
    yield row(f"n={len(y)} 64×64 r=3 ρ=0.5, squared, ridge", X, y)
    yield row("huber", X, y, loss="huber")
    yield row("poisson", X, rng.poisson(np.exp(y / y.std())), loss="poisson")
    yield row("logistic", X, y > 0, LowRankClassifier)
    yield row("10 classes", X, y.argsort().argsort() * 10 // len(y), LowRankClassifier)
    yield row("10 responses", X, y[:, None] + rng.normal(size=(len(y), 10)))
    for penalty in "l1", "tv", "l1+tv", "nuclear":
        yield row(penalty, X, y, penalty=penalty)
    yield row("full rank", X, y, rank=None)
    yield row('solver="steepest"', X, y, solver="steepest")
    yield row('alpha="auto"', X, y, alpha="auto")
    yield row("float64", X.astype(np.float64), y)
    yield row("float16", X.astype(np.float16), y)
    model = LowRankRegressor(device=device).fit(X, y)
    for count in 1, len(X):
        yield {"name": f"predict {count}", "ours": timed(partial(model.predict, X[:count]))[0]}
    for n, (m, q) in (50, (8, 8)), (1000, (571, 7)), (100, (30000, 50)):
        yield row(f'n={round(n * scale)} {m}×{q}, alpha="auto"', *draw(n, (m, q)), alpha="auto")

    X, y, *_ = make_shape("disk", round(500 * scale), random_state=seed)
    rest()
    start = time.perf_counter()
    model = LowRankRegressorCV(device=device, progress=False).fit(X, y)
    name = f"LowRankRegressorCV(), n={len(y)} 64×64"
    yield {"name": name, "ours": time.perf_counter() - start, "passes": model.n_passes_}

    yield from _start_up()


def _start_up() -> Iterator[Row]:
    """Fresh processes. The last one finds no compiled loops on disk."""

    def seconds(code: str, **environment: str) -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", code], env=os.environ | environment, check=True)
        return time.perf_counter() - start

    layer, regressor = (
        f"from torch_lowrank import {name}" for name in ("LowRankBilinearLayer", "LowRankRegressor")
    )
    first_fit = f"""{regressor}; import torch
X = torch.randn(500, 32, 32); LowRankRegressor().fit(X, X.sum((1, 2)))"""
    for code in "import torch", layer, regressor, first_fit:
        name = "the same, and a first fit" if code is first_fit else code
        yield {"name": name, "ours": statistics.median(seconds(code) for _ in range(3))}
    with tempfile.TemporaryDirectory() as empty:
        compiling = seconds(first_fit, NUMBA_CACHE_DIR=empty)
    yield {"name": "the same, just after installing", "ours": compiling}
