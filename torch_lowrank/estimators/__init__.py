"""The scikit-learn estimators."""

from torch_lowrank.estimators.cross_validated import LowRankClassifierCV, LowRankRegressorCV
from torch_lowrank.estimators.inputs import pack
from torch_lowrank.estimators.single import LowRankClassifier, LowRankRegressor

__all__ = [
    "LowRankClassifier",
    "LowRankClassifierCV",
    "LowRankRegressor",
    "LowRankRegressorCV",
    "pack",
]
