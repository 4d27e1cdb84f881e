"""The library at work with no download: on simulated shapes and scikit-learn's digits."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import cross_val_score

from torch_lowrank.datasets import SHAPES, make_shape
from torch_lowrank.estimators import LowRankClassifier, LowRankRegressorCV, pack
from torch_lowrank.plot import draw_matrix

_SAMPLES = 500


def run(picture: str | Path) -> None:
    """Print the errors, and save a picture of the true and the estimated coefficients."""
    print(f"Recovering 64 × 64 shapes from {_SAMPLES} noisy samples each")
    figure = Figure(figsize=(1.9 * len(SHAPES), 4.3), layout="constrained")
    grid = figure.subplots(2, len(SHAPES), subplot_kw={"xticks": [], "yticks": []})
    for seed, (name, (above, below)) in enumerate(zip(SHAPES, grid.T, strict=True)):
        data = make_shape(name, _SAMPLES, random_state=seed)
        model = LowRankRegressorCV(ranks=[1, 2, None], penalties=["tv"], progress=False)
        model.fit(data.X, data.y)
        error = np.linalg.norm(model.coef_ - data.coef) / np.linalg.norm(data.coef)
        print(f"  {name:<10} rank {model.rank_:<3} relative error {error:.3f}", flush=True)
        draw_matrix(above, data.coef, 1.2)
        draw_matrix(below, model.coef_, 1.2)
        above.set_title(name)
        below.set_xlabel(f"rank {model.rank_}, error {error:.1%}")
    grid[0, 0].set_ylabel("true C")
    grid[1, 0].set_ylabel("estimated C")

    digits = load_digits()
    classifier = LowRankClassifier(matrix_shape=(8, 8))
    accuracy = cross_val_score(classifier, pack(digits.images), digits.target).mean()
    print(
        f"Classifying 8 × 8 digits at rank 3: error {1 - accuracy:.3f} in 5-fold cross-validation"
    )
    figure.savefig(picture, dpi=100)
    print(f"Saved {picture}")
