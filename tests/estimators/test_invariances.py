"""What must not change the fit."""

import numpy as np
import pandas as pd
import pytest
import torch

from torch_lowrank import LowRankClassifier, LowRankRegressor, LowRankRegressorCV, pack
from torch_lowrank.solver import reader

MODELS = {
    "squared": lambda: LowRankRegressor(2),
    "huber": lambda: LowRankRegressor(2, loss="huber"),
    "l1": lambda: LowRankRegressor(2, penalty="l1"),
    "cv": lambda: LowRankRegressorCV(ranks=[1, 2], penalties=["ridge"]),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("block_bytes", [2**25, 6000])
def test_offsets_move_only_the_intercept(data, name, block_bytes, monkeypatch):
    monkeypatch.setattr(reader, "_BUFFER_BYTES", {"cpu": block_bytes})
    X, y = data.X.astype(np.float32), data.y.astype(np.float32)
    plain, moved = MODELS[name]().fit(X, y), MODELS[name]().fit(X + 1000, y + 100)
    np.testing.assert_allclose(moved.coef_, plain.coef_, atol=3e-3)
    np.testing.assert_allclose(moved.predict(X + 1000) - 100, plain.predict(X), atol=1e-2)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("x_unit", "z_unit", "y_unit"), [(1e-12, 1e6, 1), (1e6, 1e-6, 1e5), (1, 1, 1e-9)]
)
def test_units_do_not_matter(data, name, x_unit, z_unit, y_unit):
    X, y, z = data.X.astype(np.float32), data.y, data.z
    expected = MODELS[name]().fit(X, y, z=z).predict(X, z=z)
    X, z = X * np.float32(x_unit), z * [z_unit, 1]
    predicted = MODELS[name]().fit(X, y * y_unit, z=z).predict(X, z=z) / y_unit
    np.testing.assert_allclose(predicted, expected, atol=1e-2)


def test_units_do_not_matter_to_a_classifier(data):
    first, second = (
        LowRankClassifier().fit(X, data.y > 0).predict_proba(X) for X in (data.X, 1e-6 * data.X + 1)
    )
    np.testing.assert_allclose(first, second, atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"loss": "huber"}, {"penalty": "tv", "alpha": 0.05}])
def test_integer_weights_are_repeats_and_zero_weights_drop_rows(data, options):
    weights = np.random.default_rng(0).integers(4, size=200)
    X, y, z = (np.repeat(part, weights, axis=0) for part in data[:3])
    repeated = LowRankRegressor(2, tol=1e-6, **options).fit(X, y, z=z)
    spoilt = np.where(weights == 0, 1e6, data.y)
    weighted = LowRankRegressor(2, tol=1e-6, **options).fit(
        data.X, spoilt, z=data.z, sample_weight=weights
    )
    assert weighted.alpha_ == pytest.approx(repeated.alpha_, rel=1e-2)
    np.testing.assert_allclose(weighted.predict(X, z=z), repeated.predict(X, z=z), atol=1e-2)


def test_weights_that_sum_to_one_are_not_one_sample(data):
    plain = LowRankRegressor().fit(data.X, data.y)
    shares = LowRankRegressor().fit(data.X, data.y, sample_weight=np.full(200, 1 / 200))
    assert shares.alpha_ == pytest.approx(plain.alpha_)


def read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


FORMS = {
    "uint8": lambda X: X.astype(np.uint8),
    "uint16": lambda X: X.astype(np.uint16),
    "int64": lambda X: X.astype(np.int64),
    "float16": lambda X: X.astype(np.float16),
    "big-endian": lambda X: X.astype(">f4"),
    "fortran": np.asfortranarray,
    "read-only": read_only,
    "negative strides": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "strided": lambda X: np.repeat(X, 2, axis=2)[..., ::2],
    "list of matrices": list,
    "nested lists": lambda X: X.tolist(),
    "tensor that requires grad": lambda X: torch.tensor(X, requires_grad=True),
    "list of tensors": lambda X: list(torch.tensor(X, requires_grad=True)),
    "bfloat16": lambda X: torch.tensor(X).bfloat16(),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
def test_forms_of_x(data, form):
    X = (20 * data.X + 128).round().astype(np.float32)
    expected = LowRankRegressor(2).fit(X, data.y).predict(X)
    given = FORMS[form](X)
    np.testing.assert_allclose(
        LowRankRegressor(2).fit(given, data.y).predict(given), expected, atol=5e-3
    )


def test_inputs_are_not_modified_and_the_type_is_kept(data):
    for dtype in np.float32, np.float64:
        given = [
            (data.X + 1000).astype(dtype),
            data.y.copy(),
            data.z.copy(),
            np.linspace(1, 2, 200),
        ]
        copies = [part.copy() for part in given]
        model = LowRankRegressor().fit(*given[:2], z=given[2], sample_weight=given[3])
        model.predict(given[0], z=given[2])
        assert model.coef_.dtype == dtype
        assert all(map(np.array_equal, given, copies))


def test_forms_of_y(data):
    flat, column, wide = (
        LowRankRegressor(alpha=0.1).fit(data.X, y)
        for y in (data.y, data.y[:, None], np.c_[data.y, -data.y])
    )
    assert (flat.coef_.shape, column.coef_.shape, wide.coef_.shape) == ((6, 5), (6, 5), (2, 6, 5))
    expected = flat.predict(data.X)
    np.testing.assert_allclose(column.predict(data.X), expected[:, None])
    np.testing.assert_allclose(wide.predict(data.X), np.c_[expected, -expected], atol=1e-6)


@pytest.mark.parametrize("labels", [("control", "patient"), (False, True), (-1, 1)])
def test_forms_of_labels(data, labels):
    codes = (data.y > 0).astype(int)
    expected = np.array(labels)[LowRankClassifier().fit(data.X, codes).predict(data.X)]
    model = LowRankClassifier().fit(data.X, pd.Series(np.array(labels)[codes]))
    np.testing.assert_array_equal(model.predict(data.X), expected)


def test_z_as_a_data_frame_or_packed(data):
    expected = LowRankRegressor().fit(data.X, data.y, z=data.z).predict(data.X, z=data.z)
    frame = pd.DataFrame(data.z, columns=["age", "dose"])
    model = LowRankRegressor().fit(data.X, data.y, z=frame)
    np.testing.assert_allclose(model.predict(data.X, z=frame), expected)
    with pytest.raises(ValueError, match=r"columns.*dose.*age"):
        model.predict(data.X, z=frame[["dose", "age"]])
    table = pack(data.X, frame)
    packed = LowRankRegressor(matrix_shape=(-1, 5), n_covariates=2).fit(table, data.y)
    np.testing.assert_allclose(packed.predict(table), expected)
    np.testing.assert_allclose(packed.predict(data.X, z=data.z), expected)


def test_pack_does_not_round_z():
    seconds = 1.8e9 + np.arange(4.0)
    np.testing.assert_array_equal(pack(np.zeros((4, 2, 2), np.float32), seconds)[:, -1], seconds)


@pytest.mark.parametrize("solver", ["auto", "steepest"])
@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_global_state_is_neither_used_nor_changed(data, solver, mode):
    X = data.X.astype(np.float32)

    def state():
        rng = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
        return rng, torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()

    expected = LowRankRegressor(solver=solver).fit(X, data.y).predict(X)
    with mode():
        before = state()
        predicted = LowRankRegressor(solver=solver).fit(X, data.y).predict(X)
        assert state() == before
    np.testing.assert_allclose(predicted, expected, atol=1e-5)
