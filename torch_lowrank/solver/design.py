"""The one class that touches X."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property, partial, reduce
from importlib import import_module
from operator import iadd
from types import ModuleType

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_lowrank.solver import blas
from torch_lowrank.solver.arrays import Array, library_of, like, to_aligned_tensor, to_tensor
from torch_lowrank.solver.covariance import Covariance, looks_white, weighted_median
from torch_lowrank.solver.residual import Residual

Samples = NDArray | Tensor

_CACHED_BYTES = 2**23  # a block that is still in the CPU's cache when it is read again
_BLOCK_BYTES = {"cpu": 2**25, "cuda": 2**30}
_SPARE_BYTES = {"cpu": 48 * 2**20, "cuda": 2**31}
_FEW_COLUMNS = 4  # up to here a product is bound by memory, not by arithmetic
_MANY_COLUMNS = 40  # beyond it, BLAS is in its element
_WILD = 30.0  # times the size of the median sample
_LARGE_OFFSET = 30.0  # in standard deviations; beyond it, implicit centring loses too many digits


class Design:
    """X (n, m, q) as the linear map C ↦ η = ⟨X_i − mean, C⟩, read in blocks and never copied whole.

    Blocks are views where X already has the working type and device. Otherwise each is converted
    into one reused buffer, so a memory map of any type costs only that buffer.
    """

    def __init__(self, X: Samples, dtype: torch.dtype, device: torch.device) -> None:
        self.n_samples, self.shape = len(X), (X.shape[1], X.shape[2])
        self.n_entries = X.shape[1] * X.shape[2]
        self.dtype, self.device = dtype, device
        self.passes = 0
        # What a batch of fits may hold: a fixed amount, and a share of X that leaves room for more.
        self.spare_bytes = _SPARE_BYTES.get(device.type, _SPARE_BYTES["cpu"]) + X.nbytes // 16
        self._block_rows = self._rows_in(_BLOCK_BYTES.get(device.type, _BLOCK_BYTES["cpu"]))
        self._source = _as_tensor(X) if _is_viewable(X) else X
        self._weights = torch.ones(len(X), dtype=torch.float64)
        self._origin = torch.zeros(self.n_entries, dtype=torch.float64, device=device)
        self._shift: Tensor | None = None  # subtracted from each block as it is read
        self._mean: Tensor | None = None  # what is left of the mean: subtracted from the products
        self._buffer: Tensor | None = None
        self._whole: Tensor | None = None  # all of X as (n, m·q), where it can be read in place
        self._products: ModuleType = blas

    def prepare(self, weights: Tensor, *, centre: bool) -> None:
        """Get ready for many passes over samples of these weights (n,), centred or not."""
        self._weights = weights.cpu()
        if self.device.type == "cuda" and isinstance(self._source, Tensor):
            free, _ = torch.cuda.mem_get_info(self.device)
            if self._source.nbytes < 0.6 * free:
                self._source = self._source.to(self.device)
        if centre:
            self.remove_large_offset()
        if self.n_samples <= self._block_rows:  # it fits in the buffer: convert it only once
            self._source = self._read(slice(0, self.n_samples))
            self._shift = self._buffer = None
        if isinstance(self._source, Tensor) and self._is_ready(self._source):
            self._whole = self._source.view(self.n_samples, -1)
        rows_at_once = self._block_rows if self._whole is None else self.n_samples
        if self.device.type == "cpu" and rows_at_once >= 8:
            self._products = _fastest_on_cpu()
        if centre:
            shares = (weights / weights.sum()).to(self.device, self.dtype)
            self._mean = self.adjoint(shares).flatten()
            self._origin += self._mean

    def remove_large_offset(self) -> None:
        """Subtract one sample from X as it is read, if their common level drowns the variation."""
        rows, shares = self._subsample(8)
        rough = rows[
            shares.argmax()
        ]  # unlike a mean, a sample leaves exact zeros where X is constant
        if rough.abs().max() > _LARGE_OFFSET * (rows - rough).square().mean().sqrt():
            self._shift = rough
            self._origin += rough.flatten()

    def at_origin(self, coef: Tensor) -> Tensor:
        """⟨what was subtracted from X, C⟩, in float64: (..., m, q) -> (...)."""
        return coef.double().flatten(-2) @ self._origin

    def apply(self, coef: Tensor) -> Tensor:
        """η of each matrix: (..., m, q) -> (..., n)."""
        columns = coef.reshape(-1, self.n_entries)
        products = self._products_for(columns)
        eta = _joined([products.forward(block, columns) for _, block in self._blocks()])
        self._check_finite(eta)
        if self._mean is not None:
            eta -= (columns @ self._mean)[:, None]
        return eta.view(*coef.shape[:-2], -1)

    def adjoint(self, residual: Tensor) -> Tensor:
        """Σ r_i (X_i − mean): (..., n) -> (..., m, q)."""
        columns = residual.reshape(-1, self.n_samples)
        products = self._products_for(columns)
        parts = (products.adjoint(block, columns[:, rows]) for rows, block in self._blocks())
        total = reduce(iadd, parts)
        self._check_finite(total)
        return self._centred(total, columns).view(*residual.shape[:-1], *self.shape)

    def sweep(self, coef: Array, base: Array, residual: Residual) -> tuple[Array, Array, Array]:
        """`apply`, then `adjoint`, with each block read from memory once.

        For coef (B, K, m, q) and base (B, K, n), returns η = base + apply(coef), the residual r
        there, and adjoint(r), all as arrays like `coef`.
        """
        columns = coef.reshape(-1, self.n_entries)
        if self._mean is not None:
            base = base - (columns @ like(coef, self._mean)).reshape(*base.shape[:2], 1)
        products = self._products_for(columns)
        if products is not blas and type(residual.loss) in products.LINKS:
            sweep, blocks = products.sweep, self._blocks()
        else:
            sweep, columns = partial(_in_two_reads, products), to_aligned_tensor(columns)
            blocks = self._blocks(twice=columns.shape[0] <= _FEW_COLUMNS)
        etas, residuals, total = [], [], None
        for rows, block in blocks:
            local = residual if block is self._whole else residual.of(rows)
            eta, weights, part = sweep(block, columns, base[..., rows], local)
            total = part if total is None else iadd(total, part)
            etas.append(like(coef, eta))
            residuals.append(like(coef, weights))
        weights = _joined(residuals)
        return _joined(etas), weights, self._centred(like(coef, total), weights).reshape(coef.shape)

    @cached_property
    def covariance(self) -> Covariance:
        """The covariance that preconditions: a first look, and a closer one if X is correlated."""
        glance = self.centred_sample(min(max(2**16 // self.n_entries, 16), 64))
        if looks_white(glance):
            return Covariance.white(glance)
        few_passes = 3 * self.n_samples // sum(self.shape)  # the samples that cost that much
        covariance = Covariance.estimate(self.centred_sample(max(128, few_passes)), denoise=True)
        if covariance.may_be_spiked:
            return covariance.with_spikes(self.centred_sample(384))
        return covariance

    def centred_sample(self, n_rows: int) -> Tensor:
        """At most `n_rows` samples, centred and scaled by the roots of their shares of weight.

        Wild samples are left out: they would make every other one look like nothing.
        """
        rows, shares = self._subsample(n_rows)
        sizes = torch.maximum(rows.flatten(1).amax(1), -rows.flatten(1).amin(1))
        self._check_finite(sizes)
        typical = weighted_median(sizes, shares * (sizes > 0))
        if self.dtype == torch.float32 and typical > 0 and not 1e-16 < typical < 1e17:
            raise ValueError(
                f"X is of size {typical.item():.0e}: rescale it, or pass it as float64"
            )
        shares = shares * (sizes <= _WILD * typical)
        shares /= shares.sum()
        if self._mean is not None:
            rows -= torch.tensordot(shares, rows, 1)
        return rows.mul_(shares.sqrt()[:, None, None])

    def _subsample(self, n_rows: int) -> tuple[Tensor, Tensor]:
        """A copy of samples evenly spaced in cumulative weight, and their shares of it."""
        n_rows = min(n_rows, max(self._block_rows // 2, 4))
        if self.n_samples <= n_rows:
            index, counts = torch.arange(self.n_samples), self._weights
        else:
            cumulative = self._weights.cumsum(0)
            marks = (torch.arange(n_rows, dtype=torch.float64) + 0.5) * (cumulative[-1] / n_rows)
            index, counts = torch.searchsorted(cumulative, marks).unique(return_counts=True)
        source = self._source
        picked = (
            source[index.numpy()]
            if isinstance(source, np.ndarray)
            else source.index_select(0, index.to(source.device))
        )
        rows = _as_tensor(picked).to(self.device, self.dtype).contiguous()
        if self._shift is not None:
            rows -= self._shift
        return rows, (counts.double() / counts.sum()).to(rows)

    def _products_for(self, columns: Array) -> ModuleType:
        return self._products if columns.shape[0] <= _MANY_COLUMNS else blas

    def _blocks(self, *, twice: bool = False) -> Iterator[tuple[slice, Tensor]]:
        """One pass: the rows of each block, and its samples (rows, m·q), read once or `twice`."""
        self.passes += 1
        size = self._block_rows
        cached = min(self._rows_in(_CACHED_BYTES), size) if self.device.type == "cpu" else size
        if twice and self.n_samples > size and cached >= 8:
            size = cached
        elif self._whole is not None:
            size = max(8 * size, 128)  # in place, a block need only be short enough to interrupt
        else:
            size = min(size, max(cached, 128))
        if self._whole is not None and self.n_samples <= size:
            yield slice(None), self._whole
            return
        for start in range(0, self.n_samples, size):
            rows = slice(start, start + size)
            yield rows, self._read(rows).view(-1, self.n_entries)

    def _is_ready(self, block: Tensor) -> bool:
        """Whether the products can take these samples as they are."""
        return (
            (block.dtype, block.device) == (self.dtype, self.device)
            and self._shift is None
            and block[0].is_contiguous()
            and block.stride(0) >= self.n_entries
        )

    def _read(self, rows: slice) -> Tensor:
        block = _as_tensor(self._source[rows])
        if self._is_ready(block):
            return block
        if self._buffer is None:
            shape = (min(self._block_rows, self.n_samples), *self.shape)
            self._buffer = torch.empty(shape, dtype=self.dtype, device=self.device)
        staged = self._buffer[: len(block)].copy_(block.to(self.device))
        return staged if self._shift is None else staged.sub_(self._shift)

    def _rows_in(self, n_bytes: int) -> int:
        return max(n_bytes // (self.n_entries * self.dtype.itemsize), 2)

    def _centred(self, total: Array, residual: Array) -> Array:
        """Σ r_i X_i (C, m·q) -> Σ r_i (X_i − mean), in place."""
        if self._mean is not None:
            total -= residual.sum(-1).reshape(-1, 1) * like(total, self._mean)
        return total

    def _check_finite(self, result: Tensor) -> None:
        """NaN and infinity in X spread to whatever is computed from it, so X needs no scan."""
        if result.sum().isfinite():
            return
        for start in range(0, self.n_samples, self._block_rows):
            block = _as_tensor(self._source[start : start + self._block_rows])
            for sample, row, column in (~block.isfinite()).nonzero()[:1].tolist():
                raise ValueError(
                    f"X contains NaN or infinity: X[{start + sample}, {row}, {column}] is "
                    f"{block[sample, row, column].item()}"
                )


@cache
def _fastest_on_cpu() -> ModuleType:
    """Numba's loops on Linux. Elsewhere it may bring a second OpenMP, which can crash torch."""
    if sys.platform == "linux":
        with suppress(ImportError):  # as when NumPy is newer than Numba allows
            return import_module("torch_lowrank.solver.compiled")
    return blas


def _in_two_reads(
    products: ModuleType, block: Tensor, columns: Tensor, base: Array, residual: Residual
) -> tuple[Tensor, Tensor, Tensor]:
    """A block's part in `Design.sweep`, for any loss."""
    eta = products.forward(block, columns).view(base.shape).add_(to_tensor(base))
    weights = residual.at(eta)
    return eta, weights, products.adjoint(block, weights.flatten(0, 1))


def _joined(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else library_of(parts[0]).concat(parts, axis=-1)


def _is_viewable(X: Samples) -> bool:
    return isinstance(X, Tensor) or (
        X.dtype.isnative and all(stride >= 0 and stride % X.itemsize == 0 for stride in X.strides)
    )


def _as_tensor(X: Samples) -> Tensor:
    if isinstance(X, Tensor):
        return X
    if not _is_viewable(X):
        X = np.array(X, dtype=X.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # only read
        return torch.from_numpy(X)
