"""`alpha="auto"` and Huber's threshold, from pilot fits and without splitting the data.

A pilot fit gives leave-one-out predictions in closed form, η + ψ · ∂ℓ/∂η, where ψ follows from
the spectrum of X as it does for large random designs. They measure the noise and the signal.
"""

import copy
import math
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.optimize import brentq
from torch import Tensor

from torch_lowrank.estimators.base import Task
from torch_lowrank.losses import Huber
from torch_lowrank.penalties import Norm, Nuclear, Penalty
from torch_lowrank.solver import Estimate, Fits, Problem, Solver
from torch_lowrank.solver.covariance import UNEVENNESS, Covariance, weighted_median

_MOMENT_FLOPS = 3e8
_LINES_PER_ENTRY = 200  # of the longer side: more would not change its spectrum


class _Pilot(NamedTuple):
    fits: Fits
    estimate: Estimate
    left_out: Tensor  # (1, K, n): η as if each sample had been left out
    freedom: Tensor  # (1, K)
    loss: float  # of `left_out`, above its floor


def plug_in(task: Task, tol: float, *, chooses_alpha: bool) -> tuple[Fits, Estimate | None]:
    """The task's fit with what it leaves open filled in, and the last pilot, if one was needed."""
    problem, fits = task.problem, replace(task.fits)
    chooses_threshold = lacks_threshold(problem)
    if not (chooses_alpha or chooses_threshold):
        return fits, None
    fits, null = null_fit(problem, fits)
    rule = _Rule(task, fits, null)
    solver = Solver(tol=10 * tol, max_iter=100 if tol > 1e-4 else 1000)

    def fly(fits: Fits, start: Estimate | None) -> _Pilot:
        return rule.assess(fits, solver(problem, fits, start).estimate)

    pilot = fly(replace(fits, alpha=rule.first_alpha(fits)) if chooses_alpha else fits, None)
    if chooses_alpha and rule.variance > 100 * rule.quiet_variance:
        # A few loud directions set the first alpha, which may have hidden a signal in the others.
        hushed = rule.hushed()
        other = fly(replace(fits, alpha=hushed.first_alpha(fits)), pilot.estimate)
        if other.loss < 0.6 * pilot.loss:
            rule, pilot = hushed, other
    for remaining in reversed(range(5 if chooses_threshold else 2)):
        fits = replace(pilot.fits)
        if chooses_threshold:
            fits.threshold = huber_threshold(fits.y - pilot.left_out, fits.weights)
        if chooses_alpha:
            fits.alpha = rule.next_alpha(fits, pilot)
        if remaining:
            pilot = fly(fits, pilot.estimate)
    return fits, pilot.estimate


def lacks_threshold(problem: Problem) -> bool:
    return isinstance(problem.loss, Huber) and problem.loss.threshold is None


def null_fit(problem: Problem, fits: Fits) -> tuple[Fits, Estimate]:
    """The model with C = 0, and the fits with a first Huber threshold if they lack one."""
    if lacks_threshold(problem):
        centred = fits.y - weighted_median(fits.y, fits.weights)
        fits = replace(fits, threshold=huber_threshold(centred, fits.weights))
    return fits, Solver().null_model(problem, fits)


def huber_threshold(residuals: Tensor, weights: Tensor) -> Tensor:
    """1.345 robust standard deviations, 95% efficient on normal noise: (B, K, n) -> (B, K, 1)."""
    scale = 1.4826 * weighted_median(residuals.abs(), weights)
    # Where most residuals are exactly 0, as with a response that is mostly 0, use their mean.
    mean = 1.2533 * (weights * residuals.abs()).sum(-1, keepdim=True)
    return 1.345 * torch.where(scale > 1e-6 * mean, scale, mean).clamp(min=1e-30)


def is_sparse(penalty: Penalty) -> bool:
    """Whether the penalty grows linearly, like a norm, rather than quadratically."""
    return any(isinstance(term, Norm | Nuclear) for _, term in penalty.terms())


def norm_scale(penalty: Penalty, gradient: Tensor) -> float:
    """The alpha at which a norm pushes back as hard as `gradient` (..., m, q) pulls."""
    gradient = gradient.double()
    linear = [(weight, term) for weight, term in penalty.terms() if is_sparse(term)]
    value = float(sum(weight * term.value(gradient).sum() for weight, term in linear))
    return float(gradient.square().sum()) / value if value else 1.0


def quadratic_scale(penalty: Penalty) -> float:
    """The alpha at which a smooth penalty curves as the ridge does at alpha = 1."""
    return 1 / sum(weight * term.curvature for weight, term in penalty.terms())


