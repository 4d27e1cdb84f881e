"""Cutting a torchvision or timm model at one of its stages."""

from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from timm.models import create_feature_extractor
from torch import Tensor, fx, nn
from torchvision.models import SwinTransformer, VisionTransformer

from torch_lowrank.vision.zoo import likely_names

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm)


class Backbone(nn.Module):
    """A copy of `cnn` up to one stage: images (B, 3, S, S) -> features (B, channels, H, W).

    Stages 1 to 4 are the last maps at 1/4, 1/8, 1/16 and 1/32 of the image's side. A vision
    transformer keeps one resolution, so there each block is a stage. Negative stages count from
    the end. The default is stage 2 below 128 pixels and stage 3 from there on, which keeps a map
    of about 8 × 8 or more; for a vision transformer it is the last block.
    """

    def __init__(self, cnn: nn.Module, *, stage: int | None = None, image_size: int = 224) -> None:
        super().__init__()
        cnn = deepcopy(cnn).eval()
        self.image_size = image_size
        self.likely_names = likely_names(cnn)
        self.channels_last = isinstance(cnn, SwinTransformer)
        try:
            stages = self._find_stages(cnn)
        except AssertionError as error:  # how models of a fixed input size refuse another
            raise ValueError(f"this model does not take image_size={image_size}: {error}") from None
        self.stage = _choose_stage(stage, [stride for _, stride in stages], image_size)
        self.tap = stages[self.stage - 1][0]
        self.body: Any = cnn
        if isinstance(self.tap, str):
            # The extractor itself falls back into training mode whenever it is copied.
            extractor: Any = create_feature_extractor(cnn, {self.tap: "features"})
            self.body = fx.GraphModule(extractor, extractor.eval_graph)
        self.channels, *grid = self._prune().shape[1:]
        self.grid = (grid[0], grid[1])
        self.train()

    def forward(self, images: Tensor) -> Tensor:
        if self.training:
            for norm in self.batch_norms():  # a frozen layer keeps its statistics too
                if not any(p.requires_grad for p in (norm if norm.affine else self).parameters()):
                    norm.eval()
        if isinstance(self.tap, str):
            return self._as_map(self.body(images)["features"])
        return _intermediates(self.body, images, [self.tap])[0]

    def batch_norms(self) -> list[nn.Module]:
        return [module for module in self.modules() if isinstance(module, _BATCH_NORMS)]

    def extra_repr(self) -> str:
        return f"stage={self.stage}, channels={self.channels}, grid={self.grid}"

    def _as_map(self, output: Tensor) -> Tensor:
        if output.ndim == 3:  # a class token, then one token for each patch
            side = round((output.shape[1] - 1) ** 0.5)
            return output[:, 1:].mT.unflatten(2, (side, side))
        return output.permute(0, 3, 1, 2) if self.channels_last else output

    @torch.no_grad()
    def _find_stages(self, cnn: Any) -> list[tuple[Any, int]]:
        """Each stage's stride, and where to tap it: an index for timm, else a module's name."""
        if isinstance(cnn, VisionTransformer):
            cnn(_probe(cnn, self.image_size))
            blocks = cnn.encoder.layers.named_children()
            return [(f"encoder.layers.{name}", cnn.patch_size) for name, _ in blocks]
        # Below 64 pixels, the last map could not be told from the pooled one.
        size = self.image_size if hasattr(cnn, "patch_embed") else max(self.image_size, 64)
        if hasattr(cnn, "forward_intermediates"):
            maps = _intermediates(cnn, _probe(cnn, size), None)
            sides: dict[Any, int] = {i: features.shape[-1] for i, features in enumerate(maps)}
            if len(set(sides.values())) == 1:
                return [(tap, round(size / side)) for tap, side in sides.items()]
        else:
            sides = self._trunk_sides(cnn, size)
        last_of_side = {side: tap for tap, side in sides.items()}
        stages = [(tap, round(size / side)) for side, tap in last_of_side.items()]
        if not stages:
            raise ValueError(f"{type(cnn).__name__} makes no feature map of an RGB image")
        return [stage for stage in stages if stage[1] >= 3] or stages

    def _trunk_sides(self, cnn: nn.Module, size: int) -> dict[str, int]:
        """The side of each map on the model's main path, by module name, in the order made."""
        sides = {}

        def record(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
            if isinstance(output, Tensor) and output.ndim == 4:
                height, width = self._as_map(output).shape[2:]
                if height == width > 1:
                    sides[name] = width

        hooks = [
            module.register_forward_hook(partial(record, name))
            for name, module in cnn.named_modules()
            if name and not isinstance(module, nn.AdaptiveAvgPool2d)
        ]
        with suppress(RuntimeError):  # the classifier, which we drop, may want another size
            cnn(_probe(cnn, size))
        for hook in hooks:
            hook.remove()
        # Of the modules that give maps of one size, the deeply nested ones are side branches.
        depth = {s: min(n.count(".") for n in sides if sides[n] == s) for s in sides.values()}
        return {name: side for name, side in sides.items() if name.count(".") == depth[side]}

    @torch.enable_grad()
    def _prune(self) -> Tensor:
        """Drop what the stage does not depend on, and return the features of a blank image."""
        trainable = {parameter: parameter.requires_grad for parameter in self.parameters()}
        features = self.eval().requires_grad_()(_probe(self, self.image_size))
        grads = torch.autograd.grad(features.sum(), list(trainable), allow_unused=True)
        unused = {p for p, grad in zip(trainable, grads, strict=True) if grad is None}
        for parameter, flag in trainable.items():
            parameter.requires_grad_(flag)
        for module in list(self.modules()):
            for name, child in list(module.named_children()):
                if (owned := set(child.parameters())) and owned <= unused:
                    setattr(module, name, nn.Identity())
            for name, parameter in list(module.named_parameters(recurse=False)):
                if parameter in unused:
                    setattr(module, name, None)
        return features


def _choose_stage(stage: int | None, strides: list[int], image_size: int) -> int:
    if stage is None:
        limit = max(8 if image_size < 128 else 16, strides[0])
        return sum(stride <= limit for stride in strides)
    if not 1 <= abs(stage) <= len(strides):
        raise ValueError(f"stage={stage}, but this model has stages 1 to {len(strides)}")
    return stage if stage > 0 else len(strides) + 1 + stage


def _intermediates(cnn: Any, images: Tensor, indices: list[int] | None) -> list[Tensor]:
    return cnn.forward_intermediates(
        images,
        indices=indices,
        stop_early=indices is not None,
        output_fmt="NCHW",
        intermediates_only=True,
    )


def _probe(model: nn.Module, size: int) -> Tensor:
    return next(model.parameters()).new_zeros(1, 3, size, size)
