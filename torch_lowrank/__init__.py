"""Models η = ⟨X, C⟩ + γᵀz + b for matrix-valued samples, with C of low rank."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch_lowrank.estimators import (
        LowRankClassifier,
        LowRankClassifierCV,
        LowRankRegressor,
        LowRankRegressorCV,
        pack,
    )
    from torch_lowrank.layer import LowRankBilinearLayer
    from torch_lowrank.manifold import FixedRank
    from torch_lowrank.saving import load, save

__version__ = "0.3.0"
__all__ = [
    "FixedRank",
    "LowRankBilinearLayer",
    "LowRankClassifier",
    "LowRankClassifierCV",
    "LowRankRegressor",
    "LowRankRegressorCV",
    "load",
    "pack",
    "save",
]

# Names load on first use, so that the layer does not wait for scikit-learn.
_HOMES = dict.fromkeys(__all__, "estimators") | {
    "FixedRank": "manifold",
    "LowRankBilinearLayer": "layer",
    "load": "saving",
    "save": "saving",
}
_SUBMODULES = ("datasets", "io", "losses", "optim", "penalties", "plot", "vision")


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in _SUBMODULES:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES]