class _Rule:
    def __init__(self, task: Task, fits: Fits, null: Estimate) -> None:
        self.problem, self.n, self.null = task.problem, task.n_effective, null.eta.double()
        design, rank = task.problem.design, int(fits.rank)
        count = max(int(_MOMENT_FLOPS / (design.n_entries * min(sum(design.shape), 256))), 32)
        count = min(count, _LINES_PER_ENTRY * max(design.shape) // min(design.shape))
        covariance = Covariance.estimate(design.centred_sample(count), denoise=False)
        self.variance, self.quiet_variance = covariance.variance, covariance.quiet_variance
        # The variances of X along the r (m + q − r) directions that a fit of rank r can use.
        rows, columns = covariance.rows.eigenvalues(), covariance.columns.eigenvalues()
        arms = torch.outer(rows[:rank], columns), torch.outer(rows[rank:], columns[:rank])
        spectrum = covariance.variance * torch.cat([arm.flatten() for arm in arms])
        spikes, remainder = design.covariance.spikes, design.covariance.remainder
        if spikes is not None and remainder:
            # They interlace with the variances of X as a whole, which here fall much faster.
            leading = torch.linalg.svdvals(spikes.flatten(1)).double().cpu().square()
            rest = leading[-1] / torch.arange(1, len(spectrum) + 1)
            bound = torch.cat([leading, rest.clamp(min=remainder.variance / UNEVENNESS)])
            spectrum = spectrum.sort(descending=True).values.minimum(bound[: len(spectrum)])
        self.spectrum = spectrum.numpy()
        self.first_ridge = 0.01 * self.spectrum.sum() / self.n

    def hushed(self) -> Self:
        """The rule for a signal that lies where X is quiet."""
        rule = copy.copy(self)
        rule.variance = self.quiet_variance
        rule.first_ridge = min(self.first_ridge, 0.3 * self.quiet_variance)
        return rule

    def first_alpha(self, fits: Fits) -> Tensor:
        """A guess that errs on the small side, where the residuals show the noise."""
        loss, penalty = fits.bind(self.problem.loss), self.problem.penalty
        if is_sparse(penalty):
            return 0.05 * self._noise_level(fits, loss.gradient(fits.y, self.null)).amin(1)
        curvature = fits.mean(loss.curvature(fits.y, self.null)).mean(1).clamp(min=1e-12)
        return self.first_ridge * curvature * quadratic_scale(penalty)

    def assess(self, fits: Fits, pilot: Estimate) -> _Pilot:
        loss, eta = fits.bind(self.problem.loss), pilot.eta.double()
        coef = pilot.coef.double()
        # The ridge that would shrink this C as much as the penalty does.
        degree = 1 if is_sparse(self.problem.penalty) else 2
        ridge = degree * fits.alpha * self.problem.penalty.value(coef) / coef.square().sum((2, 3))
        shares = fits.weights[0, 0].numpy(force=True)
        curvatures = loss.curvature(fits.y, eta)[0].numpy(force=True)
        pairs = [
            self._influence(curvature, shares, strength)
            for curvature, strength in zip(
                curvatures, ridge.nan_to_num(1e30, 1e30)[0].tolist(), strict=True
            )
        ]
        influence, freedom = eta.new_tensor(pairs).T
        left_out = eta + influence[:, None] * loss.gradient(fits.y, eta)
        error = fits.mean(loss.excess(fits.y, left_out)).sum()
        return _Pilot(fits, pilot, left_out, freedom[None], float(error))

    def _influence(
        self, curvature: np.ndarray, shares: np.ndarray, ridge: float
    ) -> tuple[float, float]:
        """ψ = Σ λ / (h λ + ridge) / n with h = mean(ℓ'' / (1 + ψ ℓ'')), and the freedom n ψ h."""
        ridge = max(ridge, 1e-9 * self.quiet_variance * max((shares * curvature).sum(), 1e-12))

        def effective(influence: float) -> float:
            return (shares * curvature / (1 + influence * curvature)).sum()

        def excess(log_influence: float) -> float:
            h = effective(math.exp(log_influence))
            return (
                math.log((self.spectrum / (h * self.spectrum + ridge)).sum() / self.n)
                - log_influence
            )

        most = math.log(self.spectrum.sum() / (ridge * self.n)) + 0.1
        influence = math.exp(brentq(excess, most - 100, most, xtol=1e-10))
        return influence, self.n * influence * effective(influence)

    def next_alpha(self, fits: Fits, pilot: _Pilot) -> Tensor:
        _, estimate, left_out, freedom, _ = pilot
        loss, penalty = fits.bind(self.problem.loss), self.problem.penalty
        gradient, curvature = loss.gradient(fits.y, left_out), loss.curvature(fits.y, left_out)
        # The factor that calibrates the left-out predictions is small if the pilot fitted noise.
        change = left_out - self.null
        calibration = 1 - fits.mean(gradient * change) / fits.mean(curvature * change.square())
        calibration = calibration.clamp(0.3, 2)
        if is_sparse(penalty):
            alphas = 0.15 * self._noise_level(fits, gradient) / calibration
        else:
            # MacKay's update: dispersion · freedom / (n ‖C‖²). The left-out residuals overstate
            # the noise and the fitted ones understate it, so the dispersion lies between.
            fitted = loss.gradient(fits.y, estimate.eta.double())
            noise = fits.mean(gradient.square()) ** 0.75 * fits.mean(fitted.square()) ** 0.25
            size = calibration.square() * 2 * penalty.value(estimate.coef.double())
            alphas = noise / fits.mean(curvature) * freedom / (self.n * size)
        usable = alphas[alphas.isfinite() & (alphas > 0)]
        if not len(usable):  # y or X is constant
            return fits.alpha
        # The harmonic mean, so that outputs without signal do not smother those that have some.
        return (1 / usable.reciprocal().mean()).clamp(fits.alpha / 1e3, fits.alpha * 1e3)

    def _noise_level(self, fits: Fits, residuals: Tensor) -> Tensor:
        """The alphas (1, K) that just balance the gradient of noise the size of `residuals`."""
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(self.problem.design.shape, generator=generator, dtype=torch.float64)
        spread = (fits.mean(residuals.square()) * self.variance / self.n).sqrt()
        return spread * norm_scale(self.problem.penalty, noise.to(residuals.device))
