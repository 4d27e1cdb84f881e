"""Models by name, and the name of a model, so that a saved one can be built again offline."""

import inspect
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
import torchvision.models
from torch import nn
from torchvision.models.vision_transformer import interpolate_embeddings

_TORCHVISION = "torchvision/"
_NAME = "torch_lowrank_name"  # the attribute in which a model keeps the name that built it


def load_cnn(
    name: str, *, pretrained: bool | str | Path = True, image_size: int = 224
) -> nn.Module:
    """A timm model such as "resnet18.a1_in1k", or one such as "torchvision/resnet18".

    `pretrained` is True for the weights on the model hub, False for random weights, or the path
    of a state dict (.safetensors, .pt or .pth), which may lack the classifier.
    """
    download = pretrained is True
    plain = name.removeprefix(_TORCHVISION).removeprefix("timm/")
    if name.startswith(_TORCHVISION) and plain in _torchvision_names():
        cnn = _from_torchvision(plain, download, image_size)
    elif timm.is_model(plain) and not name.startswith(_TORCHVISION):
        try:
            config = timm.models.get_pretrained_cfg(plain)
            sized: dict[str, Any] = (
                {"img_size": image_size} if config and config.fixed_input_size else {}
            )
            cnn = timm.create_model(plain, pretrained=download, **sized)
        except (OSError, RuntimeError) as error:
            raise ValueError(f"cannot get the weights of {name!r}: {error}") from error
    else:
        raise ValueError(f"{name!r} is not a model of timm, nor torchvision/NAME")
    if not isinstance(pretrained, bool):
        _load_state(cnn, _read_state(Path(pretrained)), f"{pretrained} is not for {name}")
    setattr(cnn, _NAME, name)
    return cnn


def likely_names(cnn: nn.Module) -> list[str]:
    """The name that built `cnn` or, if that was not `load_cnn`, the names that might.

    The model may have been changed since, so the caller must check.
    """
    if hasattr(cnn, _NAME):
        return [getattr(cnn, _NAME)]
    config = getattr(cnn, "pretrained_cfg", {})
    if "architecture" in config:
        return [config["architecture"] + (f".{config['tag']}" if config.get("tag") else "")]
    return [
        _TORCHVISION + name
        for name in _torchvision_names()
        if torchvision.models.get_model_builder(name).__module__ == type(cnn).__module__
    ]


def _torchvision_names() -> list[str]:
    return torchvision.models.list_models(torchvision.models)


def _from_torchvision(name: str, download: bool, image_size: int) -> nn.Module:
    if not name.startswith("vit_"):
        # GoogLeNet and Inception warn unless they are told how to start.
        quiet = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
        return torchvision.models.get_model(name, weights="DEFAULT" if download else None, **quiet)
    cnn = torchvision.models.get_model(name, image_size=image_size)
    if download:
        weights = torchvision.models.get_model_weights(name)["DEFAULT"]
        _load_state(cnn, weights.get_state_dict(), f"the hub's weights are not for {name}")
    return cnn


def _read_state(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"{path}: there is no such weights file")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ValueError(f"{path} is damaged or holds more than a state dict of tensors") from error


def _load_state(cnn: Any, state: dict[str, Any], refusal: str) -> None:
    with suppress(KeyError, ValueError, RuntimeError, AssertionError):  # the checks below say why
        state = _at_image_size(cnn, state)
    classifier = list(dict(cnn.named_parameters()))[-1].rpartition(".")[0] + "."
    own = cnn.state_dict()
    for key, tensor in own.items():
        if getattr(state.get(key), "shape", None) == tensor.shape:
            own[key] = state[key]
        elif not key.startswith(classifier) and not key.endswith("num_batches_tracked"):
            raise ValueError(f"{refusal}: it lacks {key} {tuple(tensor.shape)}")
    if extra := [key for key in state if key not in own]:
        raise ValueError(f"{refusal}, which has no {extra[0]}")
    cnn.load_state_dict(own)


def _at_image_size(cnn: Any, state: dict[str, Any]) -> dict[str, Any]:
    """A transformer's weights with their position tables interpolated, by its own library."""
    if isinstance(cnn, torchvision.models.VisionTransformer):
        return interpolate_embeddings(cnn.image_size, cnn.patch_size, OrderedDict(state))
    adapt = getattr(inspect.getmodule(type(cnn)), "checkpoint_filter_fn", None)
    return adapt(dict(state), cnn) if adapt and hasattr(cnn, "patch_embed") else state
