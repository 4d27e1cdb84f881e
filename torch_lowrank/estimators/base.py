"""What all four estimators share: from data to a problem, and from a solution to a model."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted, validate_data

from torch_lowrank.estimators import inputs, options
from torch_lowrank.layer import LowRankBilinearLayer
from torch_lowrank.losses import Loss
from torch_lowrank.penalties import Ridge
from torch_lowrank.solver import SOLVERS, Covariates, Design, Fits, Problem, Solution, Solver


@dataclass
class Response:
    """y as the loss reads it, (K, n), with the samples' weights and the attributes it sets."""

    y: NDArray
    weights: NDArray
    loss: Loss
    attributes: dict[str, Any]


@dataclass
class Task:
    """Checked data, as one full-rank fit without a penalty: the template for the real fits."""

    problem: Problem
    fits: Fits
    n_effective: float  # the number of samples that the weights stand for
    y_shift: NDArray  # (K,): what was subtracted from y
    attributes: dict[str, Any]
    table: Any  # X, if it came as a 2-D table


@contextmanager
def full_precision() -> Iterator[None]:
    """No autograd and no autocast, whatever the caller has switched on."""
    with (
        torch.inference_mode(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield


class LowRankModel(BaseEstimator, ABC):
    """η = ⟨X, C⟩ + γᵀz + b."""

    gamma_l1: float
    fit_intercept: bool
    tol: float
    max_iter: int
    matrix_shape: tuple[int, int] | None
    n_covariates: int
    device: str | torch.device | None

    @abstractmethod
    def _encode(self, y: Any, weights: NDArray) -> Response: ...

    @property
    def singular_values_(self) -> NDArray:
        """The singular values of `coef_`, descending: (r,), or (K, r) for several outputs."""
        return self._components()[1]

    @property
    def row_profiles_(self) -> NDArray:
        """The left singular vectors, (m, r) or (K, m, r), each with its largest entry positive."""
        return self._components()[0]

    @property
    def column_profiles_(self) -> NDArray:
        """The right singular vectors, (q, r) or (K, q, r)."""
        return self._components()[2]

    @full_precision()
    def activation_pattern(self, X: Any, *, z: Any = None) -> NDArray:
        """cov(X, η), in the shape of `coef_`: how each entry varies with the prediction.

        Read this, not the weights, to see where the signal is. A weight can be large because it
        cancels noise, and small because its neighbours carry the same signal.
        """
        design, eta = self._predict_with_design(X, z)
        centred = (eta - eta.mean(0)).T / max(len(eta) - 1, 1)
        pattern = design.adjoint(torch.tensor(centred, dtype=design.dtype, device=design.device))
        return pattern.numpy(force=True).reshape(self.coef_.shape)

    def to_layer(self) -> LowRankBilinearLayer:
        """A layer with the same η, on the CPU and in the type of `coef_`, ready to train."""
        check_is_fitted(self)
        coef, gamma, bias = map(torch.tensor, self._stacked())
        return LowRankBilinearLayer.from_dense(
            coef, self.rank_, gamma=gamma, bias=bias if self.fit_intercept else False
        )

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.input_tags.two_d_array = self.matrix_shape is not None
        return tags

    def _keep(self, arguments: dict[str, Any]) -> None:
        """Store the constructor's arguments under their own names, as scikit-learn requires."""
        self.__dict__.update({name: value for name, value in arguments.items() if name != "self"})

    def _solver(self, method: str = "auto") -> Solver:
        options.check_choice("solver", method, SOLVERS)
        options.check_number("tol", self.tol, 0)
        options.check_number("max_iter", self.max_iter, 1, whole=True)
        return Solver(method, self.tol, self.max_iter)

    def _task(self, X: Any, y: Any, z: Any, sample_weight: Any) -> Task:
        options.check_number("gamma_l1", self.gamma_l1, 0)
        options.check_number("n_covariates", self.n_covariates, 0, whole=True)
        options.check_choice("fit_intercept", self.fit_intercept, (True, False))
        options.check_matrix_shape(self.matrix_shape)
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        matrices, covariates = inputs.read_samples(X, z, self.matrix_shape, self.n_covariates)
        frequencies = inputs.read_weights(sample_weight, len(matrices))
        response = self._encode(inputs.to_numpy(y), frequencies)
        shares = response.weights / response.weights.sum()
        y_shift = (response.y * shares).sum(1)
        y_shift *= self.fit_intercept and response.loss.depends_on_residual

        device, dtype = options.resolve_device(self.device, matrices), inputs.working_type(matrices)
        weights, targets, table = (
            torch.tensor(values, dtype=torch.float64, device=device)
            for values in (shares, response.y - y_shift[:, None], covariates)
        )
        design = Design(matrices, dtype, device)
        design.prepare(weights, centre=self.fit_intercept)
        offsets = Covariates(
            table, weights, intercept=self.fit_intercept, dtype=dtype, whiten=not self.gamma_l1
        )
        rank = torch.tensor([min(design.shape)], device=device)
        # Fractional weights cannot be counts, so they stand for their effective sample size.
        n_effective = frequencies.sum()
        if (frequencies % 1).any():
            n_effective = 1 / ((frequencies / n_effective) ** 2).sum()
        names = {"covariate_names_": inputs.column_names(z)}
        return Task(
            Problem(design, offsets, response.loss, Ridge(), self.gamma_l1),
            Fits(targets.contiguous()[None], weights[None, None], weights.new_zeros(1), rank),
            float(n_effective),
            y_shift,
            response.attributes | names,
            X if inputs.is_table(X) else None,
        )

    def _adopt(self, task: Task, fits: Fits, solution: Solution) -> None:
        """Take a finished fit as this model. Only here, so that a failed fit loses nothing."""
        design, estimate = task.problem.design, solution.estimate
        if not np.isfinite(estimate.coef.sum().item() + solution.history.sum()):
            raise FloatingPointError(f"the fit overflowed {design.dtype}: rescale X or y")
        if task.problem.loss.couples_outputs and fits.rank == min(design.shape):
            # A constant in every class's C changes no probability, and `tv` does not see it either.
            is_free = task.problem.penalty.value(torch.ones_like(estimate.coef[0, 0])) == 0
            estimate.coef = estimate.coef - is_free * estimate.coef.mean()
        gamma, intercept = task.problem.covariates.restore(estimate.offset[0])
        intercept = (intercept - design.at_origin(estimate.coef[0])).numpy(
            force=True
        ) + task.y_shift
        if task.problem.loss.couples_outputs:  # only the differences between classes are defined
            intercept -= intercept.mean()
            gamma -= 0 if self.gamma_l1 else gamma.mean(0)
        support = estimate.coef != 0 if estimate.support is None else estimate.support
        squeeze = 0 if len(intercept) == 1 else slice(None)

        self.__dict__.update(task.attributes)
        self.coef_ = estimate.coef[0, squeeze].numpy(force=True).copy()
        self.support_ = support[0, squeeze].numpy(force=True).copy()
        self.gamma_, self.intercept_ = gamma[squeeze].numpy(force=True), intercept[squeeze]
        self.rank_, self.alpha_ = int(fits.rank), float(fits.alpha)
        self.threshold_ = getattr(task.problem.loss, "threshold", None)
        if fits.threshold is not None:
            self.threshold_ = fits.threshold[0, :, 0].numpy(force=True)[squeeze]
        self.n_iter_, self.n_passes_ = max(int(solution.n_iter[0]), 1), design.passes
        self.objective_history_ = solution.history[0]
        self.__dict__.pop("feature_names_in_", None)
        if task.table is not None:
            validate_data(self, task.table, skip_check_array=True)
        self.n_features_in_ = design.n_entries + gamma.shape[1]

        problem = self._why_no_optimum(task, fits, solution)
        if not (problem or solution.converged):
            remedy = f"raise max_iter (now {self.max_iter}), tol or alpha"
            if self.n_iter_ < self.max_iter:
                remedy = "rounding ended its progress, so use float64 data or raise alpha"
            problem = f"the fit stopped after {self.n_iter_} iterations, short of tol: {remedy}"
        if problem:
            warnings.warn(problem, ConvergenceWarning, stacklevel=3)

    def _why_no_optimum(self, task: Task, fits: Fits, solution: Solution) -> str | None:
        return None

    def _stacked(self) -> tuple[NDArray, NDArray, NDArray]:
        """C (K, m, q), γ (K, p) and b (K,)."""
        coef = self.coef_.reshape(-1, *self.coef_.shape[-2:])
        return coef, np.atleast_2d(self.gamma_), np.atleast_1d(self.intercept_)

    def _components(self) -> tuple[NDArray, NDArray, NDArray]:
        check_is_fitted(self)
        U, values, Vt = np.linalg.svd(self.coef_, full_matrices=False)
        signs = np.sign(np.take_along_axis(U, abs(U).argmax(-2)[..., None, :], -2))
        parts = U * signs, values, Vt.swapaxes(-2, -1) * signs
        return parts[0][..., : self.rank_], parts[1][..., : self.rank_], parts[2][..., : self.rank_]

    @full_precision()
    def _linear_predictor(self, X: Any, z: Any) -> NDArray:
        """η, (n, K)."""
        return self._predict_with_design(X, z)[1]

    def _predict_with_design(self, X: Any, z: Any) -> tuple[Design, NDArray]:
        check_is_fitted(self)
        coef, gamma, intercept = self._stacked()
        if inputs.is_table(X) and self.n_covariates == gamma.shape[1] and self.matrix_shape:
            validate_data(self, X, skip_check_array=True, reset=False)
        matrices, covariates = inputs.read_samples(X, z, self.matrix_shape, self.n_covariates)
        if matrices.shape[1:] != coef.shape[1:]:
            raise ValueError(
                f"X holds matrices of shape {tuple(matrices.shape[1:])}, but the model was fitted "
                f"on {coef.shape[1:]}"
            )
        if covariates.shape[1] != gamma.shape[1]:
            given = "z is missing" if z is None else f"z has {covariates.shape[1]} columns"
            raise ValueError(f"the model was fitted with {gamma.shape[1]} covariates, but {given}")
        names = inputs.column_names(z)
        if names and self.covariate_names_ and names != self.covariate_names_:
            raise ValueError(
                f"z has the columns {names}, but the model needs {self.covariate_names_}"
            )

        device = options.resolve_device(self.device, matrices)
        design = Design(matrices, inputs.working_type(matrices), device)
        design.remove_large_offset()
        weights = torch.tensor(coef, device=device)
        eta = design.apply(weights.to(design.dtype)).T + design.at_origin(weights)
        return design, eta.numpy(force=True) + np.einsum("np,kp->nk", covariates, gamma) + intercept
