"""A classifier on a feature map, seen as a channels × positions matrix."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_lowrank.layer import LowRankBilinearLayer
from torch_lowrank.vision.head_fit import fit_head
from torch_lowrank.vision.maps import area_weights, as_map, resample


class LowRankHead(nn.Module):
    """logit_k = ⟨F, C_k⟩ + γ_kᵀz + b_k, for features F (channels, H·W) and rank(C_k) ≤ rank.

    Average pooling and `nn.Linear` is the case of rank 1 with equal position weights. F is
    (features − mean) / (scale · √(H·W)), so that such a head has the same norm on any grid, and
    z is (z − z_mean) / z_scale. These four buffers start as 0 and 1; `fit` sets them.

    Features may be maps (B, channels, H, W) or (B, H, W, channels), or tokens (B, N, channels).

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

    @torch.no_grad()
    def widen(self, num_classes: int) -> None:
        """Add classes up to that many, with C = 0 and the lowest bias. Make a new optimizer."""
        layer = self.layer
        if (extra := num_classes - layer.out_features) <= 0:
            return

        def padded(term: Tensor | None, value: float = 0) -> Any:
            return (
                None
                if term is None
                else F.pad(term, (0, 0) * (term.ndim - 1) + (0, extra), value=value)
            )

        bias = False if layer.bias is None else padded(layer.bias, layer.bias.min().item())
        self.layer = layer.from_dense(
            padded(layer.coef()), layer.rank, gamma=padded(layer.gamma), bias=bias
        )

    def fit(
        self,
        batches: Iterable[Sequence[Tensor]],
        *,
        groups: Any = None,
        class_weight: Any = None,
        cache_bytes: int = 2**28,
        progress: bool = False,
    ) -> Self:
        """Standardise the features and fit the head to them, in one pass over `batches`.

        Args:
            batches: (features, labels) or (features, z, labels), with labels 0 to K − 1.
            groups: one id for each sample in the order of the batches, kept whole in the
                cross-validation that picks the penalty.
            class_weight: as in `LowRankClassifier`.
            cache_bytes: features beyond this size are held in a temporary file.
        """
        with torch.no_grad():
            fit_head(self, batches, groups, class_weight, cache_bytes, progress)
        return self

    def forward(
        self, features: Tensor, z: Tensor | None = None, *, pre_logits: bool = False
    ) -> Tensor:
        """Map features and z (B, p) to logits (B, K).

        With `pre_logits`, as timm's heads do, return the pooled features (B, channels) instead.
        """
        if pre_logits:
            return self.as_map(features).mean((2, 3))
        if z is not None and z.shape[-1:] == self.z_mean.shape:  # else the layer will object
            z = ((z - self.z_mean) / self.z_scale).to(self.z_mean.dtype)
        return self.layer(self._standardize(self.as_matrix(features)), z)

    def contributions(self, features: Tensor) -> Tensor:
        """Each position's part in each logit, (B, K, H, W) at the size of `features`.

        Summed over positions, plus the bias and the terms in z, they are exactly the logits.
        """
        C = self.layer.coef().unflatten(2, self.grid)
        features = self.as_map(features)
        rows, columns = area_weights(features, self.grid)
        C = rows.to(C).T @ C @ columns.to(C)
        terms = torch.einsum("bcp,kcp->bkp", self._standardize(features.flatten(2)), C.flatten(2))
        return terms.unflatten(2, features.shape[2:])

    def as_map(self, features: Tensor) -> Tensor:
        """Features of any layout as (B, channels, H, W)."""
        if features.shape[1:] != self.mean.shape:
            return as_map(features, len(self.mean), self.grid)
        if self.grid != (1, 1):
            message = "the head got pooled features, so it sees no positions"
            warnings.warn(f'{message}; in timm, set global_pool=""', stacklevel=2)
        return features[:, :, None, None]

    def as_matrix(self, features: Tensor) -> Tensor:
        """Features of any layout and size as (B, channels, H·W) on the head's grid."""
        return resample(self.as_map(features), self.grid).flatten(2)

    def extra_repr(self) -> str:
        return f"grid={self.grid}"

    def _standardize(self, matrices: Tensor) -> Tensor:
        scale = self.scale * self.layer.shape[1] ** 0.5
        return (matrices - self.mean[:, None]) / scale[:, None]
