"""The method of multipliers, which lets a smooth solver reach the exact optimum of a norm."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from torch_lowrank.penalties import Norm
from torch_lowrank.solver.batch import PerFit
from torch_lowrank.solver.covariates import Covariates


class GammaNorm(Norm):
    """‖γ‖₁ as a function of the offset, whose entries are γ in standard units."""

    def __init__(self, covariates: Covariates) -> None:
        self.bounds = covariates.rows.new_zeros(len(covariates))
        self.bounds[: covariates.n_covariates] = covariates.inverse_scale

    def transform(self, coef: Tensor) -> Tensor:
        return coef

    def adjoint(self, dual: Tensor, coef: Tensor) -> Tensor:
        return dual

    def norm(self, transformed: Tensor) -> Tensor:
        return transformed.abs() @ self.bounds

    def project(self, dual: Tensor) -> Tensor:
        return dual.clamp_(-self.bounds, self.bounds)


@dataclass
class SmoothedNorm(PerFit):
    """strength · ‖d‖ with d = D C, replaced by its augmented Lagrangian

        strength · max over ‖u‖* ≤ 1 of  ⟨u, d⟩ − (width / 2) ‖u − dual‖².

    This is smooth, and once `dual` is the optimum's subgradient it has the same minimiser as the
    norm, whatever the width. So the width can stay large and the problem well conditioned.
    """

    norm: Norm
    strength: Tensor  # (B,)
    width: Tensor = field(default_factory=torch.Tensor)  # (B,)
    dual: Tensor = field(default_factory=torch.Tensor)  # (B, K, E)

    @property
    def on_gamma(self) -> bool:
        return isinstance(self.norm, GammaNorm)

    def argument(self, coef: Tensor, offset: Tensor) -> Tensor:
        return offset if self.on_gamma else coef

    def begin(
        self, point: Tensor, curvature: Tensor, null_loss: Tensor, dual: Tensor | None
    ) -> None:
        """Start at a width that curves about as much as the loss does along one entry.

        The norm's term cannot exceed the loss at C = 0, which bounds the entries of d, and so the
        width that is of any use.
        """
        self.dual = torch.zeros_like(self.norm.transform(point)) if dual is None else dual
        matched = 0.5 * self.strength * self.norm.curvature / curvature
        useful = 10 * null_loss.abs() / (self.strength * max(self.dual[0].numel(), 1))
        self.width = torch.fmin(matched, useful).clamp(min=1e-30)

    def evaluate(self, point: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The smoothed and the true value (B,), and the smoothed gradient over `strength`."""
        transformed = self.norm.transform(point)
        best = self.norm.project(self._unprojected(transformed))
        smoothed = (best * transformed).sum((1, 2)) - 0.5 * self.width * self._distance(best)
        exact = self.norm.norm(transformed).sum(1)
        return self.strength * smoothed, self.strength * exact, self.norm.adjoint(best, point)

    def curvature(self) -> Tensor:
        return self.strength * self.norm.curvature / self.width

    def advance(self, point: Tensor, gained: Tensor, allowance: Tensor) -> None:
        """Update the multipliers, after a round in which the solver `gained` (B,).

        A narrower width speeds them up, at the cost of harder rounds. It is due where their update
        matters more than the round did, or where the solver is done and the smoothing still shows.
        """
        transformed = self.norm.transform(point)
        best = self.norm.project(self._unprojected(transformed))
        lags = self.strength * self.width * self._distance(best) > gained + allowance
        gap = self.norm.norm(transformed).sum(1) - (best * transformed).sum((1, 2))
        shows = (gained < 0.1 * allowance) & (self.strength * gap > 3 * allowance)
        self.dual, self.width = best, torch.where(lags | shows, self.width / 2, self.width)

    def zeros(self, point: Tensor) -> Tensor:
        """Where the proximal step would set D C to zero: (B, K, E)."""
        unprojected = self._unprojected(self.norm.transform(point))
        return unprojected == self.norm.project(unprojected.clone())

    def _unprojected(self, transformed: Tensor) -> Tensor:
        rate = self.width.reciprocal().to(transformed.dtype).view(-1, 1, 1)
        return torch.addcmul(self.dual, transformed, rate)

    def _distance(self, dual: Tensor) -> Tensor:
        return (dual - self.dual).square_().sum((1, 2))
