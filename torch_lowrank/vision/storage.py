"""An `ImageClassifier` as plain data, and back."""

from collections import defaultdict
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torch_lowrank.io import write_model
from torch_lowrank.layer import LowRankBilinearLayer
from torch_lowrank.vision.backbone import Backbone
from torch_lowrank.vision.classifier import ImageClassifier
from torch_lowrank.vision.head import LowRankHead
from torch_lowrank.vision.memory import Memory
from torch_lowrank.vision.net import LowRankNet
from torch_lowrank.vision.resizing import FORMAT_1_RESIZE
from torch_lowrank.vision.runtime import evaluating
from torch_lowrank.vision.zoo import load_cnn

# The attributes that format 1 lacks, with the values under which its models predict as they did.
_FORMAT_1: dict[str, Any] = {
    "resize": FORMAT_1_RESIZE,
    "views": 1,
    "relative": False,
    "keep_brightness": True,
    "measured": True,
}


def settings(model: ImageClassifier) -> dict[str, Any]:
    """What, beside the state dict, makes up `model`. Of a network not ours, only the outside."""
    names = "classes", "image_size", "channels", *_FORMAT_1
    state = {name: getattr(model, name) for name in names} | {"covariates": list(model.covariates)}
    net = model.net
    if isinstance(net, LowRankNet) and isinstance(net.head.layer, LowRankBilinearLayer):
        state |= {"stage": net.backbone.stage, "rank": net.head.layer.rank, "grid": net.head.grid}
        state |= {"backbone": net.backbone.likely_names}
        state |= {"transform_input": net.backbone.transform_input}
    return state


def save_classifier(model: ImageClassifier, path: str | Path, overwrite: bool) -> None:
    state = settings(model)
    names = state.pop("backbone", [])
    state["architecture"] = next((name for name in names if _rebuilds(model, state, name)), None)
    state |= {"history": model.history, "weights": dict(model.state_dict())}
    write_model(path, "ImageClassifier", state, overwrite=overwrite)


def restore_classifier(state: dict[str, Any], cnn: nn.Module | None = None) -> ImageClassifier:
    """The model whose `save` wrote `state`."""
    state = _FORMAT_1 | {"channels": 3} | state
    ours = "stage" in state
    if cnn is None and state["architecture"] is None:
        what = "backbone" if ours else "network"
        raise ValueError(f"the model has a custom {what}; open it with load(path, cnn=...)")
    with torch.random.fork_rng([]):
        cnn = _stock(state, state["architecture"]) if cnn is None else cnn
        net = _network(state, cnn) if ours else deepcopy(cnn).cpu()
        for head in (module for module in net.modules() if isinstance(module, LowRankHead)):
            head.widen(len(state["classes"]))  # the model may have gained classes
        model = ImageClassifier(
            net, state["classes"], covariates=state["covariates"], image_size=state["image_size"]
        )
    memories: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in state["weights"].items():
        if key.startswith("memories."):
            _, index, name = key.split(".")
            memories[index][name] = tensor
    model.memories.extend(Memory(**tensors) for tensors in memories.values())
    try:
        model.load_state_dict(state["weights"])
    except RuntimeError as error:
        raise ValueError(f"the saved weights are not for this network: {error}") from error
    for name in (*_FORMAT_1, "history"):
        setattr(model, name, state[name])
    return model.eval()


def restore_checkpoint(state: dict[str, Any], cnn: nn.Module | None = None) -> ImageClassifier:
    """The model at the epoch that an unfinished run had kept."""
    model = state["identity"].get("model", state["identity"])  # format 1 has it at the top
    model = model | {"weights": state["best"], "history": state["history"]}
    for name in model.get("backbone", []) if cnn is None else []:
        with suppress(ValueError):
            return restore_classifier(model | {"architecture": name})
    return restore_classifier(model | {"architecture": None}, cnn)


def _stock(state: dict[str, Any], name: str) -> nn.Module:
    cnn: Any = load_cnn(name, pretrained=False, image_size=state["image_size"])
    if state.get("transform_input"):  # pretrained GoogLeNet and Inception rescale their input
        cnn.transform_input = True
    return cnn


def _network(state: dict[str, Any], cnn: nn.Module) -> LowRankNet:
    count, options = len(state["classes"]), {"rank": state["rank"]}
    options["n_covariates"] = len(state["covariates"])
    net = LowRankNet(cnn, count, **options, **_cut(state)).cpu()
    if (grid := state.get("grid", net.head.grid)) != net.head.grid:
        net.head = LowRankHead(net.backbone.channels, count, grid=grid, **options)
    return net


def _cut(state: dict[str, Any]) -> dict[str, int]:
    return {
        "stage": state["stage"],
        "image_size": state["image_size"],
        "in_channels": state["channels"],
    }


def _rebuilds(model: Any, state: dict[str, Any], name: str) -> bool:
    """Whether the stock model of that name, given our weights, computes the same features."""
    ours = deepcopy(model.net.backbone).to("cpu", torch.float32)
    with torch.random.fork_rng([]):
        image = torch.randn(1, model.channels, model.image_size, model.image_size)
        try:
            stock = Backbone(_stock(state, name), **_cut(state))
            stock.load_state_dict(ours.state_dict())
            with evaluating(stock), evaluating(ours):
                torch.testing.assert_close(stock(image), ours(image), rtol=1e-3, atol=1e-3)
        except (ValueError, RuntimeError, AssertionError):
            return False
    return True
