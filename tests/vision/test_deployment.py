import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import models

import torch_lowrank
from torch_lowrank import vision


def test_a_saved_model_predicts_on_a_new_folder(model, parts, tmp_path):
    torch_lowrank.save(model, tmp_path / "model")
    loaded = torch_lowrank.load(tmp_path / "model")
    test = parts[1].subset([0, -1])
    (tmp_path / "new").mkdir()
    for i, file in enumerate(test.files):
        shutil.copy(test.root / file, tmp_path / "new" / f"{i}.png")
    with pytest.raises(ValueError, match="give a manifest with size"):
        loaded.predict(tmp_path / "new")
    manifest = f"path,size\n1.png,{test.z[1, 0]}\n0.png,{test.z[0, 0]}"
    (tmp_path / "new" / "manifest.csv").write_text(manifest)
    assert loaded.predict(tmp_path / "new").tolist() == ["large", "small"]
    np.testing.assert_allclose(
        loaded.predict_proba(tmp_path / "new"), model.predict_proba(test), atol=1e-5
    )
    with pytest.raises(ValueError, match=r"takes the covariates \['size'\]"):
        loaded.predict(replace(test, covariates=("age",)))


@pytest.mark.parametrize(
    ("build", "stock"),
    [
        (models.shufflenet_v2_x1_0, True),
        (lambda: models.googlenet(transform_input=True, init_weights=False), True),
        (lambda: vision.load_cnn("torchvision/mobilenet_v3_small", pretrained=False), True),
        (lambda: vision.load_cnn("test_vit", pretrained=False, image_size=32), True),
        # The weights of a stock model would fit, but it computes something else.
        (lambda: vision.zoo.timm.create_model("test_resnet", act_layer=nn.SiLU), False),
    ],
)
def test_the_architecture_is_recognised_or_asked_for(tmp_path, build, stock):
    model = vision.ImageClassifier(vision.LowRankNet(build(), 2, image_size=32), "ab").eval()
    model.save(tmp_path)
    if not stock:
        with pytest.raises(ValueError, match="custom backbone"):
            torch_lowrank.load(tmp_path)
    loaded = torch_lowrank.load(tmp_path, cnn=None if stock else build())
    images = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(loaded(images), model(images))


def test_exports_agree_at_any_batch_size(model, parts, tmp_path):
    model.export(tmp_path / "a.pt2")
    model.export(tmp_path / "a.onnx")
    program = torch.export.load(tmp_path / "a.pt2").module()
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == model.classes
    for count in 1, 5:
        part = parts[1].subset(slice(count))
        images, z = torch.utils.data.default_collate(list(part.dataset(32)))
        images[3:] = torch.rand_like(images[3:])  # unfamiliar ones
        expected = model.predict_proba(images, z=z)
        images *= torch.tensor([0.6, 0.05, 1.2])[:, None, None]  # another lamp
        np.testing.assert_allclose(program(images, z).detach(), expected, atol=1e-4)
        (got,) = session.run(["probabilities"], {"images": images.numpy(), "z": z.numpy()})
        np.testing.assert_allclose(got, expected, atol=1e-4)
    with pytest.raises(FileExistsError):
        model.export(tmp_path / "a.onnx")


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['timm'] = None; import torch_lowrank.vision"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "need the 'vision' extra (timm not found)" in result.stderr


def test_every_kind_of_input_gives_the_same_answer(model, parts):
    test = parts[1]
    paths = [test.root / file for file in test.files]
    arrays = np.stack([Image.open(path) for path in paths])
    tensors = torch.tensor(arrays)[:, None].repeat(1, 3, 1, 1)
    expected = model.predict_proba(test)
    for given in paths, map(Image.open, paths), arrays, list(arrays), tensors, tensors / 255:
        np.testing.assert_allclose(model.predict_proba(given, z=test.z), expected, atol=1e-4)
    for one in paths[0], Image.open(paths[0]), arrays[0], tensors[0]:
        np.testing.assert_allclose(model.predict_proba(one, z=test.z[:1]), expected[:1], atol=1e-4)
    np.testing.assert_allclose(model.predict_proba(paths), expected, atol=1e-4)  # by the manifest
    np.testing.assert_allclose(model(tensors, torch.tensor(test.z)).detach(), expected, atol=1e-4)


def test_integer_tensors_are_scaled_for_a_model_that_keeps_brightness(tiny_cnn):
    model = vision.ImageClassifier(vision.LowRankNet(tiny_cnn, 2, image_size=32), "ab").eval()
    images = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    torch.testing.assert_close(model(images), model(images / 255))
