import json
import os

import numpy as np
import pytest
import torch

from torch_lowrank.io import atomic_write, read_model, write_model


def test_every_kind_of_value_comes_back(tmp_path):
    state = {
        "plain": [None, True, 3, 0.1, "é", (1, (2,)), float("inf")],
        "keys": {0: "a", "$tensor": "b", (1, 2): "c", "a/b": np.arange(2)},
        "floats": np.arange(6.0).reshape(2, 3)[::-1].T,
        "flags": np.array([True, False]),
        "empty": np.zeros((2, 0), np.float32),
        "names": np.array([["a", "细胞"]]),
        "objects": np.array([None, 2, "tv", {"rank": 1}], dtype=object),
    }
    tensor = torch.randn(2, 3, 4, 5).to(torch.bfloat16, memory_format=torch.channels_last)
    write_model(tmp_path, "Thing", state | {"tensors": [tensor, tensor], "nan": np.float32("nan")})
    kind, loaded = read_model(tmp_path)
    assert kind == "Thing"
    assert np.isnan(loaded.pop("nan"))
    torch.testing.assert_close(loaded.pop("tensors"), [tensor, tensor], rtol=0, atol=0)
    assert repr(loaded) == repr(state)


def test_objects_are_refused_and_nothing_is_written(tmp_path):
    with pytest.raises(TypeError, match="a/b, a object"):
        write_model(tmp_path / "model", "Thing", {"a": {"b": object()}})
    assert not list(tmp_path.iterdir())


def test_overwriting_must_be_asked_for_and_spares_other_files(tmp_path):
    write_model(tmp_path, "Thing", {"w": np.zeros(2)})
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite"):
        write_model(tmp_path, "Thing", {"w": np.ones(2)})
    assert not read_model(tmp_path).state["w"].any()
    write_model(tmp_path, "Thing", {"w": np.ones(2)}, overwrite=True)
    assert read_model(tmp_path).state["w"].all()
    assert sorted(f.suffix for f in tmp_path.iterdir()) == [".json", ".safetensors", ".txt"]


@pytest.mark.parametrize("files_written", [0, 1])
def test_an_interrupted_save_leaves_the_old_model(tmp_path, monkeypatch, files_written):
    write_model(tmp_path, "Thing", {"w": np.zeros(2)})
    allowed = iter(range(files_written))

    def fsync(_):
        if next(allowed, None) is None:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(KeyboardInterrupt):
        write_model(tmp_path, "Thing", {"w": np.ones(2)}, overwrite=True)
    assert read_model(tmp_path).state["w"].tolist() == [0, 0]


def test_a_file_that_appears_meanwhile_is_kept(tmp_path):
    with pytest.raises(FileExistsError), atomic_write(tmp_path / "a") as draft:
        draft.write_text("new")
        (tmp_path / "a").write_text("theirs")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["theirs"]


@pytest.mark.parametrize("pattern", ["*.json", "*.safetensors"])
@pytest.mark.parametrize("kept", [0, 0.5, 0.98])
def test_truncated_files_are_named(tmp_path, pattern, kept):
    write_model(tmp_path, "Thing", {"w": np.zeros(20)})
    (file,) = tmp_path.glob(pattern)
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    with pytest.raises(ValueError, match=f"{file.name} is truncated"):
        read_model(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3}, "version 3, newer.*upgrade"),
        ({"format": "layers-model"}, "layers-model"),
        ({"weights": "../other.safetensors"}, "not the name of a weights file"),
    ],
)
def test_foreign_models_are_refused(tmp_path, change, message):
    write_model(tmp_path, "Thing", {})
    index = tmp_path / "model.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        read_model(tmp_path)
