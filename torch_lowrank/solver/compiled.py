"""The products of `blas`, and both in one read, by compiled loops on the CPU."""

import operator
import threading
from functools import cache, reduce

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_lowrank.losses import Logistic, Poisson, Squared
from torch_lowrank.solver import tiles
from torch_lowrank.solver.arrays import Array, to_aligned_tensor, to_host
from torch_lowrank.solver.residual import Residual

# By exact type: a subclass may have another derivative.
LINKS = {Squared: tiles.IDENTITY, Logistic: tiles.SIGMOID, Poisson: tiles.EXPONENTIAL}

_LANE_BYTES = 2**17  # less is not worth a thread
_TOTALS_BYTES = 2**24  # for the sums that each lane keeps
_NO_Y = np.empty((0, 0))
_launch = threading.Lock()  # one of Numba's thread pools aborts if two threads use it at once


def load(dtype: torch.dtype, *, threaded: bool) -> None:
    """Compile the loops or read them from Numba's cache, so that no later call can fail in it."""
    for width in (1, 1 + _LANE_BYTES // 16)[: 1 + threaded]:
        block = torch.zeros(2 * tiles.ROWS, width, dtype=dtype, device="cpu")
        forward(block, block[:1])


def forward(block: Tensor, columns: Tensor) -> Tensor:
    """(C, d) -> (C, rows)."""
    eta = columns.new_zeros(columns.shape[0], block.shape[0])
    unused = eta.numpy()
    _run(block, _matrix(columns), eta.numpy(), residual=unused, n_totals=0)
    return eta


def adjoint(block: Tensor, residual: Tensor) -> Tensor:
    """(C, rows) -> (C, d)."""
    given = unused = _matrix(residual)
    total = _run(block, coef=given[:0], eta=unused, residual=given, n_totals=len(given))
    return to_aligned_tensor(total)


def sweep(
    block: Tensor, columns: Array, base: Array, residual: Residual
) -> tuple[NDArray, NDArray, NDArray]:
    """η = base + `forward`, the residual there, and its `adjoint`. The loss is one of `LINKS`."""
    coef, eta = _matrix(columns), _matrix(base).copy()
    response = LINKS[type(residual.loss)], _matrix(residual.y), _matrix(residual.weights)
    result = np.empty_like(eta)
    total = _run(block, coef, eta, result, len(coef), response)
    return eta.reshape(base.shape), result.reshape(base.shape), total


def _run(
    block: Tensor,
    coef: NDArray,
    eta: NDArray,
    residual: NDArray,
    n_totals: int,
    response: tuple[int, NDArray, NDArray] = (tiles.GIVEN, _NO_Y, _NO_Y),
) -> NDArray:
    X = to_host(block)
    rows, width = X.shape
    affordable = max(_TOTALS_BYTES // max(n_totals * X[0].nbytes, 1), 2)
    lanes = min(torch.get_num_threads(), X.nbytes // _LANE_BYTES, rows // tiles.ROWS, affordable)
    if not X.flags.c_contiguous:
        # The gaps between rows become columns, and the last runs past the end of the memory. The
        # loops never read them, since they take their width from `coef` and `totals`.
        X = np.lib.stride_tricks.as_strided(X, (rows, X.strides[0] // X.itemsize))
    totals = np.empty((max(lanes, 1), n_totals, width), X.dtype)
    if lanes > 1:
        _on_threads(X, coef, eta, *response, residual, totals)
    else:
        tiles.run_lane(0, X, coef, eta, *response, residual, totals)
    return reduce(operator.iadd, totals)


def _on_threads(*arguments: NDArray | int) -> None:
    """Run the lanes on as many threads as torch has, and leave Numba's own count as it was."""
    with _launch:
        threads, before = min(torch.get_num_threads(), _start_threads()), numba.get_num_threads()
        if threads == before:
            tiles.run_lanes(*arguments)
            return
        numba.set_num_threads(threads)
        try:
            tiles.run_lanes(*arguments)
        finally:
            numba.set_num_threads(before)


@cache
def _start_threads() -> int:
    """The size of Numba's pool. Starting it resets the OpenMP threads that it shares with torch."""
    threads = torch.get_num_threads()
    numba.get_num_threads()
    torch.set_num_threads(threads)
    return numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]


def _matrix(array: Array) -> NDArray:
    return np.ascontiguousarray(to_host(array)).reshape(-1, array.shape[-1])
