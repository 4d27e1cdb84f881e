"""The saved-model format: a folder with `model.json` and one safetensors file.

The weights file is named after its checksum and written first. Replacing `model.json`, which
names it, is the single step that publishes a model, so a folder always holds a whole one.
"""

import hashlib
import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch

from torch_lowrank import __version__
from torch_lowrank.io.atomic import atomic_write, refuse_overwrite

FORMAT = "torch_lowrank"
FORMAT_VERSION = 2
INDEX = "model.json"
_WEIGHTS = re.compile(r"weights-[0-9a-f]{16}\.safetensors")


class SavedModel(NamedTuple):
    kind: str
    state: dict[str, Any]


def write_model(
    path: str | Path, kind: str, state: dict[str, Any], *, overwrite: bool = False
) -> None:
    """Save a nest of dicts, lists, tuples, numbers, strings, arrays and tensors in a folder."""
    folder = Path(path)
    refuse_overwrite(folder / INDEX, overwrite)
    tensors: dict[str, torch.Tensor] = {}
    encoded = _encode(state, "", tensors)
    weights = safetensors.torch.save(tensors)
    index = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "library_version": __version__,
        "kind": kind,
        "weights": _weights_name(weights),
        "state": encoded,
    }
    with atomic_write(folder / index["weights"], overwrite=True) as draft:
        draft.write_bytes(weights)
    with atomic_write(folder / INDEX, overwrite=overwrite) as draft:
        draft.write_text(json.dumps(index, indent=1, allow_nan=False) + "\n", encoding="utf-8")
    _remove_weights(folder, keep=index["weights"])


def remove_model(folder: Path) -> None:
    """Delete a model's own files, and its folder if nothing else is in it."""
    (folder / INDEX).unlink()
    _remove_weights(folder)
    if not any(folder.iterdir()):
        folder.rmdir()


def _remove_weights(folder: Path, keep: object = None) -> None:
    for file in folder.iterdir():
        if _WEIGHTS.fullmatch(file.name) and file.name != keep:
            file.unlink()


def read_model(path: str | Path) -> SavedModel:
    """Read what `write_model` wrote. Raises ValueError for a damaged or too new model."""
    folder = Path(path)
    if not (folder / INDEX).is_file():
        raise FileNotFoundError(f"{folder} is not a saved model: expected a folder with {INDEX}")
    try:
        index = json.loads((folder / INDEX).read_bytes())
        if index["format"] != FORMAT:
            raise ValueError(f"its format is {index['format']!r}")
        if index["format_version"] > FORMAT_VERSION:
            raise ValueError(
                f"it has format version {index['format_version']}, newer than the version "
                f"{FORMAT_VERSION} that this release reads; upgrade torch_lowrank"
            )
        if not _WEIGHTS.fullmatch(index["weights"]):
            raise ValueError(f"{index['weights']!r} is not the name of a weights file")
        weights = (folder / index["weights"]).read_bytes()
        if _weights_name(weights) != index["weights"]:
            raise ValueError(f"{index['weights']} is truncated or damaged")
        return SavedModel(index["kind"], _decode(index["state"], safetensors.torch.load(weights)))
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{folder / INDEX} is truncated or damaged: {error!r}") from error
    except ValueError as error:
        raise ValueError(f"cannot load {folder}: {error}") from error


def _weights_name(weights: bytes) -> str:
    return f"weights-{hashlib.sha256(weights).hexdigest()[:16]}.safetensors"


def _encode(value: Any, name: str, tensors: dict[str, torch.Tensor]) -> Any:
    """The JSON form of `value`. What JSON lacks is tagged {"$type": ...}; arrays go to tensors."""

    def each(items: Any) -> list[Any]:
        return [_encode(item, f"{name}/{i}", tensors) for i, item in enumerate(items)]

    def store(tensor: torch.Tensor) -> str:
        key = name.lstrip("/")
        tensors[key] = tensor.detach().to("cpu", copy=True).contiguous()
        return key

    match value:
        case np.generic():
            return _encode(value.item(), name, tensors)
        case float() if not math.isfinite(value):
            return {"$float": str(value)}
        case None | bool() | int() | float() | str():
            return value
        case torch.Tensor():
            return {"$tensor": store(value)}
        case np.ndarray() if value.dtype.kind in "biuf":
            return {"$array": store(torch.from_numpy(value.copy()))}
        case np.ndarray() if value.dtype.kind in "UO":
            tag = "$strings" if value.dtype.kind == "U" else "$objects"
            return {tag: each(value.ravel()), "shape": list(value.shape)}
        case list():
            return each(value)
        case tuple() | range():
            return {"$tuple": each(value)}
        case dict() if all(isinstance(key, str) and not set(key) & set("$/") for key in value):
            return {key: _encode(item, f"{name}/{key}", tensors) for key, item in value.items()}
        case dict():
            return {"$items": each(map(list, value.items()))}
    raise TypeError(f"cannot save {name.lstrip('/')}, a {type(value).__name__}, without pickling")


def _decode(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    match value:
        case {"$float": text}:
            return float(text)
        case {"$tensor": key}:
            return tensors[key]
        case {"$array": key}:
            return tensors[key].numpy()
        case {"$strings": items, "shape": shape}:
            return np.array(items, dtype=str).reshape(shape)
        case {"$objects": items, "shape": shape}:
            return np.fromiter(_decode(items, tensors), dtype=object).reshape(shape)
        case {"$tuple": items}:
            return tuple(_decode(items, tensors))
        case {"$items": items}:
            return dict(_decode(items, tensors))
        case dict():
            return {key: _decode(item, tensors) for key, item in value.items()}
        case list():
            return [_decode(item, tensors) for item in value]
    return value
