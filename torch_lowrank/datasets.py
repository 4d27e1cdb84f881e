"""Simulated problems with a known coefficient matrix."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray
from scipy.special import expit

__all__ = ["SHAPES", "Simulation", "draw_shape", "make_low_rank", "make_shape", "simulate"]

Response = Literal["continuous", "binary", "count"]
Seed = int | np.random.Generator | None


class Simulation(NamedTuple):
    """X (n, m, q), y (n,), z (n, p) or None, and the true coef (m, q) and gamma (p,)."""

    X: NDArray
    y: NDArray
    z: NDArray | None
    coef: NDArray
    gamma: NDArray


def _butterfly(x: NDArray, y: NDArray) -> NDArray:
    def wing(across: float, up: float, length: float, width: float, tilt: float) -> NDArray:
        turned = (abs(x) - across + 1j * (y - up)) * np.exp(-1j * tilt)
        return (turned.real / length) ** 2 + (turned.imag / width) ** 2 < 1

    body = (abs(x) < 0.05) & (abs(y) < 0.3)
    return body | wing(0.29, 0.2, 0.32, 0.18, 0.7) | wing(0.2, -0.22, 0.23, 0.14, -0.9)


# Each is a region of the square [-1, 1]², with y pointing up.
_REGIONS: dict[str, Callable[[NDArray, NDArray], NDArray]] = {
    "square": lambda x, y: np.maximum(abs(x), abs(y)) < 0.25,
    "T": lambda x, y: (abs(y) < 0.5) & (abs(x) < np.where(y > 0.25, 0.5, 0.125)),
    "cross": lambda x, y: (np.maximum(abs(x), abs(y)) < 0.5) & (np.minimum(abs(x), abs(y)) < 0.125),
    "disk": lambda x, y: np.hypot(x, y) < 0.35,
    "triangle": lambda x, y: (y > -0.35) & (abs(x) < (0.45 - y) / 2),
    "butterfly": _butterfly,
}
SHAPES = tuple(_REGIONS)


def draw_shape(name: str, matrix_shape: tuple[int, int] = (64, 64)) -> NDArray:
    """A 0/1 image of one of `SHAPES`. The square has rank 1, the T and the cross rank 2."""
    if name not in _REGIONS:
        raise ValueError(f"name must be one of {SHAPES}, got {name!r}")
    down, across = ((2 * np.arange(side) + 1) / side - 1 for side in matrix_shape)
    return _REGIONS[name](*np.meshgrid(across, -down)).astype(np.float64)


def simulate(
    coef: ArrayLike,
    n_samples: int = 500,
    *,
    response: Response = "continuous",
    noise: float = 1.0,
    correlation: float = 0.0,
    n_covariates: int = 0,
    dtype: DTypeLike = np.float32,
    random_state: Seed = None,
) -> Simulation:
    """Draw samples with η = ⟨X, coef⟩ + Σ z.

    X and z are standard normal, and X has an AR(1) `correlation` along rows and along columns.
    y is η plus normal `noise`, Bernoulli with log-odds η, or Poisson with mean exp(η).
    """
    rng = np.random.default_rng(random_state)
    responses: dict[str, Callable[[NDArray], NDArray]] = {
        "continuous": lambda eta: (eta + noise * rng.standard_normal(len(eta))).astype(dtype),
        "binary": lambda eta: rng.binomial(1, expit(eta)),
        "count": lambda eta: rng.poisson(np.exp(eta)),
    }
    if response not in responses:
        raise ValueError(f"response must be one of {tuple(responses)}, got {response!r}")
    if not -1 < correlation < 1:
        raise ValueError(f"correlation must lie strictly between -1 and 1, got {correlation}")
    truth = np.asarray(coef, dtype=np.float64)
    if truth.ndim != 2:
        raise ValueError(f"coef must be a matrix, got shape {truth.shape}")

    X = rng.standard_normal((n_samples, *truth.shape), dtype=np.float32).astype(dtype, copy=False)
    if correlation:
        for lines in (X.transpose(1, 0, 2), X.transpose(2, 0, 1)):
            for index in range(1, len(lines)):
                lines[index] *= (1 - correlation**2) ** 0.5
                lines[index] += correlation * lines[index - 1]
    z = rng.standard_normal((n_samples, n_covariates)).astype(dtype)
    eta = X.reshape(n_samples, -1) @ truth.ravel().astype(dtype) + z.sum(1)
    y = responses[response](eta.astype(np.float64))
    return Simulation(X, y, z if n_covariates else None, truth, np.ones(n_covariates))


def make_shape(
    name: str, n_samples: int = 500, matrix_shape: tuple[int, int] = (64, 64), **options: Any
) -> Simulation:
    """The shape simulation: `simulate` with `draw_shape(name)` as the coefficients."""
    return simulate(draw_shape(name, matrix_shape), n_samples, **options)


def make_low_rank(
    n_samples: int = 500,
    matrix_shape: tuple[int, int] = (32, 32),
    *,
    rank: int = 3,
    singular_values: tuple[float, float] = (10.0, 10 / 3),
    random_state: Seed = None,
    **options: Any,
) -> Simulation:
    """`simulate` with random orthonormal factors.

    The singular values are spaced evenly from the first of `singular_values` to the second.
    """
    if not 1 <= rank <= min(matrix_shape):
        raise ValueError(f"rank must be between 1 and {min(matrix_shape)}, got {rank}")
    rng = np.random.default_rng(random_state)
    left, right = (np.linalg.qr(rng.standard_normal((side, rank)))[0] for side in matrix_shape)
    coef = left * np.linspace(*singular_values, rank) @ right.T
    return simulate(coef, n_samples, random_state=rng, **options)
