"""Losses ℓ(y, η), entry by entry, with their derivatives in η.

To add one, subclass `Loss` and write `value`; autograd supplies the derivatives.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_lowrank._autograd import gradient_of_sum

__all__ = ["Huber", "Logistic", "Loss", "Poisson", "Softmax", "Squared"]


class Loss(ABC):
    """A differentiable loss. `y` and `eta` broadcast to (..., K, n), as does every result."""

    couples_outputs = False
    """Whether the K outputs of a sample share one term, so that they must be fitted together."""

    depends_on_residual = False
    """Whether ℓ is a function of y − η, so that y may be centred."""

    @abstractmethod
    def value(self, y: Tensor, eta: Tensor) -> Tensor:
        """ℓ(y, η)."""

    def gradient(self, y: Tensor, eta: Tensor) -> Tensor:
        """∂ℓ/∂η."""
        return gradient_of_sum(lambda eta, y: self.value(y, eta), eta, y)

    def curvature(self, y: Tensor, eta: Tensor) -> Tensor:
        """∂²ℓ/∂η², or a positive stand-in. It sets the scale of steps, not the optimum."""
        return gradient_of_sum(lambda eta, y: self.gradient(y, eta), eta, y)

    def floor(self, y: Tensor) -> Tensor:
        """The least value of ℓ(y, ·). Tolerances are relative to the height above it."""
        return torch.zeros_like(y)

    def excess(self, y: Tensor, eta: Tensor) -> Tensor:
        """ℓ(y, η) above its floor: half the deviance."""
        return self.value(y, eta) - self.floor(y)

    def link(self, mean: Tensor) -> Tensor:
        """The η that predicts `mean`."""
        return mean

    def inverse_link(self, eta: Tensor) -> Tensor:
        """The prediction at η."""
        return eta


@dataclass(frozen=True)
class Squared(Loss):
    """½ (y − η)²."""

    depends_on_residual = True

    def value(self, y: Tensor, eta: Tensor) -> Tensor:
        return 0.5 * (eta - y).square()

    def gradient(self, y: Tensor, eta: Tensor) -> Tensor:
        return eta - y

    def curvature(self, y: Tensor, eta: Tensor) -> Tensor:
        return torch.ones_like(eta)


@dataclass(frozen=True)
class Huber(Loss):
    """½ r² for |r| ≤ δ and δ (|r| − δ/2) beyond, with r = y − η and δ the `threshold`.

    Without a threshold, the estimators use 1.345 robust standard deviations of the residuals.
    """

    threshold: float | Tensor | None = None
    depends_on_residual = True

    def __post_init__(self) -> None:
        if not isinstance(self.threshold, Tensor | None) and not self.threshold > 0:
            raise ValueError(f"threshold must be positive, got {self.threshold}")

    def value(self, y: Tensor, eta: Tensor) -> Tensor:
        clipped = self.gradient(y, eta)
        return clipped * (eta - y - 0.5 * clipped)

    def gradient(self, y: Tensor, eta: Tensor) -> Tensor:
        threshold = self._threshold_like(eta)
        return (eta - y).clamp(-threshold, threshold)

    def curvature(self, y: Tensor, eta: Tensor) -> Tensor:
        # The weight of reweighted least squares: the second derivative is 0 on every outlier.
        return (self._threshold_like(eta) / (eta - y).abs()).clamp(max=1)

    def _threshold_like(self, eta: Tensor) -> Tensor:
        if self.threshold is None:
            raise ValueError("Huber needs a threshold when it is used outside an estimator")
        return torch.as_tensor(self.threshold, dtype=eta.dtype, device=eta.device)


@dataclass(frozen=True)
class Poisson(Loss):
    """exp(η) − y η, for counts y ≥ 0."""

    def value(self, y: Tensor, eta: Tensor) -> Tensor:
        return self.inverse_link(eta) - y * eta.clamp(max=LARGEST_EXPONENT)

    def gradient(self, y: Tensor, eta: Tensor) -> Tensor:
        return self.inverse_link(eta) - y

    def curvature(self, y: Tensor, eta: Tensor) -> Tensor:
        return self.inverse_link(eta)

    def floor(self, y: Tensor) -> Tensor:
        return y - torch.xlogy(y, y)

    def link(self, mean: Tensor) -> Tensor:
        return mean.clamp(min=_RAREST).log()

    def inverse_link(self, eta: Tensor) -> Tensor:
        return eta.clamp(max=LARGEST_EXPONENT).exp()


@dataclass(frozen=True)
class Logistic(Loss):
    """log(1 + exp(η)) − y η, for y in {0, 1}."""

    def value(self, y: Tensor, eta: Tensor) -> Tensor:
        return F.softplus(eta, threshold=40) - y * eta

    def gradient(self, y: Tensor, eta: Tensor) -> Tensor:
        return self.inverse_link(eta) - y

    def curvature(self, y: Tensor, eta: Tensor) -> Tensor:
        probability = self.inverse_link(eta)
        return probability * (1 - probability)

    def link(self, mean: Tensor) -> Tensor:
        return mean.logit(eps=_RAREST)

    def inverse_link(self, eta: Tensor) -> Tensor:
        return eta.sigmoid()


@dataclass(frozen=True)
class Softmax(Logistic):
    """−y_k log softmax(η)_k, for y one-hot along K. The curvature is the Hessian's diagonal."""

    couples_outputs = True

    def value(self, y: Tensor, eta: Tensor) -> Tensor:
        return -y * eta.log_softmax(-2)

    def link(self, mean: Tensor) -> Tensor:
        return mean.clamp(min=_RAREST).log()

    def inverse_link(self, eta: Tensor) -> Tensor:
        return eta.softmax(-2)


# A held-out sample has weight 0, and 0 × ∞ would spoil the sum.
LARGEST_EXPONENT = 80.0
# A fold may hold no sample of a class, and its intercept must still be finite.
_RAREST = 1e-7

REGRESSION_LOSSES: dict[str, Loss] = {"squared": Squared(), "huber": Huber(), "poisson": Poisson()}
