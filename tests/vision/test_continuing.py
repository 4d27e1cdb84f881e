from copy import deepcopy

import numpy as np
import pytest
import torch

import torch_lowrank
from torch_lowrank import vision
from torch_lowrank.io import read_model
from torch_lowrank.vision.continuing import needs_replay, new_rows

RADIUS = np.hypot(*np.mgrid[:32, :32] - 15.5)
SHAPES = {
    "large": RADIUS < 13,
    "medium": RADIUS < 8,
    "small": RADIUS < 3,
    "ring": (RADIUS > 8) & (RADIUS < 13),
}


def draw(names, count, seed, contrast=90):
    rng, labels = np.random.default_rng(seed), np.repeat(names, count)
    images = [rng.normal(120 + contrast * SHAPES[name], 12) for name in labels]
    return vision.read_images(images, labels=labels)


OLD, OLD_TEST = (draw(["large", "medium", "small"], 30, seed) for seed in (0, 1))


def error(model, images):
    return vision.evaluate(model, images).error.value


@pytest.fixture(scope="module")
def first(tiny_cnn):
    return vision.finetune(OLD, tiny_cnn, image_size=32, epochs=4, views=1, progress=False)


def same_backbone(one, two):
    pairs = zip(*(m.net.backbone.state_dict().values() for m in (one, two)), strict=True)
    return all(torch.equal(a.cpu(), b.cpu()) for a, b in pairs)


@pytest.mark.parametrize(("names", "contrast"), [(["ring"], 90), (["large", "small"], -60)])
def test_a_new_class_or_another_lab_is_learnt_and_the_old_kept(
    first, tmp_path, names, contrast, device
):
    before = first.predict_proba(OLD_TEST)
    new, new_test = (draw(names, 20, seed, contrast) for seed in (2, 3))
    assert first.is_unfamiliar(new_test).mean() > 0.5
    later = vision.finetune(new, first, class_weight="balanced", device=device, progress=False)
    later.save(tmp_path)
    later = torch_lowrank.load(tmp_path)
    assert later.classes[:3] == first.classes
    assert same_backbone(first, later)
    assert max(error(later, OLD_TEST), error(later, new_test)) <= 0.05
    assert later.is_unfamiliar(OLD_TEST + new_test).mean() < 0.15
    np.testing.assert_array_equal(first.predict_proba(OLD_TEST), before)


def test_with_the_old_images_everything_trains_and_validation_stays_unseen(first, tmp_path):
    joined = OLD + draw(["ring"], 20, 2)
    later = vision.finetune(joined, first, epochs=4, checkpoint=tmp_path, progress=False)
    last = read_model(tmp_path).state["weights"]["net.backbone.body.conv1.0.weight"]
    assert not torch.equal(last, first.net.backbone.body.conv1[0].weight)
    assert error(later, OLD_TEST + draw(["ring"], 20, 3)) == 0
    (memory,) = later.memories
    assert not torch.isin(memory.held, first.memories[0].trained).any()
    assert len(memory.held) == len(first.memories[0].held) + 3
    assert set(joined.labels[new_rows(first, joined, 0.2, 0)]) == {"ring"}


def test_labels_from_one_slide_are_enough(first):
    new = vision.read_images(draw(["ring"], 20, 2), groups=["slide"] * 20)
    later = vision.finetune(new, first, epochs=0, progress=False)
    assert error(later, draw(["ring"], 20, 3)) <= 0.05


def test_a_model_without_a_memory_is_refused_until_it_is_given_one(first):
    old = deepcopy(first)
    del old.memories[:]
    with pytest.raises(ValueError, match="calibrate"):
        old.is_unfamiliar(OLD_TEST)
    with pytest.raises(ValueError, match="would forget"):
        vision.finetune(draw(["large", "small"], 20, 2), old)
    assert error(vision.finetune(OLD, old, backbone_lr=1e-3, epochs=1), OLD_TEST) == 0
    old.calibrate(*OLD.split(0.15))
    np.testing.assert_allclose(
        old.predict_proba(OLD_TEST), first.predict_proba(OLD_TEST), atol=1e-5
    )


def test_the_layout_cannot_change(first):
    with pytest.raises(ValueError, match="image_size=64, but the model to go on from has 32"):
        vision.finetune(OLD, first, image_size=64)


def test_a_lesson_of_few_images_still_leaves_noise_unfamiliar(first):
    later = vision.finetune(draw(["ring"], 5, 2), first, epochs=0, progress=False)
    assert later.is_unfamiliar(np.random.default_rng(0).random((5, 32, 32))).all()
    # Its images count like any others, however few they are.
    assert needs_replay(later, [OLD + draw(["ring"], 5, 3)], None)


def test_images_of_a_replaced_memory_are_never_held_out(first):
    other = draw(["large", "medium", "small"], 10, 4)
    later = vision.finetune(other, first, backbone_lr=1e-4, epochs=0, progress=False)
    held = OLD.subset(new_rows(later, OLD, 0.5, 0))
    assert not np.isin(held.fingerprints(), first.seen("trained")).any()


def test_validation_is_not_taken_from_the_training_images(tiny_cnn):
    model = vision.finetune(OLD, tiny_cnn, image_size=32, epochs=0, validation=OLD_TEST)
    with pytest.raises(ValueError, match="give validation="):
        vision.finetune(OLD, model)


def test_a_network_that_was_trained_elsewhere_keeps_its_normalisation(first):
    model = vision.ImageClassifier(deepcopy(first.net), first.classes).calibrate(*OLD.split(0.2))
    later = vision.finetune(draw(["ring"], 20, 2), model, epochs=0, progress=False)
    assert not later.relative and torch.equal(later.mean, model.mean)
