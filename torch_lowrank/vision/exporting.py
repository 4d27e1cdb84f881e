"""An `ImageClassifier` as a graph that runs without this library."""

import json
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path

import torch

from torch_lowrank.io import atomic_write
from torch_lowrank.layer import LowRankBilinearLayer
from torch_lowrank.vision.classifier import ImageClassifier


def export_classifier(model: ImageClassifier, path: str | Path, overwrite: bool) -> None:
    suffix = Path(path).suffix.lower()
    if suffix not in (".onnx", ".pt2"):
        raise ValueError(f"{path} must end in .onnx or .pt2")
    if suffix == ".onnx" and find_spec("onnxscript") is None:
        raise ModuleNotFoundError("ONNX needs the 'onnx' extra: pip install \".[onnx]\"")
    model = deepcopy(model).cpu().to(memory_format=torch.contiguous_format).eval()
    for name, module in list(model.named_modules()):
        if isinstance(module, LowRankBilinearLayer):
            model.set_submodule(name, module.to_dense())
    for memory in model.memories:  # the graph needs no record of which images were seen
        del memory.trained, memory.held, memory.earlier, memory.maps
    inputs = {"images": model.mean.new_zeros(2, model.channels, *[model.image_size] * 2)}
    if model.covariates:
        inputs["z"] = model.mean.new_zeros(2, len(model.covariates))
    batch = tuple({0: torch.export.Dim.DYNAMIC} for _ in inputs)
    notes = {name: json.dumps(getattr(model, name)) for name in ("classes", "covariates", "resize")}
    with atomic_write(path, overwrite=overwrite) as draft:
        program = torch.export.export(model, tuple(inputs.values()), dynamic_shapes=batch)
        if suffix == ".pt2":
            torch.export.save(program, draft, extra_files=notes)
            return
        graph = torch.onnx.export(
            program, input_names=list(inputs), output_names=["probabilities"], verbose=False
        )
        assert graph is not None
        graph.model.metadata_props.update(notes)
        graph.save(draft, external_data=False)
