import copy
import pickle

import pytest
import safetensors.torch
import timm
import torch
from torch import nn
from torchvision import models

from torch_lowrank.vision import Backbone, LowRankNet, load_cnn

CONVNEXT = [
    models.convnext.CNBlockConfig(*block)
    for block in [(8, 16, 1), (16, 24, 1), (24, 32, 1), (32, None, 1)]
]
SWIN = {"embed_dim": 16, "depths": [1, 1, 2, 1], "num_heads": [1, 1, 1, 1]}
EFFICIENTNET = [
    models.efficientnet.MBConvConfig(2, 3, stride, 8, 8, 1) for stride in (1, 2, 2, 2, 1, 2)
]
# A small model of each family, and the module that ends its third stage.
FAMILIES = {
    "resnet": (
        lambda: models.ResNet(models.resnet.Bottleneck, [1] * 4, width_per_group=4),
        "layer3",
    ),
    "densenet": (lambda: models.DenseNet(4, (2, 2, 2, 2), 8), "features.denseblock3"),
    "mobilenet": (lambda: models.mobilenet_v3_small(width_mult=0.25), "features.8"),
    "efficientnet": (lambda: models.EfficientNet(EFFICIENTNET, 0.1), "features.5"),
    "convnext": (lambda: models.ConvNeXt(CONVNEXT, 0.1), "features.5"),
    "swin": (lambda: models.SwinTransformer([4, 4], window_size=[4, 4], **SWIN), "features.5"),
    "vit": (
        lambda: models.VisionTransformer(64, 16, 4, 2, 16, 16),
        "encoder.layers.encoder_layer_2",
    ),
    "timm resnet": (lambda: timm.create_model("test_resnet"), "layer3"),
    "timm densenet": (lambda: timm.models.DenseNet(4, (2, 2, 2, 2)), "features.denseblock3"),
    "timm mobilenet": (lambda: timm.create_model("mobilenetv3_small_050"), "blocks.3"),
    "timm efficientnet": (lambda: timm.create_model("test_efficientnet"), "blocks.3"),
    "timm convnext": (lambda: timm.create_model("test_convnext"), "stages.2"),
    "timm swin": (lambda: timm.models.SwinTransformer(64, window_size=4, **SWIN), "layers.2"),
    "timm vit": (lambda: timm.create_model("test_vit", img_size=64), "blocks.2"),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_cut_gives_the_models_own_features(family):
    build, name = FAMILIES[family]
    cnn, images = build().eval(), torch.randn(2, 3, 64, 64)
    before = copy.deepcopy(cnn.state_dict())
    net = LowRankNet(cnn, 3, stage=3, image_size=64).eval()

    seen = []
    cnn.get_submodule(name).register_forward_hook(lambda *call: seen.append(call[2].clone()))
    cnn(images)
    expected = seen[0][:, 1:].unflatten(1, (4, 4)) if "vit" in family else seen[0]
    if "vit" in family or "swin" in family:
        expected = expected.permute(0, 3, 1, 2)
    assert net.head.grid == (4, 4)
    torch.testing.assert_close(net.backbone(images), expected)
    for clone in copy.deepcopy(net), pickle.loads(pickle.dumps(net)):
        torch.testing.assert_close(clone(images), net(images))

    for cut in net, LowRankNet(cnn, 3, stage=-1, image_size=64):
        cut.train()(images).sum().backward()
        assert [name for name, p in cut.named_parameters() if p.grad is None] == []
    torch.testing.assert_close(cnn.state_dict(), before)
    assert all(p.grad is None for p in cnn.parameters())


@pytest.mark.parametrize(
    ("size", "stage", "side"), [(32, 2, 4), (64, 2, 8), (128, 3, 8), (224, 3, 14)]
)
def test_the_default_stage_follows_the_image_size(tiny_cnn, size, stage, side):
    backbone = Backbone(tiny_cnn, image_size=size)
    assert (backbone.stage, backbone.grid) == (stage, (side, side))


def test_a_hand_made_cnn():
    convolutions = nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU(), nn.Conv2d(4, 5, 3, 2, 1), nn.ReLU()
    cnn, images = (
        nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(80, 2)),
        torch.randn(2, 3, 16, 16),
    )
    torch.testing.assert_close(Backbone(cnn, image_size=16)(images), cnn[:4](images))


def test_impossible_cuts_are_explained(tiny_cnn):
    with pytest.raises(ValueError, match="stage=5, but this model has stages 1 to 4"):
        Backbone(tiny_cnn, stage=5)
    for family in "vit", "timm swin":
        with pytest.raises(ValueError, match="does not take image_size=32"):
            Backbone(FAMILIES[family][0](), image_size=32)


@pytest.mark.parametrize("frozen", [True, False])
def test_a_frozen_backbone_keeps_its_statistics(tiny_cnn, frozen):
    net = LowRankNet(tiny_cnn, 2, image_size=32).train()
    net.backbone.requires_grad_(not frozen)
    net(torch.randn(4, 3, 32, 32))
    assert torch.equal(net.backbone.body.bn1.running_mean, tiny_cnn.bn1.running_mean) == frozen


def test_weights_from_a_local_file(tmp_path, tiny_cnn):
    state = {key: value for key, value in tiny_cnn.state_dict().items() if not key.startswith("fc")}
    safetensors.torch.save_file(state, tmp_path / "a.safetensors")
    torch.save(state, tmp_path / "a.pth")
    for name in "a.safetensors", "a.pth":
        loaded = load_cnn("test_resnet", pretrained=tmp_path / name).state_dict()
        torch.testing.assert_close({key: loaded[key] for key in state}, state)
    with pytest.raises(ValueError, match="is not for test_convnext"):
        load_cnn("test_convnext", pretrained=tmp_path / "a.pth")
    torch.save(tiny_cnn, tmp_path / "whole.pth")
    with pytest.raises(ValueError, match="more than a state dict"):
        load_cnn("test_resnet", pretrained=tmp_path / "whole.pth")
    with pytest.raises(ValueError, match="not a model of timm"):
        load_cnn("resnet19")
