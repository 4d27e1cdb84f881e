"""The `predict` command."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from torch_lowrank.cli.messages import naming
from torch_lowrank.io import class_columns, read_model, read_samples
from torch_lowrank.io.arrays import ARRAY_SUFFIXES
from torch_lowrank.saving import restore

Columns = dict[str, np.ndarray]


def run(
    folder: Path,
    data: Path,
    *,
    table: Path | None,
    x: str,
    z: list[str] | None,
    sample_axis: int | None,
    path: str,
    device: str | None,
) -> Columns:
    """The columns of the table of predictions."""
    saved = read_model(folder)
    with naming(folder):
        model = restore(saved)
    holds_arrays = data.suffix.lower() in ARRAY_SUFFIXES and not data.is_dir()

    def images(covariates: Any) -> Any:
        from torch_lowrank.vision import read_images

        return read_images(data, manifest=table, path=path, covariates=covariates, labelled=False)

    if isinstance(model, nn.Module):
        if holds_arrays:
            raise ValueError(f"{folder} classifies images, but {data} is an array file")
        return _image_columns(model, images(model.covariates), device)

    inputs = saved.state["inputs"]
    names = z or inputs.get("covariates", ["z"] if np.size(model.gamma_) else [])
    shape = model.coef_.shape[-2:]
    if holds_arrays:
        samples = read_samples(
            data,
            table=table if names else None,
            x=x,
            y=None,
            z=names,
            sample_axis=sample_axis,
            matrix_shape=shape,
        )
        columns = {}
    elif inputs.get("images"):
        from torch_lowrank.vision.resizing import FORMAT_1_RESIZE

        format_1 = {"keep_brightness": True, "channels": 3, "resize": FORMAT_1_RESIZE}
        found = images(names)
        samples = found.samples(shape[0], **inputs.get("pixels", format_1))
        columns = {"file": found.files}
    else:
        raise ValueError(f"{folder} was fitted on arrays, but {data} is not .npz, .mat or .npy")
    with naming(data):
        model.set_params(device=device)
        if hasattr(model, "predict_proba"):
            return columns | class_columns(
                model.classes_, model.predict_proba(samples.X, z=samples.z)
            )
        outputs = model.predict(samples.X, z=samples.z).reshape(len(samples.X), -1).T
    return {f"prediction_{k + 1}" if k else "prediction": y for k, y in enumerate(outputs)}


def _image_columns(model: Any, images: Any, device: str | None) -> Columns:
    from torch_lowrank.vision.runtime import pick_device

    predictions = model.to(pick_device(device)).predictions(images, progress=True)
    return {"file": images.files} | class_columns(model.classes, *predictions)
