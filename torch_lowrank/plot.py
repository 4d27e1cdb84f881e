"""Figures of fitted estimators. Each function returns a `Figure` and leaves pyplot alone."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter
from numpy.typing import ArrayLike, NDArray
from sklearn.utils.validation import check_is_fitted

__all__ = ["coefficient_map", "components", "convergence", "cv_curves", "draw_matrix"]

_PER_ROW = 4


def draw_matrix(axes: Axes, matrix: NDArray, limit: float | None = None) -> AxesImage:
    """Draw a matrix in red for positive and blue for negative, from −limit to limit."""
    limit = limit or float(abs(matrix).max()) or 1.0
    aspect: Any = "equal" if 0.5 <= len(matrix) / matrix.shape[1] <= 2 else "auto"
    return axes.imshow(
        matrix, "RdBu_r", vmin=-limit, vmax=limit, aspect=aspect, interpolation="nearest"
    )


def coefficient_map(
    estimator: Any,
    X: Any = None,
    *,
    z: Any = None,
    row_label: str = "row",
    column_label: str = "column",
    row_ticks: ArrayLike | None = None,
    column_ticks: ArrayLike | None = None,
) -> Figure:
    """C of each output and, given X, the activation pattern cov(X, η) beside it.

    `row_ticks` (m,) and `column_ticks` (q,) name the rows and columns, as wavelengths or channels.
    """
    check_is_fitted(estimator)
    shape = (-1, *estimator.coef_.shape[-2:])
    maps = {"weights": estimator.coef_.reshape(shape)}
    if X is not None:
        maps["activation pattern"] = estimator.activation_pattern(X, z=z).reshape(shape)
    panels = [
        (f"{kind}{name}", matrices[output])
        for output, name in enumerate(_output_names(estimator))
        for kind, matrices in maps.items()
    ]
    figure, grid = _panels(len(panels))
    for axes, (title, matrix) in zip(grid, panels, strict=True):
        figure.colorbar(draw_matrix(axes, matrix), ax=axes, shrink=0.8)
        axes.set_title(title, parse_math=False)
        _label(axes.yaxis, row_label, row_ticks, shape[1])
        _label(axes.xaxis, column_label, column_ticks, shape[2])
    return figure


def components(
    estimator: Any,
    *,
    output: int = 0,
    n_components: int = 3,
    row_label: str = "row",
    column_label: str = "column",
    row_ticks: ArrayLike | None = None,
    column_ticks: ArrayLike | None = None,
) -> Figure:
    """The singular values of one output's C, and its leading row and column profiles."""
    check_is_fitted(estimator)
    m, q = estimator.coef_.shape[-2:]
    values = np.atleast_2d(estimator.singular_values_)[output]
    figure, (spectrum, *sides) = _panels(3)
    shown = range(min(n_components, len(values)))
    colours = [f"C{index}" if index in shown else "0.7" for index in range(len(values))]
    spectrum.bar(np.arange(1, len(values) + 1), values, color=colours)
    spectrum.set_title(f"singular values{_output_names(estimator)[output]}", parse_math=False)
    spectrum.set_xlabel("component")
    spectrum.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    for axes, profiles, title, label, ticks, size in [
        (sides[0], estimator.row_profiles_, "row profiles", row_label, row_ticks, m),
        (sides[1], estimator.column_profiles_, "column profiles", column_label, column_ticks, q),
    ]:
        axes.plot(profiles.reshape(-1, size, len(values))[output][:, : len(shown)])
        axes.set_title(title)
        _label(axes.xaxis, label, ticks, size)
    return figure


def cv_curves(estimator: Any, *, x_label: str = "alpha", y_label: str = "inner CV score") -> Figure:
    """The score along each path of the search: a panel for each penalty, a line for each rank."""
    check_is_fitted(estimator, "cv_results_", msg="%(name)s has run no cross-validation")
    results = estimator.cv_results_
    penalties, ranks = (
        list(dict.fromkeys(results["param_penalty"])),
        np.unique(results["param_rank"]),
    )
    figure, grid = _panels(len(penalties), sharey=True)
    for axes, penalty in zip(grid, penalties, strict=True):
        for index, rank in enumerate(ranks):
            rows = (results["param_penalty"] == penalty) & (results["param_rank"] == rank)
            alphas, scores = results["param_alpha"][rows], results["mean_test_score"][rows]
            order = alphas.argsort()
            axes.plot(alphas[order], scores[order], ".-", color=f"C{index}", label=f"rank {rank}")
            if penalty == str(estimator.penalty_) and rank == estimator.rank_:
                axes.plot(estimator.alpha_, scores[alphas == estimator.alpha_], "k*", markersize=12)
        axes.set(title=penalty, xlabel=x_label, xscale="log")
        axes.xaxis.set_minor_formatter(NullFormatter())
    scores = results["mean_test_score"]
    if (scores < 0).all() and scores.min() < 10 * scores.max():  # losses over several decades
        grid[0].set_yscale("symlog", linthresh=-scores.max() / 10)
    grid[0].set_ylabel(y_label)
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside right center")
    return figure


def convergence(
    estimator: Any, *, x_label: str = "iteration", y_label: str = "objective above its least"
) -> Figure:
    """How the objective fell."""
    check_is_fitted(estimator)
    excess = estimator.objective_history_ - estimator.objective_history_.min()
    figure, (axes,) = _panels(1)
    axes.plot(np.flatnonzero(excess), excess[excess > 0], ".-")
    axes.set(xlabel=x_label, ylabel=y_label, yscale="log" if excess.any() else "linear")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def _panels(count: int, **options: Any) -> tuple[Figure, list[Axes]]:
    rows, columns = -(-count // _PER_ROW), min(count, _PER_ROW)
    figure = Figure(figsize=(0.4 + 4 * columns, 3.4 * rows), layout="constrained")
    grid = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for unused in grid[count:]:
        unused.remove()
    return figure, grid[:count]


def _output_names(estimator: Any) -> list[str]:
    if estimator.coef_.ndim == 2:
        return [""]
    return [f": {name}" for name in getattr(estimator, "classes_", range(len(estimator.coef_)))]


def _label(axis: Any, label: str, ticks: ArrayLike | None, size: int) -> None:
    axis.set_label_text(label)
    axis.set_major_locator(MaxNLocator(7, integer=True))
    if ticks is not None:
        names = [f"{t:.4g}" if isinstance(t, float) else str(t) for t in np.asarray(ticks).tolist()]
        if len(names) != size:
            raise ValueError(f"the ticks of {label!r} must hold {size} names, got {len(names)}")
        axis.set_major_formatter(
            FuncFormatter(lambda at, _: names[int(at)] if 0 <= at < size else "")
        )
