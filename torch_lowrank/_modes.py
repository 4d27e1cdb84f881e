"""The modes of torch that change how the layer must compute: tracing and autocast."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def is_tracing() -> bool:
    """Whether the code is being compiled or exported."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def never_compiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`torch.compiler.disable`, without its slow import until something is compiled.

    A traced optimizer step leaves the manifold in silence.
    """

    @wraps(function)
    def eager(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return eager


def autocasts(tensor: Tensor) -> bool:
    """Whether autocast is on for the tensor's device."""
    if tensor.is_cpu:  # `tensor.device` alone costs more than the answer
        return torch.is_autocast_enabled("cpu")
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def without_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(tensor.device.type, enabled=False) if autocasts(tensor) else nullcontext()
