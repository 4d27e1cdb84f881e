"""What turns η into the weights of the samples in the gradient."""

from typing import NamedTuple

from torch import Tensor

from torch_lowrank.losses import Loss


class Residual(NamedTuple):
    """The derivative of the mean loss in η, for y (B, K, n) and weights (B, 1, n)."""

    loss: Loss
    y: Tensor
    weights: Tensor

    def at(self, eta: Tensor) -> Tensor:
        return (self.weights * self.loss.gradient(self.y, eta)).to(eta.dtype)

    def of(self, rows: slice) -> "Residual":
        """The same for some of the samples."""
        if rows == slice(None):
            return self
        return Residual(self.loss, self.y[..., rows], self.weights[..., rows])
