"""Numba's loops over X. They take eight samples at a time, which then stay in the core's cache.

BLAS has to read X once for η and again for the gradient. Here one read serves both. Sums are held
in tuples of four, which the compiler keeps in vector registers.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from torch_lowrank.losses import LARGEST_EXPONENT

ROWS = 8
# The prediction at η. With GIVEN there is none, since the residual is known.
GIVEN, IDENTITY, SIGMOID, EXPONENTIAL = range(4)

Four = tuple[float, float, float, float]


def _compiled(**options: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def compile_lazily(function: Callable[..., Any]) -> Callable[..., Any]:
        # Sums may be reordered, but NaN must still spread.
        loop = numba.njit(function, fastmath={"reassoc", "contract"}, nogil=True, **options)
        with suppress(RuntimeError):  # no folder is writable
            loop.enable_caching()
        return loop

    return compile_lazily


_inlined = _compiled(forceinline=True)


@_inlined
def _gap(matrix: NDArray) -> int:
    """Between the rows of a tile. Far apart, they form eight long streams, which prefetch best."""
    return -(-len(matrix) // ROWS)


@_inlined
def _down(matrix: NDArray, first: int, half: int, column: int) -> Four:
    """A column of the upper or lower half of a tile. Past the last row, that row repeats."""
    gap, last = _gap(matrix), len(matrix) - 1
    row = first + 4 * half * gap
    return (
        matrix[min(row, last), column],
        matrix[min(row + gap, last), column],
        matrix[min(row + 2 * gap, last), column],
        matrix[min(row + 3 * gap, last), column],
    )


@_inlined
def _store(tile: NDArray, half: int, column: int, values: Four) -> None:
    for row, value in enumerate(values, 4 * half):
        tile[row, column] = value


@_inlined
def _add_scaled(sums: Four, x: Four, scale: float) -> Four:
    a, b, c, d = sums
    return a + scale * x[0], b + scale * x[1], c + scale * x[2], d + scale * x[3]


@_inlined
def _dot(a: Four, b: Four) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]


@_compiled()
def _multiply(X: NDArray, first: int, coef: NDArray, tile: NDArray) -> None:
    """tile (8, C) = X[first::gap] coefᵀ."""
    zero = X.dtype.type(0)
    zeros, in_fours = (zero, zero, zero, zero), len(coef) // 4 * 4
    for k in range(0, in_fours, 4):
        for half in range(2):
            a = b = c = d = zeros
            for j in range(coef.shape[1]):
                x = _down(X, first, half, j)
                a, b = _add_scaled(a, x, coef[k, j]), _add_scaled(b, x, coef[k + 1, j])
                c, d = _add_scaled(c, x, coef[k + 2, j]), _add_scaled(d, x, coef[k + 3, j])
            for right, sums in enumerate((a, b, c, d)):
                _store(tile, half, k + right, sums)
    for k in range(in_fours, len(coef)):
        a = b = zeros
        for j in range(coef.shape[1]):
            a = _add_scaled(a, _down(X, first, 0, j), coef[k, j])
            b = _add_scaled(b, _down(X, first, 1, j), coef[k, j])
        _store(tile, 0, k, a)
        _store(tile, 1, k, b)


@_compiled()
def _accumulate(X: NDArray, first: int, tile: NDArray, total: NDArray) -> None:
    """total (C, d) += tileᵀ X[first::gap]."""
    for k in range(0, len(total) - 1, 2):
        a, b = _down(tile, 0, 0, k), _down(tile, 0, 1, k)
        c, d = _down(tile, 0, 0, k + 1), _down(tile, 0, 1, k + 1)
        for j in range(total.shape[1]):
            upper, lower = _down(X, first, 0, j), _down(X, first, 1, j)
            total[k, j] += _dot(a, upper) + _dot(b, lower)
            total[k + 1, j] += _dot(c, upper) + _dot(d, lower)
    if len(total) % 2:
        k = len(total) - 1
        a, b = _down(tile, 0, 0, k), _down(tile, 0, 1, k)
        for j in range(total.shape[1]):
            total[k, j] += _dot(a, _down(X, first, 0, j)) + _dot(b, _down(X, first, 1, j))


@_inlined
def _predict(link: int, eta: float) -> float:
    if link == SIGMOID:
        return 1 / (1 + math.exp(-eta))
    return math.exp(min(eta, LARGEST_EXPONENT)) if link == EXPONENTIAL else eta


@_compiled()
def run_lane(
    lane: int,
    X: NDArray,
    coef: NDArray,
    eta: NDArray,
    link: int,
    y: NDArray,
    weights: NDArray,
    residual: NDArray,
    totals: NDArray,
) -> None:
    """For one lane's share of the rows of X (n, ≥ d):

    1. eta (C, n) += coef Xᵀ, unless `coef` (C, d) is empty;
    2. residual (C, n) = weights · (the prediction at eta − y), unless the link is GIVEN;
    3. totals[lane] (C, d) = residual X, unless that is empty.
    """
    tile, total = np.zeros((ROWS, len(eta)), X.dtype), totals[lane]
    total[:] = 0
    gap, n_lanes = _gap(X), len(totals)
    for first in range(lane * gap // n_lanes, (lane + 1) * gap // n_lanes):
        _multiply(X, first, coef, tile)
        for k in range(len(eta)):
            for row in range(ROWS):
                i = first + row * gap
                if i >= len(X):
                    tile[row, k] = 0
                    continue
                if len(coef):
                    eta[k, i] += tile[row, k]
                if link != GIVEN:
                    error = _predict(link, np.float64(eta[k, i])) - y[k, i]
                    residual[k, i] = weights[k * len(weights) // len(eta), i] * error
                tile[row, k] = residual[k, i]
        _accumulate(X, first, tile, total)


@_compiled(parallel=True)
def run_lanes(
    X: NDArray,
    coef: NDArray,
    eta: NDArray,
    link: int,
    y: NDArray,
    weights: NDArray,
    residual: NDArray,
    totals: NDArray,
) -> None:
    for lane in numba.prange(len(totals)):
        run_lane(np.int64(lane), X, coef, eta, link, y, weights, residual, totals)
