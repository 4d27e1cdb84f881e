"""The covariates z and the intercept, in standard units."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_lowrank.solver.arrays import Array, like, to_host


class Covariates:
    """The map from an offset (..., P) to its part of η, (..., n).

    An offset holds the coefficients of the standardised z, then the intercept if there is one.
    """

    def __init__(
        self,
        z: Tensor,
        weights: Tensor,
        *,
        intercept: bool,
        dtype: torch.dtype,
        whiten: bool = True,
    ) -> None:
        """z (n, p) and weights (n,) are float64.

        With `whiten` the columns are also made uncorrelated, so that float32 can tell a year from
        its square. A penalty on γ needs them as they are.
        """
        shares = weights / weights.sum()
        self.n_covariates, self.has_intercept = z.shape[1], intercept
        self.mean = shares @ z if intercept else z.new_zeros(self.n_covariates)
        spread = (shares @ (z - self.mean).square()).sqrt()
        # A constant column only repeats the intercept; its γ stays 0.
        self.inverse_scale = torch.where(spread > 1e-12 * self.mean.abs(), 1 / spread, 0)
        self._to_gamma, self._from_gamma = self.inverse_scale.diag(), spread.diag()
        rows = ((z - self.mean) * self.inverse_scale).T
        values, basis = torch.linalg.eigh(rows * shares @ rows.T)
        values = values * (values > 1e-12)  # the rest belong to duplicated columns
        if whiten:
            turn = basis.T * torch.where(values > 0, values.rsqrt(), 0)[:, None]
            rows, self._to_gamma = turn @ rows, turn @ self._to_gamma
            self._from_gamma = self._from_gamma @ basis * values.sqrt()
            values, basis = values.sign(), torch.ones_like(values).diag()
        ones = z.new_ones(int(intercept))
        self.rows = torch.cat([rows, ones[:, None].expand(-1, len(z))]).to(dtype)
        self._values = to_host(torch.cat([values, ones]))
        self._basis = torch.block_diag(basis, ones.diag()).to(dtype)
        self._is_gamma = np.arange(len(self.rows)) < self.n_covariates

    def __len__(self) -> int:
        return self.rows.shape[0]

    def apply(self, offset: Array) -> Array:
        return offset @ like(offset, self.rows)

    def adjoint(self, residual: Array) -> Array:
        return residual @ like(residual, self.rows).T

    def inverse_metric(self, point: Array, loss: NDArray, penalty: NDArray) -> Array:
        """(B, K, P, P), from the curvatures of the loss (B, K) and of the penalty on γ (B,).

        Steps keep out of the directions that neither of them determines.
        """
        values = loss[..., None] * self._values + penalty[:, None, None] * self._is_gamma
        basis, inverses = like(point, self._basis), like(point, np.where(values > 0, 1 / values, 0))
        return basis * inverses[..., None, :] @ basis.T

    def restore(self, offset: Tensor) -> tuple[Tensor, Tensor]:
        """γ (..., p) and b (...) for z as it was given, in float64."""
        gamma = offset[..., : self.n_covariates].double() @ self._to_gamma
        return gamma, offset[..., self.n_covariates :].double().sum(-1) - gamma @ self.mean

    def standardise(self, gamma: Tensor, intercept: Tensor) -> Tensor:
        """The offset that `restore` turns into these."""
        at_mean = (intercept + gamma @ self.mean)[..., None]
        return torch.cat([gamma @ self._from_gamma, at_mean], -1)[..., : len(self)].to(
            self.rows.dtype
        )
