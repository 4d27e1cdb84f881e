"""The preconditioner: the Gauss-Newton Hessian that the model of the covariance implies."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_lowrank.solver.charts import Chart, Curvature
from torch_lowrank.solver.objective import Objective


class Metric:
    """The inverse Hessian at `point`. `gain` (B,) is the decrease that the fits still expect."""

    def __init__(
        self, objective: Objective, chart: Chart, point: Tensor, eta: Tensor, gain: Tensor
    ) -> None:
        covariance, covariates = objective.problem.design.covariance, objective.problem.covariates
        loss = objective.loss_curvature(eta)
        in_coef, in_offset = objective.penalty_curvatures()
        reach = (2 * gain[:, None] / (loss * covariance.variance + in_coef[:, None])).sqrt()
        kronecker, laplacian = covariance.remainder or covariance, objective.roughness()
        if laplacian is not None:
            # The smoothest modes are not as free as they seem, so a little stays on the identity.
            kept = torch.minimum(1e-3 * laplacian, loss.mean(1) * covariance.variance)
            in_coef = (in_coef - laplacian).clamp(min=0) + kept
            kronecker, laplacian = kronecker.in_cosines, laplacian / 4  # its mean eigenvalue
        curvature = Curvature(
            loss, in_coef, laplacian, objective.nuclear, reach, objective.fits.rank
        )
        self._chart, self._spikes = chart, covariance.spikes
        self._on_coef = chart.inverse_metric(point, kronecker, curvature)
        self._on_offset = covariates.inverse_metric(loss, in_offset) if len(covariates) else None
        if self._spikes is not None:
            # Woodbury's identity adds loss · JᵀJ, where J maps a step to its scores on the spikes.
            jacobian = chart.pull_back_each(point, self._spikes)
            self._solved = torch.cat(self._on_coef(jacobian), -1)
            core = (jacobian @ self._solved.mT).double()
            margin = 1 + 100 * torch.finfo(point.dtype).eps  # keeps the result positive definite
            core.diagonal(dim1=-2, dim2=-1).mul_(margin).add_(1 / loss[..., None])
            self._core = torch.linalg.inv_ex(core).inverse

    def __call__(self, stack: Tensor) -> Tensor:
        """(B, K, s, D) -> the same."""
        pieces = self._on_coef(stack)
        if self._spikes is not None:
            scores = stack[..., : self._chart.size] @ self._solved.mT
            pieces = [torch.cat(pieces, -1).sub_(self._step_with(scores))]
        if self._on_offset is not None:
            pieces.append(self._chart.offset(stack) @ self._on_offset)
        return torch.cat(pieces, -1)

    def bend(self, step: Tensor) -> Tensor:
        """The second-order term that keeps a step of both factors in its valley.

        The product of the two factors' steps moves C along the spikes, where the objective is
        steep. This term moves it back.
        """
        assert self._spikes is not None
        scores = self._chart.coef(step).flatten(2) @ self._spikes.flatten(1).T
        back = self._step_with(-scores[:, :, None])[:, :, 0]
        return F.pad(back, (0, step.shape[-1] - self._chart.size))

    def _step_with(self, scores: Tensor) -> Tensor:
        return (scores.double() @ self._core).to(scores.dtype) @ self._solved
