"""The `fit` command."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from torch_lowrank import plot
from torch_lowrank.cli.messages import naming
from torch_lowrank.cli.results import write_results
from torch_lowrank.cli.selection import FOLDS, Selection
from torch_lowrank.estimators import LowRankClassifierCV, LowRankRegressorCV
from torch_lowrank.estimators.saving import save_estimator
from torch_lowrank.io import Samples

_MAX_CODES = 20
_LARGE = 1000  # samples, above which one test fold is precise enough


def run(
    data: Path,
    samples: Samples,
    out: Path,
    *,
    inputs: dict[str, Any],
    held: np.ndarray | None,
    task: str | None,
    options: dict[str, Any],
    blocked: bool,
    test_folds: int | None,
    seed: int,
    overwrite: bool,
) -> None:
    """`inputs` is saved with the model. `held` marks the samples of a stated test part."""
    X, y = samples.X, np.asarray(samples.y)
    with naming(data):
        classify = task == "classify" if task else "loss" not in options and _holds_classes(y)
        if classify and "loss" in options:
            raise ValueError("--loss is for regression, but the task is to classify")
        if not classify and "class_weight" in options:
            raise ValueError("--balanced is for classes, but the task is to regress")
        if classify and y.dtype.kind == "f" and (y % 1 == 0).all():
            samples = replace(samples, y=y.astype(int))
        estimator = (LowRankClassifierCV if classify else LowRankRegressorCV)(**options)
        selection = Selection(estimator, samples, blocked, seed)
        if test_folds is None:
            test_folds = FOLDS if len(X) <= _LARGE else 1
        folds = selection.split(np.arange(len(X)))
        if held is not None:
            folds = [(np.flatnonzero(~held), np.flatnonzero(held))]
        folds = folds[:test_folds]
        with tqdm(desc="selecting and testing", total=1 + len(folds), delay=1, leave=False) as bar:
            model = selection.fit(np.arange(len(X)))
            # Saved at once, so that interrupting the test loses nothing.
            inputs = inputs | {"covariates": list(samples.z_names)}
            save_estimator(model, out, inputs=inputs, overwrite=overwrite)
            bar.update()
            tests = []
            for fold in folds:
                tests.append(selection.test(*fold))
                bar.update()

    covariates = 0 if samples.z is None else samples.z.shape[1]
    report = [
        f"{data}: {len(X)} samples of {X.shape[1]} x {X.shape[2]}, {covariates} covariates, "
        + (f"{len(model.classes_)} classes" if classify else "regression"),
        f"Selected rank {model.rank_}, penalty {model.penalty_}, alpha {model.alpha_:.3g}",
    ]
    if tests:
        report.append(selection.summary(tests, stated=held is not None))
    figures = {
        "coefficients": plot.coefficient_map(model),
        "components": plot.components(model),
        "selection": plot.cv_curves(model),
    }
    write_results(out, report, figures)


def _holds_classes(y: np.ndarray) -> bool:
    """Whether y is plainly labels or plainly a quantity; raises if it could be either."""
    if y.dtype.kind not in "iuf":
        return True
    values, counts = np.unique(y, return_counts=True)
    if y.ndim > 1 or len(values) > _MAX_CODES or (values % 1 != 0).any():
        return False
    codes = values[0] in (0, 1) and (np.diff(values) == 1).all()
    common = counts.min() >= FOLDS
    if len(values) <= 2 or (codes and common):
        return True
    if len(values) > _MAX_CODES / 2 and not (codes or common):  # a rounded measurement
        return False
    raise ValueError(
        f"the response takes {len(values)} whole values, which may be classes or a quantity; "
        "give --task classify or --task regress"
    )
