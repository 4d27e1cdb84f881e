"""What a classifier measures on images, beside its weights: contrast, temperature and memory."""

import math
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from sklearn.utils.class_weight import compute_class_weight
from torch import Tensor

from torch_lowrank.vision import taps
from torch_lowrank.vision.augmentation import view
from torch_lowrank.vision.lighting import relative_to_level
from torch_lowrank.vision.memory import Memory
from torch_lowrank.vision.pixels import Pixels
from torch_lowrank.vision.runtime import evaluating

if TYPE_CHECKING:
    from torch_lowrank.vision.classifier import ImageClassifier

_IMAGES_FOR_STATISTICS = 128
_FEW_IMAGES = 256  # up to which a covariance gains from every view of them
_LEAST_SIGNAL = 0.02  # no channel is shut out


def measure_pixels(model: "ImageClassifier", pixels: Pixels) -> None:
    """Give the model the mean and the contrast of these images, unless it has its own."""
    if model.measured:
        return
    model.relative, model.measured = not model.keep_brightness, True
    moments = []
    for row in pixels.images.thinned(_IMAGES_FOR_STATISTICS):
        own = pixels.images.picture(row).for_network(pixels.channels)
        image = pixels.read(row)
        image = relative_to_level(image) if model.relative else image
        share = torch.from_numpy(_signal_share(np.asarray(own))).expand(len(image))
        moments.append(torch.stack([*torch.var_mean(image.double(), (1, 2)), share]))
    variances, means, shares = torch.stack(moments, 1)
    # Dividing by the level makes an empty channel's noise as loud as a signal. So, as in a Wiener
    # filter, each channel is weighted by the share of its variance that is signal, in its best
    # image, since a marker may show in few.
    shares = shares.amax(0).clamp_min(_LEAST_SIGNAL)
    weights = shares / shares.max() if model.relative else torch.ones_like(shares)
    variance = (weights**2 * (variances.mean(0) + means.var(0, correction=0))).mean()
    model.mean.copy_(means.mean(0)[:, None, None])
    model.std.copy_((variance.sqrt().item() or 1) / weights[:, None, None])


def _signal_share(pixels: np.ndarray) -> np.ndarray:
    """(C,) the correlation of neighbouring pixels: optics spread a signal, but not the noise."""
    pixels = pixels - pixels.mean((0, 1), np.float64)
    total = np.square(pixels).sum((0, 1))
    return (pixels[1:] * pixels[:-1]).sum((0, 1)) / np.where(total > 0, total, 1)


def calibrate(
    model: "ImageClassifier",
    training: Pixels,
    validation: Pixels,
    class_weight: str | None,
    *,
    afresh: bool,
) -> None:
    """Add a memory of `training`; with `afresh`, as the only one and with a new temperature."""
    targets = training.images.targets(model.classes)
    weights = class_weights(class_weight, targets, len(model.classes))
    logits, embeddings = model.read_all(validation)
    earlier = model.seen("trained", "earlier") if afresh else np.empty(0, np.int64)
    model.measured = True  # the memory holds only for this normalisation
    if afresh:
        truth = torch.from_numpy(validation.images.targets(model.classes))
        model.temperature.fill_(fit_temperature(logits, truth, weights)[0])
        del model.memories[:]
    views = model.views if len(training) <= _FEW_IMAGES else 1
    features = (
        taps.as_matrix(model.head, model.run(view(images, index), *z)[1])
        for index in range(views)
        for images, *z in model.batches(training, views=1)
    )
    covariates = training.images.z
    with evaluating(model):
        memory = Memory.of(
            features,
            None if covariates is None else np.tile(covariates, (views, 1)),
            np.tile(targets, views),
            embeddings,
            next(iter(model.memories), None),
            mass=weights * torch.from_numpy(np.bincount(targets, minlength=len(weights))),
            trained=torch.from_numpy(training.images.fingerprints()),
            earlier=torch.from_numpy(earlier),
            held=torch.from_numpy(validation.images.fingerprints()),
        )
    model.memories.append(memory.to(model.mean.device, model.mean.dtype))


def class_weights(class_weight: str | None, targets: np.ndarray, count: int) -> Tensor:
    """(count,) scikit-learn's weights, and 1 for a class that has no images."""
    weights, present = np.ones(count, np.float32), np.unique(targets)
    weights[present] = compute_class_weight(class_weight, classes=present, y=targets)
    return torch.from_numpy(weights)


def fit_temperature(logits: Tensor, targets: Tensor, class_weight: Tensor) -> tuple[float, Tensor]:
    """The T that minimises the log loss of softmax(logits / T), and each image's weighted loss.

    As in Platt's method, targets are smoothed by 1 / (n + 2): a small set that happens to have
    no errors would otherwise drive T to 0 and every probability to 0 or 1.
    """
    logits, smoothing = logits.double(), 1 / (len(targets) + 2)
    weights = class_weight.double()[targets]

    def losses(log_temperature: float) -> Tensor:
        scaled = logits / math.exp(log_temperature)
        each = F.cross_entropy(scaled, targets, reduction="none", label_smoothing=smoothing)
        return each * weights / weights.mean()

    best = minimize_scalar(lambda t: losses(t).mean().item(), bounds=(-5, 5), method="bounded").x
    return math.exp(best), losses(best)
