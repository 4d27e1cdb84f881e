"""The objective of a batch of fits, as a function of dense coefficients."""

from dataclasses import dataclass
from itertools import zip_longest

import torch
from torch import Tensor

from torch_lowrank.losses import Loss
from torch_lowrank.penalties import L1, Norm, Nuclear, Penalty
from torch_lowrank.solver.batch import Estimate, Fits, PerFit, Problem, add_scaled
from torch_lowrank.solver.smoothing import GammaNorm, SmoothedNorm


@dataclass
class Terms(PerFit):
    """A part of the objective at a point: its value (B,) and its gradients."""

    value: Tensor
    coef_gradient: Tensor  # (B, K, m, q)
    offset_gradient: Tensor  # (B, K, P)


@dataclass
class Objective(PerFit):
    """Mean loss + alpha · P(C) + gamma_l1 · ‖γ‖₁, with each norm smoothed.

    Values are counted from `floor`, the least that the loss could be. The nuclear norm is only
    weighed here: it is a function of the factors, so the solver adds it.
    """

    problem: Problem
    fits: Fits
    floor: Tensor
    nuclear: Tensor | None
    smooth: tuple[tuple[float, Penalty], ...]
    norms: list[SmoothedNorm]

    @property
    def loss(self) -> Loss:
        return self.fits.bind(self.problem.loss)

    @classmethod
    def of(cls, problem: Problem, fits: Fits) -> "Objective":
        terms = problem.penalty.terms() if fits.alpha.any() else ()
        nuclear = sum(weight for weight, term in terms if isinstance(term, Nuclear))
        smooth = tuple(pair for pair in terms if not isinstance(pair[1], Norm | Nuclear))
        norms = [
            SmoothedNorm(term, weight * fits.alpha)
            for weight, term in terms
            if isinstance(term, Norm)
        ]
        if problem.gamma_l1 and problem.covariates.n_covariates:
            strength = torch.full_like(fits.alpha, problem.gamma_l1)
            # First, so that its multipliers keep their place when alpha goes to 0.
            norms.insert(0, SmoothedNorm(GammaNorm(problem.covariates), strength))
        floor = fits.mean(problem.loss.floor(fits.y)).sum(1)
        return cls(problem, fits, floor, nuclear * fits.alpha if nuclear else None, smooth, norms)

    def mean_loss(self, eta: Tensor) -> Tensor:
        """(B, K, n) -> (B,), in float64."""
        values = self.fits.weights * self.loss.value(self.fits.y, eta.double())
        return values.sum((1, 2)) - self.floor

    def loss_curvature(self, eta: Tensor) -> Tensor:
        """The mean of ∂²ℓ/∂η²: (B, K, n) -> (B, K), positive."""
        return self.fits.mean(self.loss.curvature(self.fits.y, eta.double())).clamp(min=1e-12)

    def residual(self, eta: Tensor, rows: slice = slice(None)) -> Tensor:
        """The derivative of the mean loss in the η of `rows`."""
        gradient = self.loss.gradient(self.fits.y[..., rows], eta)
        return (self.fits.weights[..., rows] * gradient).to(eta.dtype)

    def loss_terms(
        self, coef: Tensor, offset: Tensor, eta: Tensor | None = None
    ) -> tuple[Tensor, Terms]:
        """η and the loss's terms, from one pass over X. Giving η makes the pass cheaper."""
        design, covariates = self.problem.design, self.problem.covariates
        if eta is None:
            eta, residual, gradient = design.sweep(coef, covariates.apply(offset), self.residual)
        else:
            residual = self.residual(eta)
            gradient = design.adjoint(residual)
        return eta, Terms(self.mean_loss(eta), gradient, covariates.adjoint(residual))

    def penalise(self, coef: Tensor, offset: Tensor, loss: Terms) -> tuple[Terms, Tensor]:
        """The terms of the smoothed objective, and the value (B,) of the true one."""
        value, coef_gradient, offset_gradient = loss.value, loss.coef_gradient, loss.offset_gradient
        for weight, term in self.smooth:
            strength = weight * self.fits.alpha
            value = value + strength * term.value(coef).sum(1)
            coef_gradient = add_scaled(coef_gradient, strength, term.gradient(coef))
        true_value = value
        for norm in self.norms:
            smoothed, exact, gradient = norm.evaluate(norm.argument(coef, offset))
            value, true_value = value + smoothed, true_value + exact
            if norm.on_gamma:
                offset_gradient = add_scaled(offset_gradient, norm.strength, gradient)
            else:
                coef_gradient = add_scaled(coef_gradient, norm.strength, gradient)
        return Terms(value, coef_gradient, offset_gradient), true_value

    def penalty_curvatures(self) -> tuple[Tensor, Tensor]:
        """Typical eigenvalues (B,) of the penalties' Hessians, in C and in the offset."""
        in_coef = self.fits.alpha * sum(weight * term.curvature for weight, term in self.smooth)
        in_offset = torch.zeros_like(in_coef)
        for norm in self.norms:
            (in_offset if norm.on_gamma else in_coef).add_(norm.curvature())
        return in_coef, in_offset

    def roughness(self) -> Tensor | None:
        """The part (B,) of the curvature in C that comes from differences, if any does."""
        parts = [norm.curvature() for norm in self.norms if norm.norm.on_differences]
        parts += [
            weight * term.curvature * self.fits.alpha
            for weight, term in self.smooth
            if term.on_differences
        ]
        return sum(parts[1:], parts[0]) if parts else None

    def begin(self, start: Estimate, null_loss: Tensor) -> None:
        """Set the smoothing up for a run from `start`."""
        if not self.norms:
            return
        curvature = self.loss_curvature(start.eta).mean(1)
        for norm, dual in zip_longest(self.norms, start.duals[: len(self.norms)]):
            unit = 1.0 if norm.on_gamma else self.problem.design.covariance.variance
            norm.begin(norm.argument(start.coef, start.offset), unit * curvature, null_loss, dual)

    def advance(self, coef: Tensor, offset: Tensor, gained: Tensor, allowance: Tensor) -> None:
        for norm in self.norms:
            norm.advance(norm.argument(coef, offset), gained, allowance)

    def settle(self, coef: Tensor, offset: Tensor) -> tuple[Estimate, Tensor]:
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

    def true_value(self, estimate: Estimate) -> Tensor:
        """The objective without smoothing, (B,)."""
        gamma, _ = self.problem.covariates.restore(estimate.offset)
        penalty = self.fits.alpha * self.problem.penalty.value(estimate.coef).sum(1)
        penalty += self.problem.gamma_l1 * gamma.abs().sum((1, 2))
        return self.mean_loss(estimate.eta) + penalty
