import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from torch_lowrank import vision
from torch_lowrank.io import read_model
from torch_lowrank.vision.finetuning import new_classifier
from torch_lowrank.vision.images import flip_and_turn

QUICK = {"image_size": 32, "progress": False}


def test_it_learns_and_keeps_the_best_epoch(cells, tiny_cnn, device):
    rest, held = vision.read_images(cells).split(0.3)
    state = torch.get_rng_state()
    model = vision.finetune(rest, tiny_cnn, validation=held, epochs=3, device=device, **QUICK)
    assert torch.equal(torch.get_rng_state(), state)
    result = vision.evaluate(model, held)
    best = min(model.history, key=lambda line: line["validation_loss"])
    assert result.error.value == best["validation_error"] == 0
    assert len(model.history) == 4


def test_training_alone_learns_and_a_harmful_epoch_is_dropped(cells, tiny_cnn):
    rest, held = vision.read_images(cells).split(0.3)
    model = new_classifier(tiny_cnn, rest, image_size=32)
    vision.train(model, rest, held, vision.Recipe(epochs=6, batch_size=8, head_lr=0.03))
    assert model.history[0]["validation_error"] > 0.3
    assert vision.evaluate(model, held).error.value == 0
    before = model.predict_proba(held)
    mislabelled = replace(rest, labels=np.roll(rest.labels, len(rest) // 3))
    vision.train(model, mislabelled, held, vision.Recipe(epochs=1, batch_size=4, head_lr=0.3))
    np.testing.assert_array_equal(model.predict_proba(held), before)


def test_an_interrupted_run_resumes_to_the_same_weights(parts, tiny_cnn, tmp_path):
    rest, held = parts
    options = {"validation": held, "epochs": 3, "batch_size": 16, "device": "cpu", **QUICK}
    calls = iter(range(len(rest) + 20))

    def interrupting(image):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return flip_and_turn(image)

    with pytest.raises(KeyboardInterrupt):
        vision.finetune(rest, tiny_cnn, augment=interrupting, checkpoint=tmp_path / "a", **options)
    assert len(read_model(tmp_path / "a").state["history"]) == 2
    with pytest.raises(ValueError, match="a run with other head_lr"):
        vision.finetune(rest, tiny_cnn, checkpoint=tmp_path / "a", head_lr=0.5, **options)
    for name in "ab":
        vision.finetune(rest, tiny_cnn, checkpoint=tmp_path / name, **options)
    resumed, unbroken = (read_model(tmp_path / name).state["weights"] for name in "ab")
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


@pytest.mark.parametrize("backbone_lr", [0, 1e-3])
def test_a_last_batch_of_one_trains_and_a_rate_of_zero_freezes(
    parts, tiny_cnn, tmp_path, backbone_lr
):
    rest, held = parts
    model = new_classifier(tiny_cnn, rest, image_size=32, stage=4)  # a 1 x 1 map
    recipe = vision.Recipe(epochs=1, batch_size=len(rest) - 1, backbone_lr=backbone_lr)
    vision.train(model, rest, held, recipe, checkpoint=tmp_path, workers=int(not backbone_lr))
    last = read_model(tmp_path).state["weights"]
    for key in "bn1.running_mean", "layer1.0.bn2.weight":
        same = torch.equal(last[f"net.backbone.body.{key}"], tiny_cnn.state_dict()[key])
        assert same == (backbone_lr == 0)


@pytest.mark.parametrize(("class_weight", "share"), [(None, 0.2), ("balanced", 0.5)])
def test_class_weights_set_the_prior(tmp_path, tiny_cnn, class_weight, share):
    for i in range(20):
        folder = tmp_path / ("rare" if i < 4 else "common")
        folder.mkdir(exist_ok=True)
        Image.new("L", (8, 8), 100).save(folder / f"{i}.png")
    options = {"epochs": 3, "backbone_lr": 0, "class_weight": class_weight, **QUICK}
    model = vision.finetune(tmp_path, tiny_cnn, validation=tmp_path, **options)
    assert model.predict_proba(tmp_path)[0, 1] == pytest.approx(share, abs=0.03)


def test_dim_sixteen_bit_images_serve_as_well(cells, tiny_cnn, tmp_path):
    images = vision.read_images(cells)
    for file in images.files:
        (tmp_path / file).parent.mkdir(exist_ok=True)
        Image.fromarray(np.uint16(Image.open(cells / file)) * 16).save(tmp_path / file)
    seen = [
        new_classifier(tiny_cnn, part, image_size=32).normalize(part.dataset(32)[0][0][None])
        for part in (images, vision.read_images(tmp_path))
    ]
    torch.testing.assert_close(*seen, rtol=0, atol=1e-4)


def test_bad_input_stops_before_training(cells, tmp_path):
    root = shutil.copytree(cells, tmp_path / "cells")
    (root / "small/07.png").write_text("not an image")
    with pytest.raises(ValueError, match=r"07\.png"):
        vision.finetune(root, "never built")
    with pytest.raises(ValueError, match="at least two classes"):
        vision.finetune(vision.read_images(cells).subset(slice(5)), "never built")
    with pytest.raises(ValueError, match="epochs=-1"):
        vision.finetune(cells, epochs=-1)


SCRIPT = """
import os, sys, torch
from torch_lowrank import vision
seen = []
def note(image):
    seen.append(image.sum().item())
    return image
cells, out = sys.argv[1:]
rest, held = vision.read_images(cells).split(0.2)
torch.manual_seed(int(os.environ["RANK"]))
model = vision.finetune(
    rest, vision.load_cnn("test_resnet", pretrained=False), validation=held, image_size=32,
    epochs=1, batch_size=8, augment=note, device="cpu", checkpoint=f"{out}/checkpoint",
)
torch.save([model.state_dict(), model.history[1], seen], f"{out}/{os.environ['RANK']}.pt")
"""


def test_two_processes_share_the_images_and_stay_identical(cells, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, tmp_path / "train.py", cells, tmp_path], check=True)
    (state, last, seen), (other_state, other_last, other_seen) = (
        torch.load(tmp_path / f"{rank}.pt") for rank in range(2)
    )
    torch.testing.assert_close(state, other_state, rtol=0, atol=0)
    assert last["validation_loss"] == other_last["validation_loss"]
    assert len(seen) == len(other_seen) == 24
    assert len({*seen, *other_seen}) > 44
    assert len(read_model(tmp_path / "checkpoint").state["history"]) == 2
