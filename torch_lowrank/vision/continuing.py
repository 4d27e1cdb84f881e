"""Going on from a trained model without losing what it knew.

If the old images come with the new, the whole network trains again. If not, nothing could hold
the backbone to them, so it stays as it is. The head then learns the new images beside features
drawn from the model's memory, on which it must keep its answers (Li and Hoiem's "Learning without
forgetting", 2017, with replayed features in place of the new images).
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torch_lowrank.vision.classifier import ImageClassifier
from torch_lowrank.vision.images import ImageSet

_ENOUGH = 0.9  # of the remembered images, which allows for some weeding
_NEW_SHARE = 0.1  # of the loss; from 0.05 to 0.2 the results are alike
_DRAWS = 128  # in each step


def needs_replay(
    model: ImageClassifier, sets: Sequence[ImageSet], backbone_lr: float | None
) -> bool:
    """Whether the model learnt from other images than these, unless a rate overrules that."""
    if model.history and not model.memories and backbone_lr is None:
        raise ValueError(
            "this trained model has no memory of its images, so it would forget them; give it one "
            "with model.calibrate(old_training, old_validation) or, if the old images are among "
            "these, set backbone_lr"
        )
    if backbone_lr or not model.memories:
        return False
    given = np.concatenate([images.fingerprints() for images in sets])
    known = set(model.classes) <= {name for images in sets for name in images.classes}
    return not known or np.isin(_remembered(model, "trained"), given).mean() < _ENOUGH


def validation_rows(
    model: ImageClassifier, images: ImageSet, fraction: float, seed: int
) -> np.ndarray:
    """A mask of the model's own validation images, and of `fraction` of those new to it."""
    held = _with_their_groups(model, images, "held") & ~_with_their_groups(model, images, "trained")
    try:
        return held | new_rows(model, images, fraction, seed)
    except ValueError:
        if held.any():
            return held
        # New labels often come from one slide, and here validation only sets a limit.
        return replace(images, groups=None).held_out(fraction, seed=seed)


def new_rows(model: ImageClassifier, images: ImageSet, fraction: float, seed: int) -> np.ndarray:
    """A mask of `fraction` of the images whose groups played no part in the model."""
    new = ~(
        _with_their_groups(model, images, "trained") | _with_their_groups(model, images, "held")
    )
    if not new.any():
        raise ValueError(f"the model has seen all of {images.root}, so none can be held out")
    held = np.zeros(len(images), bool)
    held[new] = images.subset(new).held_out(fraction, seed=seed)
    return held


def _remembered(model: ImageClassifier, name: str) -> np.ndarray:
    return np.array([i for memory in model.memories for i in getattr(memory, name).tolist()], "i8")


def _with_their_groups(model: ImageClassifier, images: ImageSet, name: str) -> np.ndarray:
    found = np.isin(images.fingerprints(), _remembered(model, name))
    return found if images.groups is None else np.isin(images.groups, images.groups[found])


class Replay:
    """The loss that holds a model's head to the answers that it gives now."""

    def __init__(self, model: ImageClassifier) -> None:
        self.head = model.low_rank_head("going on without the old images")
        self.teacher = deepcopy(self.head)
        self.memories = list(model.memories)

    def mixed_with(self, loss: Tensor) -> Tensor:
        """A weighted mean of `loss`, on new images, and of the loss on fresh draws from each memory."""
        with torch.no_grad():
            draws = [memory.draw(-(-_DRAWS // len(self.memories))) for memory in self.memories]
            matrices, covariates = map(torch.cat, zip(*draws, strict=True))
            features = matrices.unflatten(2, self.teacher.grid)
            z = covariates if covariates.numel() else None
            answers = self.teacher(features, z).softmax(1)
        logits = self.head(features, z)
        answers = F.pad(answers, (0, logits.shape[1] - answers.shape[1]))
        return F.cross_entropy(logits, answers).lerp(loss, _NEW_SHARE)
