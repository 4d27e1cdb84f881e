import numpy as np
import pytest
import torch
from PIL import Image

from torch_lowrank.vision.resizing import bicubic, boxes_then_bicubic

SHAPES = [(16, 16), (7, 11), (130, 57), (256, 256)]


@pytest.mark.parametrize("shape", SHAPES)
def test_the_resize_is_torchs_antialiased_bicubic(shape):
    pixels = np.random.default_rng(0).integers(256, size=(*shape, 2), dtype=np.uint8)
    planes = torch.tensor(pixels).permute(2, 0, 1)[None].float()
    expected = torch.nn.functional.interpolate(planes, 16, mode="bicubic", antialias=True)
    np.testing.assert_allclose(bicubic(pixels, 16), expected[0].permute(1, 2, 0), atol=2e-3)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.uint8, 1), (np.float32, 1e-3)])
def test_format_1_resizes_as_pillows_shortcut_does(shape, dtype, tolerance):
    pixels = np.random.default_rng(0).integers(256, size=shape).astype(dtype)
    expected = Image.fromarray(pixels).resize((16, 16), Image.Resampling.BICUBIC, reducing_gap=3)
    got = boxes_then_bicubic(pixels[..., None], 16)[..., 0].astype(float)
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance)
