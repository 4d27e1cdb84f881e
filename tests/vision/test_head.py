import numpy as np
import pytest
import torch
from torch import nn

from torch_lowrank.optim import RiemannianAdamW
from torch_lowrank.vision import LowRankHead
from torch_lowrank.vision.head import resample
from torch_lowrank.vision.head_fit import position_patterns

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
    with pytest.raises(ValueError, match=r"\(B, 6, H, W\), got \(4, 2, 2, 6\)"):
        head(torch.randn(4, 2, 2, 6))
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
