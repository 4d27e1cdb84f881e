import io

import numpy as np
import pytest

from torch_lowrank import LowRankClassifierCV, plot
from torch_lowrank.datasets import make_low_rank


@pytest.fixture(scope="module")
def fitted():
    X, y, *_ = make_low_rank(200, (6, 5), noise=5, random_state=0)
    labels = np.array(["a", "$b^$", "c"])[np.digitize(y, [-5, 5])]
    return LowRankClassifierCV(ranks=[2, 3], penalties=["ridge", "l1"]).fit(X, labels), X


def drawn(figure):
    figure.savefig(io.BytesIO())
    return figure.axes


def test_coefficient_map(fitted):
    model, X = fitted
    axes = drawn(plot.coefficient_map(model, X, row_label="time", column_ticks=list("vwxyz")))
    np.testing.assert_array_equal(axes[2].images[0].get_array(), model.coef_[1])
    np.testing.assert_array_equal(axes[3].images[0].get_array(), model.activation_pattern(X)[1])
    assert (axes[0].get_title(), axes[0].get_ylabel()) == ("weights: $b^$", "time")
    assert "".join(label.get_text() for label in axes[0].get_xticklabels()) == "vwxyz"
    with pytest.raises(ValueError, match="6 names, got 2"):
        plot.coefficient_map(model, row_ticks=[1, 2])


def test_components(fitted):
    model, _ = fitted
    spectrum, rows, columns = drawn(plot.components(model, output=2))
    np.testing.assert_array_equal(
        [bar.get_height() for bar in spectrum.patches], model.singular_values_[2]
    )
    np.testing.assert_array_equal(rows.lines[0].get_ydata(), model.row_profiles_[2, :, 0])
    np.testing.assert_array_equal(columns.lines[1].get_ydata(), model.column_profiles_[2, :, 1])


def test_cv_curves_and_convergence(fitted):
    model, _ = fitted
    axes = drawn(plot.cv_curves(model))
    assert [panel.get_title() for panel in axes] == ["ridge", "l1"]
    points = sum(len(line.get_xdata()) for panel in axes for line in panel.lines)
    assert points == len(model.cv_results_["param_alpha"]) + 1  # and the star on the chosen one
    (line,) = drawn(plot.convergence(model))[0].lines
    assert line.get_ydata()[0] == model.objective_history_[0] - model.objective_history_.min()
