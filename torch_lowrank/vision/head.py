"""A classifier on a feature map, seen as a channels × positions matrix."""

from typing import Self

import torch
from torch import Tensor, nn

from torch_lowrank.layer import LowRankBilinearLayer


class LowRankHead(nn.Module):
    """logit_k = ⟨F, C_k⟩ + γ_kᵀz + b_k, for features F (channels, H·W) and rank(C_k) ≤ rank.

    Average pooling and `nn.Linear` is the case of rank 1 with equal position weights. F is
    (features − mean) / (scale · √(H·W)), so that such a head has the same norm on any grid, and
    z is (z − z_mean) / z_scale. These four buffers start as 0 and 1; `init_head` sets them.

    Args:
        grid: (H, W), or the side of a square. Maps of another size are resampled to it.
        rank: an upper bound; the layer gets min(rank, channels, H·W).
    """

    mean: Tensor
    scale: Tensor
    z_mean: Tensor
    z_scale: Tensor

    def __init__(
        self,
        channels: int,
        num_classes: int,
        *,
        grid: int | tuple[int, int],
        rank: int = 2,
        n_covariates: int = 0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        height, width = (grid, grid) if isinstance(grid, int) else grid
        if min(height, width) < 1:
            raise ValueError(f"grid={grid} must have sides of at least 1")
        self.grid = (height, width)
        self.layer = LowRankBilinearLayer(
            (channels, height * width),
            num_classes,
            rank=min(rank, channels, height * width),
            n_covariates=n_covariates,
            device=device,
            dtype=dtype,
        )
        for prefix, size in ("", channels), ("z_", n_covariates):
            self.register_buffer(prefix + "mean", torch.zeros(size, device=device, dtype=dtype))
            self.register_buffer(prefix + "scale", torch.ones(size, device=device, dtype=dtype))

    @classmethod
    def from_linear(cls, linear: nn.Linear, *, grid: int | tuple[int, int], rank: int = 2) -> Self:
        """The head that starts out equal to average pooling followed by `linear`."""
        weight = linear.weight
        classes, channels = weight.shape
        head = cls(
            channels, classes, grid=grid, rank=rank, device=weight.device, dtype=weight.dtype
        )
        positions = head.layer.shape[1]
        head.assign(weight[:, :, None].expand(-1, -1, positions) / positions**0.5, linear.bias)
        return head

    @torch.no_grad()
    def assign(self, C: Tensor, bias: Tensor | None, gamma: Tensor | None = None) -> None:
        """Set the parameters in place, from dense C (K, channels, H·W) cut to the head's rank."""
        fitted = LowRankBilinearLayer.from_dense(C, self.layer.rank, gamma=gamma, bias=bias)
        self.layer.load_state_dict(fitted.state_dict())

    def forward(self, features: Tensor, z: Tensor | None = None) -> Tensor:
        """Map features (B, channels, H, W) and z (B, p) to logits (B, K)."""
        if z is not None and z.shape[-1:] == self.z_mean.shape:  # else the layer will object
            z = ((z - self.z_mean) / self.z_scale).to(self.z_mean.dtype)
        return self.layer(resample(self._standardize(features), self.grid).flatten(2), z)

    def contributions(self, features: Tensor) -> Tensor:
        """Each position's part in each logit, (B, K, H, W) at the size of `features`.

        Summed over positions, plus the bias and the terms in z, they are exactly the logits.
        """
        C = self.layer.coef().unflatten(2, self.grid)
        rows, columns = _area_weights(features, self.grid)
        C = rows.to(C).T @ C @ columns.to(C)
        return torch.einsum("bchw,kchw->bkhw", self._standardize(features), C)

    def extra_repr(self) -> str:
        return f"grid={self.grid}"

    def _standardize(self, features: Tensor) -> Tensor:
        if features.ndim != 4 or features.shape[1] != len(self.mean):
            raise ValueError(
                f"features must have shape (B, {len(self.mean)}, H, W), got {tuple(features.shape)}"
            )
        scale = self.scale * self.layer.shape[1] ** 0.5
        return (features - self.mean[:, None, None]) / scale[:, None, None]


def resample(features: Tensor, grid: tuple[int, int]) -> Tensor:
    """Average (..., H, W) over the area of each cell of `grid`. The mean is kept exactly."""
    if features.shape[-2:] == grid:
        return features
    rows, columns = _area_weights(features, grid)
    return rows @ features @ columns.T


def _area_weights(features: Tensor, grid: tuple[int, int]) -> list[Tensor]:
    """For rows and for columns: the share of each new cell that each old cell covers."""
    weights = []
    for old, new in zip(features.shape[-2:], grid, strict=True):
        # Edges in units of 1 / (old · new) are whole numbers.
        source = torch.arange(old + 1, device=features.device) * new
        target = torch.arange(new + 1, device=features.device)[:, None] * old
        overlap = torch.minimum(source[1:], target[1:]) - torch.maximum(source[:-1], target[:-1])
        weights.append(overlap.clamp_min(0).to(features.dtype) / old)
    return weights
