"""How a fold is scored from its η alone, which the search has for the held-out samples too."""

import copy
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.metrics import check_scoring
from torch import Tensor

from torch_lowrank.estimators import inputs
from torch_lowrank.estimators.base import LowRankModel, Task
from torch_lowrank.estimators.search import Folds, Score
from torch_lowrank.losses import Huber, Squared


def by_loss(task: Task, folds: Folds) -> Score:
    """Minus the squared error, the absolute error for Huber, or else the loss above its floor.

    Several responses each count relative to their error at the mean, whatever their units.
    """
    loss, y = task.problem.loss, task.fits.y

    def errors(eta: Tensor) -> Tensor:
        if isinstance(loss, Huber | Squared):
            return (y - eta).abs() ** (1 if isinstance(loss, Huber) else 2)
        return loss.excess(y, eta.double())

    units = y.new_ones(())
    if y.shape[1] > 1 and not loss.couples_outputs:
        units = task.fits.mean(errors(loss.link(task.fits.mean(y))[..., None]))[..., None]
        units = torch.where(units > 0, units, torch.inf)
    return lambda eta: -folds.held_out(errors(eta) / units).numpy(force=True)


def by_scorer(
    task: Task, folds: Folds, model: LowRankModel, scoring: Any, y: NDArray, sample_weight: Any
) -> Score:
    """A scikit-learn scorer, run on a stand-in for the model that takes η in place of X."""
    if not (isinstance(scoring, str) or callable(scoring)):
        raise ValueError(f"scoring must be one scorer or its name, got {scoring!r}")
    scorer, stand_in = check_scoring(model, scoring), copy.copy(model)
    stand_in.__dict__.update(task.attributes, _linear_predictor=lambda eta, z: eta)
    held_out = (folds.test > 0).numpy(force=True)
    weights = inputs.read_weights(sample_weight, len(y))

    def score_fold(eta: NDArray, rows: NDArray) -> float:
        weighting = {} if sample_weight is None else {"sample_weight": weights[rows]}
        return scorer(stand_in, eta[rows], y[rows], **weighting)

    def score(eta: Tensor) -> NDArray:
        return np.array(list(map(score_fold, eta.mT.numpy(force=True) + task.y_shift, held_out)))

    return score
