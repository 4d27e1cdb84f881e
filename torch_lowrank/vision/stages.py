"""Finding the stages of a model by running it on a blank image."""

import math
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchvision.models import SwinTransformer, VisionTransformer

from torch_lowrank.vision.maps import as_map

OUTPUT = ""  # a model's name among its own modules


class Stage(NamedTuple):
    """Where to tap a model, which is an index for timm and else a module's name, and the stride."""

    tap: int | str
    stride: int


@torch.no_grad()
def find_stages(cnn: Any, blank: Tensor, least_side: int) -> tuple[list[Stage], int]:
    """The stages for images like `blank`, and the number, from 1, of the default among them."""
    size = blank.shape[-1]
    # Below 64 pixels, the last map could not be told from the pooled one.
    enlarged = blank.new_zeros(*blank.shape[:2], max(size, 64), max(size, 64))
    probe = blank if hasattr(cnn, "patch_embed") or isinstance(cnn, VisionTransformer) else enlarged
    if hasattr(cnn, "forward_intermediates"):
        sides = {i: x.shape[-1] for i, x in enumerate(intermediates(cnn, probe, None))}
        stages = _strided(sides, probe, each=len(set(sides.values())) == 1)
        return stages, _default(stages, size / least_side)

    shapes, output = _trace_shapes(cnn, probe)
    if output is None:  # position embeddings or the classifier want another size
        makes_maps = len(set(_trunk_sides(cnn, shapes).values())) > 1
        own_shapes, output = _trace_shapes(cnn, blank, strict=not makes_maps)
        if output is not None and (not makes_maps or tensor_in(output).ndim > 2):
            probe, shapes = blank, own_shapes
    known_blocks = isinstance(cnn, VisionTransformer) or isinstance(output, Mapping)
    stages = _strided(_block_sides(cnn, shapes) if known_blocks else {}, probe, each=True)
    stages = stages or _strided(_trunk_sides(cnn, shapes), probe, each=False)
    if output is not None and (features := tensor_in(output)).ndim in (3, 4):
        side = feature_map(features, is_channels_last(cnn, features)).shape[-1]
        stages += _strided({OUTPUT: side}, probe, each=True)
        if isinstance(output, Tensor):  # made to give features, so all of it is wanted
            return stages, len(stages)
    if not stages:
        raise ValueError(f"{type(cnn).__name__} makes no feature maps or tokens of an image")
    return stages, _default(stages, size / least_side)


def intermediates(cnn: Any, images: Tensor, indices: list[int] | None) -> list[Tensor]:
    return cnn.forward_intermediates(
        images,
        indices=indices,
        stop_early=indices is not None,
        output_fmt="NCHW",
        intermediates_only=True,
    )


def tensor_in(output: Any) -> Any:
    """The main tensor of a module's output: Hugging Face's and others put it first."""
    if isinstance(output, Mapping):
        output = list(output.values())
    return tensor_in(output[0]) if isinstance(output, list | tuple) and output else output


def is_channels_last(cnn: nn.Module, features: Tensor) -> bool:
    """Whether the features of a square image have their channels on the last axis."""
    sizes = features.shape[1:]
    return isinstance(cnn, SwinTransformer) or len(sizes) == 2 or sizes[0] == sizes[1] != sizes[2]


def feature_map(features: Tensor, channels_last: bool) -> Tensor:
    if features.ndim == 3:
        return as_map(features, features.shape[2])
    return features.permute(0, 3, 1, 2) if channels_last else features


def _default(stages: list[Stage], stride: float) -> int:
    """The last stage within a stride of 16, or of 8 if `stride` does not allow that."""
    limit = max(8 if stride < 16 else 16, stages[0].stride)
    return sum(stage.stride <= limit for stage in stages)


def _strided(sides: dict[Any, int], probe: Tensor, *, each: bool) -> list[Stage]:
    """A stage for each tap, or else for the last of each side from a third of the image down."""
    stages = [Stage(tap, round(probe.shape[-1] / side)) for tap, side in sides.items()]
    if each:
        return stages
    stages = list({sides[stage.tap]: stage for stage in stages}.values())
    return [stage for stage in stages if stage.stride >= 3] or stages


def _trace_shapes(
    cnn: nn.Module, probe: Tensor, *, strict: bool = False
) -> tuple[dict[str, torch.Size], Any]:
    """The shape of each module's output, in the order made, and the model's own.

    Unless `strict`, a model that fails on the way has the output None.
    """
    shapes, output = {}, None

    def record(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(tensor := tensor_in(output), Tensor):
            shapes[name] = tensor.shape

    hooks = [
        module.register_forward_hook(partial(record, name))
        for name, module in cnn.named_modules()
        if name and not isinstance(module, nn.AdaptiveAvgPool2d)
    ]
    try:
        with suppress(*() if strict else (RuntimeError, ValueError, AssertionError)):
            output = cnn(probe)
    finally:
        for hook in hooks:
            hook.remove()
    return shapes, output


def _trunk_sides(cnn: nn.Module, shapes: dict[str, torch.Size]) -> dict[str, int]:
    """The side of each map on the model's main path."""
    axes = slice(1, 3) if isinstance(cnn, SwinTransformer) else slice(2, 4)
    grids = {name: tuple(shape)[axes] for name, shape in shapes.items() if len(shape) == 4}
    sides = {name: width for name, (height, width) in grids.items() if height == width > 1}
    # Of the modules that give maps of one size, the deeply nested ones are side branches.
    depth = {s: min(n.count(".") for n in sides if sides[n] == s) for s in sides.values()}
    return {name: side for name, side in sides.items() if name.count(".") == depth[side]}


def _block_sides(cnn: nn.Module, shapes: dict[str, torch.Size]) -> dict[str, int]:
    """The side of the grid of tokens after each block of a transformer."""
    for name, module in cnn.named_modules():
        if isinstance(module, nn.ModuleList | nn.Sequential):
            blocks = [f"{name}.{child}" for child, _ in module.named_children()]
            if blocks and all(len(shapes.get(block, ())) == 3 for block in blocks):
                return {block: math.isqrt(shapes[block][1]) for block in blocks}
    return {}
