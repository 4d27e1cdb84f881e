"""Small arrays are NumPy's, whose calls cost a third of torch's and never wait for a GPU.

Matrices and η are tensors. One number a fit is a float64 NumPy array. Coordinates are an `Array`:
NumPy's in a small batch on the CPU, else a tensor. Their code uses what the two have in common.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController
from torch import Tensor

Array: TypeAlias = Any

_SMALL = 2**16  # entries; beyond it, torch's threads repay its calls


def cheapest(tensor: Tensor) -> Array:
    """The same memory as the kind of array that is quickest to work with."""
    return tensor.numpy() if tensor.is_cpu and tensor.numel() <= _SMALL else tensor


def library_of(array: Array) -> ModuleType:
    return np if isinstance(array, np.ndarray) else torch


def to_host(array: Array) -> NDArray:
    return array if isinstance(array, np.ndarray) else array.numpy(force=True)


def to_tensor(array: Array) -> Tensor:
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else array


def like(model: Array, array: Array) -> Array:
    """`array` in the library and the type of `model`, and on its device."""
    if isinstance(model, np.ndarray):
        return to_host(array).astype(model.dtype, copy=False)
    return to_tensor(array).to(model)


def sum_by_fit(array: Array) -> NDArray:
    """(B, ...) -> (B,), in float64."""
    if isinstance(array, Tensor) and array.ndim > 2:
        array = array.sum(tuple(range(2, array.ndim)))
    return np.add.reduce(to_host(array), tuple(range(1, array.ndim)), np.float64)


def add_scaled(base: Array, scale: NDArray, term: Array) -> Array:
    """base + scale · term, with one scale a fit."""
    if isinstance(base, Tensor) and len(scale) == 1 and abs(scale[0]) < 1e38:
        return torch.add(base, term, alpha=scale[0])
    column = like(base, scale.reshape(-1, *[1] * (base.ndim - 1)))
    return base.addcmul(column, term) if isinstance(base, Tensor) else base + column * term


class _OneThread:
    """Holds NumPy's BLAS to one thread while any fit runs: its pool and torch's would stall."""

    def __init__(self) -> None:
        self._lock, self._users, self._limit = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limit.enter_context(_separate_pools().limit(limits=1))
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limit.close()


@cache
def _separate_pools() -> ThreadpoolController:
    return ThreadpoolController().select(threading_layer="pthreads")


_one_thread = _OneThread()


@contextmanager
def solving() -> Iterator[None]:
    """No autograd, and a NumPy that is silent about NaN, as torch is, and leaves it the cores."""
    with torch.inference_mode(), np.errstate(all="ignore"), _one_thread:
        yield
