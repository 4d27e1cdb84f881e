import numpy as np
import pytest
import timm
import torch
from torch import nn

from torch_lowrank.optim import RiemannianAdamW
from torch_lowrank.vision import LowRankHead
from torch_lowrank.vision.head_fit import position_patterns
from torch_lowrank.vision.maps import resample

SIZES = [(7, 7), (8, 8), (3, 12), (1, 1)]


@pytest.mark.parametrize("size", SIZES)
def test_the_head_can_start_as_pooling_and_linear_at_any_map_size(size, device):
    linear, features = nn.Linear(6, 3, device=device), torch.randn(4, 6, *size, device=device)
    head = LowRankHead.from_linear(linear, grid=7)
    torch.testing.assert_close(head(features), linear(features.mean((2, 3))))


@pytest.mark.parametrize("size", SIZES)
def test_contributions_sum_to_the_logits(size):
    head = LowRankHead(6, 3, grid=(7, 5), n_covariates=2, dtype=torch.float64)
    for tensor in head.mean, head.scale, head.z_mean, head.z_scale, head.layer.bias.data:
        tensor.uniform_(0.5, 2)
    features, z = torch.randn(4, 6, *size).double(), torch.randn(4, 2).double()
    maps = head.contributions(features)
    rest = (z - head.z_mean) / head.z_scale @ head.layer.gamma.T + head.layer.bias
    assert maps.shape == (4, 3, *size)
    torch.testing.assert_close(maps.sum((2, 3)) + rest, head(features, z))


def test_resampling_equals_repeating_then_averaging():
    features = torch.randn(2, 3, 8, 3)
    fine = features.repeat_interleave(7, 2).repeat_interleave(5, 3)
    torch.testing.assert_close(resample(features, (7, 5)), nn.AvgPool2d((8, 3))(fine))


def test_wrong_shapes_are_named():
    head = LowRankHead(6, 3, grid=2, n_covariates=2)
    for shape in (4, 2, 2, 5), (4, 15, 6):
        with pytest.raises(ValueError, match=rf"\(B, 6, H, W\) or .* got \({str(shape)[1:-1]}\)"):
            head(torch.randn(shape))
    for z in None, torch.randn(4, 1):
        with pytest.raises(ValueError, match=r"z of shape \(4, 2\)"):
            head(torch.randn(4, 6, 2, 2), z)


@pytest.mark.parametrize("grid", [*SIZES, (2, 2), (4, 4)])
def test_position_patterns(grid):
    patterns = position_patterns(grid)
    for basis in patterns.values():
        np.testing.assert_allclose(basis.T @ basis, np.eye(basis.shape[1]), atol=1e-12)
        assert np.ptp(basis[:, 0]) < 1e-12
    maps = patterns["symmetric"].reshape(*grid, -1)
    np.testing.assert_allclose(maps[::-1], maps, atol=1e-12)
    np.testing.assert_allclose(np.rot90(maps, 1 if grid[0] == grid[1] else 2), maps, atol=1e-12)


def test_a_head_that_starts_as_pooling_learns_a_second_component():
    head, teacher = LowRankHead.from_linear(nn.Linear(6, 1), grid=2), LowRankHead(6, 1, grid=2)
    features, optimizer = torch.randn(200, 6, 2, 2), RiemannianAdamW(head.parameters(), lr=0.03)
    for _ in range(200):
        optimizer.zero_grad()
        (head(features) - teacher(features).detach()).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(head.layer.coef(), teacher.layer.coef(), rtol=0, atol=0.02)


@pytest.mark.parametrize(("grid", "size"), [((4, 4), (4, 4)), ((3, 5), (3, 5)), ((2, 2), (6, 6))])
@pytest.mark.parametrize("extra", [0, 1, 5])
def test_maps_and_tokens_give_the_same_logits(grid, size, extra):
    head, maps = LowRankHead(7, 3, grid=grid), torch.randn(2, 7, *size)
    tokens = torch.cat([torch.randn(2, extra, 7), maps.flatten(2).mT], 1)
    for features in maps.permute(0, 2, 3, 1), tokens:
        torch.testing.assert_close(head(features), head(maps))
        torch.testing.assert_close(head.contributions(features), head.contributions(maps))


SWIN = {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "window_size": 4}


@pytest.mark.parametrize(
    ("build", "slot"),
    [
        (lambda: timm.create_model("test_resnet", global_pool="", num_classes=0), "fc"),
        (lambda: timm.create_model("test_vit", img_size=64, global_pool=""), "head"),
        (lambda: timm.create_model("test_convnext"), "head"),
        (lambda: timm.models.SwinTransformer(64, **SWIN), "head"),
    ],
)
def test_the_head_in_timms_own_slot(build, slot):
    model, images = build().eval(), torch.randn(2, 3, 64, 64)
    linear = nn.Linear(model.num_features, 3)
    setattr(model, slot, LowRankHead.from_linear(linear, grid=4))
    features = model.forward_features(images)
    if features.ndim == 3:
        pooled = features[:, 1:].mean(1)
    else:
        pooled = features.mean((1, 2) if isinstance(model, timm.models.SwinTransformer) else (2, 3))
    torch.testing.assert_close(model(images), linear(pooled))
    before = model.forward_head(features, pre_logits=True)
    # Some models return the head's input without asking the head.
    torch.testing.assert_close(before, pooled if before.ndim == 2 else features)


def test_features_that_are_pooled_already_get_a_warning():
    linear, features = nn.Linear(6, 3), torch.randn(4, 6)
    with pytest.warns(UserWarning, match="global_pool"):
        logits = LowRankHead.from_linear(linear, grid=3)(features)
    torch.testing.assert_close(logits, linear(features))


def test_fit_on_tokens_that_need_gradients(device):
    def draw(count):
        labels, tokens = torch.arange(count) % 2, torch.randn(count, 17, 6)
        tokens[:, 1:9, 0] += (2 * labels - 1)[:, None]  # the two halves cancel when pooled
        tokens[:, 9:, 0] -= (2 * labels - 1)[:, None]
        return tokens.requires_grad_(), labels

    head = LowRankHead(6, 2, grid=4, device=device).fit(draw(40) for _ in range(3))
    tokens, labels = draw(200)
    assert (head(tokens.to(device)).argmax(1).cpu() == labels).float().mean() > 0.97


def test_widening_keeps_the_old_logits():
    head = LowRankHead(6, 2, grid=3, n_covariates=2)
    features, z = torch.randn(4, 6, 3, 3), torch.randn(4, 2)
    before = head(features, z)
    head.widen(4)
    torch.testing.assert_close(head(features, z), nn.functional.pad(before, (0, 2)))
