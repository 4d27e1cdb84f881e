"""The settings of a training run."""

import math
from dataclasses import dataclass

from torch import nn

from torch_lowrank.vision.augmentation import VIEWS
from torch_lowrank.vision.backbone import batch_norms

_WARM_UP = 0.1  # of all steps


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train. The rates rise over a tenth of the steps, then fall along a cosine.

    Attributes:
        epochs: passes over the training images.
        batch_size: the most images for each step and process.
        head_lr, backbone_lr: peak rates of `RiemannianAdamW`. 0 freezes that part for this run.
            The backbone's default is 5e-3 with batch normalisation, else 1e-5 with attention,
            else 1e-4.
        weight_decay: for matrices and kernels, not for biases and normalisation layers.
        label_smoothing: the share of each target that is spread over all classes.
        class_weight: "balanced" makes each class count equally, however rare.
        views: how many flips and quarter turns the trained model averages: 1, 2, 4 or 8. The
            default is 8 with the default augmentation, which makes them all alike, and else 1.
        mixed_precision: train in 16 bits where the device has them.
        seed: for the order of the images, the augmentation and dropout.
    """

    epochs: int = 15
    batch_size: int = 32
    head_lr: float = 1e-2
    backbone_lr: float | None = None
    weight_decay: float = 0.05
    label_smoothing: float = 0.1
    class_weight: str | None = None
    views: int | None = None
    mixed_precision: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        least = {"epochs": 0, "batch_size": 1, "head_lr": 0, "backbone_lr": 0, "weight_decay": 0}
        for name, bound in least.items():
            if (value := getattr(self, name)) is not None and not value >= bound:
                raise ValueError(f"{name}={value} must be at least {bound}")
        if not 0 <= self.label_smoothing < 1:
            raise ValueError(f"label_smoothing={self.label_smoothing} must be from 0 to below 1")
        if self.class_weight not in (None, "balanced"):
            raise ValueError(f"class_weight={self.class_weight!r} must be None or 'balanced'")
        if self.views not in (None, *VIEWS):
            raise ValueError(f"views={self.views} must be one of {VIEWS}")


def usual_rate(net: nn.Module) -> float:
    """Batch normalisation absorbs large steps, while a pretrained transformer is undone by them."""
    if batch_norms(net):
        return 5e-3
    attends = any("attn" in name or "attention" in name for name, _ in net.named_parameters())
    return 1e-5 if attends else 1e-4


def rate_factor(done: float) -> float:
    """The share of the peak rates when the share `done` of all steps is taken."""
    return min(done / _WARM_UP, 1) * (1 + math.cos(math.pi * done)) / 2
