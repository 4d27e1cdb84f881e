"""The modes of torch that change how the layer must compute: tracing and autocast."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def is_tracing() -> bool:
    """Whether the code is being compiled or exported."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def autocasts(tensor: Tensor) -> bool:
    """Whether autocast is on for the tensor's device."""
    if tensor.is_cpu:  # `tensor.device` alone costs more than the answer
        return torch.is_autocast_enabled("cpu")
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def without_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(tensor.device.type, enabled=False) if autocasts(tensor) else nullcontext()
