"""Reading the features that reach a network's head, whatever the network."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torch_lowrank.vision.head import LowRankHead
from torch_lowrank.vision.net import LowRankNet
from torch_lowrank.vision.runtime import evaluating
from torch_lowrank.vision.stages import tensor_in

_MOST_CHANNELS = 2048


def find_head(net: nn.Module, blank: Tensor, z: Tensor | None) -> tuple[str, int]:
    """The name of the net's `LowRankHead`, or of the last layer that it runs, and its K logits."""
    called: list[str] = []
    modules = dict(net.named_modules())
    hooks = [
        module.register_forward_pre_hook(partial(lambda name, *_: called.append(name), name))
        for name, module in modules.items()
        if isinstance(module, LowRankHead) or list(module.parameters(recurse=False))
    ]
    try:
        with evaluating(net):
            logits = call(net, blank, z)
    except (RuntimeError, AssertionError, TypeError) as error:
        inputs = f"images of shape {tuple(blank.shape)}" + " and z" * (z is not None)
        raise ValueError(
            f"the network does not take {inputs}; is image_size right? {error}"
        ) from error
    finally:
        for hook in hooks:
            hook.remove()
    if logits.ndim != 2 or not called:
        raise ValueError(
            f"the network must give logits (B, K), not shape {tuple(logits.shape)}; "
            "LowRankNet puts a head behind one that gives features"
        )
    heads = [name for name in called if isinstance(modules[name], LowRankHead)]
    return (heads or called)[-1], logits.shape[1]


def call(net: nn.Module, images: Tensor, z: Tensor | None = None) -> Tensor:
    return tensor_in(net(images) if z is None else net(images, z))


def logits_and_features(
    net: nn.Module, head: nn.Module, images: Tensor, z: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The logits (B, K), and what the head was given for them."""
    if isinstance(net, LowRankNet):
        features = net.backbone(in_best_layout(net, images))
        return head(features, z), features
    with _inputs_of(head) as inputs:
        return call(net, images, z), inputs[-1]


def in_best_layout(net: nn.Module, images: Tensor) -> Tensor:
    """Channels last, which convolutions like best, for a network that is known to allow it."""
    # A layout would also tie an exported graph to one batch size.
    if not isinstance(net, LowRankNet) or torch.compiler.is_exporting():
        return images.contiguous()
    return images.contiguous(memory_format=torch.channels_last)


def as_matrix(head: nn.Module, features: Tensor) -> Tensor:
    """A head's input as (B, channels, positions)."""
    if isinstance(head, LowRankHead):
        return head.as_matrix(features)
    # A flattened map is too wide for a covariance matrix, so neighbours stand for positions.
    matrices = features[..., None].flatten(2)
    run = -(-matrices.shape[1] // _MOST_CHANNELS)
    matrices = nn.functional.pad(matrices, (0, 0, 0, -matrices.shape[1] % run))
    return matrices.unflatten(1, (-1, run)).flatten(2)


@contextmanager
def _inputs_of(module: nn.Module) -> Iterator[list[Any]]:
    inputs: list[Any] = []
    with module.register_forward_pre_hook(lambda _, given: inputs.append(given[0])):
        yield inputs
