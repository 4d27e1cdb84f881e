import pytest
import torch

from torch_lowrank.vision import augmentation
from torch_lowrank.vision.augmentation import jitter, view

SQUARE = torch.arange(16.0).view(1, 1, 4, 4)


def as_set(images):
    return {tuple(image.flatten().round().tolist()) for image in images}


def test_the_views_are_the_symmetries_of_a_square_and_can_be_undone():
    views = [view(SQUARE, index) for index in range(8)]
    turns = [x.rot90(k, (2, 3)) for x in (SQUARE, SQUARE.flip(3)) for k in range(4)]
    assert as_set(views) == as_set(turns)
    assert all(torch.equal(view(x, index, undo=True), SQUARE) for index, x in enumerate(views))


def test_jitter_draws_the_eight_symmetries_evenly(monkeypatch, device):
    for name in "_SHIFT", "_CONTRAST", "_COLOUR":
        monkeypatch.setattr(augmentation, name, 0)
    drawn = jitter(SQUARE.to(device).expand(800, 1, 4, 4)).round().cpu()
    assert as_set(drawn) == as_set(view(SQUARE, index) for index in range(8))
    assert drawn.unique(dim=0, return_counts=True)[1].min() > 70


def test_jitter_keeps_the_size_of_a_cell():
    disc = (torch.hypot(*torch.meshgrid([torch.arange(64) - 31.5] * 2, indexing="ij")) < 15).float()
    drawn = jitter(disc.expand(50, 3, 64, 64))
    middle = (drawn.amax((2, 3), True) + drawn.amin((2, 3), True)) / 2
    assert (drawn > middle).sum((2, 3)).numpy() == pytest.approx(disc.sum().item(), rel=0.03)
