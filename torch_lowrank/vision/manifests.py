"""Matching images with the rows of a manifest."""

import warnings
from collections import defaultdict
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Literal

import numpy as np

from torch_lowrank.io.tables import Table, fold, read_table
from torch_lowrank.vision.images import ImageSet

# From the widest unit to the narrowest: a patient's slides must stay together too.
_UNITS = "group", "patient", "subject", "donor", "specimen", "slide"
_GROUP_COLUMNS = [unit + ending for unit in _UNITS for ending in ("", "s", " id", "id")]


def with_manifest(
    images: ImageSet,
    manifest: str | Path,
    path: str,
    label: str | None,
    group: str | Literal[False] | None,
    covariates: tuple[str, ...],
    labelled: bool,
    whole: bool,
) -> ImageSet:
    """`images` with their columns. Only of a `whole`, labelled folder may rows leave some out."""
    table, complete = read_table(manifest, path), labelled and whole
    listed = _match(table, path, images.root, np.unique(images.files).tolist(), complete)
    if unlisted := sorted(set(images.files) - set(listed)):
        problem = f"{table.path} has no row for {len(unlisted)} images, such as {unlisted[0]}"
        if not complete:
            raise ValueError(problem)
        warnings.warn(f"{problem}; they are left out", stacklevel=3)
        images = images.subset(np.isin(images.files, list(listed)))
    rows = [listed[file] for file in images.files]
    if covariates:
        z = np.column_stack([table.numbers(name) for name in covariates])[rows]
        images = replace(images, z=z, covariates=covariates)
    if not labelled:
        return images
    label = label or ("label" if "label" in table else None)
    if group is None:
        taken = {fold(name) for name in (label or "", *covariates)}
        group = next((name for name in _GROUP_COLUMNS if name in table and name not in taken), None)
    return replace(
        images,
        labels=table.categories(label)[rows] if label else None,
        groups=table.categories(group)[rows] if group else None,
    )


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
