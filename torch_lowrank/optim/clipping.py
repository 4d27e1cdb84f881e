"""Gradient clipping in the Riemannian norm."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from torch_lowrank._modes import never_compiled
from torch_lowrank.optim._geometry import gradient, inner, manifold_of


@never_compiled
@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, *, error_if_nonfinite: bool = False
) -> Tensor:
    """Scale the gradients in place to a Riemannian norm of at most `max_norm`.

    Return the norm that they had. `torch.nn.utils.clip_grad_norm_` measures the gradients of the
    factors, which grow with the singular values. This one bounds the change of C.
    """
    if not max_norm >= 0:
        raise ValueError(f"max_norm must not be negative, got {max_norm}")
    parameters = [parameters] if isinstance(parameters, Tensor) else parameters
    active = [p for p in parameters if p.grad is not None]
    parts = []
    for parameter in active:
        grad = gradient(parameter)
        parts.append(
            grad if manifold_of(parameter) is None else inner(parameter, grad, grad).sqrt()
        )
    norm = get_total_norm(parts, error_if_nonfinite=error_if_nonfinite)
    clip_grads_with_norm_(active, max_norm, norm)
    return norm
