"""Estimators as plain data: their options and their fitted attributes."""

import dataclasses
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted

from torch_lowrank import estimators, losses, penalties
from torch_lowrank.io import SavedModel, write_model

_KINDS = ("LowRankClassifier", "LowRankClassifierCV", "LowRankRegressor", "LowRankRegressorCV")
_TERMS = {
    name: term
    for module in (losses, penalties)
    for name, term in vars(module).items()
    if isinstance(term, type) and dataclasses.is_dataclass(term)
}


class _NotDataError(TypeError):
    """An object that only a pickle could hold."""


def save_estimator(
    estimator: Any,
    path: str | Path,
    *,
    inputs: dict[str, Any] | None = None,
    overwrite: bool = False,
) -> None:
    """Save a fitted estimator. `inputs` records how its X and z were read from files.

    Our own losses and penalties are saved. Splitters, scorers and custom penalties play no part
    in prediction, and are left out with a warning. A custom loss does, and is refused.
    """
    kind = type(estimator).__name__
    if kind not in _KINDS:
        raise TypeError(f"cannot save a {kind}, only an ImageClassifier or {', '.join(_KINDS)}")
    check_is_fitted(estimator)
    fitted = {name: value for name, value in vars(estimator).items() if _is_fitted_name(name)}
    params = estimator.get_params(deep=False) | {"device": None}
    state: dict[str, Any] = {"params": {}, "fitted": {}, "inputs": inputs or {}}
    for part, values in ("params", params), ("fitted", fitted):
        for name, value in values.items():
            try:
                state[part][name] = _describe(value)
            except _NotDataError as error:
                if name.startswith("loss"):
                    raise TypeError(f"cannot save the custom loss {value!r}") from None
                message = f"{name} holds a {error}, which is not saved; predictions do not use it"
                warnings.warn(message, stacklevel=3)
    write_model(path, kind, state, overwrite=overwrite)


def restore_estimator(saved: SavedModel) -> Any:
    if saved.kind not in _KINDS:
        raise ValueError(f"the folder holds a {saved.kind}, not a model that this release can use")
    estimator = getattr(estimators, saved.kind)(**_rebuild(saved.state["params"]))
    for name, value in _rebuild(saved.state["fitted"]).items():
        if _is_fitted_name(name):
            setattr(estimator, name, value)
    return estimator


def _is_fitted_name(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


def _describe(value: Any) -> Any:
    """`value` with each of our losses and penalties replaced by its name and fields."""
    if type(value) in _TERMS.values():
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"term": type(value).__name__, "fields": _describe(fields)}
    return value if _is_plain(value) else _map(_describe, value)


def _rebuild(value: Any) -> Any:
    match value:
        case {"term": name, "fields": fields}:
            return _TERMS[name](**_rebuild(fields))
    return value if _is_plain(value) else _map(_rebuild, value)


def _is_plain(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype != object
    return value is None or isinstance(value, int | float | str | range | np.generic | torch.Tensor)


def _map(function: Callable[[Any], Any], nest: Any) -> Any:
    match nest:
        case dict():
            return {key: function(item) for key, item in nest.items()}
        case list() | tuple():
            return type(nest)(map(function, nest))
        case np.ndarray():
            return np.fromiter(map(function, nest.flat), dtype=object).reshape(nest.shape)
    raise _NotDataError(type(nest).__name__)
