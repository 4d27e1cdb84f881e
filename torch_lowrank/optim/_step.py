"""One step of a parameter on its manifold, in the terms that SGD and AdamW are written in."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from torch_lowrank._geoopt import ManifoldTensor
from torch_lowrank._kernels import Frame, as_rows
from torch_lowrank._modes import without_autocast
from torch_lowrank.optim._geometry import gradient


class Step:
    """A step on any geoopt manifold. Tangents are tensors that can be added and scaled."""

    # The optimizer's tensor, and its value as a tangent.
    _momentum: tuple[Tensor, Tensor] | None = None

    def __init__(self, point: ManifoldTensor) -> None:
        self.point = point

    @staticmethod
    def mode(point: ManifoldTensor) -> AbstractContextManager[Any]:
        """The context in which to build and take the step. New state must leave inference mode."""
        return without_autocast(point)

    def gradient(self) -> Tensor:
        """The Riemannian gradient. It may share memory with `point.grad`."""
        return gradient(self.point)

    def carry(self, momentum: Tensor) -> Tensor:
        """`momentum` as a tangent to update in place. `move` transports it and writes it back."""
        self._momentum = momentum, momentum
        return momentum

    def add_decay(self, tangent: Tensor, weight: float | Tensor) -> None:
        """Add `weight` times the gradient of half the point's squared norm to `tangent`."""
        tangent.add_(weight * self.point.manifold.egrad2rgrad(self.point, self.point))

    def move(self, tangent: Tensor) -> None:
        """Retract the point along `tangent`, in place."""
        point = self.point
        if self._momentum is None:
            point.copy_(point.manifold.retr(point, tangent))
        else:
            stored, momentum = self._momentum
            moved, carried = point.manifold.retr_transp(point, tangent, momentum)
            point.copy_(moved)
            stored.copy_(carried)


class FixedRankStep(Step):
    """The same on `FixedRank`, where tangents stay in a `Frame`'s form from first to last."""

    def __init__(self, point: ManifoldTensor) -> None:
        super().__init__(point)
        self._frame = Frame(point, point.manifold.m, point.manifold.q)

    @staticmethod
    def mode(point: ManifoldTensor) -> AbstractContextManager[Any]:
        return torch.inference_mode()

    def gradient(self) -> Tensor:
        return self._frame.gradient(as_rows(self.point.grad.to_dense()))

    def carry(self, momentum: Tensor) -> Tensor:
        rows = as_rows(momentum)
        self._momentum = momentum, rows
        return rows

    def add_decay(self, tangent: Tensor, weight: float | Tensor) -> None:
        # That gradient is C itself, the tangent [0; S; 0].
        self._frame.split(tangent)[1].add_(self._frame.blocks[1] * weight)

    def move(self, tangent: Tensor) -> None:
        end = self._frame.retract(tangent)
        self.point.copy_(end.mT)
        if self._momentum is not None:
            stored, momentum = self._momentum
            stored.copy_(self._frame.transport(end, momentum).mT)
