"""Sets of images with their labels, groups and covariates, decoded only when needed."""

import hashlib
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold
from torch import Tensor
from torch.utils.data import Dataset

from torch_lowrank.io import Samples
from torch_lowrank.vision.decoding import Picture, Source, decode
from torch_lowrank.vision.pixels import Pixels, as_tensor

#: The parts of a stated split, from the one that is trained on to the one that is held out first.
PARTS = ("train", "validation", "test")
_COLUMNS = ("files", "labels", "groups", "z", "parts", "in_memory")
_MOST_FOLDS = 20
_IMAGES_FOR_CHANNELS = 16


def read_image(image: Source, size: int, *, channels: int | None = None) -> Tensor:
    """An upright image (C, size, size) in float32, with 8 or 16 bits scaled to [0, 1].

    By default it keeps its own channels, but grey is repeated as RGB and opacity is dropped.
    """
    name = image if isinstance(image, str | PathLike) else "the image"
    picture = decode(image, name)
    return as_tensor(picture, name, size, channels or picture.channels, "bicubic")


@dataclass(frozen=True, eq=False, repr=False)
class ImageSet:
    """Images, each with a class name, a group and covariates if known. `a + b` joins two sets.

    Labels are names, not numbers, so a set that lacks a class cannot shift them.

    Attributes:
        files: (n,) paths under `root`, or the names of images in memory.
        labels, groups: (n,) strings.
        z: (n, len(covariates)).
        parts: (n,) one of `PARTS` for each image, where a folder states its own split.
        in_memory: (n,) PIL images, arrays or tensors, with None for those that are files.
    """

    root: Path
    files: np.ndarray
    labels: np.ndarray | None = None
    groups: np.ndarray | None = None
    z: np.ndarray | None = None
    covariates: tuple[str, ...] = ()
    parts: np.ndarray | None = None
    in_memory: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.files)

    def __repr__(self) -> str:
        groups = "" if self.groups is None else f", {len(set(self.groups))} groups"
        return f"ImageSet({len(self)} images, {len(self.classes)} classes{groups})"

    def __add__(self, other: "ImageSet") -> "ImageSet":
        """Equal group ids are one group. A file in both sets counts once, as `other` has it."""
        if not isinstance(other, ImageSet):
            return NotImplemented
        if self.covariates != other.covariates:
            raise ValueError(
                f"cannot join images with the covariates {list(self.covariates)} "
                f"and {list(other.covariates)}"
            )
        if (self.labels is None) != (other.labels is None):
            raise ValueError("cannot join images with labels and images without")
        one, two = self, other
        if one.root != two.root:
            one, two = one._from_any_folder(), two._from_any_folder()
        on_disk = np.array([one._held(row) is None for row in range(len(one))], bool)
        one = one.subset(~(on_disk & np.isin(one.files, two.files)))
        columns = {}
        for name in _COLUMNS:
            if any(getattr(part, name) is not None for part in (one, two)):
                columns[name] = np.concatenate([one._column(name, 1), two._column(name, 2)])
        return replace(one, **columns)  # type: ignore[arg-type]

    @property
    def classes(self) -> list[str]:
        return [] if self.labels is None else np.unique(self.labels).tolist()

    @property
    def channels(self) -> int:
        """How many channels a network gets of these images, as `read_image` counts them.

        Some writers mark any fourth channel as opacity. It is kept unless it is plain opaque.
        """
        pictures = []
        for row in self.thinned(_IMAGES_FOR_CHANNELS):
            with suppress(ValueError):  # whoever reads the images will name all such files
                picture = self.picture(row)
                last = picture.pixels[..., -1]
                opaque = picture.alpha and last.min() == last.max() > 0
                pictures.append((picture.channels, picture.pixels.shape[2], picture.alpha, opaque))
        if not pictures:
            return 3
        counts, planes, marked, opaque = zip(*pictures, strict=True)
        usual = planes if all(marked) and not all(opaque) else counts
        return max(usual, key=usual.count)

    def thinned(self, count: int) -> np.ndarray:
        """About `count` evenly spaced rows, with at least one of each class."""
        labels = np.zeros(len(self)) if self.labels is None else self.labels
        stride = -(-len(self) // count)
        return np.concatenate([np.flatnonzero(labels == k)[::stride] for k in np.unique(labels)])

    def name(self, row: int) -> str:
        """What messages call an image."""
        return str(self.root / self.files[row] if self._held(row) is None else self.files[row])

    def picture(self, row: int, draft: int | None = None) -> Picture:
        held, name = self._held(row), self.name(row)
        return decode(name if held is None else held, name, draft)

    def fingerprints(self) -> np.ndarray:
        """A 64-bit hash of each image's content, whatever it is called."""
        contents = (
            Path(self.name(row)).read_bytes()
            if self._held(row) is None
            else self.picture(row).pixels.tobytes()
            for row in range(len(self))
        )
        digests = (hashlib.sha256(content).digest()[:8] for content in contents)
        return np.frombuffer(b"".join(digests), "<i8").copy()

    def subset(self, rows: Any) -> "ImageSet":
        """The images that `rows` (indices, a mask or a slice) picks."""
        columns = {name: getattr(self, name) for name in _COLUMNS}
        return replace(self, **{name: c[rows] for name, c in columns.items() if c is not None})

    def targets(self, classes: Sequence[str]) -> np.ndarray:
        """The index in `classes` of each image's label."""
        if self.labels is None:
            raise ValueError(f"the images in {self.root} have no labels")
        if unknown := sorted(set(self.classes) - set(classes)):
            raise ValueError(f"{self.root} has classes that the model lacks: {', '.join(unknown)}")
        index = {name: i for i, name in enumerate(classes)}
        return np.array([index[label] for label in self.labels], dtype=np.int64)

    def stated(self) -> np.ndarray | None:
        """Which images the folder itself holds out: its test part, or else its validation part."""
        present = [] if self.parts is None else [part for part in PARTS if part in self.parts]
        return np.asarray(self.parts == present[-1]) if len(present) > 1 else None

    def without_test(self) -> "ImageSet":
        return self if self.stated() is None else self.subset(self.parts != "test")

    def split(self, fraction: float = 0.2, *, seed: int = 0) -> tuple["ImageSet", "ImageSet"]:
        """The rest, and about `fraction` of each class, held out. A group stays on one side.

        Where the folder states its own split, that is returned instead.
        """
        held = self.held_out(fraction, seed=seed)
        rest = self.subset(~held)
        rest = replace(rest, parts=None) if rest.stated() is None else rest
        return rest, replace(self.subset(held), parts=None)

    def held_out(self, fraction: float, *, seed: int = 0) -> np.ndarray:
        """The second part of `split`, as a mask."""
        if not 0 < fraction <= 0.5:
            raise ValueError(f"fraction={fraction} must be above 0 and at most 0.5")
        if (stated := self.stated()) is not None:
            return stated
        y = self.targets(self.classes)
        most = np.bincount(y).max()
        most = int(most if self.groups is None else min(most, len(set(self.groups))))
        # A fraction a / b is a of b stratified folds.
        ratio = Fraction(fraction).limit_denominator(
            min(max(_MOST_FOLDS, round(1 / fraction)), most)
        )
        count, folds = (ratio.numerator, ratio.denominator) if ratio else (1, most)
        if folds > 1:
            splitter = StratifiedKFold if self.groups is None else StratifiedGroupKFold
            with warnings.catch_warnings(action="ignore"):  # a rare class may miss some folds
                splits = list(
                    splitter(folds, shuffle=True, random_state=seed).split(y, y, self.groups)
                )
            usable = []
            for first in range(folds):
                # Neighbouring folds share a class's remainder, so they are taken evenly spaced.
                chosen = (first + np.arange(count) * folds // count) % folds
                held = np.isin(np.arange(len(y)), np.concatenate([splits[i][1] for i in chosen]))
                if held.any() and set(y[~held]) == set(y):
                    usable.append(held)
            if usable:
                return max(usable, key=lambda held: len(set(y[held])))
        unit, remedy = ("images", "") if self.groups is None else ("groups", "; try group=False")
        raise ValueError(
            f"{self.root} has too few {unit} to hold some out and train on every class{remedy}"
        )

    def dataset(
        self,
        size: int,
        *,
        classes: Sequence[str] | None = None,
        augment: Callable[[Tensor], Tensor] | None = None,
    ) -> "ImageDataset":
        """Items (image, [z], [target]) for a DataLoader; with targets if `classes` is given."""
        return ImageDataset(Pixels(self, size, self.channels), self.columns(classes), augment)

    def columns(self, classes: Sequence[str] | None = None) -> list[Tensor]:
        """z if there is any, then the targets if `classes` is given."""
        z = [] if self.z is None else [torch.tensor(self.z, dtype=torch.float32)]
        return z if classes is None else [*z, torch.from_numpy(self.targets(classes))]

    def samples(
        self,
        size: int = 32,
        *,
        keep_brightness: bool = True,
        channels: int | None = None,
        resize: str = "bicubic",
    ) -> Samples:
        """The images as grey matrices X (n, size, size), with y, z and groups, for the estimators.

        With `keep_brightness=False`, each channel of each image is first divided by its own level,
        so that the lamp and the bit depth do not matter. A large X is mapped from a temporary
        file. `channels` and `resize` repeat what a saved model was fitted with.
        """
        X = Pixels(self, size, channels or self.channels, resize).grey(keep_brightness)
        return Samples(X, self.labels, self.z, self.groups, self.covariates)

    def check(self, channels: int | None = None) -> None:
        """Decode every image, and raise a ValueError that names those that fail.

        All must suit a network with that many channels, by default `self.channels`.
        """
        Pixels(self, 1, channels or self.channels).check(progress=True)

    def _held(self, row: int) -> Source | None:
        return None if self.in_memory is None else self.in_memory[row]

    def _from_any_folder(self) -> "ImageSet":
        rooted = replace(self, root=self.root.resolve())
        return replace(self, root=Path(), files=np.array(list(map(rooted.name, range(len(self))))))

    def _column(self, name: str, side: int) -> np.ndarray:
        """A column, or what stands for it in a join with a set that has one."""
        if (column := getattr(self, name)) is not None:
            return column
        if name == "groups":
            return np.array([f"{file} ({side}, {row})" for row, file in enumerate(self.files)], str)
        return np.full(len(self), PARTS[0] if name == "parts" else None)


@dataclass(eq=False)
class ImageDataset(Dataset):
    pixels: Pixels
    columns: list[Tensor]
    augment: Callable[[Tensor], Tensor] | None

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, row: int) -> tuple[Tensor, ...]:
        image = self.pixels.read(row)
        return self.augment(image) if self.augment else image, *(c[row] for c in self.columns)
