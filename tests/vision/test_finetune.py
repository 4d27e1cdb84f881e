import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.transforms import v2

import torch_lowrank
from torch_lowrank import vision
from torch_lowrank.io import read_model
from torch_lowrank.vision.finetuning import new_classifier

pytestmark = pytest.mark.filterwarnings("ignore:.*trained or calibrated the model")
QUICK = {"image_size": 32, "progress": False}


def test_it_learns_and_keeps_the_best_epoch(cells, tiny_cnn, device):
    rest, held = vision.read_images(cells).split(0.3)
    state = torch.get_rng_state()
    model = vision.finetune(rest, tiny_cnn, validation=held, epochs=3, device=device, **QUICK)
    assert torch.equal(torch.get_rng_state(), state)
    result = vision.evaluate(model, held)
    best = model.history[model.history[-1]["kept_epoch"]]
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


def test_an_interrupted_run_resumes_to_the_same_weights(parts, tiny_cnn, tmp_path, monkeypatch):
    rest, held = parts
    options = {"validation": held, "epochs": 3, "batch_size": 16, "device": "cpu", **QUICK}
    calls = iter(range(4))

    def interrupting(images):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return vision.augmentation.jitter(images)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(vision.training, "jitter", interrupting)
        vision.finetune(rest, tiny_cnn, checkpoint=tmp_path / "a", **options)
    assert len(read_model(tmp_path / "a").state["history"]) == 2
    assert (torch_lowrank.load(tmp_path / "a").predict(held) == held.labels).all()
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
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize(("class_weight", "share"), [(None, 0.2), ("balanced", 0.5)])
def test_class_weights_set_the_prior(tmp_path, tiny_cnn, class_weight, share):
    for i in range(20):
        folder = tmp_path / ("rare" if i < 4 else "common")
        folder.mkdir(exist_ok=True)
        Image.new("L", (8, 8), 100).save(folder / f"{i}.png")
    options = {"epochs": 3, "backbone_lr": 0, "class_weight": class_weight, **QUICK}
    model = vision.finetune(tmp_path, tiny_cnn, validation=tmp_path, **options)
    assert model.predict_proba(tmp_path)[0, 1] == pytest.approx(share, abs=0.03)


def dimming(factor):
    return lambda image: factor * image


def test_a_checkpoint_serves_only_its_own_run(cells, tiny_cnn, tmp_path):
    root = shutil.copytree(cells, tmp_path / "cells")

    def run(cnn=tiny_cnn, augment=None):
        options = {"checkpoint": tmp_path / "run", "augment": augment or dimming(0.5), "epochs": 0}
        return vision.finetune(root, cnn, **options, **QUICK)

    np.testing.assert_array_equal(run().predict_proba(root), run().predict_proba(root))
    for augment in True, dimming(0.6), v2.RandomHorizontalFlip():
        with pytest.raises(ValueError, match="other augmentation"):
            run(augment=augment)
    torch.manual_seed(1)
    with pytest.raises(ValueError, match="other starting weights"):
        run(vision.load_cnn("test_resnet", pretrained=False))
    shutil.copy(root / "small/00.png", root / "small/01.png")
    with pytest.raises(ValueError, match="other images"):
        run()


def test_a_stated_test_part_is_scored_and_never_trained_on(cells, tiny_cnn, tmp_path):
    for part in "train", "test":
        shutil.copytree(cells / "large", tmp_path / part / "large")
        shutil.copytree(cells / "small", tmp_path / part / "small")
    for file in tmp_path.glob("test/*/1*.png"):
        file.unlink()
    model = vision.finetune(tmp_path, tiny_cnn, epochs=0, **QUICK)
    assert len(model.pixels(tmp_path, labelled=True)) == 40
    assert len(model.memories[0].trained) + len(model.memories[0].held) == 40
    with pytest.warns(UserWarning, match="20 of the 20 images trained or calibrated"):  # copies
        assert vision.evaluate(model, tmp_path).confusion.tolist() == [[10, 0], [0, 10]]


@pytest.mark.parametrize("count", [1, 2, 5, 8])
def test_arrays_whose_last_channel_tells_the_class(tiny_cnn, tmp_path, count):
    def draw(n):
        labels, images = torch.arange(n) % 2, 1 + 0.1 * torch.randn(n, count, 16, 16)
        images[:, -1, 4:12, 4:12] += labels[:, None, None]
        return images, labels

    images, labels = draw(40)
    vision.finetune(images, tiny_cnn, labels=labels, epochs=1, **QUICK).save(tmp_path)
    images, labels = draw(30)
    assert vision.evaluate(torch_lowrank.load(tmp_path), images, labels=labels).error.value == 0
    assert torch_lowrank.load(tmp_path).predict(images[1]).tolist() == ["1"]


def own_network(last):
    layers = nn.Conv2d(3, 6, 4, 4), nn.BatchNorm2d(6), nn.ReLU()
    return nn.Sequential(*layers, *last())


@pytest.mark.parametrize(
    "last",
    [
        lambda: [nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(24, 3)],
        lambda: [nn.Upsample(20), nn.Flatten(), nn.Linear(2400, 3)],
        lambda: [nn.Flatten(2), torch_lowrank.LowRankBilinearLayer((6, 16), 3, rank=1)],
        lambda: [vision.LowRankHead(6, 3, grid=4)],
    ],
)
def test_a_network_of_your_own_trains_saves_and_exports(cells, tmp_path, last):
    rest, held = vision.read_images(cells).split(0.3)
    model = vision.ImageClassifier(own_network(last), rest.classes, image_size=16)
    vision.train(model, rest, held, vision.Recipe(batch_size=8, head_lr=0.05), progress=False)
    assert vision.evaluate(model, held).error.value == 0
    assert model.is_unfamiliar(np.random.default_rng(0).random((16, 16))).all()
    model.save(tmp_path)
    with pytest.raises(ValueError, match="custom network"):
        torch_lowrank.load(tmp_path)
    expected = model.predict_proba(held)
    loaded = torch_lowrank.load(tmp_path, cnn=own_network(last))
    np.testing.assert_allclose(loaded.predict_proba(held), expected, atol=1e-6)
    model.export(tmp_path / "a.pt2")
    (images,) = torch.utils.data.default_collate(list(held.dataset(16)))
    got = torch.export.load(tmp_path / "a.pt2").module()(images).detach()
    np.testing.assert_allclose(got, expected, atol=1e-4)


def test_a_network_that_cannot_classify_is_explained():
    with pytest.raises(ValueError, match="must give logits"):
        vision.ImageClassifier(own_network(list), "ab")
    flat = own_network(lambda: [nn.Flatten(), nn.Linear(96, 3)])
    with pytest.raises(ValueError, match="is image_size right"):
        vision.ImageClassifier(flat, "abc")
    with pytest.raises(ValueError, match="2 class names"):
        vision.ImageClassifier(flat, "ab", image_size=16)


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
import torch_lowrank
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


def test_three_slides_are_enough(cells, tiny_cnn):
    images = vision.read_images(cells, groups=np.arange(60) % 3)
    training, test = images.split(0.3)
    model = vision.finetune(training, tiny_cnn, epochs=0, **QUICK)
    assert vision.evaluate(model, test).error.value == 0
