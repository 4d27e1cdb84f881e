"""The estimators that fit one model."""

from dataclasses import replace
from typing import Any, Self

import torch

from torch_lowrank.estimators import options
from torch_lowrank.estimators.base import LowRankModel, Task, full_precision
from torch_lowrank.estimators.plug_in import plug_in
from torch_lowrank.estimators.responses import Classification, Regression
from torch_lowrank.losses import Loss
from torch_lowrank.penalties import Penalty
from torch_lowrank.solver import Estimate


class SingleFit(LowRankModel):
    rank: int | None
    penalty: str | Penalty
    alpha: float | str
    solver: str
    warm_start: bool

    def fit(self, X: Any, y: Any, *, z: Any = None, sample_weight: Any = None) -> Self:
        """Fit to X (n, m, q), y (n,), covariates z (n, p) and frequencies `sample_weight` (n,)."""
        solver, penalty = (
            self._solver(self.solver),
            options.resolve_penalty("penalty", self.penalty),
        )
        options.check_choice("warm_start", self.warm_start, (True, False))
        chooses_alpha = isinstance(self.alpha, str) and self.alpha == "auto"
        if not chooses_alpha:
            options.check_number("alpha (if not 'auto')", self.alpha, 0)
        with full_precision():
            task = self._task(X, y, z, sample_weight)
            task.problem = replace(task.problem, penalty=penalty)
            task.fits.rank.fill_(options.resolve_rank("rank", self.rank, task.problem.design.shape))
            task.fits.alpha.fill_(0.0 if chooses_alpha else float(self.alpha))
            fits, pilot = plug_in(task, self.tol, chooses_alpha=chooses_alpha)
            start = self._previous_fit(task) or (pilot if self.solver == "auto" else None)
            self._adopt(task, fits, solver(task.problem, fits, start))
        return self

    def _previous_fit(self, task: Task) -> Estimate | None:
        if not (self.warm_start and hasattr(self, "coef_")):
            return None
        design, covariates = task.problem.design, task.problem.covariates
        coef, gamma, bias = (torch.tensor(part, device=design.device) for part in self._stacked())
        needed = (task.fits.y.shape[1], *design.shape, covariates.n_covariates)
        if (*coef.shape, gamma.shape[1]) != needed:
            raise ValueError(
                f"warm_start needs the outputs, matrix shape and covariates of the last fit, "
                f"{(*coef.shape, gamma.shape[1])}, got {needed}"
            )
        bias = bias + design.at_origin(coef) - bias.new_tensor(task.y_shift)
        offset = covariates.standardise(gamma, bias)
        return Estimate.at(task.problem, coef.to(design.dtype)[None], offset[None])


class LowRankRegressor(Regression, SingleFit):
    """Regression on matrices, with a coefficient matrix of low rank.

    With η_i = ⟨X_i, C⟩ + γᵀz_i + b, it minimises

        Σ w_i ℓ(y_i, η_i) / Σ w_i + alpha · P(C) + gamma_l1 · ‖γ‖₁   subject to rank(C) ≤ rank.

    Each column of a 2-D y has its own C, γ and b.

    Args:
        rank: an upper bound; None is full rank.
        loss: "squared", "huber", "poisson", or a `losses.Loss`.
        penalty: "ridge", "l1", "tv", "nuclear", a sum such as "l1+tv", or a `penalties.Penalty`.
        alpha: the strength of the penalty; "auto" estimates it without splitting the data.
        gamma_l1: the strength of an ℓ1 penalty on γ, which gives exact zeros.
        fit_intercept: whether there is a b. It is never penalised.
        solver: "auto", or "steepest" for plain Riemannian steepest descent.
        tol: the accuracy of η, relative to the residuals. A smooth objective ends within about
            tol² of its least value, relatively.
        max_iter: the most iterations.
        warm_start: begin at the last fit.
        matrix_shape: (m, q), to read X from a table made by `pack`. One side may be -1.
        n_covariates: the number of columns at the end of that table that are z.
        device: where to compute. By default, where X is.

    Attributes:
        coef_: C, (m, q), or (K, m, q) for several outputs.
        gamma_, intercept_: γ, (p,) or (K, p), and b, a number or (K,).
        support_: which entries of C an `l1` penalty selects.
        rank_, alpha_, threshold_: the rank, alpha and estimated Huber threshold that were used.
        n_iter_, n_passes_, objective_history_: iterations, passes over X, and the objective at
            the start and after each iteration.
    """

    def __init__(
        self,
        rank: int | None = 3,
        *,
        loss: str | Loss = "squared",
        penalty: str | Penalty = "ridge",
        alpha: float | str = "auto",
        gamma_l1: float = 0.0,
        fit_intercept: bool = True,
        solver: str = "auto",
        tol: float = 3e-3,
        max_iter: int = 5000,
        warm_start: bool = False,
        matrix_shape: tuple[int, int] | None = None,
        n_covariates: int = 0,
        device: str | torch.device | None = None,
    ) -> None:
        self._keep(locals())


class LowRankClassifier(Classification, SingleFit):
    """Classification of matrices, with coefficient matrices of low rank.

    Two classes share one C under the logistic loss; three or more have one each under the softmax
    loss. The objective, the other options and the attributes are those of `LowRankRegressor`.

    Args:
        class_weight: None, "balanced", or a weight for each class. It multiplies `sample_weight`.

    Attributes:
        classes_: the labels, sorted.
    """

    def __init__(
        self,
        rank: int | None = 3,
        *,
        penalty: str | Penalty = "ridge",
        alpha: float | str = "auto",
        gamma_l1: float = 0.0,
        fit_intercept: bool = True,
        class_weight: str | dict[Any, float] | None = None,
        solver: str = "auto",
        tol: float = 3e-3,
        max_iter: int = 5000,
        warm_start: bool = False,
        matrix_shape: tuple[int, int] | None = None,
        n_covariates: int = 0,
        device: str | torch.device | None = None,
    ) -> None:
        self._keep(locals())
