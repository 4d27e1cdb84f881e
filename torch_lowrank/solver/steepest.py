"""The paper's algorithm: `RiemannianLineSearch` driving a `LowRankBilinearLayer`."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_lowrank.layer import LowRankBilinearLayer
from torch_lowrank.optim import RiemannianLineSearch
from torch_lowrank.solver.batch import Solution
from torch_lowrank.solver.objective import Objective
from torch_lowrank.solver.progress import Progress


def descend(
    objective: Objective,
    coef: Tensor,
    offset: Tensor,
    null_loss: NDArray,
    tol: float,
    max_iter: int,
) -> Solution:
    """Riemannian steepest descent with Armijo steps, for a batch of one fit.

    A step lowers the smoothed objective, which with a norm in it is not the true one. The fit
    moves only to points that lower the true one too.
    """
    if objective.nuclear is not None:
        raise ValueError(
            "solver='steepest' keeps the rank fixed, while the optimum under penalty='nuclear' "
            "may drop rank: use solver='auto'"
        )
    # The layer works in standard units, so that one step size suits C, γ and b, and any y.
    size = float(null_loss[0] / objective.loss_curvature(torch.zeros_like(objective.fits.y)).mean())
    size = size**0.5 or 1.0
    unit = size / objective.problem.design.covariance.variance**0.5
    with torch.inference_mode(False):
        rank, gamma = int(objective.fits.rank), offset[0].clone() / size
        layer = LowRankBilinearLayer.from_dense(
            coef[0].clone() / unit, rank, gamma=gamma, bias=False
        )
        optimizer = RiemannianLineSearch(layer.parameters(), direction="steepest")

    def point() -> tuple[Tensor, Tensor]:
        return unit * layer.coef()[None], size * (gamma if layer.gamma is None else layer.gamma)[
            None
        ]

    def closure() -> Tensor:
        optimizer.zero_grad()
        coef, offset = point()
        with torch.inference_mode():
            terms, _ = objective.penalise(coef, offset, objective.loss_terms(coef, offset)[1])
        gradients = terms.coef_gradient.clone(), terms.offset_gradient.clone()
        ((coef * gradients[0]).sum() + (offset * gradients[1]).sum()).backward()
        return coef.new_tensor(terms.value[0])

    best, value = objective.settle(*point())
    progress = Progress.begin(objective, value, null_loss, tol)
    history, converged = [value], np.zeros_like(value, dtype=bool)
    while progress.iteration < max_iter and not converged:
        with torch.inference_mode(False):
            optimizer.step(closure)
        assert optimizer.last_step is not None
        smoothed = np.full_like(value, optimizer.last_step.loss)
        estimate, value = objective.settle(*point())
        best = estimate if value <= history[-1] else best
        history.append(np.minimum(value, history[-1]))
        if progress.record(value) and objective.norms:
            objective.advance(*point(), progress.round_start - smoothed, progress.allowance())
            progress.round_start = smoothed
        converged = progress.has_settled(smoothed) & (progress.iteration >= 16)
    progress.history = np.stack(history, 1)
    return progress.solution(best, objective.floor, converged)
