"""Labelled images that stream from disk."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import v2
from tqdm.auto import tqdm

from torch_lowrank.io import Samples
from torch_lowrank.vision.resizing import RESIZES

MAX_PIXELS = 80_000_000
_MATRIX_BYTES = 2**29
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "PPM")
_LUMINANCE = torch.tensor([0.299, 0.587, 0.114])

#: The eight flips and quarter turns of a square, equally likely: a cell has no upright.
flip_and_turn = v2.Compose(
    [
        v2.RandomHorizontalFlip(),
        v2.RandomVerticalFlip(),
        v2.RandomApply([v2.Lambda(partial(torch.rot90, dims=(-2, -1)))]),
    ]
)


@contextmanager
def _opened(path: str | Path) -> Iterator[Image.Image]:
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path, formats=_FORMATS) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if image.format == "TIFF" and getattr(image, "is_animated", False):
                raise ValueError("it is a stack; save one plane to a file")
            yield image
    except Image.DecompressionBombError:
        raise ValueError(f"{path} is over the limit of {MAX_PIXELS:,} pixels") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise ValueError(f"{path} is not a readable image: {error}") from error


def read_image(path: str | Path, size: int, resize: str = "bicubic") -> Tensor:
    """An upright RGB image (3, size, size) in float32, with 8 or 16 bits scaled to [0, 1]."""
    with _opened(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        white = {"I": 65535, "F": 1}.get(image.mode[0], 255)
        # PIL's own conversion to RGB would clip deep grey images to white.
        pixels = np.atleast_3d(np.asarray(image.convert("RGB") if white == 255 else image))
        pixels = RESIZES[resize](pixels, size)
        if white == 1 and not np.isfinite(pixels).all():
            raise ValueError("it holds NaN or infinity")
    return torch.from_numpy(pixels / np.float32(white)).permute(2, 0, 1).expand(3, -1, -1)


@dataclass(frozen=True, eq=False, repr=False)
class ImageSet:
    """Image files under `root`, each with a class name, a group and covariates if known.

    `files`, `labels` and `groups` are (n,) arrays of strings, and `z` is (n, len(covariates)).
    Labels are names, not numbers, so a set that lacks a class cannot shift them.
    """

    root: Path
    files: np.ndarray
    labels: np.ndarray | None = None
    groups: np.ndarray | None = None
    z: np.ndarray | None = None
    covariates: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.files)

    def __repr__(self) -> str:
        groups = "" if self.groups is None else f", {len(set(self.groups))} groups"
        return f"ImageSet({len(self)} images, {len(self.classes)} classes{groups})"

    @property
    def classes(self) -> list[str]:
        return [] if self.labels is None else np.unique(self.labels).tolist()

    def subset(self, rows: Any) -> "ImageSet":
        """The images that `rows` (indices, a mask or a slice) picks."""
        columns = {name: getattr(self, name) for name in ("files", "labels", "groups", "z")}
        return replace(self, **{name: c[rows] for name, c in columns.items() if c is not None})

    def targets(self, classes: Sequence[str]) -> np.ndarray:
        """The index in `classes` of each image's label."""
        if self.labels is None:
            raise ValueError(f"the images in {self.root} have no labels")
        if unknown := sorted(set(self.classes) - set(classes)):
            raise ValueError(f"{self.root} has classes that the model lacks: {', '.join(unknown)}")
        index = {name: i for i, name in enumerate(classes)}
        return np.array([index[label] for label in self.labels], dtype=np.int64)

    def split(self, fraction: float = 0.2, *, seed: int = 0) -> tuple["ImageSet", "ImageSet"]:
        """The rest, and about `fraction` of each class, held out. A group stays on one side."""
        if not 0 < fraction <= 0.5:
            raise ValueError(f"fraction={fraction} must be above 0 and at most 0.5")
        y = self.targets(self.classes)
        units = np.bincount(y).max() if self.groups is None else len(set(self.groups))
        folds = min(round(1 / fraction), units, np.bincount(y).max())
        splitter = StratifiedKFold if self.groups is None else StratifiedGroupKFold
        if folds > 1:
            with warnings.catch_warnings(action="ignore"):  # a rare class may miss some folds
                splits = splitter(folds, shuffle=True, random_state=seed).split(y, y, self.groups)
                for rest, held in splits:
                    if len(held) and set(y[rest]) == set(y):
                        return self.subset(rest), self.subset(held)
        raise ValueError(
            f"{self.root} has too few {'images' if self.groups is None else 'groups'} "
            "to hold some out and still train on every class"
        )

    def dataset(
        self,
        size: int,
        *,
        classes: Sequence[str] | None = None,
        augment: Callable[[Tensor], Tensor] | None = None,
        resize: str = "bicubic",
    ) -> "ImageDataset":
        """Items (image, [z], [target]) for a DataLoader; with targets if `classes` is given."""
        z = [] if self.z is None else [torch.tensor(self.z, dtype=torch.float32)]
        targets = [] if classes is None else [torch.from_numpy(self.targets(classes))]
        return ImageDataset(self, size, [*z, *targets], augment, resize)

    def samples(self, size: int = 32) -> Samples:
        """The images as grey matrices X (n, size, size), with y, z and groups, for the estimators.

        A large X is mapped from a temporary file.
        """
        shape = (len(self), size, size)
        if 4 * np.prod(shape) <= _MATRIX_BYTES:
            X = np.empty(shape, np.float32)
        else:
            with TemporaryFile() as scratch:
                X = np.memmap(scratch, np.float32, "w+", shape=shape)
        for row, file in enumerate(tqdm(self.files, "reading", delay=2, leave=False)):
            X[row] = read_image(self.root / file, size).permute(1, 2, 0) @ _LUMINANCE
        return Samples(X, self.labels, self.z, self.groups, self.covariates)

    def check(self) -> None:
        """Decode every image, and raise a ValueError that names those that fail."""
        problems = []
        for file in tqdm(self.files, "checking", delay=2, leave=False):
            try:
                with _opened(self.root / file) as image:
                    image.load()
            except ValueError as error:
                problems.append(str(error))
        if problems:
            more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
            raise ValueError("; ".join(problems[:5]) + more)


@dataclass(eq=False)
class ImageDataset(Dataset):
    images: ImageSet
    size: int
    columns: list[Tensor]
    augment: Callable[[Tensor], Tensor] | None
    resize: str

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, row: int) -> tuple[Tensor, ...]:
        image = read_image(self.images.root / self.images.files[row], self.size, self.resize)
        return self.augment(image) if self.augment else image, *(c[row] for c in self.columns)
