"""Time and memory as X grows. Each fit runs in a fresh process, on a memory map. Linux only."""

import multiprocessing
import re
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from fits import Row

from torch_lowrank import LowRankRegressor, LowRankRegressorCV
from torch_lowrank.datasets import make_low_rank

SHAPE = (128, 128)
_CHUNK = 2000


def growth(seed: int, scale: float, device: torch.device) -> Iterator[Row]:
    for n in round(4000 * scale), round(40_000 * scale):
        yield from _rows(n, "float32", seed, device, searches=n < 10_000)


def huge(seed: int, scale: float, device: torch.device) -> Iterator[Row]:
    """10 GB on disk in each type."""
    for dtype in "float32", "float16", "uint8":
        n = round(scale * 1e10 / (np.prod(SHAPE) * np.dtype(dtype).itemsize))
        yield from _rows(n, dtype, seed, device, searches=False)


def _rows(n: int, dtype: str, seed: int, device: torch.device, searches: bool) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "X.npy")
        y = _write(path, n, dtype, seed)
        for search in [False, True][: 1 + searches]:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds, passes, used, score = pool.submit(_fit, path, y, search, device).result()
            size, kind = path.stat().st_size / 1e6, "search" if search else "fit"
            yield {
                "name": f"{kind}, n={n} 128×128 {dtype}, {size / 1e3:.2f} GB",
                "ours": seconds,
                "passes": passes,
                "note": f"{used:.0f} MB of {size / 4 + 200:.0f} allowed; R² {score:.3f}",
            }


def _write(path: Path, n: int, dtype: str, seed: int) -> np.ndarray:
    """Random bytes as X, which is far quicker to draw than normal numbers; returns y."""
    rng = np.random.default_rng(seed)
    coef = make_low_rank(1, SHAPE, random_state=rng).coef.astype(np.float32).ravel() / 74
    X, y = np.lib.format.open_memmap(path, "w+", dtype, (n, *SHAPE)), rng.normal(size=n)
    for start in range(0, n, _CHUNK):
        block = torch.from_numpy(X[start : start + _CHUNK])
        block.copy_(torch.from_numpy(rng.integers(256, size=block.shape, dtype=np.uint8)))
        y[start : start + _CHUNK] += (block.flatten(1).float() @ torch.from_numpy(coef)).numpy()
    X.flush()
    return y


def _fit(
    path: Path, y: np.ndarray, search: bool, device: torch.device
) -> tuple[float, int, float, float]:
    """Seconds, passes, the peak of anonymous memory above the start in MB, and R² on the data."""
    X, readings, done = np.load(path, mmap_mode="r"), [_anonymous_megabytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            readings.append(_anonymous_megabytes())

    model = LowRankRegressor(alpha=1.0, device=device)
    if search:
        model = LowRankRegressorCV(penalties=["ridge", "tv"], progress=False, device=device)
    threading.Thread(target=watch, daemon=True).start()
    # Loading the compiled loops counts toward the memory, but would flatter the growth in time.
    LowRankRegressor(alpha=1.0, device=device).fit(X[:100], y[:100])
    start = time.perf_counter()
    model.fit(X, y)
    seconds = time.perf_counter() - start
    done.set()
    return seconds, model.n_passes_, max(readings) - readings[0], model.score(X[:4000], y[:4000])


def _anonymous_megabytes() -> float:
    return (
        int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6
    )
