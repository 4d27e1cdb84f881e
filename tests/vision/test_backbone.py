import copy
import pickle

import pytest
import safetensors.torch
import timm
import torch
import transformers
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


class Patches(nn.Module):
    """Returns tokens, and branches on its input, which no tracer can follow."""

    def __init__(self, classes=0):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 4, 4, 4), nn.Conv2d(4, 6, 2, 2)
        self.spare, self.classifier = nn.Linear(2, 2), nn.Linear(6, classes) if classes else None

    def forward(self, images):
        if images.isnan().any():
            raise ValueError("NaN")
        tokens = self.second(self.first(images)).tanh().flatten(2).mT
        return self.classifier(tokens.mean(1)) if self.classifier else tokens


def test_a_module_that_returns_features_is_used_whole():
    images, tokens = torch.randn(2, 3, 32, 32), Patches()
    maps = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.Conv2d(4, 5, 4, 4))
    expected = tokens(images).mT.unflatten(2, (4, 4))
    torch.testing.assert_close(Backbone(tokens, image_size=32)(images), expected)
    torch.testing.assert_close(Backbone(maps, image_size=32)(images), maps(images))


def test_a_module_that_cannot_be_traced_is_still_cut():
    cnn, images = Patches(classes=2), torch.randn(2, 3, 32, 32)
    backbone = pickle.loads(pickle.dumps(Backbone(cnn, stage=1, image_size=32)))
    torch.testing.assert_close(backbone(images), cnn.first(images))
    trained = [name for name, p in backbone.named_parameters() if p.requires_grad]
    assert trained == ["body.first.weight", "body.first.bias"]
    assert cnn(images).shape == (2, 2)


TINY = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 32}


@pytest.mark.parametrize(
    ("kind", "options", "stage"),
    [
        ("Dinov2Model", TINY | {"patch_size": 8}, None),
        ("Dinov2Model", TINY | {"patch_size": 8}, 2),
        ("Dinov2WithRegistersModel", TINY | {"patch_size": 8}, None),
        ("ViTForImageClassification", TINY | {"patch_size": 8, "intermediate_size": 8}, 3),
        ("ResNetModel", {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4}, 2),
    ],
)
def test_hugging_face_models_give_their_own_hidden_states(kind, options, stage):
    build = getattr(transformers, kind)
    cnn, images = build(build.config_class(**options)).eval(), torch.randn(2, 3, 32, 32)
    output = cnn(images, output_hidden_states=True)
    expected = output.hidden_states[stage] if stage else output.last_hidden_state
    if expected.ndim == 3:
        expected = expected[:, -16:].mT.unflatten(2, (4, 4))
    net = LowRankNet(cnn, 2, stage=stage, image_size=32).eval()
    torch.testing.assert_close(net.backbone(images), expected)
    net.train()(images).sum().backward()
    assert all(p.grad is not None for p in net.parameters() if p.requires_grad)
    assert Backbone(cnn, image_size=32, in_channels=5)(torch.randn(1, 5, 32, 32)).shape[2:] == (
        4,
        4,
    )


@pytest.mark.parametrize("count", [1, 2, 4, 8])
def test_every_channel_reaches_a_widened_stem(tiny_cnn, count):
    grey = torch.randn(2, 1, 32, 32)
    images = grey.repeat(1, count, 1, 1).requires_grad_()
    features = Backbone(tiny_cnn, image_size=32, in_channels=count).eval()(images)
    expected = Backbone(tiny_cnn, image_size=32).eval()(grey.repeat(1, 3, 1, 1))
    torch.testing.assert_close(features, expected, rtol=1e-4, atol=1e-4)
    features.square().sum().backward()
    assert images.grad.abs().sum((0, 2, 3)).min() > 0


def test_local_vit_weights_serve_another_image_size(tmp_path):
    state = load_cnn("test_vit", pretrained=False, image_size=64).state_dict()
    state["pos_embed"][:, 1:] = 0.5
    torch.save(state, tmp_path / "vit.pt")
    loaded = load_cnn("test_vit", pretrained=tmp_path / "vit.pt", image_size=96).state_dict()
    torch.testing.assert_close(loaded.pop("pos_embed")[:, 1:], torch.full((1, 36, 64), 0.5))
    torch.testing.assert_close(loaded, {key: state[key] for key in loaded})
