"""The method of multipliers, which lets a smooth solver reach the exact optimum of a norm."""

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_lowrank.penalties import Norm
from torch_lowrank.solver.arrays import Array, add_scaled, sum_by_fit, to_tensor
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
    strength: NDArray  # (B,)
    width: NDArray = field(default_factory=lambda: np.empty(0))  # (B,)
    dual: Tensor = field(default_factory=torch.Tensor)  # (B, K, E)

    @property
    def on_gamma(self) -> bool:
        return isinstance(self.norm, GammaNorm)

    def argument(self, coef: Array, offset: Array) -> Tensor:
        return to_tensor(offset if self.on_gamma else coef)

    def begin(
        self, point: Tensor, curvature: NDArray, null_loss: NDArray, dual: Tensor | None
    ) -> None:
        """Start at a width that curves about as much as the loss does along one entry.

        The norm's term cannot exceed the loss at C = 0, which bounds the entries of d, and so the
        width that is of any use.
        """
        self.dual = torch.zeros_like(self.norm.transform(point)) if dual is None else dual
        matched = 0.5 * self.strength * float(self.norm.curvature) / curvature
        useful = 10 * abs(null_loss) / (self.strength * max(self.dual[0].numel(), 1))
        self.width = np.maximum(np.fmin(matched, useful), 1e-30)

    def evaluate(self, point: Tensor) -> tuple[NDArray, NDArray, Tensor]:
        """The smoothed and the true value (B,), and the smoothed gradient over `strength`."""
        transformed = self.norm.transform(point)
        best = self.norm.project(self._unprojected(transformed))
        smoothed = sum_by_fit(best * transformed) - 0.5 * self.width * self._distance(best)
        exact = sum_by_fit(self.norm.norm(transformed))
        return self.strength * smoothed, self.strength * exact, self.norm.adjoint(best, point)

    def curvature(self) -> NDArray:
        return self.strength * float(self.norm.curvature) / self.width

    def advance(self, point: Tensor, gained: NDArray, allowance: NDArray) -> None:
        """Update the multipliers, after a round in which the solver `gained` (B,).

        A narrower width speeds them up, at the cost of harder rounds. It is due where their update
        matters more than the round did, or where the solver is done and the smoothing still shows.
        """
        transformed = self.norm.transform(point)
        best = self.norm.project(self._unprojected(transformed))
        lags = self.strength * self.width * self._distance(best) > gained + allowance
        gap = sum_by_fit(self.norm.norm(transformed)) - sum_by_fit(best * transformed)
        shows = (gained < 0.1 * allowance) & (self.strength * gap > 3 * allowance)
        self.dual, self.width = best, np.where(lags | shows, self.width / 2, self.width)

    def zeros(self, point: Tensor) -> Tensor:
        """Where the proximal step would set D C to zero: (B, K, E)."""
        unprojected = self._unprojected(self.norm.transform(point))
        return unprojected == self.norm.project(unprojected.clone())

    def _unprojected(self, transformed: Tensor) -> Tensor:
        return add_scaled(self.dual, 1 / self.width, transformed)

    def _distance(self, dual: Tensor) -> NDArray:
        return sum_by_fit((dual - self.dual).square_())
