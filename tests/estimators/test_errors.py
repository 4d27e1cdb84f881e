import numpy as np
import pytest
from sklearn.exceptions import NotFittedError

from torch_lowrank import LowRankClassifier, LowRankRegressor, LowRankRegressorCV


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (LowRankRegressor, name, value)
        for name, values in {
            "rank": [0, 1.5, True],
            "loss": ["hinge"],
            "penalty": ["l3", "l1+l3", 7],
            "alpha": [-1, np.nan, "best"],
            "gamma_l1": [-0.1],
            "solver": ["newton"],
            "tol": [-1.0],
            "max_iter": [0],
            "fit_intercept": ["no"],
            "matrix_shape": [(5, 6), (-1, -1), 30],
            "n_covariates": [-1, 3],
            "device": ["abacus"],
        }.items()
        for value in values
    ]
    + [
        (LowRankRegressorCV, "ranks", []),
        (LowRankRegressorCV, "ranks", 3),
        (LowRankRegressorCV, "penalties", "l1"),
        (LowRankRegressorCV, "scoring", "luck"),
        (LowRankRegressorCV, "scoring", ["r2"]),
        (LowRankClassifier, "class_weight", "even"),
        (LowRankClassifier, "class_weight", {0: -1, 1: 1}),
    ],
)
def test_a_bad_option_is_named_with_its_value(data, kind, name, value):
    with pytest.raises(ValueError, match=name) as caught:
        kind(**{name: value}).fit(data.X, (data.y > 0).astype(int))
    assert str(value) in str(caught.value)


def spoilt(values, value):
    values = values.copy()
    values.flat[7] = value
    return values


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("X", lambda X: spoilt(X, np.nan), r"X\[0, 1, 2\] is nan"),
        ("X", lambda X: X.reshape(200, -1), "2-D table.*matrix_shape"),
        ("X", lambda X: (1e-20 * X).astype(np.float32), "size .e-20: rescale"),
        ("X", lambda X: X[..., None], r"\(n, m, q\).*\(200, 6, 5, 1\)"),
        ("X", lambda X: [*X[:-1], X[-1].T], r"one shape.*\(5, 6\), \(6, 5\)"),
        ("X", lambda X: np.ma.masked_less(X, -2), "masked"),
        ("y", lambda y: spoilt(y, np.inf), "y contains infinity"),
        ("y", lambda y: y[1:], "200 samples, but y has 199"),
        ("z", lambda z: spoilt(z, np.nan), "z contains NaN"),
        ("z", lambda z: z[1:], "200 samples, but z has 199"),
        ("sample_weight", lambda w: spoilt(w, -2), "sample_weight.*-2"),
        ("sample_weight", lambda w: 0 * w, "sample_weight.*zero"),
        ("sample_weight", lambda w: w[1:], r"sample_weight.*\(199,\)"),
    ],
)
def test_bad_data_is_named_and_the_last_fit_is_kept(data, name, change, message):
    arguments = {"X": data.X, "y": data.y, "z": data.z, "sample_weight": np.ones(200)}
    model = LowRankRegressor().fit(**arguments)
    before = model.predict(data.X, z=data.z)
    with pytest.raises(ValueError, match=message):
        model.fit(**arguments | {name: change(arguments[name])})
    np.testing.assert_array_equal(model.predict(data.X, z=data.z), before)


def test_responses_that_the_loss_cannot_take(data):
    with pytest.raises(ValueError, match=r"one class.*'a'"):
        LowRankClassifier().fit(data.X, ["a"] * 200)
    with pytest.raises(ValueError, match=r"negative.*poisson.*-3"):
        LowRankRegressor(loss="poisson").fit(data.X, spoilt(np.ones(200), -3))
    with pytest.raises(ValueError, match=r"steepest.*nuclear"):
        LowRankRegressor(penalty="nuclear", solver="steepest").fit(data.X, data.y)


def test_prediction_checks_its_input(data):
    with pytest.raises(NotFittedError):
        LowRankRegressor().predict(data.X)
    model = LowRankRegressor().fit(data.X, data.y, z=data.z)
    with pytest.raises(ValueError, match="2 covariates, but z is missing"):
        model.score(data.X, data.y)
    with pytest.raises(ValueError, match=r"\(5, 6\).*\(6, 5\)"):
        model.predict(data.X.transpose(0, 2, 1), z=data.z)
    with pytest.raises(ValueError, match="is nan"):
        model.predict(spoilt(data.X, np.nan), z=data.z)
