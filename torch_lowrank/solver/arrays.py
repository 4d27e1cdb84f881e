"""Small arrays are NumPy's, whose calls cost less than half of torch's.

One number a fit is a float64 NumPy array. The rest of an iteration is held in an `Array`: NumPy's
in a small batch on the CPU, else a tensor. Its code uses what the two have in common. Losses and
penalties always get tensors.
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
_limiting = threading.Lock()


def cheapest(tensor: Tensor) -> Array:
    """The same memory as the kind of array that is quickest to work with."""
    return tensor.numpy() if tensor.is_cpu and tensor.numel() <= _SMALL else tensor


def library_of(array: Array) -> ModuleType:
    return np if isinstance(array, np.ndarray) else torch


def to_host(array: Array) -> NDArray:
    return array if isinstance(array, np.ndarray) else array.numpy(force=True)


def to_tensor(array: Array) -> Tensor:
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else array


def to_aligned_tensor(array: Array) -> Tensor:
    """For torch's BLAS, whose rounding may depend on the address, which NumPy leaves to chance."""
    return torch.from_numpy(array).clone() if isinstance(array, np.ndarray) else array.contiguous()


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


@contextmanager
def solving() -> Iterator[None]:
    """No autograd, and a NumPy that is silent about NaN, as torch is, and leaves it the cores.

    NumPy's BLAS has its own threads, and two pools that take turns stall each other. The limit on
    them holds for the whole process, so the fit that sets it is the only one to lift it.
    """
    with torch.inference_mode(), np.errstate(all="ignore"), ExitStack() as stack:
        if _limiting.acquire(blocking=False):
            stack.callback(_limiting.release)
            stack.enter_context(_separate_pools().limit(limits=1))
        yield


@cache
def _separate_pools() -> ThreadpoolController:
    return ThreadpoolController().select(threading_layer="pthreads")
