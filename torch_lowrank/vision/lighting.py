"""Taking the lamp, the white balance and the bit depth out of an image."""

import torch
from torch import Tensor


def relative_to_level(images: Tensor) -> Tensor:
    """Divide each channel of images (..., C, H, W) by its level Σ x² / Σ |x|.

    That is the contraharmonic mean, in which each pixel counts by its own brightness. So it is
    near the background in a bright field and near the objects in a dark one, where a fixed
    percentile would be noise or zero. It is proportional to any gain, which therefore cancels.
    """
    tiny = torch.finfo(images.dtype).tiny
    # Dividing by the mean first keeps the squares in range, whatever the units.
    images = images / images.abs().mean((-2, -1), keepdim=True).clamp_min(tiny)
    return images / images.square().mean((-2, -1), keepdim=True).clamp_min(1)
