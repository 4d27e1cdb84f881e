"""A cell has no upright: random turns for training, and fixed views to average over."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

VIEWS = (1, 2, 4, 8)

_SHIFT = 0.04  # of the side
_CONTRAST = 0.4  # the largest logarithm of a factor on all channels
_COLOUR = 0.2  # and on each one


def jitter(images: Tensor) -> Tensor:
    """Give each of the images (B, C, S, S) a random flip, quarter turn, shift and contrast.

    It takes a dozen operations for the whole batch, on its device. The scale stays as it is,
    because a cell's size is often what tells its class.
    """
    count, channels = images.shape[:2]

    def uniform(*shape: int) -> Tensor:
        return images.new_empty(count, *shape).uniform_(-1, 1)

    angle, mirror = math.pi / 2 * (2 * uniform()).floor(), (2 * (uniform() < 0) - 1)
    cos, sin, shift = angle.cos(), angle.sin(), 2 * _SHIFT * uniform(2, 1)
    turn = torch.stack([mirror * cos, -sin, mirror * sin, cos], 1).view(count, 2, 2)
    grid = F.affine_grid(torch.cat([turn, shift], 2), list(images.shape), align_corners=False)
    images = F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
    contrast = (_CONTRAST * uniform(1, 1, 1) + _COLOUR * uniform(channels, 1, 1)).exp()
    return images.mean((2, 3), keepdim=True).lerp(images, contrast)


def view(images: Tensor, index: int, *, undo: bool = False) -> Tensor:
    """One of the eight flips and quarter turns of images (..., S, S), or its inverse.

    The first two, the first four and all eight are groups, so their averages are invariant.
    """
    axes = [(), (-2, -1), (-1,), (-2,)][index % 4]
    if index >= 4 and undo:
        images = images.mT
    images = images.flip(axes) if axes else images
    return images.mT if index >= 4 and not undo else images
