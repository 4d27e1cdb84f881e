"""Cutting a model at one of its stages."""

from contextlib import suppress
from copy import deepcopy
from typing import Any

import torch
from timm.models import create_feature_extractor
from torch import Tensor, fx, nn

from torch_lowrank.vision import stages
from torch_lowrank.vision.zoo import likely_names

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm)


class Backbone(nn.Module):
    """A copy of `cnn` up to one stage: images (B, C, S, S) -> features (B, channels, H, W).

    `cnn` is a model of timm, torchvision or Hugging Face, or any module that makes maps or tokens.

    Stages 1 to 4 are the last maps at 1/4, 1/8, 1/16 and 1/32 of the image's side. A vision
    transformer keeps one resolution, so there each block is a stage. A module that returns
    features has them as one more stage. Negative stages count from the end.

    The default is stage 3 if its map has a side of `least_side` or more, and else stage 2. It is
    the last stage of a vision transformer, and of a module of your own that returns features.

    With `in_channels`, the first convolution is widened or narrowed to that many channels.
    """

    def __init__(
        self,
        cnn: nn.Module,
        *,
        stage: int | None = None,
        image_size: int = 224,
        in_channels: int | None = None,
        least_side: int = 8,
    ) -> None:
        super().__init__()
        self.body: Any = deepcopy(cnn).eval()
        self.image_size = image_size
        self.in_channels = in_channels or input_channels(cnn)
        self.likely_names = likely_names(cnn)
        self.transform_input = bool(getattr(cnn, "transform_input", False))
        _set_input_channels(self.body, self.in_channels)
        like = next(self.parameters(), torch.empty(0))
        blank = like.new_zeros(1, self.in_channels, image_size, image_size)
        try:
            found, default = stages.find_stages(self.body, blank, least_side)
        except (AssertionError, RuntimeError, ValueError) as error:
            raise ValueError(
                f"this model does not take image_size={image_size} "
                f"with {self.in_channels} channels: {error}"
            ) from error
        if stage is not None and not 1 <= abs(stage) <= len(found):
            raise ValueError(f"stage={stage}, but this model has stages 1 to {len(found)}")
        self.stage = default if stage is None else stage % (len(found) + 1)
        self.tap = found[self.stage - 1].tap
        self.channels, *grid = self._cut(blank).shape[1:]
        self.grid = (grid[0], grid[1])
        self.train()

    def forward(self, images: Tensor) -> Tensor:
        if self.training:
            for norm in batch_norms(self):  # a frozen layer keeps its statistics too
                if not any(p.requires_grad for p in (norm if norm.affine else self).parameters()):
                    norm.eval()
        return stages.feature_map(self._tapped(images), self.channels_last)

    def extra_repr(self) -> str:
        return f"stage={self.stage}, channels={self.channels}, grid={self.grid}"

    def _tapped(self, images: Tensor) -> Tensor:
        if isinstance(self.tap, int):
            return stages.intermediates(self.body, images, [self.tap])[0]
        try:
            return stages.tensor_in(self.body(images))
        except _Reached as reached:
            return stages.tensor_in(reached.args[0])

    @torch.enable_grad()
    def _cut(self, blank: Tensor) -> Tensor:
        """Make the model stop at the tap, and return the features of `blank`."""
        cnn, ends_there = self.body, isinstance(self.tap, int)
        if isinstance(self.tap, str) and self.tap != stages.OUTPUT:
            with suppress(Exception):  # tracing runs the model's own code, on stand-ins
                extractor: Any = create_feature_extractor(cnn, {self.tap: "features"})
                # The extractor itself falls back into training mode whenever it is copied.
                self.body, ends_there = fx.GraphModule(extractor, extractor.eval_graph), True
            if not ends_there:
                cnn.get_submodule(self.tap).register_forward_hook(_stop)

        frozen = {p for p in self.parameters() if not p.requires_grad}
        parameters = list(self.eval().requires_grad_().parameters())
        features = self._tapped(blank.requires_grad_())
        _, *grads = torch.autograd.grad(features.sum(), [blank, *parameters], allow_unused=True)
        unused = {p for p, grad in zip(parameters, grads, strict=True) if grad is None}
        # Code that is not ours may still call a part that it does not need, so there it stays.
        for parameter in frozen | unused:
            parameter.requires_grad_(False)
        if ends_there:
            _remove(self, unused)
        self.channels_last = isinstance(self.tap, str) and stages.is_channels_last(cnn, features)
        return stages.feature_map(features, self.channels_last)


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, _BATCH_NORMS)]


def input_channels(model: nn.Module) -> int:
    """How many channels the model's first convolution takes; 3 if it has none."""
    stem = _stem(model)
    return 3 if stem is None else stem.in_channels


class _Reached(Exception):
    """Carries a stage's output out of a model that cannot be traced."""


def _stop(module: nn.Module, inputs: Any, output: Any) -> None:
    raise _Reached(output)


def _remove(model: nn.Module, unused: set[nn.Parameter]) -> None:
    for module in list(model.modules()):
        for name, child in list(module.named_children()):
            if (owned := set(child.parameters())) and owned <= unused:
                setattr(module, name, nn.Identity())
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter in unused:
                setattr(module, name, None)


def _stem(model: nn.Module) -> nn.Conv2d | None:
    return next((module for module in model.modules() if isinstance(module, nn.Conv2d)), None)


@torch.no_grad()
def _set_input_channels(model: nn.Module, count: int) -> None:
    """Deal the new channels and the old kernels out to each other in turn.

    The response to an image whose channels are all equal stays as it was.
    """
    stem = _stem(model)
    if stem is None or (old := stem.in_channels) == count:
        return
    turns = torch.arange(max(old, count))
    share = stem.weight.new_zeros(old, count)
    share[turns % old, turns % count] = 1
    weight = torch.einsum("oihw,ij->ojhw", stem.weight, share / share.sum(1, keepdim=True))
    stem.weight = nn.Parameter(weight.contiguous(), stem.weight.requires_grad)
    stem.in_channels = count
    for module in model.modules():  # Hugging Face's models check their input against this
        if vars(module).get("num_channels") == old and _stem(module) is stem:
            vars(module)["num_channels"] = count
