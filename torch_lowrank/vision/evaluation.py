"""How well a classifier does, with intervals that respect groups."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import stats
from sklearn.metrics import confusion_matrix, log_loss

from torch_lowrank.io import class_columns, write_table
from torch_lowrank.vision.classifier import ImageClassifier
from torch_lowrank.vision.folders import Images, read_images
from torch_lowrank.vision.images import ImageSet


class Estimate(NamedTuple):
    """A proportion and its 95% interval; NaN if there was nothing to count."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return "no images" if np.isnan(self.value) else "{:.3f} ({:.3f}-{:.3f})".format(*self)


@dataclass(frozen=True)
class Evaluation:
    """Print it for a table.

    Attributes:
        confusion: (K, K) counts, true classes in rows and predictions in columns.
        calibration_error: the mean gap between confidence and accuracy, over ten bins.
        images, probabilities, unfamiliar: what was scored, its probabilities (n, K), and which
            images the model flagged (n,), if it can tell.
    """

    classes: list[str]
    confusion: np.ndarray
    error: Estimate
    sensitivity: dict[str, Estimate]
    specificity: dict[str, Estimate]
    log_loss: float
    calibration_error: float
    images: ImageSet
    probabilities: np.ndarray
    unfamiliar: np.ndarray | None

    @classmethod
    def from_probabilities(
        cls,
        probabilities: np.ndarray,
        images: ImageSet,
        classes: list[str],
        unfamiliar: np.ndarray | None = None,
    ) -> Self:
        """Score probabilities (n, K), whose columns are `classes`, against the images' labels."""
        truth, predicted = images.targets(classes), probabilities.argmax(1)
        groups = np.arange(len(truth)) if images.groups is None else images.groups
        sensitivity, specificity = {}, {}
        for k, name in enumerate(classes):
            member = truth == k
            sensitivity[name] = proportion(predicted[member] == k, groups[member])
            specificity[name] = proportion(predicted[~member] != k, groups[~member])
        confidence = probabilities.max(1)
        gaps = np.bincount(np.ceil(10 * confidence).astype(int), confidence - (predicted == truth))
        labels = range(len(classes))
        return cls(
            classes,
            confusion_matrix(truth, predicted, labels=labels),
            proportion(predicted != truth, groups),
            sensitivity,
            specificity,
            log_loss(truth, probabilities, labels=labels),
            float(np.abs(gaps).sum() / len(truth)),
            images,
            probabilities,
            unfamiliar,
        )

    def mistakes(self) -> np.ndarray:
        """The rows of the wrong predictions, from the one that gave its label the least chance."""
        truth = self.images.targets(self.classes)
        order = np.argsort(self.probabilities[range(len(truth)), truth], kind="stable")
        return order[self.probabilities.argmax(1)[order] != truth[order]]

    def to_csv(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write a row for each image, with its label, its prediction and its probabilities."""
        images = self.images
        columns = {"file": images.files, "group": images.groups, "label": images.labels}
        correct = self.probabilities.argmax(1) == images.targets(self.classes)
        columns |= class_columns(self.classes, self.probabilities, self.unfamiliar)
        columns["correct"] = correct
        write_table(path, {k: v for k, v in columns.items() if v is not None}, overwrite=overwrite)

    def __str__(self) -> str:
        width = max(map(len, [*self.classes, "class"]))
        lines = [f"{'class':{width}}  images  {'sensitivity (95%)':19}  specificity (95%)"]
        for name, count in zip(self.classes, self.confusion.sum(1), strict=True):
            rates = f"{self.sensitivity[name]!s:19}  {self.specificity[name]}"
            lines.append(f"{name:{width}}  {count:6}  {rates}")
        lines.append(
            f"error {self.error}, log loss {self.log_loss:.3f}, "
            f"calibration error {self.calibration_error:.3f}"
        )
        if self.unfamiliar is not None:
            lines.append(f"{self.unfamiliar.sum()} of {len(self.images)} images are unfamiliar")
        return "\n".join(lines)


def evaluate(
    model: ImageClassifier, images: Images, *, labels: Any = None, z: Any = None, **options: Any
) -> Evaluation:
    """Score `model` on labelled images that played no part in its training.

    Of a folder that states its own split, only the part that it holds out is scored.
    """
    images = read_images(images, covariates=model.covariates, labels=labels, z=z)
    if (held := images.stated()) is not None:
        images = images.subset(held)
    images.targets(model.classes)  # refuses unknown classes before any work is done
    if seen := np.isin(images.fingerprints(), model.seen("trained", "held", "earlier")).sum():
        message = f"{seen} of the {len(images)} images trained or calibrated the model"
        warnings.warn(f"{message}, so this test flatters it", stacklevel=2)
    probabilities, unfamiliar = model.predictions(images, **options)
    return Evaluation.from_probabilities(probabilities, images, model.classes, unfamiliar)


def proportion(hits: np.ndarray, groups: np.ndarray) -> Estimate:
    """The share of `hits`, with Korn and Graubard's interval for clustered samples.

    That is the Clopper-Pearson interval at the effective sample size p (1 − p) / Var(p), with
    the variance taken between groups. It is at most n, and is n where p is 0 or 1. Few
    groups shrink it further, by the square of the ratio of two of Student's quantiles.
    """
    if not len(hits):
        return Estimate(np.nan, np.nan, np.nan)
    p, n = float(hits.mean()), len(hits)
    residuals = np.bincount(np.unique(groups, return_inverse=True)[1], hits - p)
    size = count = len(residuals)
    if 1 < count < n:
        variance = count / (count - 1) * np.square(residuals).sum() / n**2
        design_effect = max(variance * n / (p * (1 - p)), 1) if 0 < p < 1 else 1
        few_groups = (stats.t.ppf(0.975, n - 1) / stats.t.ppf(0.975, count - 1)) ** 2
        size = n / design_effect * few_groups
    low = stats.beta.ppf(0.025, size * p, size * (1 - p) + 1) if p > 0 else 0
    high = stats.beta.ppf(0.975, size * p + 1, size * (1 - p)) if p < 1 else 1
    return Estimate(p, float(low), float(high))
