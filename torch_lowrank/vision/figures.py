"""Pictures of a classifier's errors and of its evidence."""

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from sklearn.metrics import ConfusionMatrixDisplay

from torch_lowrank.vision.classifier import ImageClassifier
from torch_lowrank.vision.evaluation import Evaluation
from torch_lowrank.vision.images import ImageSet, read_image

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


@_plain_text
def plot_contributions(model: ImageClassifier, images: ImageSet, *, count: int = 12) -> Figure:
    """Up to `count` evenly spaced images, each above the evidence for its predicted class.

    The map is that class's contribution less the mean over classes, since softmax sees only
    differences. Red speaks for the class and blue against it, on one scale for all images.
    """
    shown = images.subset(np.linspace(0, len(images) - 1, min(count, len(images)), dtype=int))
    probabilities, maps = model.predict_proba(shown), model.contributions(shown)
    predicted = probabilities.argmax(1)
    maps = maps[range(len(shown)), predicted] - maps.mean(1)
    limit = np.abs(maps).max()

    columns = min(len(shown), 6)
    rows = -(-len(shown) // columns)
    figure = Figure((1.8 * columns + 1, 3.9 * rows), layout="constrained")
    axes = figure.subplots(2 * rows, columns, squeeze=False)
    for ax in axes.flat:
        ax.set_axis_off()
    extent = (0, 1, 0, 1)
    for i, file in enumerate(shown.files):
        image = read_image(shown.root / file, model.image_size).permute(1, 2, 0).numpy()
        image = (image - image.min()) / (np.ptp(image) or 1)
        row, column = divmod(i, columns)
        above, below = axes[2 * row : 2 * row + 2, column]
        above.imshow(image, extent=extent)
        above.set_title(file if shown.labels is None else shown.labels[i], fontsize=9)
        below.imshow(image.mean(2), cmap="gray", extent=extent)
        overlay = below.imshow(
            maps[i], cmap="RdBu_r", vmin=-limit, vmax=limit, alpha=0.65, extent=extent
        )
        below.set_title(f"{model.classes[predicted[i]]} {probabilities[i].max():.2f}", fontsize=9)
    figure.colorbar(overlay, ax=axes, shrink=0.6, label="contribution to the predicted class")
    return figure
