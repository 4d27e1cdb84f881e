"""A network together with all that is needed to use it on images as they come."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from torch_lowrank.vision import calibration, memory, taps
from torch_lowrank.vision.augmentation import view
from torch_lowrank.vision.backbone import input_channels
from torch_lowrank.vision.folders import Images, read_images
from torch_lowrank.vision.head import LowRankHead
from torch_lowrank.vision.lighting import relative_to_level
from torch_lowrank.vision.net import LowRankNet
from torch_lowrank.vision.pixels import Pixels
from torch_lowrank.vision.runtime import evaluating, to_device

IMAGE_SIZE = 96
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Predictions(NamedTuple):
    """Probabilities (n, K), and which images are unfamiliar (n,), if the model can tell."""

    probabilities: np.ndarray
    unfamiliar: np.ndarray | None


class ImageClassifier(nn.Module):
    """Maps images, and covariates in their own units, to class probabilities.

    Its methods take an `ImageSet`, a folder (sorted by path), or one or many paths, PIL images,
    arrays or tensors. Their options are `z`, `batch_size`, `workers` and `progress`.

    Args:
        net: a module from images (B, C, S, S), and z (B, p) if there are covariates, to logits.
        classes: the name of each of its outputs.
        covariates: the name of each column of z.
        image_size: S. By default the network's own, if it has one.
        mean, std: the network sees (images − mean) / std. By default they are ImageNet's until
            the model is first fitted to images. It then measures its own, after dividing each
            channel of each image by its level, which takes out the lamp and the bit depth.
        keep_brightness: do not divide by the level, because the classes differ in nothing else.

    Attributes:
        relative: whether images are divided by their level.
        views: how many flips and quarter turns of an image are averaged: 1, 2, 4 or 8.
        temperature: divides the logits, which calibrates the probabilities.
        memories: a `Memory` of the training images, and one for each set learnt since.
        history: a dict for each epoch that `train` last ran.
    """

    mean: Tensor
    std: Tensor
    temperature: Tensor

    def __init__(
        self,
        net: nn.Module,
        classes: Sequence[str],
        *,
        covariates: Sequence[str] = (),
        image_size: int | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        keep_brightness: bool = False,
    ) -> None:
        super().__init__()
        self.net = net
        self.classes = [str(name) for name in classes]
        self.covariates = tuple(covariates)
        like = next(net.parameters())
        if isinstance(net, LowRankNet):
            self.image_size = image_size or net.backbone.image_size
            self.channels, self.head_name = net.backbone.in_channels, "head"
            sizes = net.head.layer.out_features, net.head.layer.n_covariates
        else:
            self.image_size, self.channels = image_size or _own_size(net), input_channels(net)
            blank = like.new_zeros(1, self.channels, self.image_size, self.image_size)
            z = like.new_zeros(1, len(covariates)) if covariates else None
            self.head_name, outputs = taps.find_head(net, blank, z)
            sizes = outputs, len(covariates)
        if (len(classes), len(covariates)) != sizes:
            raise ValueError(
                f"got {len(classes)} class names and {len(covariates)} covariate names for a "
                f"network with {sizes[0]} classes and {sizes[1]} covariates"
            )
        self.keep_brightness, self.relative = keep_brightness, False
        self.measured = mean is not None or std is not None
        self.resize, self.views = "bicubic", 1
        self.history: list[dict[str, float]] = []
        self.memories: Any = nn.ModuleList()
        for name, values, usual in zip(("mean", "std"), (mean, std), _IMAGENET, strict=True):
            values = np.resize(usual, self.channels).tolist() if values is None else values
            self.register_buffer(name, like.new_tensor(values).view(self.channels, 1, 1))
        self.register_buffer("temperature", like.new_ones(()))

    @property
    def head(self) -> Any:
        """The network's `LowRankHead`, or else its last layer."""
        return self.net.get_submodule(self.head_name)

    def forward(self, images: Tensor, z: Tensor | None = None) -> Tensor:
        """Map images (B, C, S, S), integers or in [0, 1], and z (B, p) to probabilities (B, K)."""
        z = None if z is None else z.to(self.mean.device)
        return self._judge(*self._read(self.normalize(images), z))[0]

    def normalize(self, images: Tensor) -> Tensor:
        """What the network sees, on its device."""
        white = 1 if images.is_floating_point() else 255 if images.itemsize == 1 else 65535
        images = to_device(images, self.mean.device).to(self.mean.dtype)
        images = relative_to_level(images) if self.relative else images / white
        return (images - self.mean) / self.std

    def predict(self, images: Images, **options: Any) -> np.ndarray:
        """The name of each image's likeliest class."""
        return np.array(self.classes)[self.predict_proba(images, **options).argmax(1)]

    def predict_proba(self, images: Images, **options: Any) -> np.ndarray:
        """Calibrated probabilities (n, K), in the order of `classes`.

        Those of an unfamiliar image fall toward the frequencies of the classes.
        """
        return self.predictions(images, **options).probabilities

    def is_unfamiliar(self, images: Images, **options: Any) -> np.ndarray:
        """(n,) True for blanks, debris and other images unlike any that the model learnt from."""
        if not self.memories:
            raise ValueError(
                "the model has no memory of its training images; "
                "give it one with model.calibrate(training, validation)"
            )
        return np.asarray(self.predictions(images, **options).unfamiliar)

    def predictions(self, images: Images, **options: Any) -> Predictions:
        """`predict_proba` and `is_unfamiliar` from one pass."""
        with evaluating(self):
            judged = [self._judge(*self._read(*batch)) for batch in self.batches(images, **options)]
        probabilities, scores = (
            torch.cat(part).float().cpu() for part in zip(*judged, strict=True)
        )
        unfamiliar = (scores > memory.LIMIT).numpy() if self.memories else None
        return Predictions(probabilities.numpy(), unfamiliar)

    def logits(self, images: Images, **options: Any) -> Tensor:
        """Uncalibrated logits (n, K), averaged over the views."""
        return self.read_all(images, **options)[0]

    def contributions(self, images: Images, **options: Any) -> np.ndarray:
        """Each position's part in each of the `logits`, (n, K, H, W)."""
        head = self.low_rank_head("contributions")

        def turned_back(images: Tensor, z: Tensor | None = None) -> Tensor:
            maps = head.contributions(self.run(images, z, views=self.views)[1])
            views = enumerate(maps.unflatten(0, (self.views, -1)))
            return torch.stack([view(part, i, undo=True) for i, part in views]).mean(0).cpu()

        with evaluating(self):
            return torch.cat([turned_back(*b) for b in self.batches(images, **options)]).numpy()

    def init_head(
        self,
        images: Images | Pixels,
        *,
        class_weight: Any = None,
        progress: bool = False,
        **options: Any,
    ) -> Self:
        """Fit the head to the frozen features of labelled images; see `LowRankHead.fit`."""
        head = self.low_rank_head("init_head")
        pixels = self.pixels(images, labelled=True, workers=options.pop("workers", None))
        calibration.measure_pixels(self, pixels)
        batches = self.batches(pixels, labelled=True, views=1, progress=progress, **options)
        with evaluating(self):
            features = ((self.run(x, *z)[1], *z, y) for x, *z, y in batches)
            head.fit(
                features, groups=pixels.images.groups, class_weight=class_weight, progress=progress
            )
        return self

    def calibrate(
        self, training: Images, validation: Images, *, class_weight: str | None = None
    ) -> Self:
        """Fit the temperature and the memory anew, as `train` does when it ends.

        `training` are the images that the network learnt from, and `validation` others like them.
        """
        parts = [self.pixels(part, labelled=True) for part in (training, validation)]
        calibration.calibrate(self, parts[0], parts[1], class_weight, afresh=True)
        return self

    def add_classes(self, names: Sequence[str]) -> None:
        """Give the head an untrained output for each of `names` that it lacks."""
        if new := [name for name in names if name not in self.classes]:
            self.low_rank_head("a new class").widen(len(self.classes) + len(new))
            self.classes = [*self.classes, *new]

    def seen(self, *kinds: str) -> np.ndarray:
        """The fingerprints of those kinds in all memories: "trained", "held" or "earlier"."""
        found = [i for m in self.memories for kind in kinds for i in getattr(m, kind).tolist()]
        return np.array(found, np.int64)

    def low_rank_head(self, purpose: str) -> LowRankHead:
        if not isinstance(self.head, LowRankHead):
            raise ValueError(
                f"{purpose} needs a LowRankHead, but the network ends in {type(self.head).__name__}"
            )
        return self.head

    def pixels(
        self,
        images: Images | Pixels,
        *,
        labelled: bool = False,
        z: Any = None,
        workers: int | None = None,
    ) -> Pixels:
        """`images` at this model's size, once their covariates are known to be its own.

        Labelled ones are for learning, so a stated test part is left out.
        """
        if isinstance(images, Pixels):
            return images
        shape: Any = getattr(images, "shape", ())
        if len(shape) == 3 and self.channels in (shape[0], shape[2]):
            images = [images]  # type: ignore[list-item]
        images = read_images(images, covariates=self.covariates, labelled=labelled, z=z)
        if images.covariates != self.covariates:
            raise ValueError(
                f"the model takes the covariates {list(self.covariates)}, "
                f"but the images in {images.root} come with {list(images.covariates)}"
            )
        images = images.without_test() if labelled else images
        return Pixels(images, self.image_size, self.channels, self.resize, workers)

    def batches(
        self,
        images: Images | Pixels,
        *,
        labelled: bool = False,
        views: int | None = None,
        batch_size: int | None = None,
        progress: bool = False,
        **options: Any,
    ) -> Iterator[list[Tensor]]:
        """(normalised images, [z], [targets]), by default so many that their views fill a batch."""
        pixels = self.pixels(images, labelled=labelled, **options)
        columns = pixels.images.columns(self.classes if labelled else None)
        full = 32 if self.mean.is_cpu else 128
        rows = list(torch.arange(len(pixels)).split(batch_size or full // (views or self.views)))
        shown = tqdm(rows, "reading", delay=1, leave=False, disable=not progress)
        for batch, values in zip(shown, pixels.batches(rows), strict=True):
            yield [
                self.normalize(values),
                *(to_device(c[batch], self.mean.device) for c in columns),
            ]

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write a folder that `torch_lowrank.load` opens without the network or a download."""
        from torch_lowrank.vision.storage import save_classifier

        save_classifier(self, path, overwrite)

    def export(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write `forward`, for any batch size, as an .onnx file or a `torch.export` .pt2 file."""
        from torch_lowrank.vision.exporting import export_classifier

        export_classifier(self, path, overwrite)

    def run(
        self, images: Tensor, z: Tensor | None = None, *, views: int = 1
    ) -> tuple[Tensor, Tensor]:
        """Logits and the head's input, for one view of the whole batch after another."""
        if views > 1:
            images = torch.cat([view(images, index) for index in range(views)])
            z = None if z is None else z.repeat(views, 1)
        return taps.logits_and_features(self.net, self.head, images, z)

    def _read(self, images: Tensor, z: Tensor | None = None) -> tuple[Tensor, Tensor]:
        logits, features = self.run(images, z, views=self.views)
        embeddings = memory.embed(taps.as_matrix(self.head, features))
        by_view = self.views, -1
        return logits.unflatten(0, by_view).mean(0), embeddings.unflatten(0, by_view).swapaxes(0, 1)

    def read_all(self, images: Images | Pixels, **options: Any) -> list[Tensor]:
        """Logits (n, K), averaged over the views, and embeddings (n, views, channels)."""
        with evaluating(self):
            parts = [self._read(*batch) for batch in self.batches(images, **options)]
        return [torch.cat(part).float().cpu() for part in zip(*parts, strict=True)]

    def _judge(self, logits: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """Probabilities (B, K), and the scores of unfamiliarity (B,)."""
        probabilities = (logits / self.temperature).softmax(-1)
        if not self.memories:
            return probabilities, logits.new_zeros(logits.shape[0])
        scores = memory.unfamiliarity(self.memories, embeddings)
        return memory.doubt(probabilities, scores, self.memories), scores


def _own_size(net: Any) -> int:
    """The image size that a transformer of timm, torchvision or Hugging Face is built for."""
    holders = getattr(net, "patch_embed", None), net, getattr(net, "config", None)
    sizes = [
        getattr(holder, name, None) for holder in holders for name in ("img_size", "image_size")
    ]
    return int(np.ravel(next(filter(None, sizes), IMAGE_SIZE))[0])
