import numpy as np
import pytest
import torch
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from torch_lowrank import (
    LowRankClassifier,
    LowRankClassifierCV,
    LowRankRegressor,
    LowRankRegressorCV,
    pack,
)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "kind", [LowRankRegressor, LowRankClassifier, LowRankRegressorCV, LowRankClassifierCV]
)
def test_scikit_learn_checks(kind):
    options = {"penalties": ["ridge", "tv"], "cv": 3} if kind.__name__.endswith("CV") else {}
    results = check_estimator(kind(matrix_shape=(-1, 1), tol=1e-10, **options), on_fail=None)
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}
    assert sum(result["status"] == "passed" for result in results) > 50


def test_pipeline_grid_search_and_joblib(data):
    table = pack(data.X, data.z)
    pipeline = make_pipeline(
        StandardScaler(), LowRankRegressor(matrix_shape=(6, 5), n_covariates=2)
    )
    search = GridSearchCV(pipeline, {"lowrankregressor__rank": [1, 2]}).fit(table, data.y)
    assert search.best_params_ == {"lowrankregressor__rank": 2}

    predicted = cross_val_predict(LowRankRegressor(), data.X, data.y, cv=KFold(2), n_jobs=2)
    expected = LowRankRegressor().fit(data.X[100:], data.y[100:]).predict(data.X[:100])
    np.testing.assert_allclose(predicted[:100], expected, atol=1e-6)


@pytest.mark.parametrize("cuts", [[0], [-1, 1]])
def test_to_layer_keeps_the_predictor_and_trains(data, cuts):
    model = LowRankClassifier(2).fit(data.X + 3, np.digitize(data.y, cuts), z=data.z)
    layer = model.to_layer()
    eta = layer(torch.tensor(data.X + 3), torch.tensor(data.z))
    np.testing.assert_allclose(
        eta.detach().squeeze(), model.decision_function(data.X + 3, z=data.z), atol=1e-9
    )
    eta.sum().backward()
    assert layer.factors.grad.any()


def test_warm_start_resumes(data):
    model = LowRankRegressor(2, alpha=0.01, warm_start=True, tol=1e-5)
    first = model.fit(data.X + 2, data.y + 5, z=data.z + 1).objective_history_
    second = model.fit(data.X + 2, data.y + 5, z=data.z + 1).objective_history_
    assert second[0] == pytest.approx(first[-1], rel=1e-3)
    assert first[0] > 1.05 * first[-1]
    with pytest.raises(ValueError, match="warm_start"):
        model.fit(data.X, data.y)


def test_alpha_pins_the_automatic_fit(data):
    auto = LowRankRegressor(2).fit(data.X, data.y)
    pinned = LowRankRegressor(2, alpha=auto.alpha_).fit(data.X, data.y)
    np.testing.assert_allclose(pinned.coef_, auto.coef_, atol=3e-3)


@pytest.mark.parametrize("outputs", [(), (2,)])
def test_profiles_rebuild_the_coefficients(data, outputs):
    model = LowRankRegressor(2).fit(data.X, np.c_[data.y, data.y[::-1]] if outputs else data.y)
    U, values, V = model.row_profiles_, model.singular_values_, model.column_profiles_
    assert (U.shape, values.shape, V.shape) == ((*outputs, 6, 2), (*outputs, 2), (*outputs, 5, 2))
    np.testing.assert_allclose(
        np.einsum("...ir,...r,...jr->...ij", U, values, V), model.coef_, atol=1e-10
    )


def test_activation_pattern_finds_the_signal_where_the_weights_do_not():
    signal, disturbance, *noise = np.random.default_rng(0).normal(size=(6, 2000))
    X = 0.01 * np.stack(noise, 1).reshape(-1, 2, 2) + 4
    X[:, 0, 0] += signal + disturbance
    X[:, 1, 0] += 0.2 * disturbance
    model = LowRankRegressor().fit(X, signal)
    pattern = model.activation_pattern(X)
    assert (abs(model.coef_).argmax(), abs(pattern).argmax()) == (2, 0)
    np.testing.assert_allclose(
        pattern.ravel(), np.cov(pack(X).T, model.predict(X))[-1, :-1], atol=1e-10
    )
