"""Finding the images in a folder or a list, and their labels, groups and covariates."""

import os
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torchvision.datasets.folder import IMG_EXTENSIONS, has_file_allowed_extension

from torch_lowrank.estimators.inputs import to_numpy
from torch_lowrank.io.models import INDEX
from torch_lowrank.io.tables import fold
from torch_lowrank.vision.decoding import Source
from torch_lowrank.vision.images import ImageSet
from torch_lowrank.vision.manifests import with_manifest

Images = ImageSet | Source | Iterable[Source]

_PART_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def read_images(
    folder: Images,
    *,
    manifest: str | Path | None = None,
    path: str = "path",
    label: str | None = None,
    group: str | Literal[False] | None = None,
    covariates: Sequence[str] = (),
    labelled: bool = True,
    labels: Any = None,
    groups: Any = None,
    z: Any = None,
) -> ImageSet:
    """List the images under a folder, sorted by path, or take those given, in their order.

    Args:
        folder: a folder; or paths, PIL images, arrays or tensors; or one array of images. An
            image's class is the subfolder that holds it, below train/, val/ and test/ if the
            folder has those.
        manifest: a table with a row for each image; by default the folder's own manifest.csv.
        path, label, group, covariates: its columns. A column "label" is used without being
            named, and so is one such as "group", "patient" or "slide" unless `group` is False.
        labelled: False, as for prediction, takes one image too, and reads only covariates.
        labels, groups, z: a value, or a row of covariates, for each image. They take the place
            of folder names and columns.
    """
    covariates = (covariates,) if isinstance(covariates, str) else tuple(covariates)
    whole = isinstance(folder, str | os.PathLike) and (labelled or not Path(folder).is_file())
    if isinstance(folder, ImageSet):
        if manifest or label or group is not None:
            raise ValueError("manifest, label and group are for a folder or paths, not an ImageSet")
        images = folder
    else:
        images = _in_folder(Path(folder)) if whole else _listed(folder)  # type: ignore[arg-type]
        columns = covariates if z is None else ()
        if manifest is None and images.in_memory is None:
            manifest = _find_manifest(images, whole, warn=labelled and groups is None)
        if manifest is None and (named := [name for name in (label, group, *columns) if name]):
            raise ValueError(
                f"{images.root} has no manifest.csv; give a manifest with {', '.join(named)}"
                if images.in_memory is None
                else f"give z= with the {', '.join(named)} of each image"
            )
        if manifest is not None and (labelled or columns):
            images = with_manifest(images, manifest, path, label, group, columns, labelled, whole)
    images = _with_values(images, labels, groups, z, covariates)
    if labelled and not isinstance(folder, ImageSet):
        images = _with_folder_names(images, whole)
    return images


def _in_folder(root: Path) -> ImageSet:
    if not root.is_dir():
        raise FileNotFoundError(f"{root} is not a folder")
    files = sorted(file.relative_to(root).as_posix() for file in _image_files(root))
    if not files:
        raise ValueError(f"{root} holds no images ({', '.join(IMG_EXTENSIONS)})")
    return ImageSet(root, np.array(files))


def _find_manifest(images: ImageSet, whole: bool, warn: bool) -> Path | None:
    """The root's own. One in a folder of a split, or just above, is pointed out."""

    def inside(folder: Path) -> Path | None:
        return next((f for f in folder.iterdir() if fold(f.name) == "manifest.csv"), None)

    root = images.root
    if (manifest := inside(root)) is None and warn:
        tops = {file.partition("/")[0] for file in images.files if "/" in file}
        near = [root / top for top in sorted(tops) if fold(top) in _PART_NAMES]
        if not whole or fold(root.resolve().name) in _PART_NAMES:
            near.append(root.resolve().parent)
        if missed := next(filter(None, map(inside, near)), None):
            message = f"{missed} is not used, nor are its groups; read {missed.parent} to use them"
            warnings.warn(message, stacklevel=3)
    return manifest


