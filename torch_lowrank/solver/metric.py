"""The preconditioner: the Gauss-Newton Hessian that the model of the covariance implies."""

import numpy as np
from numpy.typing import NDArray

from torch_lowrank.solver.arrays import Array, library_of, like, to_host
from torch_lowrank.solver.charts import Chart, Curvature
from torch_lowrank.solver.objective import Objective

_STIFF = 100  # times the curvature of the loss


class Metric:
    """The inverse Hessian at `point`. `gain` (B,) is the decrease that the fits still expect."""

    def __init__(
        self, objective: Objective, chart: Chart, point: Array, eta: Array, gain: NDArray
    ) -> None:
        covariance, covariates = objective.problem.design.covariance, objective.problem.covariates
        loss, self._xp = objective.loss_curvature(eta), library_of(point)
        in_coef, in_offset = objective.penalty_curvatures()
        reach = np.sqrt(2 * gain[:, None] / (loss * covariance.variance + in_coef[:, None]))
        kronecker, laplacian = covariance.remainder or covariance, objective.roughness()
        if laplacian is not None:
            # The smoothest modes are not as free as they seem, so a little stays on the identity.
            data = loss.mean(1) * covariance.variance
            in_coef = np.maximum(in_coef - laplacian, 0) + np.minimum(1e-3 * laplacian, data)
            # Only cosines show that a constant costs nothing, however stiff the rest is.
            is_stiff = (laplacian > _STIFF * data).any()
            kronecker = kronecker.in_cosines if is_stiff else kronecker.with_bases
            laplacian = laplacian / 4  # its mean eigenvalue
        curvature = Curvature(loss, in_coef, laplacian, objective.nuclear, reach, objective.rank)
        self._chart, self._spikes = chart, None
        self._on_coef = chart.inverse_metric(point, kronecker, curvature)
        self._on_offset = None
        if len(covariates):
            self._on_offset = covariates.inverse_metric(point, loss, in_offset)
        if covariance.spikes is not None:
            # Woodbury's identity adds loss · JᵀJ, where J maps a step to its scores on the spikes.
            self._spikes = like(point, covariance.spikes)
            jacobian = chart.pull_back_each(point, self._spikes)
            self._solved = self._xp.concat(self._on_coef(jacobian), axis=-1)
            core = to_host(jacobian @ self._solved.mT).astype(float)
            diagonal = np.einsum("...ii->...i", core)
            diagonal *= 1 + 100 * float(self._xp.finfo(point.dtype).eps)  # stays positive definite
            diagonal += 1 / loss[..., None]
            self._core = np.linalg.inv(core)

    def __call__(self, stack: Array) -> Array:
        """(B, K, s, D) -> the same."""
        pieces = self._on_coef(stack)
        if self._spikes is not None:
            scores = stack[..., : self._chart.size] @ self._solved.mT
            pieces = [self._xp.concat(pieces, axis=-1) - self._step_with(scores)]
        if self._on_offset is not None:
            pieces.append(self._chart.offset(stack) @ self._on_offset)
        return self._xp.concat(pieces, axis=-1)

    def bend(self, step: Array) -> Array:
        """The second-order term that keeps a step of both factors in its valley.

        The product of the two factors' steps moves C along the spikes, where the objective is
        steep. This term moves it back.
        """
        assert self._spikes is not None
        size, back = self._chart.size, self._xp.zeros_like(step)
        # C is quadratic in the factors, so the step's own C is half its derivative there.
        scores = step[:, :, None, :size] @ self._chart.pull_back_each(step, self._spikes).mT / 2
        back[..., :size] = self._step_with(-scores)[:, :, 0]
        return back

    def _step_with(self, scores: Array) -> Array:
        return like(scores, to_host(scores) @ self._core) @ self._solved
