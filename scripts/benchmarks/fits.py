"""Whole public fits and cross-validations, beside the peers."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import peers
import torch
import workloads
from sklearn.model_selection import KFold
from workloads import Workload

from torch_lowrank import LowRankClassifier, LowRankRegressor, LowRankRegressorCV

Row = dict[str, Any]
ROUNDS = 5


def rest() -> None:
    """NumPy's and torch's threads spin for a while after their work, and would slow each other."""
    time.sleep(0.15)


def timed(job: Callable[[], Any], budget: float = 0.5) -> tuple[float, Any]:
    """The median seconds of at least three calls, and the last result."""
    job()  # a first call may also load compiled code
    rest()
    times: list[float] = []
    while len(times) < 3 or (sum(times) < budget and len(times) < 50):
        start = time.perf_counter()
        result = job()
        times.append(time.perf_counter() - start)
    return statistics.median(times), result


def fit(workload: Workload, **options: Any) -> Any:
    kind = LowRankClassifier if workload.logistic else LowRankRegressor
    options |= {"alpha": workload.alpha, "penalty": workload.penalty, "fit_intercept": False}
    X = workload.X if workload.device == "cpu" else workload.tensors[0].view(workload.X.shape)
    return kind(workload.rank, **options).fit(X, workload.y)


def race(peer: Any, workload: Workload, target: float, patience: float) -> peers.Race:
    """The median of three races, or one if the peer is slow."""
    peers.Race(target, 0).run(peer, workload)  # a first call also pays for imports
    rest()
    races = [peers.Race(target, patience).run(peer, workload)]
    if peer is not peers.tensorly_cp and races[0].times[-1] < patience:
        races += [peers.Race(target, patience).run(peer, workload) for _ in range(2)]
    return _median(races)


def _median(races: list[peers.Race]) -> peers.Race:
    return sorted(races, key=lambda entry: entry.seconds)[len(races) // 2]


def against_peers(problems: Iterable[Workload], device: torch.device) -> Iterator[Row]:
    for workload in problems:
        workload.device = str(device)
        X, field = workload.tensors[0], peers.peers_for(workload)
        seconds, model = timed(partial(fit, workload), 0.1)
        one_pass, _ = timed(lambda X=X: X.sum().item(), 0.05)
        target, patience = workload.objective(model.coef_), max(1.0, 12 * seconds)
        races = {name: race(peer, workload, target, patience) for name, peer in field.items()}

        # A machine's speed drifts, so we take turns with the peers that are near the front.
        finishers = [entry.seconds for entry in races.values() if entry.best <= 1.001 * target]
        front = 1.5 * min(finishers, default=0)
        ours, rivals = [], {name: [] for name, entry in races.items() if entry.seconds < front}
        for _ in range(ROUNDS):
            ours.append(timed(partial(fit, workload), 0.15)[0])
            for name, results in rivals.items():
                results.append(race(field[name], workload, target, patience))
        seconds = statistics.median(ours)
        races |= {name: _median(results) for name, results in rivals.items()}

        tight = workload.objective(fit(workload, tol=1e-4).coef_)
        best = min(target, tight, *(entry.best for entry in races.values()))
        yield {
            "name": workload.name,
            "ours": seconds,
            "peers": {name: entry.seconds for name, entry in races.items()},
            "short": [name for name, entry in races.items() if entry.best > 1.001 * target],
            "passes": model.n_passes_,
            "floor": seconds / one_pass,
            "gap": target / best - 1,
        }


def cross_validation(seed: int, scale: float, device: torch.device) -> Iterator[Row]:
    """3 ranks × 10 alphas × 5 folds. Each peer's fit stops at our objective for that cell."""
    ranks, alphas, n = [1, 2, 4], np.geomspace(10, 1e-3, 10), round(1000 * scale)
    for rho in 0, 0.8:
        whole = workloads.simulated(
            "", 3 * n, (64, 64), 2, correlation=rho, noise=3, random_state=seed
        )
        X, y, new = whole.X[:n], whole.y[:n], (whole.X[n:], whole.y[n:])
        options = {"ranks": ranks, "alphas": alphas, "penalties": ["ridge"], "fit_intercept": False}
        search = LowRankRegressorCV(device=device, progress=False, **options)
        seconds, model = timed(partial(search.fit, X, y))

        cells, errors = [], dict.fromkeys(product(ranks, alphas), 0.0)
        for train, test in KFold(5).split(X):
            fold = Workload("", X[train], y[train], 1, device=str(device))
            for rank, alpha in errors:
                cell = replace(fold, rank=rank, alpha=alpha)
                fitted = fit(cell, tol=1e-2)  # as precise as the search's own fits
                cells.append((cell, fitted.objective_history_[-1]))
                errors[rank, alpha] += ((fitted.predict(X[test]) - y[test]) ** 2).sum()
        totals = {}
        for name, peer in peers.peers_for(cells[0][0]).items():
            if name != "geoopt":  # always far behind the others
                rest()
                totals[name] = sum(
                    peers.Race(target, 0.5).run(peer, cell).seconds for cell, target in cells
                )
        rank, alpha = min(errors, key=errors.__getitem__)
        looped = fit(Workload("", X, y, rank, alpha))
        yield {
            "name": f"n={n} 64×64 ρ={rho}",
            "ours": seconds,
            "peers": totals,
            "passes": model.n_passes_,
            "note": f"test R² {model.score(*new):.3f}, the loop's {looped.score(*new):.3f}",
        }
