import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torch_lowrank.vision import LowRankNet


def network(classes, n_covariates=0):
    cnn = nn.Sequential(nn.Conv2d(3, 6, 1), nn.BatchNorm2d(6), nn.AvgPool2d(4))
    return LowRankNet(cnn, classes, image_size=16, n_covariates=n_covariates)


def spots(n, classes):
    """A bright spot in one corner for each class, which average pooling cannot tell apart."""
    labels = torch.arange(n) * classes // n
    images = torch.randn(n, 3, 16, 16)
    for image, label in zip(images, labels, strict=True):
        image[:, 8 * (label % 2) :, 8 * (label // 2) :][:, :8, :8] += 0.6
    return images, labels


def loader(*tensors, **options):
    return DataLoader(TensorDataset(*tensors), 32, **options)


@pytest.mark.parametrize("classes", [2, 3])
def test_it_finds_positions_without_any_epoch(classes, device):
    net = network(classes).to(device).train()
    backbone, parameters = copy.deepcopy(net.backbone.state_dict()), list(net.parameters())
    net.init_head(loader(*spots(129, classes)))
    assert all(module.training for module in net.modules())
    assert all(a is b for a, b in zip(parameters, net.parameters(), strict=True))
    torch.testing.assert_close(net.backbone.state_dict(), backbone)
    images, labels = spots(300, classes)
    assert (net.eval()(images.to(device)).argmax(1).cpu() == labels).float().mean() > 0.97


def test_statistics_and_covariates_in_any_units():
    labels = torch.arange(200) % 2
    images, z = (
        5 + torch.randn(200, 3, 16, 16),
        1e4 + 100 * (labels + 0.4 * torch.randn(200))[:, None],
    )
    net = network(2, 1).eval().init_head(loader(images, z, labels))
    std, mean = torch.std_mean(net.backbone(images), (0, 2, 3))
    torch.testing.assert_close([net.head.mean, net.head.scale], [mean, std], rtol=0.02, atol=0)
    assert (net(images, z).argmax(1) == labels).float().mean() > 0.85


def test_features_past_the_budget_go_to_disk_and_give_the_same_head(monkeypatch):
    data, net = spots(90, 3), network(3)
    expected = copy.deepcopy(net).init_head(loader(*data)).head.layer.coef()
    sizes = []
    original = np.memmap.__new__

    def spy(cls, *args, **options):
        sizes.append(options["shape"])
        return original(cls, *args, **options)

    monkeypatch.setattr(np.memmap, "__new__", spy)
    net.init_head(loader(*data), cache_bytes=1000)
    assert len(sizes) == 1
    torch.testing.assert_close(net.head.layer.coef(), expected, rtol=0, atol=1e-2)


def test_a_class_of_one_image_is_learnt():
    images, labels = spots(60, 3)
    net = network(3).init_head(loader(images[:41], labels[:41]), class_weight="balanced")
    assert net.eval()(images[40:41]).argmax() == 2


def test_bad_input_is_explained():
    images, labels = spots(20, 2)
    with pytest.raises(ValueError, match=r"must cover 0 to 2, got \[0, 1\]"):
        network(3).init_head(loader(images, labels))
    with pytest.raises(ValueError, match="shuffled loader"):
        network(2).init_head(loader(images, labels, shuffle=True), groups=range(20))
    with pytest.raises(ValueError, match="groups has 5 entries"):
        network(2).init_head(loader(images, labels), groups=range(5))
