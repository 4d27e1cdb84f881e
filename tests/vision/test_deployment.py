import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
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
    for count in 1, 5:
        part = parts[1].subset(slice(count))
        images, z = torch.utils.data.default_collate(list(part.dataset(32)))
        expected = model.predict_proba(part)
        np.testing.assert_allclose(program(images, z).detach(), expected, atol=1e-5)
        (got,) = session.run(["probabilities"], {"images": images.numpy(), "z": z.numpy()})
        np.testing.assert_allclose(got, expected, atol=1e-4)
    with pytest.raises(FileExistsError):
        model.export(tmp_path / "a.onnx")


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['timm'] = None; import torch_lowrank.vision"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "need the 'vision' extra (timm not found)" in result.stderr
