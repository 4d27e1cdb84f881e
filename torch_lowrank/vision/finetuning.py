"""From labelled images to a trained, calibrated classifier in one call."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torch_lowrank.vision import runtime
from torch_lowrank.vision.classifier import ImageClassifier
from torch_lowrank.vision.folders import read_images
from torch_lowrank.vision.images import ImageSet, flip_and_turn, read_image
from torch_lowrank.vision.net import LowRankNet
from torch_lowrank.vision.training import Recipe, has_checkpoint, train
from torch_lowrank.vision.zoo import load_cnn

_IMAGES_FOR_STATISTICS = 256


def finetune(
    images: ImageSet | str | Path,
    backbone: str | nn.Module = "resnet18.a1_in1k",
    *,
    pretrained: bool | str | Path = True,
    image_size: int = 128,
    stage: int | None = None,
    rank: int = 2,
    validation: ImageSet | str | Path | float = 0.15,
    augment: Callable[[Tensor], Tensor] | None = flip_and_turn,
    checkpoint: str | Path | None = None,
    device: str | torch.device | None = None,
    workers: int | None = None,
    progress: bool = True,
    **recipe: Any,
) -> ImageClassifier:
    """Fit a head on the frozen backbone, then train both and keep the best epoch.

    Args:
        images: an `ImageSet`, or a folder for `read_images`.
        backbone, pretrained: as for `load_cnn`; or a model, which is left unchanged.
        image_size, stage, rank: as for `LowRankNet`.
        validation: the images that pick the epoch and calibrate the probabilities, or the
            fraction of `images` to hold out for that, in whole groups.
        augment: a transform of one image (3, S, S), such as one of torchvision's v2.
        checkpoint: a folder in which each epoch is saved, and from which a run resumes.
        device: by default CUDA when present.
        workers: processes that read images. By default up to 8 for a GPU and none for a CPU.
        **recipe: the fields of `Recipe`. With `epochs=0` the backbone stays as it is.
    """
    plan = Recipe(**recipe)
    device = runtime.pick_device(device)
    images, validation = _training_sets(images, validation, plan.seed)
    with runtime.seeded(plan.seed, device):
        if isinstance(backbone, str):
            backbone = load_cnn(backbone, pretrained=pretrained, image_size=image_size)
        model = new_classifier(backbone, images, image_size=image_size, stage=stage, rank=rank)
    model.to(device)
    if not has_checkpoint(checkpoint):
        model.init_head(
            images,
            class_weight=plan.class_weight,
            batch_size=plan.batch_size,
            workers=workers,
            progress=progress and runtime.is_main_process(),
        )
    return train(
        model,
        images,
        validation,
        plan,
        augment=augment,
        checkpoint=checkpoint,
        workers=workers,
        progress=progress,
    )


def new_classifier(
    cnn: nn.Module, images: ImageSet, *, image_size: int, **options: Any
) -> ImageClassifier:
    """An untrained classifier for the classes and covariates of `images`.

    It normalises by their own brightness and contrast, so that dim images, such as 12-bit data
    in 16-bit files, serve as well as bright ones.
    """
    sample = images.files[:: -(-len(images) // _IMAGES_FOR_STATISTICS)]
    pixels = (read_image(images.root / file, image_size) for file in sample)
    moments = np.array([torch.stack(torch.var_mean(image, (1, 2))).tolist() for image in pixels])
    variances, means = moments[:, 0], moments[:, 1]
    std = float(np.sqrt(variances.mean() + means.var(0).mean())) or 1.0
    classes, covariates = images.classes, images.covariates
    net = LowRankNet(
        cnn, len(classes), image_size=image_size, n_covariates=len(covariates), **options
    )
    mean = means.mean(0).tolist()
    return ImageClassifier(net, classes, covariates=covariates, mean=mean, std=[std] * 3)


def _training_sets(
    images: ImageSet | str | Path, validation: ImageSet | str | Path | float, seed: int
) -> tuple[ImageSet, ImageSet]:
    if not isinstance(images, ImageSet):
        images = read_images(images)
    if len(images.classes) < 2:
        raise ValueError(f"{images.root} needs at least two classes, but has {images.classes}")
    if isinstance(validation, str | Path):
        validation = read_images(validation, covariates=images.covariates)
    images.check()
    if not isinstance(validation, ImageSet):
        return images.split(validation, seed=seed)
    validation.targets(images.classes)  # refuses unknown classes before any work is done
    validation.check()
    return images, validation
