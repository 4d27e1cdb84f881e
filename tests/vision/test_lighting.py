import numpy as np
import pytest
import torch

from torch_lowrank import vision
from torch_lowrank.vision.lighting import relative_to_level

RADIUS = np.hypot(*np.mgrid[:32, :32] - 15.5)[..., None]
QUICK = {"image_size": 32, "epochs": 1, "progress": False}


def draw(count, background, cell, seed):
    """Discs and rings in [0, 1]. Noise grows with the light, so a black background stays black."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 2
    inside = np.stack([(5 * ring <= RADIUS) & (RADIUS < 9) for ring in labels])
    light = np.where(inside, cell, background) * np.ones(3)
    return light * rng.normal(1, 0.05, light.shape), labels


@pytest.mark.parametrize(("background", "cell"), [(0.65, 0.3), (0.02, 0.6), (0, [0, 0.6, 0.2])])
def test_lamp_and_bit_depth_do_not_change_the_answer(tiny_cnn, background, cell):
    images, labels = draw(40, background, cell, 0)
    model = vision.finetune((255 * images).round().astype("u1"), tiny_cnn, labels=labels, **QUICK)
    images, labels = draw(20, background, cell, 1)
    images = (255 * images).round() / 255
    expected = model.predict_proba(images)
    assert (expected.argmax(1) == labels).all()
    gains = np.random.default_rng(0).uniform(0.6, 1.2, (20, 1, 1, 3))
    for scale in 1e-9, 1e12:
        np.testing.assert_allclose(model.predict_proba(scale * gains * images), expected, atol=1e-3)
    for bits in 8, 10, 12, 16:
        stored = (gains * images * (2**bits - 1)).round().astype("u1" if bits == 8 else "u2")
        assert (model.predict_proba(stored).argmax(1) == labels).all()


def test_grey_matrices_can_ignore_the_lamp():
    images, labels = draw(4, 0.65, 0.3, 0)
    bright, dim = (vision.read_images(x, labels=labels) for x in (images, images * [0.8, 0.7, 0.6]))
    matrices = (images.samples(8, keep_brightness=False).X for images in (dim, bright))
    np.testing.assert_allclose(*matrices, rtol=1e-5)
    assert (dim.samples(8).X < 0.6).all()


def test_the_level_is_the_contraharmonic_mean_and_black_stays_black():
    images = torch.randn(2, 3, 5, 5)
    level = images.square().sum((2, 3), True) / images.abs().sum((2, 3), True)
    torch.testing.assert_close(relative_to_level(images), images / level)
    assert not relative_to_level(0 * images).any()


def test_classes_that_differ_only_in_brightness_are_pointed_out(tiny_cnn):
    labels = np.arange(120) % 2
    images = draw(240, 0.65, 0.3, 0)[0][::2] * (1 - 0.5 * labels)[:, None, None, None]
    with pytest.warns(UserWarning, match="keep_brightness=True"):
        vision.finetune(images, tiny_cnn, labels=labels, **QUICK)
    model = vision.finetune(images, tiny_cnn, labels=labels, keep_brightness=True, **QUICK)
    assert (model.predict(images).astype(int) == labels).all()


def test_the_noise_of_an_empty_channel_does_not_count(tiny_cnn):
    def stored(count, seed, white):
        images, labels = draw(count, 0, [0, 0.6, 0.2], seed)
        images[..., 0] = np.random.default_rng(seed).exponential(0.001, images.shape[:3])
        return (white * images).round().astype(np.uint16), labels

    images, labels = stored(80, 0, 255)
    model = vision.finetune(images, tiny_cnn, labels=labels, **QUICK)
    images, labels = stored(20, 1, 4095)
    assert vision.evaluate(model, images, labels=labels).error.value == 0
    red, green, blue = model.normalize(torch.tensor(images).permute(0, 3, 1, 2)).std((0, 2, 3))
    assert red < 0.15 * green and abs(blue / green - 1) < 0.05
