"""A backbone with a low-rank head."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from torch_lowrank.vision.backbone import Backbone
from torch_lowrank.vision.head import LowRankHead
from torch_lowrank.vision.head_fit import refuse_shuffled
from torch_lowrank.vision.runtime import evaluating


class LowRankNet(nn.Module):
    """A `Backbone` made of a copy of `cnn`, followed by a `LowRankHead` on the grid of its map.

    `stage`, `image_size` and the other options of `Backbone` are passed on to it.
    """

    def __init__(
        self,
        cnn: nn.Module,
        num_classes: int,
        *,
        rank: int = 2,
        n_covariates: int = 0,
        **cut: Any,
    ) -> None:
        super().__init__()
        self.backbone = Backbone(cnn, **cut)
        like = next(self.backbone.parameters(), torch.empty(0))
        self.head = LowRankHead(
            self.backbone.channels,
            num_classes,
            grid=self.backbone.grid,
            rank=rank,
            n_covariates=n_covariates,
            device=like.device,
            dtype=like.dtype,
        )

    def forward(self, images: Tensor, z: Tensor | None = None) -> Tensor:
        """Map normalised images (B, C, S, S) and z (B, p) to logits (B, K)."""
        return self.head(self.backbone(images), z)

    def init_head(
        self, loader: Iterable[Sequence[Tensor]], *, groups: Any = None, **options: Any
    ) -> Self:
        """Fit the head to the frozen features of batches (images, labels) or (images, z, labels).

        The options are those of `LowRankHead.fit`.
        """
        refuse_shuffled(loader, groups)
        like = self.head.mean
        with evaluating(self), torch.autocast(like.device.type, enabled=False):
            batches = ((self.backbone(images.to(like)), *rest) for images, *rest in loader)
            self.head.fit(batches, groups=groups, **options)
        return self
