"""Other ways to fit a `Workload`, each set up as an expert would.

A peer reports every objective value that it sees to a `Race`, which stops it at the target.
"""

import time
from collections.abc import Callable
from contextlib import suppress

import geoopt
import numpy as np
import pymanopt
import tensorly
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from tensorly.regression import CPRegressor
from torch import Tensor
from workloads import Workload

MOST_STEPS = 3000


class Finished(Exception):
    pass


class Race:
    """Times a peer until it reaches `target`, or gives up after `patience` seconds."""

    def __init__(self, target: float, patience: float) -> None:
        self.target, self.patience = target * (1 + 1e-6), patience
        self.times: list[float] = []
        self.values: list[float] = []
        self.start = time.perf_counter()

    def report(self, value: float) -> None:
        self.times.append(time.perf_counter() - self.start)
        self.values.append(value)
        if value <= self.target or self.times[-1] > self.patience:
            raise Finished

    def run(self, peer: Callable[[Workload, "Race"], object], workload: Workload) -> "Race":
        self.start = time.perf_counter()
        with suppress(Finished):
            peer(workload, self)
        return self

    @property
    def best(self) -> float:
        return float(np.nanmin(self.values))

    @property
    def reached(self) -> bool:
        return self.best <= self.target

    @property
    def seconds(self) -> float:
        """A peer that fell short is charged only until it came within 1e-4 of its own best."""
        goal = self.target if self.reached else self.best * (1 + 1e-4)
        return next(t for t, value in zip(self.times, self.values, strict=True) if value <= goal)


def spectral_start(workload: Workload) -> tuple[Tensor, Tensor, Tensor]:
    """U, σ, V of the truncated gradient at 0, scaled by a Newton step."""
    X, y = workload.tensors
    residual = (0.5 * workload.logistic - y) / len(y)
    U, values, Vt = torch.linalg.svd(-(residual @ X).view(workload.X.shape[1:]), False)
    U, values, V = U[:, : workload.rank], values[: workload.rank], Vt[: workload.rank].T
    eta, square = X @ (U * values @ V.T).flatten(), values @ values
    curvature = eta.square().mean() * (0.25 if workload.logistic else 1)
    curvature += workload.alpha * square * (workload.penalty == "ridge")
    return U, values * square / curvature, V


def _torch_loss(workload: Workload, coef: Tensor) -> Tensor:
    X, y = workload.tensors
    eta = X @ coef.flatten()
    if workload.logistic:
        return F.binary_cross_entropy_with_logits(eta, y)
    return F.mse_loss(eta, y) / 2


def lbfgs(workload: Workload, race: Race) -> None:
    """`torch.optim.LBFGS` on U Vᵀ. `l1` and `tv` are smoothed, and sharpened stage by stage."""
    U, values, V = spectral_start(workload)
    left, right = ((factor * values.sqrt()).contiguous().requires_grad_() for factor in (U, V))

    def closure() -> Tensor:
        left.grad = right.grad = None
        coef = left @ right.T
        loss = exact = _torch_loss(workload, coef)
        if workload.penalty != "ridge":
            parts = [coef] if workload.penalty == "l1" else [coef.diff(dim=0), coef.diff(dim=1)]
            for part in parts:
                loss = loss + workload.alpha * (part.square() + width**2).sqrt().sum()
                exact = exact + workload.alpha * part.detach().abs().sum()
        elif workload.alpha:
            loss = exact = loss + workload.alpha / 2 * coef.square().sum()
        race.report(exact.item())
        loss.backward()
        return loss

    for width in [0.0] if workload.penalty == "ridge" else 10.0 ** -np.arange(1, 7):
        torch.optim.LBFGS(
            [left, right],
            max_iter=MOST_STEPS if not width else 300,
            history_size=10,
            line_search_fn="strong_wolfe",
            tolerance_grad=0,
            tolerance_change=1e-10 + 1e-3 * width,
        ).step(closure)


