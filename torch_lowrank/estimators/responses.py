"""Regression and classification: how y becomes a response, and η a prediction."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import log_softmax
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from torch_lowrank.estimators import inputs, options
from torch_lowrank.estimators.base import LowRankModel, Response, Task
from torch_lowrank.losses import Logistic, Loss, Poisson, Softmax
from torch_lowrank.solver import Fits, Solution


class Regression(RegressorMixin, LowRankModel):
    loss: str | Loss
    y_ndim_: int

    def predict(self, X: Any, *, z: Any = None) -> NDArray:
        """The mean response: (n,), or (n, K) if y had that shape."""
        eta = torch.from_numpy(self._linear_predictor(X, z))
        mean = options.resolve_loss(self.loss).inverse_link(eta).numpy(force=True)
        return mean[:, 0] if self.y_ndim_ == 1 else mean

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, z: Any = None) -> float:
        """R²."""
        y, sample_weight = inputs.to_numpy(y), inputs.to_numpy(sample_weight)
        return float(r2_score(y, self.predict(X, z=z), sample_weight=sample_weight))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = self.loss in ("poisson", Poisson())
        return tags

    def _encode(self, y: Any, weights: NDArray) -> Response:
        loss = options.resolve_loss(self.loss)
        y = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y")
        inputs.check_length("y", y, len(weights))
        if isinstance(loss, Poisson) and y.min() < 0:
            raise ValueError(f"y must not be negative for loss='poisson', got {y.min()}")
        return Response(y.reshape(len(y), -1).T, weights, loss, {"y_ndim_": y.ndim})


class Classification(ClassifierMixin, LowRankModel):
    class_weight: str | dict[Any, float] | None
    classes_: NDArray

    def decision_function(self, X: Any, *, z: Any = None) -> NDArray:
        """η: the log-odds (n,) of `classes_[1]` for two classes, else (n, K)."""
        eta = self._linear_predictor(X, z)
        return eta[:, 0] if eta.shape[1] == 1 else eta

    def predict_log_proba(self, X: Any, *, z: Any = None) -> NDArray:
        """(n, classes), in the order of `classes_`."""
        eta = self._linear_predictor(X, z)
        return log_softmax(np.hstack([0 * eta, eta]) if eta.shape[1] == 1 else eta, axis=1)

    def predict_proba(self, X: Any, *, z: Any = None) -> NDArray:
        """(n, classes), in the order of `classes_`."""
        return np.exp(self.predict_log_proba(X, z=z))

    def predict(self, X: Any, *, z: Any = None) -> NDArray:
        """The likeliest class of each sample."""
        likeliest = self.predict_log_proba(X, z=z).argmax(1)
        return self.classes_[likeliest]

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, z: Any = None) -> float:
        """Accuracy."""
        y, sample_weight = inputs.to_numpy(y), inputs.to_numpy(sample_weight)
        return float(accuracy_score(y, self.predict(X, z=z), sample_weight=sample_weight))

    def _encode(self, y: Any, weights: NDArray) -> Response:
        y = column_or_1d(check_array(y, dtype=None, ensure_2d=False, input_name="y"), warn=True)
        inputs.check_length("y", y, len(weights))
        if y.dtype.kind not in "biuU":  # these hold labels for certain
            check_classification_targets(y)
        counted = weights > 0
        classes = np.unique(y[counted])
        if len(classes) < 2:
            raise ValueError(f"y must hold at least two classes, got one class: {classes.tolist()}")
        indicators = (y == classes[:, None]).astype(np.float64)
        if self.class_weight is not None:
            factors = compute_class_weight(
                self.class_weight, classes=classes, y=y[counted], sample_weight=weights[counted]
            )
            if not (np.isfinite(factors).all() and factors.min() >= 0 and factors.any()):
                raise ValueError(
                    f"class_weight must be finite and not negative, got {self.class_weight}"
                )
            weights = weights * (factors[:, None] * indicators).sum(0)
        if len(classes) == 2:
            return Response(indicators[1:], weights, Logistic(), {"classes_": classes})
        return Response(indicators, weights, Softmax(), {"classes_": classes})

    def _why_no_optimum(self, task: Task, fits: Fits, solution: Solution) -> str | None:
        covariates, counted = task.problem.covariates, fits.weights[0, 0] > 0
        members = fits.y[0][:, counted] > 0

        def separates(eta: torch.Tensor) -> bool:
            """Whether η ranks some class above all others, or gets every sample right."""
            eta = eta[0][:, counted]
            lowest_member = eta.masked_fill(~members, torch.inf).amin(1)
            stands_out = (lowest_member > eta.masked_fill(members, -torch.inf).amax(1)).any()
            all_right = len(eta) > 1 and members.gather(0, eta.argmax(0)[None]).all()
            return bool(stands_out or all_right)

        free_gamma = covariates.n_covariates and not self.gamma_l1
        if free_gamma and separates(covariates.apply(solution.estimate.offset)):
            return "z alone separates the classes, so γ has no optimum: set gamma_l1 above 0"
        if not self.alpha_ and separates(solution.estimate.eta):
            return "the classes are separable, so with alpha=0 there is no optimum: raise alpha"
        return None
