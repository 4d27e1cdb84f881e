import inspect
import subprocess
import sys
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
from PIL import Image
from scipy.io import savemat

import torch_lowrank
from torch_lowrank import vision
from torch_lowrank.cli import commands, main
from torch_lowrank.cli.fitting import _holds_classes
from torch_lowrank.cli.selection import Selection
from torch_lowrank.estimators.saving import save_estimator
from torch_lowrank.io import Samples

rng = np.random.default_rng(0)
X, z = rng.normal(size=(80, 5, 4)), rng.normal(size=(80, 1))
signal = 3 * X[:, 0, 0]
QUICK = "--out model --rank 1 --penalty ridge --test-folds 1"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        return err if status == 1 else out

    return run


@pytest.fixture
def folder(tmp_path):
    rows = ["Cells", "Path;Slide;Size"]
    for name, level in ("=dark", 60), ("light", 180):
        (tmp_path / "cells" / name).mkdir(parents=True)
        for i in range(15):
            cell = np.pad(np.full((10, 10), level), 5, constant_values=120)
            pixels = np.random.default_rng(i).normal(cell, 10).astype(np.uint8)
            Image.fromarray(pixels).save(tmp_path / "cells" / name / f"{i}.png")
            rows.append(f"{name}\\{i}.png;s{i};{i},5")
    (tmp_path / "cells.csv").write_text("\n".join(rows))
    cnn = vision.load_cnn("test_resnet", pretrained=False)
    safetensors.torch.save_file(cnn.state_dict(), tmp_path / "w.safetensors")


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "torch_lowrank.cli", "fit", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "--blocked" in result.stdout
    assert "typer" in imported
    assert not imported & {"torch", "numpy"}


def test_finetune_has_the_defaults_of_the_python_api():
    def defaults(function):
        return {name: p.default for name, p in inspect.signature(function).parameters.items()}

    api, options = defaults(vision.finetune) | asdict(vision.Recipe()), defaults(commands.finetune)
    shared = api.keys() & options.keys() - {"validation"}
    assert len(shared) > 8
    assert {name: options[name] for name in shared} == {name: api[name] for name in shared}


def test_regression_from_npz(run, tmp_path):
    y = signal + 2 * z[:, 0] + 0.1 * rng.normal(size=80)
    np.savez("a.npz", X=X, y=y, z=z)
    report = run(f"fit a.npz {QUICK} --blocked")
    assert "Test RMSE 0.1" in report
    assert "on 16 samples" in report
    assert {f.name for f in (tmp_path / "model").glob("*.png")} == {
        "coefficients.png",
        "components.png",
        "selection.png",
    }
    run("predict model a.npz --out a.csv")
    np.testing.assert_allclose(pd.read_csv("a.csv")["prediction"], y, atol=0.4)

    before = (tmp_path / "a.csv").read_bytes()
    assert "--overwrite" in run(f"fit a.npz {QUICK}", 1)
    np.savez("b.npz", X=X[:3], z=z[:3])
    assert "--overwrite" in run("predict model b.npz --out a.csv", 1)
    assert (tmp_path / "a.csv").read_bytes() == before
    run("predict model b.npz --out a.csv --overwrite")
    assert len(pd.read_csv("a.csv")) == 3
    np.savez("c.npz", X=X)
    assert "c.npz has no array 'z'" in run("predict model c.npz --out c.csv", 1)


