"""Telling one training run from another, so that only the same run resumes from a checkpoint."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torch_lowrank.io.models import INDEX, read_model
from torch_lowrank.vision.classifier import ImageClassifier
from torch_lowrank.vision.images import ImageSet
from torch_lowrank.vision.recipe import Recipe
from torch_lowrank.vision.storage import settings


def identify(
    model: ImageClassifier, sets: Iterable[ImageSet], recipe: Recipe, augment: Any, init_head: bool
) -> dict[str, Any]:
    """All that decides the result of a run, under names that a message can use."""
    columns = (
        c for s in sets for c in (s.fingerprints(), s.labels, s.groups, s.z) if c is not None
    )
    # Rounded, since the measured pixel statistics may differ in their last bits.
    tensors = (t.to(torch.bfloat16) for t in model.state_dict().values())
    return {
        **asdict(recipe),
        "model": settings(model),
        "init_head": init_head,
        "images": _digest(ascii(column.tolist()).encode() for column in columns),
        "starting weights": _digest(
            t.to("cpu", torch.float32).contiguous().numpy() for t in tensors
        ),
        "augmentation": _digest([_describe(augment).encode()]),
    }


def read_checkpoint(folder: str | Path, identity: dict[str, Any]) -> dict[str, Any] | None:
    """The state that this very run left in `folder`, if any. Another run's is refused."""
    if not Path(folder, INDEX).exists():
        return None
    kind, state = read_model(folder)
    if kind != "checkpoint":
        raise ValueError(f"{folder} holds a saved {kind}, not a checkpoint")
    if changed := [key for key in identity if state["identity"].get(key) != identity[key]]:
        raise ValueError(
            f"{folder} is the checkpoint of a run with other {', '.join(changed)}; repeat that "
            "run's settings, or remove the checkpoint to start afresh. "
            "torch_lowrank.load opens the model in it"
        )
    return state


def _digest(contents: Iterable[bytes | np.ndarray]) -> str:
    digest = hashlib.sha256()
    for content in contents:
        digest.update(content)  # type: ignore[arg-type]
    return digest.hexdigest()[:16]


def _describe(transform: Any) -> str:
    """A transform's text, code and plain settings, without the addresses that change each run."""
    parts = [transform]
    function = transform if hasattr(transform, "__code__") else type(transform).__call__
    if code := getattr(function, "__code__", None):
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        values = [
            *cells,
            *(function.__defaults__ or ()),
            *getattr(transform, "__dict__", {}).values(),
        ]
        parts += [code.co_code, code.co_names, code.co_consts]
        parts += [value for value in values if isinstance(value, int | float | str | tuple)]
    return re.sub(r" at 0x\w+(, file .*?, line \d+)?", "", repr(parts))
