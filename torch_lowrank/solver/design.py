"""X as a linear map: its products, its centre and its covariance."""

import sys
import warnings
from collections.abc import Iterator
from functools import cache, cached_property, partial, reduce
from importlib import import_module
from operator import iadd
from pickle import UnpicklingError
from types import ModuleType

import torch
from torch import Tensor

from torch_lowrank.solver import blas
from torch_lowrank.solver.arrays import Array, library_of, like, to_aligned_tensor, to_tensor
from torch_lowrank.solver.covariance import Covariance, looks_white, weighted_median
from torch_lowrank.solver.reader import FEWEST_ROWS, Reader, Samples
from torch_lowrank.solver.residual import Residual

_SPARE_BYTES = {"cpu": 48 * 2**20, "cuda": 2**31}
_FEW_COLUMNS = 4  # up to here a product is bound by memory, not by arithmetic
_MANY_COLUMNS = 40  # beyond it, BLAS is in its element
_WILD = 30.0  # times the size of the median sample
_LARGE_OFFSET = 30.0  # in standard deviations; beyond it, implicit centring loses too many digits


class Design:
    """The map C ↦ η = ⟨X_i − mean, C⟩. X (n, m, q) is read in blocks and never copied whole."""

    def __init__(self, X: Samples, dtype: torch.dtype, device: torch.device) -> None:
        self.n_samples, self.shape = len(X), (X.shape[1], X.shape[2])
        self.n_entries = X.shape[1] * X.shape[2]
        self.dtype, self.device = dtype, device
        self.passes = 0
        # What a batch of fits may hold: a fixed amount, and a share of X that leaves room for more.
        self.spare_bytes = _SPARE_BYTES.get(device.type, _SPARE_BYTES["cpu"]) + X.nbytes // 16
        self._reader = Reader(X, dtype, device)
        self._weights = torch.ones(len(X), dtype=torch.float64)
        self._origin = torch.zeros(self.n_entries, dtype=torch.float64, device=device)
        self._mean: Tensor | None = None  # what is left of the mean: subtracted from the products
        self._is_centred = False
        self._products: ModuleType = blas

    def prepare(self, weights: Tensor, *, centre: bool) -> None:
        """Get ready for many passes over samples of these weights (n,), centred or not."""
        self._weights = weights.cpu()
        self._reader.move_to_device()
        if centre:
            self.remove_large_offset()
        elif not self.covariance.is_white:
            # The level goes back in through the products, where all samples round it alike.
            self.remove_large_offset()
            if self._reader.shift is not None:
                self._mean, self._origin = -self._reader.shift.flatten(), 0 * self._origin
        self._reader.freeze()
        if self.device.type == "cpu" and self._reader.most_rows >= FEWEST_ROWS:
            self._products = _fastest_on_cpu(self.dtype, torch.get_num_threads() > 1)
        if centre:
            self._is_centred = True
            shares = (weights / weights.sum()).to(self.device, self.dtype)
            self._mean = self.adjoint(shares).flatten()
            self._origin += self._mean

    def remove_large_offset(self) -> None:
        """Subtract one sample from X as it is read, if their common level drowns the variation."""
        rows, shares = self._subsample(8)
        # Unlike a mean, a sample leaves exact zeros where X is constant.
        rough = rows[shares.argmax()]
        if rough.abs().max() > _LARGE_OFFSET * (rows - rough).square().mean().sqrt():
            self._reader.shift = rough
            self._origin += rough.flatten()

    def at_origin(self, coef: Tensor) -> Tensor:
        """⟨what was subtracted from X, C⟩, in float64: (..., m, q) -> (...)."""
        return coef.double().flatten(-2) @ self._origin

    def apply(self, coef: Tensor) -> Tensor:
        """η of each matrix: (..., m, q) -> (..., n)."""
        columns = coef.reshape(-1, self.n_entries)
        products = self._products_for(columns)
        eta = _joined([products.forward(block, columns) for _, block in self._one_pass()])
        self._reader.check_finite(eta)
        if self._mean is not None:
            eta -= (columns @ self._mean)[:, None]
        return eta.view(*coef.shape[:-2], -1)

    def adjoint(self, residual: Tensor) -> Tensor:
        """Σ r_i (X_i − mean): (..., n) -> (..., m, q)."""
        columns = residual.reshape(-1, self.n_samples)
        products = self._products_for(columns)
        parts = (products.adjoint(block, columns[:, rows]) for rows, block in self._one_pass())
        total = reduce(iadd, parts)
        self._reader.check_finite(total)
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
            sweep, blocks = products.sweep, self._one_pass()
        else:
            sweep, columns = partial(_in_two_reads, products), to_aligned_tensor(columns)
            blocks = self._one_pass(twice=columns.shape[0] <= _FEW_COLUMNS)
        etas, residuals, total = [], [], None
        for rows, block in blocks:
            eta, weights, part = sweep(block, columns, base[..., rows], residual.of(rows))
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
        self._reader.check_finite(sizes)
        typical = weighted_median(sizes, shares * (sizes > 0))
        if self.dtype == torch.float32 and typical > 0 and not 1e-16 < typical < 1e17:
            raise ValueError(
                f"X is of size {typical.item():.0e}: rescale it, or pass it as float64"
            )
        shares = shares * (sizes <= _WILD * typical)
        shares /= shares.sum()
        if self._is_centred:
            rows -= torch.tensordot(shares, rows, 1)
        elif self._mean is not None:
            rows -= self._mean.view(self.shape)
        return rows.mul_(shares.sqrt()[:, None, None])

    def _subsample(self, n_rows: int) -> tuple[Tensor, Tensor]:
        """A copy of samples evenly spaced in cumulative weight, and their shares of it."""
        n_rows = min(n_rows, max(self._reader.buffer_rows // 2, 4))
        if self.n_samples <= n_rows:
            index, counts = torch.arange(self.n_samples), self._weights
        elif self._weights.count_nonzero().item() <= n_rows:  # as if the others had been dropped
            index = self._weights.nonzero()[:, 0]
            counts = self._weights[index]
        else:
            cumulative = self._weights.cumsum(0)
            marks = (torch.arange(n_rows, dtype=torch.float64) + 0.5) * (cumulative[-1] / n_rows)
            index, counts = torch.searchsorted(cumulative, marks).unique(return_counts=True)
        rows = self._reader.pick(index)
        return rows, (counts.double() / counts.sum()).to(rows)

    def _products_for(self, columns: Array) -> ModuleType:
        return self._products if columns.shape[0] <= _MANY_COLUMNS else blas

    def _one_pass(self, *, twice: bool = False) -> Iterator[tuple[slice, Tensor]]:
        self.passes += 1
        return self._reader.blocks(twice=twice)

    def _centred(self, total: Array, residual: Array) -> Array:
        """Σ r_i X_i (C, m·q) -> Σ r_i (X_i − mean), in place."""
        if self._mean is not None:
            total -= residual.sum(-1).reshape(-1, 1) * like(total, self._mean)
        return total


@cache
def _fastest_on_cpu(dtype: torch.dtype, threaded: bool) -> ModuleType:
    """Numba's loops on Linux. Elsewhere it may bring a second OpenMP, which can crash torch."""
    try:
        if sys.platform != "linux" or import_module("numba").config.DISABLE_JIT:
            return blas
        compiled = import_module("torch_lowrank.solver.compiled")
        compiled.load(dtype, threaded=threaded)
    except ImportError:  # as when NumPy is newer than Numba allows
        return blas
    except (OSError, EOFError, UnpicklingError) as error:
        remedy = "set NUMBA_CACHE_DIR to an empty folder"
        warnings.warn(f"fits are slower, as Numba's cache failed ({error}): {remedy}", stacklevel=1)
        return blas
    return compiled


def _in_two_reads(
    products: ModuleType, block: Tensor, columns: Tensor, base: Array, residual: Residual
) -> tuple[Tensor, Tensor, Tensor]:
    """A block's part in `Design.sweep`, for any loss."""
    eta = products.forward(block, columns).view(base.shape).add_(to_tensor(base))
    weights = residual.at(eta)
    return eta, weights, products.adjoint(block, weights.flatten(0, 1))


def _joined(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else library_of(parts[0]).concat(parts, axis=-1)