def _listed(given: Any) -> ImageSet:
    if not isinstance(given, Source | Iterable):
        raise TypeError(
            f"expected a folder, paths, PIL images or arrays, got {type(given).__name__}"
        )
    items: list[Any] = [given] if _is_one_image(given) else list(given)  # type: ignore[arg-type]
    if not items:
        raise ValueError("no images were given")
    if strays := [item for item in items if not isinstance(item, Source)]:
        raise TypeError(f"expected paths, PIL images or arrays, got a {type(strays[0]).__name__}")
    on_disk = [isinstance(item, str | os.PathLike) for item in items]
    if all(on_disk):
        paths = [Path(os.path.abspath(item)) for item in items]  # noqa: PTH100, keeps links
        if missing := [file for file in paths if not file.is_file()]:
            raise FileNotFoundError(f"{missing[0]} is not a file")
        root = Path(os.path.commonpath([file.parent for file in paths]))
        return ImageSet(root, np.array([file.relative_to(root).as_posix() for file in paths]))
    names, held = [], np.full(len(items), None)
    for row, item in enumerate(items):
        names.append(str(item) if on_disk[row] else getattr(item, "filename", "") or f"image {row}")
        held[row] = None if on_disk[row] else item
    return ImageSet(Path(), np.array([str(name) for name in names]), in_memory=held)


def _is_one_image(given: Any) -> bool:
    """Three axes are one image if they start with RGB or end in a few channels, else grey ones."""
    if not isinstance(given, np.ndarray | torch.Tensor):
        return isinstance(given, str | os.PathLike | Image.Image)
    shape = given.shape
    return len(shape) == 2 or (len(shape) == 3 and (shape[0] == 3 or shape[2] <= 4))


def _with_values(
    images: ImageSet, labels: Any, groups: Any, z: Any, covariates: tuple[str, ...]
) -> ImageSet:
    values: dict[str, Any] = {}
    for name, given in ("labels", labels), ("groups", groups), ("z", z):
        if given is not None:
            column = np.atleast_1d(to_numpy(given))
            if len(column) != len(images):
                raise ValueError(f"{name} has {len(column)} entries for {len(images)} images")
            values[name] = (
                column.reshape(len(column), -1).astype(float)
                if name == "z"
                else column.astype(str).reshape(len(column))
            )
    if z is not None:
        count = values["z"].shape[1]
        values["covariates"] = (
            covariates or images.covariates or tuple(f"z{i + 1}" for i in range(count))
        )
        if len(values["covariates"]) != count or not np.isfinite(values["z"]).all():
            raise ValueError(f"z must hold finite numbers, in a column for each of {covariates}")
    return replace(images, **values)


def _with_folder_names(images: ImageSet, whole: bool) -> ImageSet:
    """Add the split that the folders state and, if there are none yet, their names as labels."""
    folders = [Path(file).parent.parts for file in images.files]
    parts = [_PART_NAMES.get(fold(path[0])) if path else None for path in folders]
    if None not in parts:
        images, folders = replace(images, parts=np.array(parts)), [path[1:] for path in folders]
        _warn_of_shared_groups(images)
    elif {"train", "test"} <= set(parts) or {"train", "validation"} <= set(parts):
        stray = images.name(parts.index(None))
        raise ValueError(
            f"{images.root} is split into train and test folders, but {stray} is in none"
        )
    if images.labels is not None:
        return images
    if images.in_memory is not None:
        raise ValueError("images in memory have no class folders; give labels=")
    if not whole:  # which folder of a deep path is the class, only a folder's layout can tell
        if any(len(path) > 1 for path in folders):
            raise ValueError(f"the images lie in nested folders of {images.root}; give labels=")
        folders = [((images.root / file).parent.name,) for file in images.files]
    if () in folders:
        raise ValueError(
            f"{images.name(folders.index(()))} has no class: put each image in a folder named "
            "after its class, or give a manifest with a label column"
        )
    labels = [unicodedata.normalize("NFC", path[0]) for path in folders]
    return replace(images, labels=np.array(labels))


def _warn_of_shared_groups(images: ImageSet) -> None:
    if images.groups is not None and (held := images.stated()) is not None:
        shared = np.intersect1d(images.groups[held], images.groups[~held])
        if len(shared):
            warnings.warn(
                f"{len(shared)} groups, such as {shared[0]}, lie on both sides of the split in "
                f"{images.root}, so its test will flatter a model",
                stacklevel=4,
            )


def _image_files(folder: Path) -> Iterator[Path]:
    """Unlike ImageFolder, this leaves out what operating systems and notebooks drop in."""
    for entry in folder.iterdir():
        if entry.name.startswith(".") or entry.name in ("__MACOSX", "@eaDir"):
            continue
        if entry.is_dir():
            if not (entry / INDEX).exists():  # a saved model's figures are not data
                yield from _image_files(entry)
        elif has_file_allowed_extension(entry.name, IMG_EXTENSIONS):
            yield entry
