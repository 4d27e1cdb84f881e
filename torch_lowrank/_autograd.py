"""Default derivatives for losses and penalties that give only their value."""

from collections.abc import Callable

import torch
from torch import Tensor


def gradient_of_sum(function: Callable[..., Tensor], point: Tensor, *constants: Tensor) -> Tensor:
    """∇ Σ function(point, *constants). Calls may be nested, and work in any autograd mode."""
    with torch.inference_mode(False):
        # Autograd cannot keep tensors that were made in inference mode, but it can their copies.
        copies = [tensor.clone() for tensor in (point, *constants)]
        return torch.func.grad(lambda *arguments: function(*arguments).sum())(*copies)
