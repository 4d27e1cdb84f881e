"""Where a low-rank fit begins: a gradient step in the whitened space, cut to the fit's rank."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torch_lowrank.solver.arrays import like
from torch_lowrank.solver.batch import Estimate
from torch_lowrank.solver.charts import Factors
from torch_lowrank.solver.objective import Objective

# A warm start steps only far enough to revive the components that have died.
_WARM_LENGTH = 0.1


def cold_factors(objective: Objective, chart: Factors, null: Estimate) -> tuple[Tensor, Tensor]:
    """The spectral start (B, K, size), scaled by a Newton step from the model with C = 0, and η."""
    fits, design = objective.fits, objective.problem.design
    residual = objective.residual.at(null.eta)
    factors = _step_and_cut(objective, chart, null, design.adjoint(residual), None)
    coef = chart.coef(factors)
    change = design.apply(coef).double()
    curvature = fits.mean(objective.loss.curvature(fits.y, null.eta.double()) * change.square())
    curvature += like(change, objective.penalty_curvatures()[0][:, None]) * coef.square().sum(
        (2, 3)
    )
    length = (-(residual * change).sum(-1) / curvature).nan_to_num(0, 0, 0).clamp(min=0)
    null_loss = objective.mean_loss(null.eta)
    for _ in range(30):
        better = objective.mean_loss(null.eta + length[..., None] * change) <= null_loss
        if better.all():
            break
        length *= like(length, np.where(better, 1, 0.5)[:, None])
    length = length[..., None].to(factors.dtype)
    return factors * length.sqrt(), null.eta + length * change.to(factors.dtype)


def warm_factors(objective: Objective, chart: Factors, start: Estimate) -> Tensor:
    """Factors (B, K, size) near `start`, which may be of any rank."""
    _, loss = objective.loss_terms(start.coef, start.offset, start.eta)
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
