"""A backbone with a low-rank head."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.data import RandomSampler

from torch_lowrank.vision.backbone import Backbone
from torch_lowrank.vision.head import LowRankHead
from torch_lowrank.vision.head_fit import fit_head
from torch_lowrank.vision.runtime import evaluating


class LowRankNet(nn.Module):
    """A copy of `cnn` (torchvision or timm) cut at `stage`, followed by a `LowRankHead`.

    See `Backbone` for the stages. The head's grid is the stage's map at `image_size`.
    """

    def __init__(
        self,
        cnn: nn.Module,
        num_classes: int,
        *,
        rank: int = 2,
        stage: int | None = None,
        image_size: int = 224,
        n_covariates: int = 0,
    ) -> None:
        super().__init__()
        self.backbone = Backbone(cnn, stage=stage, image_size=image_size)
        like = next(self.backbone.parameters())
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
        """Map normalised images (B, 3, S, S) and z (B, p) to logits (B, K)."""
        return self.head(self.backbone(images), z)

    def init_head(
        self,
        loader: Iterable[Sequence[Tensor]],
        *,
        groups: Any = None,
        class_weight: Any = None,
        cache_bytes: int = 2**28,
        progress: bool = False,
    ) -> Self:
        """Standardise the frozen features and fit the head to them, in one pass over `loader`.

        Args:
            loader: batches (images, labels) or (images, z, labels), with labels 0 to K − 1.
            groups: one id for each image in the loader's order, kept whole in the
                cross-validation that picks the penalty.
            class_weight: as in `LowRankClassifier`.
            cache_bytes: features beyond this size are held in a temporary file.
        """
        if groups is not None and isinstance(getattr(loader, "sampler", None), RandomSampler):
            raise ValueError("groups cannot be matched with a shuffled loader")
        like = self.head.mean

        def batches() -> Iterator[tuple[Tensor, Tensor | None, Tensor]]:
            for images, *z, labels in loader:
                yield self.backbone(images.to(like)), z[0].to(like.device) if z else None, labels

        with evaluating(self), torch.autocast(like.device.type, enabled=False):
            fit_head(
                self.head,
                batches(),
                groups=groups,
                class_weight=class_weight,
                cache_bytes=cache_bytes,
                progress=progress,
            )
        return self