def pymanopt_cg(workload: Workload, race: Race) -> None:
    """Conjugate gradients on `FixedRankEmbedded`; the gradient reuses the cost's pass over X."""
    shape = workload.X.shape[1:]
    manifold = pymanopt.manifolds.FixedRankEmbedded(*shape, workload.rank)
    last: dict[str, NDArray] = {}

    def forward(u: NDArray, s: NDArray, vt: NDArray) -> tuple[NDArray, NDArray]:
        if last.get("u") is not u:
            coef = (u * s @ vt).astype(np.float32)
            last.update(u=u, coef=coef, eta=workload.flat @ coef.ravel())
        return last["coef"], last["eta"]

    @pymanopt.function.numpy(manifold)
    def cost(u: NDArray, s: NDArray, vt: NDArray) -> float:
        coef, eta = forward(u, s, vt)
        value = workload.loss(eta) + workload.penalty_value(coef)
        race.report(value)
        return value

    @pymanopt.function.numpy(manifold)
    def gradient(u: NDArray, s: NDArray, vt: NDArray) -> tuple[NDArray, NDArray, NDArray]:
        coef, eta = forward(u, s, vt)
        dense = (workload.residual(eta) @ workload.flat).reshape(shape) + workload.alpha * coef
        return dense @ vt.T * s, np.diag(u.T @ dense @ vt.T), (u * s).T @ dense

    # The spectral start again, in NumPy: its threads and torch's slow each other down.
    dense = -(workload.residual(np.zeros_like(workload.y)) @ workload.flat).reshape(shape)
    u, s, vt = np.linalg.svd(dense.astype(np.float64), full_matrices=False)
    u, s, vt = u[:, : workload.rank], s[: workload.rank], vt[: workload.rank]
    eta = forward(u.copy(), s, vt)[1]
    s = (
        s
        * (s @ s)
        / ((eta**2).mean() * (0.25 if workload.logistic else 1) + workload.alpha * s @ s)
    )
    optimizer = pymanopt.optimizers.ConjugateGradient(
        max_iterations=MOST_STEPS, max_cost_evaluations=10**6, min_gradient_norm=0, verbosity=0
    )
    problem = pymanopt.Problem(manifold, cost, euclidean_gradient=gradient)
    optimizer.run(problem, initial_point=(u, s, vt))


def tensorly_cp(workload: Workload, race: Race) -> None:
    """`CPRegressor` has no callback, so each count of sweeps is run and timed afresh."""
    for sweeps in (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 20, 30, 50):
        options = {"tol": 0, "reg_W": 1e-6, "n_iter_max": sweeps, "random_state": 0, "verbose": 0}
        start = time.perf_counter()
        with tensorly.backend_context("numpy"):  # importing tensorly-torch switches it
            model = CPRegressor(workload.rank, **options).fit(workload.X, workload.y)
        seconds = time.perf_counter() - start
        value = workload.objective(model.weight_tensor_)
        race.start = time.perf_counter() - seconds
        race.report(value)


def geoopt_stiefel(workload: Workload, race: Race) -> None:
    """geoopt's line search, with conjugate gradients, on Stiefel factors and a full core."""
    U, values, V = spectral_start(workload)
    stiefel = geoopt.EuclideanStiefel()
    left, right = (geoopt.ManifoldParameter(factor.clone(), stiefel) for factor in (U, V))
    core = torch.nn.Parameter(values.diag())
    optimizer = geoopt.optim.RiemannianLineSearch([left, core, right], cg_method="pr")

    def closure() -> float:
        optimizer.zero_grad()
        coef = left @ core @ right.T
        loss = _torch_loss(workload, coef) + workload.alpha / 2 * coef.square().sum()
        race.report(loss.item())
        loss.backward()
        return loss.item()

    with suppress(ZeroDivisionError):  # its backtracking ends so when no step helps
        for _ in range(MOST_STEPS):
            optimizer.step(closure)
            if optimizer.last_step_size is None:
                break


def peers_for(workload: Workload) -> dict[str, Callable[[Workload, Race], object]]:
    if workload.penalty != "ridge" or workload.device != "cpu":
        return {"L-BFGS": lbfgs}
    peers = {"L-BFGS": lbfgs, "pymanopt": pymanopt_cg, "geoopt": geoopt_stiefel}
    return peers | ({} if workload.logistic or workload.alpha else {"TensorLy": tensorly_cp})
