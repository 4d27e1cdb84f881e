"""Going on from a trained model without losing what it knew.

If the old images come with the new, the whole network trains again. If not, nothing could hold
the backbone to them, so it stays as it is. The head then learns the new images beside features
drawn from the model's memory, on which it must keep its answers (Li and Hoiem's "Learning without
forgetting", 2017, with replayed features in place of the new images).
"""

from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torch_lowrank.vision.classifier import ImageClassifier
from torch_lowrank.vision.images import ImageSet

_ENOUGH = 0.9  # of each memory's images, which allows for some weeding
_NEW_SHARE = 0.1  # of the loss; from 0.05 to 0.2 the results are alike
_DRAWS = 128  # in each step


def needs_replay(
    model: ImageClassifier, sets: Sequence[ImageSet], backbone_lr: float | None
) -> bool:
    """Whether the model learnt from other images than these, unless a rate overrules that."""
    if backbone_lr:
        return False
    if model.history and not model.memories:
        raise ValueError(
            "this trained model has no memory of its images, so it would forget them; give it one "
            "with model.calibrate(old_training, old_validation) or, if the old images are among "
            "these, set backbone_lr above 0"
        )
    return bool(model.memories) and not _has_old_images(model, sets)


def validation_rows(
    model: ImageClassifier, images: ImageSet, fraction: float, seed: int
) -> np.ndarray:
    """A mask of the model's own validation images, and of `fraction` of those new to it."""
    held, new = _held_and_new(model, images)
    # New labels often come from one slide. Without old ones, that is all there is to split.
    for candidates in [images] if held.any() else [images, replace(images, groups=None)]:
        with suppress(ValueError):
            return held | _part_of(candidates, new, fraction, seed)
    if held.any():
        return held
    if _has_old_images(model, [images]):
        raise ValueError("the model has trained on nearly all of these images; give validation=")
    return replace(images, groups=None).held_out(fraction, seed=seed)  # to set a limit, no more


def new_rows(model: ImageClassifier, images: ImageSet, fraction: float, seed: int) -> np.ndarray:
    """A mask of `fraction` of the images that played no part in the model, in whole groups."""
    if not model.memories and images.stated() is None:
        raise ValueError(
            "the model does not record its images, so no test is safe from them; "
            "give the test images a test/ folder, or pass --test 0"
        )
    return _part_of(images, _held_and_new(model, images)[1], fraction, seed)


def _has_old_images(model: ImageClassifier, sets: Sequence[ImageSet]) -> bool:
    given = np.concatenate([images.fingerprints() for images in sets])
    shares = [np.isin(memory.trained.cpu(), given).mean() for memory in model.memories]
    classes = {name for images in sets for name in images.classes}
    return set(model.classes) <= classes and min(shares, default=0) >= _ENOUGH


def _held_and_new(model: ImageClassifier, images: ImageSet) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the groups that only validated the model, and of those that it never met."""
    prints = images.fingerprints()
    groups = np.arange(len(images)) if images.groups is None else images.groups
    trained, held = (
        np.isin(groups, groups[np.isin(prints, seen)])
        for seen in (model.seen("trained", "earlier"), model.seen("held"))
    )
    return held & ~trained, ~held & ~trained


def _part_of(images: ImageSet, rows: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    if not rows.any():
        raise ValueError(f"the model has seen all of {images.root}, so none can be held out")
    part = np.zeros(len(images), bool)
    part[rows] = images.subset(rows).held_out(fraction, seed=seed)
    return part


class Replay:
    """The loss that holds a model's head to the answers that it gives now."""

    def __init__(self, model: ImageClassifier) -> None:
        self.head = model.low_rank_head("going on without the old images")
        self.teacher = deepcopy(self.head)
        self.memories = list(model.memories)

    def mixed_with(self, loss: Tensor) -> Tensor:
        """A weighted mean of `loss`, on new images, and the loss on draws from each memory."""
        with torch.no_grad():
            draws = [memory.draw(-(-_DRAWS // len(self.memories))) for memory in self.memories]
            matrices, covariates = map(torch.cat, zip(*draws, strict=True))
            features = matrices.unflatten(2, self.teacher.grid)
            z = covariates if covariates.numel() else None
            answers = self.teacher(features, z).softmax(1)
        logits = self.head(features, z)
        answers = F.pad(answers, (0, logits.shape[1] - answers.shape[1]))
        return F.cross_entropy(logits, answers).lerp(loss, _NEW_SHARE)
