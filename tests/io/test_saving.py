from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import KFold

import torch_lowrank
from torch_lowrank import (
    LowRankClassifier,
    LowRankClassifierCV,
    LowRankRegressor,
    LowRankRegressorCV,
    losses,
    pack,
    penalties,
)

FIXTURES = Path(__file__).parents[1] / "fixtures"
rng = np.random.default_rng(0)
X, z = rng.normal(size=(60, 4, 3)), rng.normal(size=(60, 2))
y = X[:, 0, 0] + z[:, 0] + rng.normal(size=60)
names = np.array(["low", "middle", "high"], dtype=object)[np.digitize(y, [-1, 1])]
GRID = {"ranks": [1, 2], "alphas": np.array([1, 0.1]), "cv": 2}


@pytest.mark.parametrize(
    ("estimator", "response"),
    [
        (LowRankRegressor(loss="poisson"), np.abs(y).round()),
        (LowRankRegressor(loss=losses.Huber(0.5), penalty=penalties.L1()), np.c_[y, -y]),
        (LowRankClassifier(class_weight={False: 1, True: 3}), y > 0),
        (LowRankClassifierCV(penalties=["ridge"], **GRID), names),
        (LowRankRegressorCV(penalties=["ridge", penalties.TotalVariation()], **GRID), y),
    ],
)
def test_estimators_come_back_whole(tmp_path, estimator, response):
    torch_lowrank.save(estimator.fit(X, response, z=z), tmp_path)
    loaded = torch_lowrank.load(tmp_path)
    assert repr(loaded) == repr(estimator)
    public = {name: value for name, value in vars(estimator).items() if name[0] != "_"}
    np.testing.assert_equal(vars(loaded), public)
    expected = estimator.predict(X, z=z)
    np.testing.assert_array_equal(loaded.predict(X, z=z), expected)
    np.testing.assert_array_equal(clone(loaded).fit(X, response, z=z).predict(X, z=z), expected)


def test_packed_input(tmp_path):
    estimator = LowRankRegressor(matrix_shape=(4, -1), n_covariates=2).fit(pack(X, z), y)
    torch_lowrank.save(estimator, tmp_path)
    assert torch_lowrank.load(tmp_path).score(pack(X, z), y) == estimator.score(pack(X, z), y)


def test_a_splitter_is_left_out_with_a_warning(tmp_path):
    estimator = LowRankRegressorCV(penalties=["ridge"], **GRID | {"cv": KFold(2)}).fit(X, y)
    with pytest.warns(UserWarning, match="cv holds a KFold"):
        torch_lowrank.save(estimator, tmp_path)
    np.testing.assert_array_equal(torch_lowrank.load(tmp_path).predict(X), estimator.predict(X))


def test_what_could_not_predict_again_is_refused(tmp_path):
    class Custom(losses.Squared):
        pass

    with pytest.raises(TypeError, match="custom loss"):
        torch_lowrank.save(LowRankRegressor(loss=Custom()).fit(X, y), tmp_path)
    with pytest.raises(NotFittedError):
        torch_lowrank.save(LowRankRegressor(), tmp_path)
    assert not list(tmp_path.iterdir())


# Every later release must open these folders and give these numbers. Never write them again.


@pytest.mark.parametrize(
    ("name", "method", "expected"),
    [
        ("regressor", "predict", 1.289176),
        ("classifier", "predict_proba", [0.441289, 0.033413, 0.525298]),
    ],
)
def test_estimators_of_format_1(name, method, expected):
    model = torch_lowrank.load(FIXTURES / "format_1" / name)
    got = getattr(model, method)(np.eye(4, 3)[None], z=[[0.5, -1]])
    np.testing.assert_allclose(got[0], expected, rtol=1e-4)


def test_image_classifier_of_format_1(tmp_path):
    Image.radial_gradient("L").save(tmp_path / "cell.png")
    (tmp_path / "manifest.csv").write_text("path,size\ncell.png,1008")
    model = torch_lowrank.load(FIXTURES / "format_1" / "image_classifier")
    assert model.classes == ["large", "medium", "small"]
    np.testing.assert_allclose(
        model.predict_proba(tmp_path)[0], [0.23503, 0.71649, 0.048476], rtol=1e-3
    )


def test_image_classifier_of_format_2():
    radius, texture = np.hypot(*np.mgrid[:32, :32] - 15.5), np.sin(np.arange(1024) ** 2)
    disc = np.uint8(80 + 90 * (radius < 7) + 20 * texture.reshape(32, 32))
    model = torch_lowrank.load(FIXTURES / "format_2" / "image_classifier")
    assert model.classes == ["large", "small", "medium"]
    probabilities, unfamiliar = model.predictions([disc, np.eye(32)], z=[1007, 1007])
    expected = [[0.142146, 0.198616, 0.659238], [0.334646, 0.331957, 0.333397]]
    np.testing.assert_allclose(probabilities, expected, rtol=1e-3)
    assert unfamiliar.tolist() == [False, True]
