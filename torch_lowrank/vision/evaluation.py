"""How well a classifier does, with intervals that respect groups."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import stats
from sklearn.metrics import confusion_matrix, log_loss

from torch_lowrank.vision.classifier import ImageClassifier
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
    """

    classes: list[str]
    confusion: np.ndarray
    error: Estimate
    sensitivity: dict[str, Estimate]
    specificity: dict[str, Estimate]
    log_loss: float
    calibration_error: float

    @classmethod
    def from_probabilities(
        cls, probabilities: np.ndarray, images: ImageSet, classes: list[str]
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
        )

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
        return "\n".join(lines)


def evaluate(model: ImageClassifier, images: ImageSet, **options: Any) -> Evaluation:
    """Score `model` on labelled images that played no part in its training."""
    return Evaluation.from_probabilities(
        model.predict_proba(images, **options), images, model.classes
    )


def proportion(hits: np.ndarray, groups: np.ndarray) -> Estimate:
    """The share of `hits`, with Korn and Graubard's interval for clustered samples.

    That is the Clopper-Pearson interval at the effective sample size p (1 − p) / Var(p), with
    the variance taken between groups. If p is 0 or 1, each group counts as one sample.
    """
    if not len(hits):
        return Estimate(np.nan, np.nan, np.nan)
    p, n = float(hits.mean()), len(hits)
    residuals = np.bincount(np.unique(groups, return_inverse=True)[1], hits - p)
    size = count = len(residuals)
    if 1 < count < n and 0 < p < 1:
        variance = count / (count - 1) * np.square(residuals).sum() / n**2
        few_groups = (stats.t.ppf(0.975, n - 1) / stats.t.ppf(0.975, count - 1)) ** 2
        size = p * (1 - p) / max(variance, p * (1 - p) / n) * few_groups
    low = stats.beta.ppf(0.025, size * p, size * (1 - p) + 1) if p > 0 else 0
    high = stats.beta.ppf(0.975, size * p + 1, size * (1 - p)) if p < 1 else 1
    return Estimate(p, float(low), float(high))
