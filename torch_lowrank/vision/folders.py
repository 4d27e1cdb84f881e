"""Finding the images in a folder, and matching them with the rows of a manifest."""

import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath

import numpy as np
from torchvision.datasets.folder import IMG_EXTENSIONS, has_file_allowed_extension

from torch_lowrank.io.models import INDEX
from torch_lowrank.io.tables import Table, fold, read_table
from torch_lowrank.vision.images import ImageSet


def read_images(
    folder: str | Path,
    *,
    manifest: str | Path | None = None,
    path: str = "path",
    label: str | None = None,
    group: str | None = None,
    covariates: Sequence[str] = (),
    labelled: bool = True,
) -> ImageSet:
    """List the images under `folder`, sorted by path. Nothing is decoded yet.

    An image's class is the subfolder that holds it. The manifest, by default the folder's own
    manifest.csv, has a row for each image. `path`, `label`, `group` and `covariates` name its
    columns; columns called "label" and "group" are used without being named.

    With `labelled=False`, as for prediction, `folder` may also be one image, and the manifest is
    read only for covariates.
    """
    root = Path(folder)
    if root.is_file() and not labelled:
        root, files = root.parent, [root.name]
    elif root.is_dir():
        files = sorted(file.relative_to(root).as_posix() for file in _image_files(root))
    else:
        raise FileNotFoundError(f"{root} is not a folder")
    if not files:
        raise ValueError(f"{root} holds no images ({', '.join(IMG_EXTENSIONS)})")
    covariates = (covariates,) if isinstance(covariates, str) else tuple(covariates)
    manifest = manifest or next((f for f in root.iterdir() if fold(f.name) == "manifest.csv"), None)
    if manifest is None and (named := [name for name in (label, group, *covariates) if name]):
        raise ValueError(f"{root} has no manifest.csv; give a manifest with {', '.join(named)}")
    if manifest is None or not (labelled or covariates):
        return ImageSet(root, np.array(files), _folder_names(root, files) if labelled else None)

    table = read_table(manifest, path)
    listed = _match(table, path, root, files, must_exist=labelled)
    if unlisted := sorted(set(files) - set(listed)):
        problem = f"{table.path} has no row for {len(unlisted)} images, such as {unlisted[0]}"
        if not labelled:
            raise ValueError(problem)
        warnings.warn(f"{problem}; they are left out", stacklevel=2)
    files = sorted(listed)
    rows = [listed[file] for file in files]
    z = np.column_stack([table.numbers(name) for name in covariates])[rows] if covariates else None
    if not labelled:
        return ImageSet(root, np.array(files), z=z, covariates=covariates)
    label = label or ("label" if "label" in table else None)
    group = group or ("group" if "group" in table else None)
    labels = table.categories(label)[rows] if label else _folder_names(root, files)
    groups = table.categories(group)[rows] if group else None
    return ImageSet(root, np.array(files), labels, groups, z, covariates)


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


def _folder_names(root: Path, files: list[str]) -> np.ndarray:
    if loose := [file for file in files if "/" not in file]:
        raise ValueError(
            f"{root / loose[0]} has no class: put each image in a folder named after its class, "
            "or give a manifest with a label column"
        )
    return np.array([unicodedata.normalize("NFC", file.partition("/")[0]) for file in files])


def _match(
    table: Table, column: str, root: Path, files: list[str], must_exist: bool
) -> dict[str, int]:
    """The row of each listed file.

    A relative path must be the end of a file's path. An absolute one, perhaps from another
    computer, must end in the file's path within `root`.
    """
    by_path, by_ending = defaultdict(list), defaultdict(list)
    above = tuple(map(fold, root.resolve().parts))
    for file in files:
        parts = tuple(fold(file).split("/"))
        by_path[parts].append(file)
        parts = above + parts
        for start in range(len(parts)):
            by_ending[parts[start:]].append(file)

    exact = set(files)
    listed: dict[str, int] = {}
    for row, (line, cell) in enumerate(zip(table.rows, table.text(column), strict=True)):
        found = [cell]
        if cell not in exact:
            written = PureWindowsPath(fold(cell))  # takes either kind of slash
            parts = tuple(part for part in written.parts if part != "..")
            endings = (parts[start:] for start in range(len(parts) if written.anchor else 1))
            found = next(filter(None, map(by_path.get, endings)), by_ending[parts])
        if not found and not must_exist:
            continue
        if not found:
            raise table.error(line, f"there is no image {cell!r} in {root}")
        if len(found) > 1:
            raise table.error(line, f"{cell!r} may be {found[0]} or {found[1]}")
        if listed.setdefault(found[0], row) != row:
            raise table.error(line, f"{found[0]} is listed twice")
    return listed
