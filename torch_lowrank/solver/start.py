"""Where a low-rank fit begins: a gradient step in the whitened space, cut to the fit's rank."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torch_lowrank.losses import Squared
from torch_lowrank.solver.arrays import like, to_host
from torch_lowrank.solver.batch import Estimate
from torch_lowrank.solver.charts import Factors
from torch_lowrank.solver.objective import Known, Objective
from torch_lowrank.solver.residual import Residual

# A warm start steps only far enough to revive the components that have died.
_WARM_LENGTH = 0.1


def cold_factors(objective: Objective, chart: Factors, null: Estimate) -> tuple[Tensor, Known]:
    """The spectral start (B, K, size), scaled by a Newton step from the model with C = 0."""
    fits, design = objective.fits, objective.problem.design
    residual = objective.residual.at(null.eta)
    gradient = design.adjoint(residual)
    factors = _step_and_cut(objective, chart, null, gradient, None)
    coef, bending = chart.coef(factors), None
    if type(objective.loss) is Squared:  # its gradient is linear in the length, so look ahead
        linear_part = Residual(Squared(), torch.zeros_like(fits.y), fits.weights)
        change, _, bending = design.sweep(coef, torch.zeros_like(null.eta), linear_part)
    else:
        change = design.apply(coef)
    weights = objective.loss.curvature(fits.y, null.eta.double())
    curvature = to_host(fits.mean(weights * change.double().square()))
    curvature += objective.penalty_curvatures()[0][:, None] * to_host(coef.square().sum((2, 3)))
    length = -to_host((residual * change.double()).sum(-1)) / curvature
    length = np.where(np.isfinite(length) & (length > 0), length, 0)[..., None]
    null_loss = objective.mean_loss(null.eta)
    for _ in range(30):
        scale = like(factors, length)
        eta = null.eta.addcmul(scale, change)
        better = objective.mean_loss(eta) <= null_loss
        if better.all():
            break
        length[~better] /= 2
    there = None if bending is None else gradient.addcmul_(scale[..., None], bending)
    return factors * scale.sqrt(), Known(eta, there)


def warm_factors(objective: Objective, chart: Factors, start: Estimate) -> Tensor:
    """Factors (B, K, size) near `start`, which may be of any rank."""
    _, loss = objective.loss_terms(start.coef, start.offset, Known(start.eta))
    terms, _ = objective.penalise(start.coef, start.offset, loss)
    return _step_and_cut(objective, chart, start, _WARM_LENGTH * terms.coef_gradient, start.coef)


def _step_and_cut(
    objective: Objective, chart: Factors, start: Estimate, gradient: Tensor, coef: Tensor | None
) -> Tensor:
    """Balanced factors of coef − H⁻¹ gradient, truncated in the metric H."""
    covariance = objective.problem.design.covariance
    loss = objective.loss_curvature(start.eta)[..., None, None] * covariance.variance
    penalty = objective.penalty_curvatures()[0][:, None, None, None]
    total = like(gradient, loss + penalty)
    # H ≈ total · A' ⊗ B', where the penalty pulls the two covariances toward the identity.
    pull = like(gradient, np.maximum(np.sqrt(penalty / (loss + penalty)), 1e-3))

    def power(exponent: float) -> list[Callable[[Tensor], Tensor]]:
        sides = covariance.rows, covariance.columns
        if covariance.is_white:
            return [lambda rows: rows] * 2
        return [
            side.function(lambda v, _: (v + pull * (1 - v)) ** exponent, pull) for side in sides
        ]

    whiten_rows, whiten_columns = power(-0.5)
    target = whiten_rows(whiten_columns(gradient).mT).mT / -total
    if coef is not None:
        colour_rows, colour_columns = power(0.5)
        target = target + colour_rows(colour_columns(coef).mT).mT
    left, right = _truncate(target, chart.rank)
    left, right = whiten_rows(left), whiten_columns(right)
    norms = [torch.linalg.vector_norm(factor, dim=-1, keepdim=True) for factor in (left, right)]
    balance = (norms[1] / norms[0]).sqrt()
    live = torch.arange(chart.rank, device=left.device) < objective.fits.rank[:, None]
    live = live[:, None, :, None] & (norms[0] > 0) & (norms[1] > 0)
    factors = left * balance, right / balance
    return torch.cat([torch.where(live, factor, 0).flatten(2) for factor in factors], -1)


def _truncate(matrices: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """L (..., r, m) and R (..., r, q) with Lᵀ R the best approximation of rank r."""
    if matrices.shape[-2] > matrices.shape[-1]:
        right, left = _truncate(matrices.mT, rank)
        return left, right
    # The Gram matrix of the short side is quicker than an SVD; float64 makes up for the squaring.
    wide = matrices.double()
    left = torch.linalg.eigh(wide @ wide.mT).eigenvectors[..., -rank:].flip(-1).mT
    return left.to(matrices.dtype), (left @ wide).to(matrices.dtype)