def test_classes_from_matlab_and_from_a_mapped_file(run):
    y = np.where(signal > 0, 1.0, -1.0)
    savemat("a.mat", {"eeg": np.moveaxis(X, 0, 2), "ill": y, "groups": np.arange(80) // 4})
    assert "shuffled, grouped" in run(f"fit a.mat --x eeg --y ill {QUICK}")
    np.save("a.npy", X.astype(np.float16))
    run("predict model a.npy --out a.csv")
    table = pd.read_csv("a.csv")
    assert list(table) == ["prediction", "probability_-1", "probability_1"]
    assert (table["prediction"] == y).mean() > 0.9

    pd.DataFrame({"y": np.where(y > 0, "ill", "well"), "age": z[:, 0]}).to_csv(
        "y.csv", sep=";", decimal=","
    )
    run(f"fit a.npy --table y.csv --z age {QUICK} --overwrite --test-folds 0")
    run("predict model a.npy --table y.csv --out b.csv")
    assert ((pd.read_csv("b.csv")["prediction"] == "ill") == (y > 0)).mean() > 0.9


@pytest.mark.parametrize(
    "command",
    [
        f"fit cells {QUICK} --image-size 4",
        "finetune cells --out model --backbone test_resnet --weights w.safetensors "
        "--image-size 16 --epochs 1",
    ],
)
def test_image_folders(run, folder, tmp_path, command):
    report = run(f"{command} --manifest cells.csv --covariate size")
    assert "error 0" in report
    assert "group" in report
    assert not (tmp_path / "model" / "checkpoint").exists()
    assert "give a manifest with size" in run("predict model cells --out a.csv", 1)
    run("predict model cells --manifest cells.csv --out a.csv")
    table = pd.read_csv("a.csv")
    columns = ["file", "prediction", "probability_=dark", "probability_light"]
    assert list(table) == columns + ["unfamiliar"] * command.startswith("finetune")
    assert table["file"][0] == "'=dark/0.png"
    assert table["prediction"].tolist() == 15 * ["'=dark"] + 15 * ["light"]

    for file in tmp_path.glob("cells/*/*.png"):  # another camera: 12 bits in 16
        Image.fromarray(np.uint16(Image.open(file)) * 11).save(file)
    run("predict model cells --manifest cells.csv --out b.csv")
    pd.testing.assert_frame_equal(pd.read_csv("b.csv"), table, atol=1e-3)


TUNE = "--backbone test_resnet --weights w.safetensors --image-size 16 --epochs 1"


def test_a_review_of_a_stated_split_and_going_on_from_it(run, folder, tmp_path):
    (tmp_path / "split").mkdir()
    (tmp_path / "cells").rename(tmp_path / "split" / "train")
    for name, other in ("light", "light"), ("=dark", "light"):
        (tmp_path / "split/test" / name).mkdir(parents=True)
        (tmp_path / "split/train" / other / f"{len(name) + (name == other)}.png").rename(
            tmp_path / "split/test" / name / "a.png"
        )
    assert "Test error 0.5 on 2 samples" in run(f"fit split {QUICK} --image-size 4")
    assert "split by its own folders" in run(f"finetune split --out first {TUNE}")
    table = pd.read_csv("first/test_predictions.csv")
    assert table["file"].tolist() == ["test/=dark/a.png", "test/light/a.png"]
    assert table["correct"].tolist() == [False, True]
    assert (tmp_path / "first/mistakes.png").exists()

    (tmp_path / "new/stripes").mkdir(parents=True)
    for i in range(15):
        pixels = np.random.default_rng(i).normal(70 + 100 * (np.arange(20) // 5 % 2), 10, (20, 20))
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"new/stripes/{i}.png")
    run("predict first new --out a.csv")
    assert pd.read_csv("a.csv")["unfamiliar"].all()
    assert "error 0.000" in run("finetune new --from first --out second")
    assert torch_lowrank.load("second").classes == ["=dark", "light", "stripes"]
    assert "--from needs" in run("finetune new --from model --out third", 1)


def test_an_estimator_of_format_1_still_sees_brightness(run, folder):
    images = vision.read_images("cells")
    small = [Image.open(images.root / f).resize((8, 8), Image.BICUBIC) for f in images.files]
    X = np.float32(small) / 255
    model = torch_lowrank.LowRankClassifier().fit(X, images.labels)
    save_estimator(model, "model", inputs={"covariates": [], "images": True})
    run("predict model cells --out a.csv")
    expected = model.predict_proba(X)[:, 1]
    np.testing.assert_allclose(pd.read_csv("a.csv")["probability_light"], expected, rtol=1e-4)


def test_ctrl_c_leaves_a_run_that_resumes(run, folder, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    command = "finetune cells --out model --backbone test_resnet --weights w.safetensors"
    command += " --image-size 16 --epochs 1 --test 0"
    with monkeypatch.context() as patch:
        patch.setattr(vision.training.RiemannianAdamW, "step", interrupt)
        assert "again to resume" in run(command, 130)
    monkeypatch.setattr(vision.LowRankHead, "fit", None)  # must not be fitted again
    run(command)
    assert len(torch_lowrank.load("model").history) == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit missing.npz --out m", "missing.npz: No such file"),
        ("fit missing --out m", "missing: No such file"),
        ("fit a.npz --out m --y ash", "a.npz has no array 'ash'"),
        ("fit a.npz --out m --y doses", "a.npz: the response takes 4 whole values"),
        ("fit a.npz --out m --x gaps", "NaN"),
        ("fit a.npz --out m --penalty lasso", "lasso"),
        ("fit a.npz --out m --device gpu", "gpu"),
        ("fit a.npz --out a.npz", "a.npz exists and is not a folder"),
        ("fit a.npz --out a.npz/m", "cannot write"),
        ("finetune . --out m", "holds no images"),
        ("predict a.npz a.npz --out a.csv", "a.npz is not a saved model"),
    ],
)
def test_errors_are_one_line_and_write_nothing(run, tmp_path, line, message):
    np.savez(
        "a.npz", X=X, y=signal, doses=10 * (np.arange(80) % 4), gaps=np.where(X > 2, np.nan, X)
    )
    (error,) = [text for text in run(line, 1).splitlines() if text.strip() and "%|" not in text]
    assert error.startswith("error: ")
    assert message in error
    assert [file.name for file in tmp_path.iterdir()] == ["a.npz"]


def test_held_out_rows_have_no_say_in_the_selection():
    estimator = torch_lowrank.LowRankRegressorCV(ranks=[1, 2], penalties=["ridge"])
    y, rest = signal + rng.normal(size=80), np.arange(60)
    spoilt = Samples(np.r_[X[:60], 50 + 9 * X[60:]], np.r_[y[:60], 1e3 * y[60:]])
    masked = Selection(estimator, spoilt, True, 0).fit(rest)
    dropped = Selection(estimator, Samples(X[:60], y[:60]), True, 0).fit(rest)
    assert masked.alpha_ == pytest.approx(dropped.alpha_)
    np.testing.assert_allclose(masked.coef_, dropped.coef_, atol=0.02)


@pytest.mark.parametrize("blocked", [False, True])
def test_folds_keep_groups_whole_and_blocks_in_order(blocked):
    groups = np.repeat(rng.permutation(20), 4)
    selection = Selection(
        torch_lowrank.LowRankRegressorCV(), Samples(X, signal, None, groups), blocked, 0
    )
    folds = selection.split(np.arange(80))
    assert not any(set(groups[rest]) & set(groups[held]) for rest, held in folds)
    tested = np.concatenate([held for _, held in folds]).tolist()
    assert sorted(tested) == list(range(80))
    assert (tested == list(range(80))) == blocked


def test_demo(run, tmp_path, monkeypatch):
    monkeypatch.setattr("torch_lowrank.demo.run", lambda path: path.write_text("picture"))
    run("demo")
    assert (tmp_path / "torch_lowrank_demo.png").read_text() == "picture"
    run("demo")
    assert (tmp_path / "torch_lowrank_demo_2.png").exists()
    assert "--overwrite" in run("demo --out torch_lowrank_demo.png", 1)


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (["a", "b", "c"], True),
        ([-1.0, 1.0], True),
        (np.arange(60) % 12 + 1, True),
        (rng.normal(20, 3, 200).round(), False),
        ([0.5, 1.5], False),
    ],
)
def test_the_task_follows_the_response(y, classes):
    assert _holds_classes(np.array(y)) == classes
