"""Pictures of a classifier's errors and of its evidence."""

from textwrap import wrap

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from sklearn.metrics import ConfusionMatrixDisplay

from torch_lowrank.vision.classifier import ImageClassifier
from torch_lowrank.vision.evaluation import Evaluation, evaluate
from torch_lowrank.vision.folders import Images
from torch_lowrank.vision.images import ImageSet

_LINE = 28  # characters of a file's name
_plain_text = rc_context({"text.parse_math": False})  # a class name may hold dollar signs


@_plain_text
def plot_confusion(evaluation: Evaluation) -> Figure:
    """The confusion matrix, with true classes in rows."""
    side = 3 + 0.35 * len(evaluation.classes)
    figure = Figure((side, side), layout="constrained")
    ConfusionMatrixDisplay(evaluation.confusion, display_labels=evaluation.classes).plot(
        ax=figure.subplots(), cmap="Blues", colorbar=False, xticks_rotation=90, values_format="d"
    )
    return figure


def plot_contributions(model: ImageClassifier, images: Images, *, count: int = 12) -> Figure:
    """Up to `count` evenly spaced images, each above the evidence for its predicted class.

    The map is that class's contribution less the mean over classes, since softmax sees only
    differences. Red speaks for the class and blue against it, on one scale for all images.
    """
    images = model.pixels(images).images
    shown = images.subset(np.linspace(0, len(images) - 1, min(count, len(images)), dtype=int))
    probabilities, maps = model.predict_proba(shown), model.contributions(shown)
    evidence = maps[range(len(shown)), probabilities.argmax(1)] - maps.mean(1)
    return _sheet(model, shown, probabilities, evidence, "for the predicted class")


def plot_mistakes(
    model: ImageClassifier, images: Images | Evaluation, *, count: int = 24
) -> Figure:
    """The `count` worst mistakes on labelled images, or of an `Evaluation`, with their files.

    Each map shows where the head prefers its prediction (red) or the image's label (blue).
    """
    evaluation = images if isinstance(images, Evaluation) else evaluate(model, images)
    mistakes = evaluation.mistakes()
    if not len(rows := mistakes[:count]):
        figure = Figure((4, 1))
        figure.suptitle(f"No mistakes in {len(evaluation.images)} images")
        return figure
    shown, probabilities = evaluation.images.subset(rows), evaluation.probabilities[rows]
    maps, each = model.contributions(shown), range(len(rows))
    evidence = maps[each, probabilities.argmax(1)] - maps[each, shown.targets(model.classes)]
    figure = _sheet(model, shown, probabilities, evidence, "for the prediction over the label")
    figure.suptitle(
        f"The worst {len(rows)} of {len(mistakes)} mistakes in {len(evaluation.images)} images"
    )
    return figure


@_plain_text
def _sheet(
    model: ImageClassifier, images: ImageSet, probabilities: np.ndarray, maps: np.ndarray, what: str
) -> Figure:
    """Each image under its file and label, and its map under its prediction, in red if wrong."""
    columns = min(len(images), 6)
    rows = -(-len(images) // columns)
    figure = Figure((1.9 * columns + 1, 4.4 * rows + 0.3), layout="constrained")
    axes = figure.subplots(2 * rows, columns, squeeze=False)
    for ax in axes.flat:
        ax.set_axis_off()
    pixels, limit, extent = model.pixels(images), np.abs(maps).max(), (0, 1, 0, 1)
    for i, file in enumerate(images.files):
        image = _visible(pixels.read(i).permute(1, 2, 0).numpy())
        predicted = model.classes[probabilities[i].argmax()]
        label = predicted if images.labels is None else images.labels[i]
        row, column = divmod(i, columns)
        above, below = axes[2 * row : 2 * row + 2, column]
        above.imshow(image, extent=extent)
        lines = wrap(file, _LINE) + ([] if images.labels is None else [f"label: {label}"])
        above.set_title("\n".join(lines), fontsize=8)
        below.imshow(image.mean(2), cmap="gray", extent=extent)
        overlay = below.imshow(
            maps[i], cmap="RdBu_r", vmin=-limit, vmax=limit, alpha=0.65, extent=extent
        )
        title = f"{predicted} {probabilities[i].max():.2f}" + " (wrong)" * (predicted != label)
        below.set_title(title, fontsize=8, color="black" if predicted == label else "firebrick")
    figure.colorbar(overlay, ax=axes, shrink=0.6 / rows, aspect=12, label=f"evidence {what}")
    return figure


def _visible(image: np.ndarray) -> np.ndarray:
    """(S, S, C) as RGB in [0, 1]. Further channels are dealt out to red, green and blue in turn."""
    rgb = np.zeros((*image.shape[:2], 3))
    for channel in range(max(image.shape[2], 3 * (image.shape[2] == 1))):
        rgb[..., channel % 3] += image[..., channel % image.shape[2]]
    return (rgb - rgb.min()) / (np.ptp(rgb) or 1)
