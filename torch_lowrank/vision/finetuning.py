"""From labelled images to a trained, calibrated classifier in one call."""

import warnings
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.stats import binomtest
from sklearn.tree import DecisionTreeClassifier
from torch import nn

from torch_lowrank.vision import runtime
from torch_lowrank.vision.classifier import IMAGE_SIZE, ImageClassifier
from torch_lowrank.vision.continuing import validation_rows
from torch_lowrank.vision.folders import Images, read_images
from torch_lowrank.vision.images import ImageSet
from torch_lowrank.vision.net import LowRankNet
from torch_lowrank.vision.pixels import Pixels
from torch_lowrank.vision.recipe import Recipe
from torch_lowrank.vision.storage import settings
from torch_lowrank.vision.training import Augment, train
from torch_lowrank.vision.zoo import load_cnn

_VALIDATION_IMAGES = 150
_VALIDATION_FRACTIONS = 0.05, 0.15
_LEAST_SIDE = 6  # when the backbone trains too, the deeper stage wins on a smaller map


def finetune(
    images: Images,
    backbone: str | nn.Module = "resnet18.a1_in1k",
    *,
    labels: Any = None,
    pretrained: bool | str | Path = True,
    image_size: int | None = None,
    stage: int | None = None,
    rank: int | None = None,
    keep_brightness: bool = False,
    validation: Images | float | None = None,
    augment: Augment = True,
    checkpoint: str | Path | None = None,
    device: str | torch.device | None = None,
    workers: int | None = None,
    progress: bool = True,
    **recipe: Any,
) -> ImageClassifier:
    """Fit a head on the frozen backbone, then train both and calibrate them.

    Args:
        images, labels: as for `read_images`, or an `ImageSet`. A stated test part is left out.
        backbone, pretrained: as for `load_cnn`; or a module, which is left unchanged. From a
            trained `ImageClassifier`, a copy goes on: it gains any new classes, and keeps its
            backbone as it is unless its old images are among these or `backbone_lr` is given.
        image_size, stage, rank: as for `LowRankNet`; by default 96 pixels, stage 3 and rank 2.
        keep_brightness: as for `ImageClassifier`.
        validation: the images that check the epochs and calibrate the model, or the fraction of
            `images` to hold out for that, in whole groups. By default that is about 150 images,
            but from 5% to 15%.
        augment, checkpoint: as for `train`.
        device: by default CUDA when present.
        workers: threads that decode images.
        **recipe: the fields of `Recipe`. With `epochs=0` the backbone stays as it is.
    """
    plan = Recipe(**recipe)
    device = runtime.pick_device(device)
    layout = {"image_size": image_size, "stage": stage, "rank": rank}
    if isinstance(backbone, ImageClassifier):
        _check_layout(backbone, layout | {"keep_brightness": keep_brightness or None})
        model = deepcopy(backbone)
        images = read_images(images, covariates=model.covariates, labels=labels)
        parts = _training_sets(images, validation, plan.seed, model)
        pixels = [model.pixels(part, workers=workers) for part in parts]
    else:
        parts = _training_sets(read_images(images, labels=labels), validation, plan.seed, None)
        size, channels = image_size or IMAGE_SIZE, parts[0].channels
        shown = progress and runtime.is_main_process()
        # Decoded first, so that bad files are named before any download.
        pixels = [Pixels(part, size, channels, workers=workers).cached(shown) for part in parts]
        with runtime.seeded(plan.seed, device):
            if isinstance(backbone, str):
                backbone = load_cnn(backbone, pretrained=pretrained, image_size=size)
            options: dict[str, Any] = {"stage": stage, "rank": rank or 2, "least_side": _LEAST_SIDE}
            model = new_classifier(
                backbone, parts[0], image_size=size, keep_brightness=keep_brightness, **options
            )
    model = train(
        model.to(device),
        pixels[0],
        pixels[1],
        plan,
        augment=augment,
        init_head=True,
        checkpoint=checkpoint,
        progress=progress,
    )
    if model.relative and not isinstance(backbone, ImageClassifier):
        _warn_if_brightness_tells(model, *pixels)
    return model


def new_classifier(
    cnn: nn.Module, images: ImageSet, *, keep_brightness: bool = False, **options: Any
) -> ImageClassifier:
    """An untrained classifier for the classes, channels and covariates of `images`."""
    classes, covariates = images.classes, images.covariates
    net = LowRankNet(
        cnn, len(classes), in_channels=images.channels, n_covariates=len(covariates), **options
    )
    return ImageClassifier(net, classes, covariates=covariates, keep_brightness=keep_brightness)


def _warn_if_brightness_tells(model: ImageClassifier, training: Pixels, validation: Pixels) -> None:
    """Only the user knows whether classes that differ in brightness owe that to the lamp."""

    def colours(pixels: Pixels) -> np.ndarray:
        batches = pixels.batches(list(torch.arange(len(pixels)).split(32)))
        return torch.cat([batch.mean((2, 3)) for batch in batches]).numpy()

    ours = model.history[int(model.history[-1]["kept_epoch"])]["validation_error"]
    rule = DecisionTreeClassifier(max_leaf_nodes=len(model.classes), random_state=0)
    rule.fit(colours(training), training.images.labels)
    theirs = 1 - rule.score(colours(validation), validation.images.labels)
    counts = [round(error * len(validation)) for error in (ours, theirs)]
    if ours > theirs and binomtest(counts[0], sum(counts), alternative="greater").pvalue < 0.05:
        warnings.warn(
            f"the images' overall brightness tells their classes (error {theirs:.2f}) better than "
            f"the model, which ignores it ({ours:.2f}); if it is no accident of the lamp, "
            "pass keep_brightness=True",
            stacklevel=3,
        )


def _check_layout(model: ImageClassifier, asked: dict[str, Any]) -> None:
    own = settings(model)
    for name, value in asked.items():
        if value not in (None, own.get(name)):
            raise ValueError(f"{name}={value}, but the model to go on from has {own.get(name)}")


def _training_sets(
    images: ImageSet, validation: Images | float | None, seed: int, start: ImageClassifier | None
) -> tuple[ImageSet, ImageSet]:
    images = images.without_test()
    classes = sorted({*images.classes, *(start.classes if start else ())})
    if len(classes) < 2:
        raise ValueError(f"{images.root} needs at least two classes, but has {classes}")
    if not isinstance(validation, int | float | None):
        validation = read_images(validation, covariates=images.covariates)
        validation.targets(classes)  # refuses unknown classes before any work is done
        return images, validation
    split = images.held_out if start is None else partial(validation_rows, start, images)
    if validation is not None:
        held = split(validation, seed=seed)
    else:  # three numbers are fitted to these images, and training misses them
        fraction = np.clip(_VALIDATION_IMAGES / len(images), *_VALIDATION_FRACTIONS)
        held = split(float(fraction), seed=seed)
        if images.subset(held).classes != images.classes:  # a few large groups
            held = split(_VALIDATION_FRACTIONS[1], seed=seed)
    return images.subset(~held), images.subset(held)
