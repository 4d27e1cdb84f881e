"""The objective of a batch of fits, as a function of dense coefficients."""

from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_lowrank.losses import Loss
from torch_lowrank.penalties import L1, Norm, Nuclear, Penalty
from torch_lowrank.solver.arrays import Array, add_scaled, like, sum_by_fit, to_host, to_tensor
from torch_lowrank.solver.batch import Estimate, Fits, PerFit, Problem
from torch_lowrank.solver.residual import Residual
from torch_lowrank.solver.smoothing import GammaNorm, SmoothedNorm


class Known(NamedTuple):
    """What need not be computed again at a point."""

    eta: Tensor
    gradient: Tensor | None = None  # of the loss, in C


@dataclass
class Terms(PerFit):
    """A part of the objective at a point: its value (B,) and its gradients."""

    value: NDArray
    coef_gradient: Array  # (B, K, m, q)
    offset_gradient: Array  # (B, K, P)


@dataclass
class Objective(PerFit):
    """Mean loss + alpha · P(C) + gamma_l1 · ‖γ‖₁, with each norm smoothed.

    Values are counted from `floor`, the least that the loss could be. The nuclear norm is only
    weighed here: it is a function of the factors, so the solver adds it.
    """

    problem: Problem
    fits: Fits
    alpha: NDArray
    rank: NDArray
    floor: NDArray
    nuclear: NDArray | None
    smooth: tuple[tuple[float, Penalty], ...]
    norms: list[SmoothedNorm]

    @property
    def loss(self) -> Loss:
        return self.fits.bind(self.problem.loss)

    @classmethod
    def of(cls, problem: Problem, fits: Fits) -> "Objective":
        alpha = to_host(fits.alpha)
        terms = problem.penalty.terms() if alpha.any() else ()
        nuclear = sum(weight for weight, term in terms if isinstance(term, Nuclear))
        smooth = tuple(pair for pair in terms if not isinstance(pair[1], Norm | Nuclear))
        norms = [
            SmoothedNorm(term, weight * alpha) for weight, term in terms if isinstance(term, Norm)
        ]
        if problem.gamma_l1 and problem.covariates.n_covariates:
            strength = np.full_like(alpha, problem.gamma_l1)
            # First, so that its multipliers keep their place when alpha goes to 0.
            norms.insert(0, SmoothedNorm(GammaNorm(problem.covariates), strength))
        floor = sum_by_fit(fits.weights * problem.loss.floor(fits.y))
        on_nuclear = nuclear * alpha if nuclear else None
        return cls(problem, fits, alpha, to_host(fits.rank), floor, on_nuclear, smooth, norms)

    def mean_loss(self, eta: Array) -> NDArray:
        """(B, K, n) -> (B,)."""
        values = self.loss.value(self.fits.y, to_tensor(eta).double())
        return sum_by_fit(self.fits.weights * values) - self.floor

    def loss_curvature(self, eta: Array) -> NDArray:
        """The mean of ∂²ℓ/∂η²: (B, K, n) -> (B, K), positive."""
        mean = self.fits.mean(self.loss.curvature(self.fits.y, to_tensor(eta).double()))
        return np.maximum(to_host(mean), 1e-12)

    @property
    def residual(self) -> Residual:
        return Residual(self.loss, self.fits.y, self.fits.weights)

    def loss_terms(
        self, coef: Array, offset: Array, known: Known | None = None
    ) -> tuple[Array, Terms]:
        """η and the loss's terms, from at most one pass over X."""
        design, covariates = self.problem.design, self.problem.covariates
        if known is None:
            eta, residual, gradient = design.sweep(coef, covariates.apply(offset), self.residual)
        else:
            residual = self.residual.at(known.eta)
            gradient = design.adjoint(residual) if known.gradient is None else known.gradient
            eta, residual, gradient = (like(coef, part) for part in (known.eta, residual, gradient))
        return eta, Terms(self.mean_loss(eta), gradient, covariates.adjoint(residual))

    def penalise(self, coef: Array, offset: Array, loss: Terms) -> tuple[Terms, NDArray]:
        """The terms of the smoothed objective, and the value (B,) of the true one."""
        value, coef_gradient, offset_gradient = loss.value, loss.coef_gradient, loss.offset_gradient
        for weight, term in self.smooth:
            strength, matrices = weight * self.alpha, to_tensor(coef)
            value = value + strength * sum_by_fit(term.value(matrices))
            coef_gradient = add_scaled(coef_gradient, strength, like(coef, term.gradient(matrices)))
        true_value = value
        for norm in self.norms:
            smoothed, exact, gradient = norm.evaluate(norm.argument(coef, offset))
            value, true_value = value + smoothed, true_value + exact
            if norm.on_gamma:
                offset_gradient = add_scaled(offset_gradient, norm.strength, like(coef, gradient))
            else:
                coef_gradient = add_scaled(coef_gradient, norm.strength, like(coef, gradient))
        return Terms(value, coef_gradient, offset_gradient), true_value

    def penalty_curvatures(self) -> tuple[NDArray, NDArray]:
        """Typical eigenvalues (B,) of the penalties' Hessians, in C and in the offset."""
        in_coef = self.alpha * sum(weight * float(term.curvature) for weight, term in self.smooth)
        in_offset = np.zeros_like(in_coef)
        for norm in self.norms:
            total = in_offset if norm.on_gamma else in_coef
            total += norm.curvature()
        return in_coef, in_offset

    def roughness(self) -> NDArray | None:
        """The part (B,) of the curvature in C that comes from differences, if any does."""
        parts = [norm.curvature() for norm in self.norms if norm.norm.on_differences]
        parts += [
            weight * float(term.curvature) * self.alpha
            for weight, term in self.smooth
            if term.on_differences
        ]
        return sum(parts[1:], parts[0]) if parts else None

    def begin(self, start: Estimate, null_loss: NDArray) -> None:
        """Set the smoothing up for a run from `start`."""
        if not self.norms:
            return
        curvature = self.loss_curvature(start.eta).mean(1)
        covariance = self.problem.design.covariance
        for norm, dual in zip_longest(self.norms, start.duals[: len(self.norms)]):
            # The metric sees to the spikes, so the smoothing is matched to what they leave.
            unit = 1.0 if norm.on_gamma else (covariance.remainder or covariance).variance
            norm.begin(norm.argument(start.coef, start.offset), unit * curvature, null_loss, dual)

    def advance(self, coef: Array, offset: Array, gained: NDArray, allowance: NDArray) -> None:
        for norm in self.norms:
            norm.advance(norm.argument(coef, offset), gained, allowance)

    def settle(self, coef: Tensor, offset: Tensor) -> tuple[Estimate, NDArray]:
        """The point with its exact zeros in place, and the true objective there (B,)."""
        support = None
        for norm in self.norms:
            if norm.on_gamma:
                offset = offset.masked_fill(norm.zeros(offset), 0)
            elif isinstance(norm.norm, L1):
                support = ~norm.zeros(coef).view(coef.shape)
                # Under a rank constraint only whole rows and columns can go without breaking it.
                lines = support.any(-1, keepdim=True) & support.any(-2, keepdim=True)
                free = (self.fits.rank == min(coef.shape[2:])).view(-1, 1, 1, 1)
                coef = coef * torch.where(free, support, lines)
        estimate = Estimate.at(self.problem, coef, offset)
        estimate.duals, estimate.support = [norm.dual for norm in self.norms], support
        return estimate, self.true_value(estimate)

    def true_value(self, estimate: Estimate) -> NDArray:
        """The objective without smoothing, (B,)."""
        gamma, _ = self.problem.covariates.restore(estimate.offset)
        penalty = self.alpha * sum_by_fit(self.problem.penalty.value(estimate.coef))
        penalty += self.problem.gamma_l1 * sum_by_fit(gamma.abs())
        return self.mean_loss(estimate.eta) + penalty
