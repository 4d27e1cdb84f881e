"""Models by name, and the name of a model, so that a saved one can be built again offline."""

from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
import torchvision.models
from torch import nn

_TORCHVISION = "torchvision/"


def load_cnn(
    name: str, *, pretrained: bool | str | Path = True, image_size: int = 224
) -> nn.Module:
    """A timm model such as "resnet18.a1_in1k", or one such as "torchvision/resnet18".

    `pretrained` is True for the weights on the model hub, False for random weights, or the path
    of a state dict (.safetensors, .pt or .pth), which may lack the classifier.
    """
    download = pretrained is True
    plain = name.removeprefix(_TORCHVISION).removeprefix("timm/")
    if name.startswith(_TORCHVISION) and plain in torchvision.models.list_models(
        torchvision.models
    ):
        cnn = torchvision.models.get_model(plain, weights="DEFAULT" if download else None)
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
        _load_weights(cnn, name, Path(pretrained))
    return cnn


def _load_weights(cnn: nn.Module, name: str, path: Path) -> None:
    if not path.is_file():
        raise FileNotFoundError(f"{path}: there is no such weights file")
    try:
        if path.suffix.lower() == ".safetensors":
            state = safetensors.torch.load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
        state = dict(state)
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ValueError(f"{path} is damaged or holds more than a state dict of tensors") from error
    classifier = list(dict(cnn.named_parameters()))[-1].rpartition(".")[0] + "."
    own = cnn.state_dict()
    for key, tensor in own.items():
        if getattr(state.get(key), "shape", None) == tensor.shape:
            own[key] = state[key]
        elif not key.startswith(classifier) and not key.endswith("num_batches_tracked"):
            raise ValueError(f"{path} is not for {name}: it lacks {key} {tuple(tensor.shape)}")
    if extra := [key for key in state if key not in own]:
        raise ValueError(f"{path} is not for {name}, which has no {extra[0]}")
    cnn.load_state_dict(own)


def likely_names(cnn: nn.Module) -> list[str]:
    """The names under which `load_cnn` might build this architecture; the caller must check."""
    config = getattr(cnn, "pretrained_cfg", {})
    if "architecture" in config:
        return [config["architecture"] + (f".{config['tag']}" if config.get("tag") else "")]
    return [
        _TORCHVISION + name
        for name in torchvision.models.list_models(torchvision.models)
        if torchvision.models.get_model_builder(name).__module__ == type(cnn).__module__
    ]
