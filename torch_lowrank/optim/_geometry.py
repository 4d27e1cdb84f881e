"""What the optimizers ask of a parameter's manifold."""

import torch
from torch import Tensor

from torch_lowrank._geoopt import Manifold, ManifoldTensor
from torch_lowrank._modes import without_autocast


def manifold_of(parameter: Tensor) -> Manifold | None:
    return parameter.manifold if isinstance(parameter, ManifoldTensor) else None


def gradient(parameter: Tensor) -> Tensor:
    """The Riemannian gradient. It may share memory with `parameter.grad`."""
    grad, manifold = parameter.grad, manifold_of(parameter)
    assert grad is not None
    if manifold is None:
        return grad
    with without_autocast(parameter):
        return manifold.egrad2rgrad(parameter, grad.to_dense() if grad.is_sparse else grad)


def inner(parameter: Tensor, u: Tensor, v: Tensor) -> Tensor:
    """The inner product of two tangents, summed over the whole parameter."""
    manifold = manifold_of(parameter)
    if manifold is not None:
        return manifold.inner(parameter, u, v).sum()
    return (u.to(torch.promote_types(u.dtype, torch.float32)).conj() * v).real.sum()
