"""X, z and the weights as users hold them, checked and brought into one form."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.utils import check_array

from torch_lowrank.solver import Samples


def pack(X: Any, z: Any = None) -> NDArray:
    """X (n, m, q) and z (n, p) as one table (n, m·q + p), for pipelines and scorers.

    An estimator reads it back given `matrix_shape=(m, q)` and `n_covariates=p`.
    """
    matrices = to_numpy(_as_array(X))
    if matrices.ndim != 3:
        raise ValueError(f"X must have shape (n, m, q), got {matrices.shape}")
    table = matrices.reshape(len(matrices), -1)
    if z is None:
        return table
    covariates = _read_covariates(z, len(table))
    # float32 halves the table, but must not round z: a date in seconds needs float64.
    rounding = abs(covariates.astype(np.float32) - covariates).max(0)
    fits_float32 = (rounding <= 1e-6 * covariates.std(0)).all()
    dtype = np.result_type(table.dtype, np.float32 if fits_float32 else np.float64)
    return np.concatenate([table, covariates], axis=1, dtype=dtype, casting="same_kind")


def to_numpy(values: Any) -> Any:
    """A tensor as a NumPy array; anything else as it is."""
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    return values


def read_samples(
    X: Any, z: Any, matrix_shape: tuple[int, int] | None, n_covariates: int
) -> tuple[Samples, NDArray]:
    """X as a view (n, m, q), and z (n, p) in float64, which may have been packed into X."""
    matrices = _as_array(X)
    if matrices.ndim == 2:
        if n_covariates and z is not None:
            raise ValueError(f"z is given twice: also as the last {n_covariates} columns of X")
        shape = _resolve_shape(matrix_shape, matrices.shape[1], n_covariates)
        if n_covariates:
            matrices, z = matrices[:, :-n_covariates], matrices[:, -n_covariates:]
        matrices = matrices.reshape(len(matrices), *shape)
    if matrices.ndim != 3 or 0 in matrices.shape:
        raise ValueError(
            f"X must have shape (n, m, q), none of them 0, got {tuple(matrices.shape)}"
        )
    if matrix_shape is not None and any(
        side not in (-1, found)
        for side, found in zip(matrix_shape, matrices.shape[1:], strict=True)
    ):
        raise ValueError(f"matrix_shape is {matrix_shape}, but X has shape {tuple(matrices.shape)}")
    covariates = np.empty((len(matrices), 0)) if z is None else _read_covariates(z, len(matrices))
    if n_covariates and covariates.shape[1] != n_covariates:
        raise ValueError(f"n_covariates is {n_covariates}, but z has {covariates.shape[1]} columns")
    return matrices, covariates


def read_weights(sample_weight: Any, n_samples: int) -> NDArray:
    if sample_weight is None:
        return np.ones(n_samples)
    if np.isscalar(sample_weight):
        sample_weight = np.full(n_samples, sample_weight)
    weights = check_array(
        to_numpy(sample_weight), dtype=np.float64, ensure_2d=False, input_name="sample_weight"
    )
    if weights.shape != (n_samples,):
        raise ValueError(f"sample_weight must have shape ({n_samples},), got {weights.shape}")
    if weights.min() < 0:
        raise ValueError(f"sample_weight must not be negative, got {weights.min()}")
    if not weights.any():
        raise ValueError("sample_weight must hold at least one non-zero weight, got only zeros")
    return weights.copy()


def column_names(z: Any) -> list[str] | None:
    """The names of a data frame's columns."""
    columns = list(getattr(z, "columns", []))
    return columns if columns and all(isinstance(name, str) for name in columns) else None


def is_table(X: Any) -> bool:
    return len(getattr(X, "shape", ())) == 2


def check_length(name: str, values: Any, n_samples: int) -> None:
    if len(values) != n_samples:
        raise ValueError(f"X has {n_samples} samples, but {name} has {len(values)}")


def working_type(X: Samples) -> torch.dtype:
    """float64 for data that float32 would round."""
    is_float = X.is_floating_point() if isinstance(X, torch.Tensor) else X.dtype.kind == "f"
    return torch.float64 if X.itemsize > (4 if is_float else 2) else torch.float32


def _as_array(X: Any) -> Samples:
    if isinstance(X, list | tuple) and X:
        X = [to_numpy(sample) for sample in X]
        if len(shapes := {np.shape(sample) for sample in X}) > 1:
            raise ValueError(f"the samples of X must have one shape, got {sorted(shapes)[:3]}")
    if isinstance(X, torch.Tensor):
        if X.is_complex():
            raise ValueError(f"X must be real, got {X.dtype}")
        return X.detach()
    if np.ma.is_masked(X):
        raise ValueError("X has masked entries: fill them in first")
    if isinstance(X, np.ndarray) and X.ndim == 3 and X.dtype.kind in "biuf":
        return np.asarray(X)
    # NaN is found later, in the first pass over X.
    return check_array(X, allow_nd=True, ensure_all_finite=False, input_name="X")


def _read_covariates(z: Any, n_samples: int) -> NDArray:
    options = {"ensure_2d": False, "ensure_min_features": 0, "input_name": "z", "copy": True}
    covariates = check_array(to_numpy(z), dtype=np.float64, order="C", **options)
    check_length("z", covariates, n_samples)
    return covariates[:, None] if covariates.ndim == 1 else covariates


def _resolve_shape(shape: tuple[int, int] | None, width: int, n_covariates: int) -> tuple[int, int]:
    if shape is None:
        raise ValueError(
            f"X is a 2-D table of {width} columns: pass matrices of shape (n, m, q), or set "
            "matrix_shape=(m, q) to say how its rows fold"
        )
    entries = width - n_covariates
    m, q = (entries // max(shape) if side == -1 else side for side in shape)
    if m * q != entries or entries < 1:
        raise ValueError(
            f"X has {width} features, which matrix_shape={shape} and "
            f"n_covariates={n_covariates} do not add up to"
        )
    return m, q
