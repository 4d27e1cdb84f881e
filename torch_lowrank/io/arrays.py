"""Matrix samples from .npz, MATLAB .mat and memory-mapped .npy files."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import scipy.io

from torch_lowrank.io.tables import read_table

ARRAY_SUFFIXES = (".npz", ".mat", ".npy")
MAX_ARRAY_VALUES = 2**32  # for arrays read into memory; a .npy is mapped and has no limit
_DAMAGE = (ValueError, TypeError, IndexError, OSError, EOFError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class Samples:
    """X (n, m, q), with y (n,) or (n, K), z (n, p) and groups (n,) where there are any."""

    X: np.ndarray
    y: np.ndarray | None = None
    z: np.ndarray | None = None
    groups: np.ndarray | None = None
    z_names: tuple[str, ...] = ()


def read_samples(
    path: str | Path,
    *,
    table: str | Path | None = None,
    x: str = "X",
    y: str | None = "y",
    z: Sequence[str] | None = None,
    groups: str | None = None,
    sample_axis: int | None = None,
    matrix_shape: tuple[int, ...] | None = None,
    labels: bool = False,
) -> Samples:
    """Read X from an array file, and y, z and groups from that file or from columns of `table`.

    `z` and `groups` default to what is named "z" and "groups" (or "group"), if present; `z=()`
    and `y=None` read none. With `labels`, a column y is text even if it looks like numbers.

    The sample axis is the only one that agrees with the length of y,
    or that leaves `matrix_shape`; if there are several, `sample_axis` must say which.
    """
    file = _ArrayFile(Path(path))
    key = y or (z[0] if z else "z")
    source = file if table is None else read_table(table, key)
    if z is None:
        z = ["z"] if "z" in source else []
    if groups is None and y is not None:
        groups = next((name for name in ("groups", "group") if name in source), None)

    read_y = source.categories if labels else source.values
    responses = None if y is None else _drop_unit_axes(read_y(y))
    X = file.matrices(x)
    if X.shape == matrix_shape:
        X, sample_axis = X[None], 0
    X = np.moveaxis(X, _sample_axis(path, X.shape, responses, matrix_shape, sample_axis), 0)

    def per_sample(name: str, values: np.ndarray) -> np.ndarray:
        values = _drop_unit_axes(values)
        if len(X) == 1:
            values = values.reshape(1, -1)
        if len(values) != len(X) or values.ndim > 2:
            raise ValueError(
                f"{source.path}: {name!r} has shape {values.shape}, "
                f"but needs one row for each of the {len(X)} samples"
            )
        return values

    return Samples(
        X,
        None if y is None or responses is None else per_sample(y, responses),
        np.column_stack([per_sample(name, source.numbers(name)) for name in z]) if z else None,
        None if groups is None else per_sample(groups, source.categories(groups)),
        tuple(z),
    )


def _drop_unit_axes(values: np.ndarray) -> np.ndarray:
    """MATLAB has no vectors, only rows and columns."""
    return np.atleast_1d(values.squeeze())


def _sample_axis(
    path: str | Path,
    shape: tuple[int, ...],
    y: np.ndarray | None,
    matrix_shape: tuple[int, ...] | None,
    given: int | None,
) -> int:
    problem = f"{path}: X has shape {shape}"
    if len(shape) != 3:
        raise ValueError(f"{problem}, but needs three axes: samples, rows and columns")
    if given is not None and not -3 <= given < 3:
        raise ValueError(f"{problem}, so the sample axis cannot be {given}")
    axes = [0, 1, 2] if given is None else [given % 3]
    if y is not None:
        axes = [axis for axis in axes if shape[axis] == len(y)]
        if not axes:
            raise ValueError(f"{problem}, which does not match the responses' shape {y.shape}")
    if matrix_shape is not None:
        axes = [axis for axis in axes if shape[:axis] + shape[axis + 1 :] == matrix_shape]
        if not axes:
            raise ValueError(f"{problem}, but the model takes matrices of shape {matrix_shape}")
    if len(axes) > 1:
        choices = " or ".join(map(str, axes))
        raise ValueError(f"{problem}, so the sample axis may be {choices}; give sample_axis=N")
    return axes[0]


class _ArrayFile:
    """Named arrays, read one at a time through the same methods as the columns of a `Table`."""

    def __init__(self, path: Path) -> None:
        self.path, self.suffix = path, path.suffix.lower()
        path.stat()  # a missing file is the likelier mistake, so name that first
        if self.suffix not in ARRAY_SUFFIXES:
            raise ValueError(f"{path} is not an .npz, .mat or .npy file")
        with path.open("rb") as file, self._naming_errors():
            if self.suffix == ".npz":
                self.sizes = dict(_npz_sizes(zipfile.ZipFile(file)))
            elif self.suffix == ".mat":
                self.sizes = {name: math.prod(shape) for name, shape, _ in scipy.io.whosmat(file)}
            else:
                np.lib.format.read_magic(file)
                self.sizes = {}

    def __contains__(self, name: str) -> bool:
        return name.lower() in map(str.lower, self.sizes)

    def values(self, name: str) -> np.ndarray:
        if self.suffix == ".npy":
            raise ValueError(f"{self.path} holds only X; give a table with {name!r}")
        name = self._stored_name(name)
        if self.sizes[name] > MAX_ARRAY_VALUES:
            raise ValueError(
                f"{self.path}: {name!r} has {self.sizes[name]:,} values, over the limit of "
                f"{MAX_ARRAY_VALUES:,}; save it as .npy, which is read from disk as needed"
            )
        with self._naming_errors():
            if self.suffix == ".npz":
                with np.load(self.path, allow_pickle=False) as archive:
                    values = archive[name]
            else:
                values = scipy.io.loadmat(self.path, variable_names=[name])[name]
                if values.dtype == object:  # a cell array of labels
                    values = np.array([cell.item() for cell in values.ravel()])
        return np.char.strip(values.astype(str)) if values.dtype.kind in "SU" else values

    def categories(self, name: str) -> np.ndarray:
        return self.values(name)

    def numbers(self, name: str) -> np.ndarray:
        return self._real(name, self.values(name))

    def matrices(self, name: str) -> np.ndarray:
        if self.suffix != ".npy":
            return self.numbers(name)
        with self._naming_errors():
            mapped = np.load(self.path, mmap_mode="r", allow_pickle=False)
        return self._real(name, mapped)

    def _real(self, name: str, values: np.ndarray) -> np.ndarray:
        if values.dtype.kind not in "biuf":
            raise ValueError(f"{self.path}: {name!r} holds {values.dtype}, not real numbers")
        return values

    def _stored_name(self, name: str) -> str:
        alike = [stored for stored in self.sizes if stored.lower() == name.lower()]
        if name not in alike and len(alike) != 1:
            raise ValueError(f"{self.path} has no array {name!r}; it has {', '.join(self.sizes)}")
        return name if name in alike else alike[0]

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except NotImplementedError as error:
            raise ValueError(f"{self.path} is a MATLAB 7.3 file; save it with '-v7'") from error
        except (*_DAMAGE, scipy.io.matlab.MatReadError) as error:
            raise ValueError(f"{self.path} is damaged or is not plain arrays: {error}") from error


def _npz_sizes(archive: zipfile.ZipFile) -> Iterator[tuple[str, int]]:
    """The number of values in each array, from its header alone."""
    for member in archive.namelist():
        if member.endswith(".npy"):
            with archive.open(member) as file:
                if np.lib.format.read_magic(file) == (1, 0):
                    shape, _, _ = np.lib.format.read_array_header_1_0(file)
                else:
                    shape, _, _ = np.lib.format.read_array_header_2_0(file)
            yield member.removesuffix(".npy"), math.prod(shape)
