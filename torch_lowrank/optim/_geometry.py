"""What the optimizers ask of a parameter's manifold."""

import torch
from torch import Tensor

from torch_lowrank._geoopt import Manifold, ManifoldTensor
from torch_lowrank._modes import without_autocast
from torch_lowrank.manifold import FixedRank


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


def add_decay(tangent: Tensor, point: ManifoldTensor, weight: float | Tensor) -> None:
    """Add `weight` times the gradient of half the point's squared norm to `tangent`."""
    manifold = point.manifold
    if isinstance(manifold, FixedRank):
        # That gradient is C itself, the tangent [0; S; 0].
        core = manifold.m, manifold.rank
        tangent.narrow(-2, *core).add_(weight * point.narrow(-2, *core))
    else:
        tangent.add_(weight * manifold.egrad2rgrad(point, point))


def move(point: ManifoldTensor, step: Tensor, momentum: Tensor | None = None) -> None:
    """Retract `point` along `step` and carry `momentum` with it, both in place."""
    if momentum is None:
        point.copy_(point.manifold.retr(point, step))
    else:
        moved, carried = point.manifold.retr_transp(point, step, momentum)
        point.copy_(moved)
        momentum.copy_(carried)
