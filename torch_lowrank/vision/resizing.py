"""Bringing pixels (H, W, C) to a square: the way of new models, and that of format 1."""

from collections.abc import Callable

import numpy as np
from PIL import Image

FORMAT_1_RESIZE = "bicubic, to a square"
FORMAT_1_GAP = 3

Resize = Callable[[np.ndarray, int], np.ndarray]


def bicubic(pixels: np.ndarray, size: int) -> np.ndarray:
    """Pillow's bicubic filter on each channel in float32, so nothing is rounded or clipped."""
    return _filter(pixels.astype(np.float32), size, pixels.shape[:2])


def boxes_then_bicubic(pixels: np.ndarray, size: int) -> np.ndarray:
    """Average boxes of whole pixels down to at least three times `size`, then filter.

    8-bit pixels are rounded to 8 bits at each step, as Pillow did it up to version 13.0.
    """
    sides = np.array(pixels.shape[:2])
    box = np.maximum(sides // (FORMAT_1_GAP * size), 1)
    eight_bits = pixels.dtype == np.uint8
    sums = pixels.astype(np.int64 if eight_bits else np.float64)
    counts = np.ones((*sides, 1), np.int64)
    for axis in 0, 1:
        starts = np.arange(0, sides[axis], box[axis])
        sums, counts = (np.add.reduceat(terms, starts, axis) for terms in (sums, counts))
    means = (sums + counts // 2) * (2**24 // counts) >> 24 if eight_bits else sums / counts
    return _filter(means.astype(np.uint8 if eight_bits else np.float32), size, sides / box)


def _filter(pixels: np.ndarray, size: int, extent: tuple[float, ...] | np.ndarray) -> np.ndarray:
    box = 0, 0, extent[1], extent[0]
    planes = map(Image.fromarray, np.moveaxis(pixels, 2, 0))
    resized = (plane.resize((size, size), Image.Resampling.BICUBIC, box) for plane in planes)
    return np.dstack(list(map(np.asarray, resized)))


#: By the name that a saved model records.
RESIZES: dict[str, Resize] = {"bicubic": bicubic, FORMAT_1_RESIZE: boxes_then_bicubic}
