"""Feature maps: their layouts, and their resampling to another grid."""

import math

import torch
from torch import Tensor

Grid = tuple[int, int]

_MOST_EXTRA_TOKENS = 5  # a class token and four registers


def as_map(features: Tensor, channels: int, grid: Grid | None = None) -> Tensor:
    """(B, channels, H, W), from that layout, from (B, H, W, channels) or from (B, N, channels).

    The last tokens are the patches, row by row, of `grid` or else of a square. Class and register
    tokens before them are dropped.
    """
    shape = tuple(features.shape)
    if len(shape) == 4 and channels in (shape[1], shape[3]):
        return features if shape[1] == channels else features.permute(0, 3, 1, 2)
    if len(shape) == 3 and shape[2] == channels:
        square = (math.isqrt(shape[1]),) * 2
        extra = {sides: shape[1] - math.prod(sides) for sides in (grid or square, square)}
        fitting = [sides for sides in extra if 0 <= extra[sides] <= _MOST_EXTRA_TOKENS]
        if fitting:
            return features[:, extra[fitting[0]] :].mT.unflatten(2, fitting[0])
    raise ValueError(
        f"features must be maps (B, {channels}, H, W) or (B, H, W, {channels}), or tokens "
        f"(B, N, {channels}) of a grid of patches; got {shape}"
    )


def resample(features: Tensor, grid: Grid) -> Tensor:
    """Average (..., H, W) over the area of each cell of `grid`. The mean is kept exactly."""
    if features.shape[-2:] == grid:
        return features
    rows, columns = area_weights(features, grid)
    return rows @ features @ columns.T


def area_weights(features: Tensor, grid: Grid) -> list[Tensor]:
    """For rows and for columns: the share of each new cell that each old cell covers."""
    weights = []
    for old, new in zip(features.shape[-2:], grid, strict=True):
        # Edges in units of 1 / (old · new) are whole numbers.
        source = torch.arange(old + 1, device=features.device) * new
        target = torch.arange(new + 1, device=features.device)[:, None] * old
        overlap = torch.minimum(source[1:], target[1:]) - torch.maximum(source[:-1], target[:-1])
        weights.append(overlap.clamp_min(0).to(features.dtype) / old)
    return weights
