"""A Kronecker model of the samples' covariance: cov(X_ij, X_kl) ≈ variance · A_ik · B_jl."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from scipy.fft import idct, next_fast_len
from torch import Tensor

from torch_lowrank.solver.arrays import Array, like, to_tensor

_LONG_SIDE = 256  # beyond it, a full eigendecomposition costs more than it saves
_SPIKES = 40
UNEVENNESS = 30  # of what the spikes leave out; the metric does best near its larger eigenvalues
_ROUGHNESS_OF_REST = 1.0  # between the slow modes that are left and the fastest, at 4
_LEADING = 48  # eigenvectors kept for a long side


@dataclass(frozen=True)
class Spectrum:
    """The covariance A of one side, scaled to a mean eigenvalue of 1.

    A = Q diag(values) Qᵀ + (I − QQᵀ) diag(rest) (I − QQᵀ), with Q the `basis`. A short side has
    a complete basis and no rest, an uncorrelated side has no basis, and a long side has both.
    """

    size: int
    basis: Tensor | None = None
    values: Tensor | None = None
    rest: Tensor | None = None

    @property
    def is_white(self) -> bool:
        return self.basis is None and self.rest is None

    @cached_property
    def roughness(self) -> Tensor | None:
        """qᵀ Δ q of each vector q of the basis, where Δ is the Laplacian of the side."""
        return None if self.basis is None else self.basis.diff(dim=0).square().sum(0)

    def in_cosines(self, model: Tensor, is_shorter: bool) -> "Spectrum":
        """The nearest spectrum whose basis is the Laplacian's eigenvectors."""
        if self.size > _LONG_SIDE and not is_shorter:
            return LongCosines(self.size, rest=model.new_ones(self.size))
        cosines = model.new_tensor(idct(np.eye(self.size), norm="ortho", axis=0))
        values = self.gram(cosines.T).diagonal()
        return Spectrum(self.size, cosines, values.clamp(min=torch.finfo(model.dtype).eps))

    def function(self, of: Callable[..., Array], model: Array) -> Callable[[Array], Array]:
        """The map v ↦ v f(A) on rows (..., size), where f = of(eigenvalues, their roughness)."""
        if self.basis is None:
            rest = like(model, np.ones(1) if self.rest is None else self.rest)
            diagonal = of(rest, _ROUGHNESS_OF_REST)
            return lambda rows: rows * diagonal
        basis = like(model, self.basis)
        on_basis = of(like(model, self.values), like(model, self.roughness))
        on_rest = None if self.rest is None else of(like(model, self.rest), _ROUGHNESS_OF_REST)

        def apply(rows: Array) -> Array:
            inside = _times(rows, basis)
            if on_rest is None:
                return _times(inside * on_basis, basis.T)
            outside = (rows - _times(inside, basis.T)) * on_rest
            return outside + _times(inside * on_basis - _times(outside, basis), basis.T)

        return apply

    def gram(self, rows: Array) -> Array:
        """rows A rowsᵀ: (..., r, size) -> (..., r, r)."""
        return self.function(lambda values, _: values, rows)(rows) @ rows.mT

    def eigenvalues(self) -> Tensor:
        """(size,), descending, in float64 on the CPU."""
        known = torch.empty(0) if self.values is None else self.values.cpu()
        rest = torch.ones(self.size) if self.rest is None else self.rest.cpu()
        everything = torch.cat([known.double(), rest[: self.size - len(known)].double()])
        return everything.sort(descending=True).values


class LongCosines(Spectrum):
    """A long, uncorrelated side in the Laplacian's eigenbasis, reached by an FFT of its mirror."""

    def function(self, of: Callable[..., Array], model: Array) -> Callable[[Array], Array]:
        # A prime length would be ten times as slow. Padding only hangs a few free nodes on the end.
        length = next_fast_len(self.size, real=True)
        roughness = 2 - 2 * np.cos(np.linspace(0, np.pi, length + 1))
        gains = to_tensor(of(1.0, like(model, roughness)))

        def filtered(rows: Array) -> Array:
            padded = F.pad(to_tensor(rows), (0, length - self.size))
            spectrum = torch.fft.rfft(torch.cat([padded, padded.flip(-1)], -1))
            return like(rows, torch.fft.irfft(spectrum * gains)[..., : self.size])

        return filtered


def _times(rows: Array, matrix: Array) -> Array:
    """rows @ matrix as one product, where NumPy would make one for each leading index."""
    return (rows.reshape(-1, rows.shape[-1]) @ matrix).reshape(*rows.shape[:-1], -1)


@dataclass(frozen=True)
class Covariance:
    """The mean `variance` of an entry, and the spectra of the `rows` (A) and `columns` (B).

    Spectra and other data of few dimensions are far from a Kronecker product. They are modelled
    as Σ_j spike_j spike_jᵀ over their principal components, `spikes` (k, m, q), plus an
    uncorrelated `remainder`.
    """

    variance: float
    rows: Spectrum
    columns: Spectrum
    empty: Tensor  # a tensor of the working type
    spikes: Tensor | None = None
    remainder: "Covariance | None" = None

    @classmethod
    def estimate(cls, samples: Tensor, *, denoise: bool) -> "Covariance":
        """From `samples` (s, m, q), centred and scaled by the roots of their shares of the weight.

        With `denoise`, correlation that sampling alone would explain is left out.
        """
        (_, m, q), total = samples.shape, _total_square(samples)
        if not total > 0:
            return cls.white(samples)
        short, long = _lines(samples)
        first = _spectrum(short, total, denoise)
        # Correlation between the lines of one sample spreads the long side's eigenvalues too.
        second = _spectrum(long, total, denoise, across=first if m != q else None)
        rows, columns = (first, second) if m <= q else (second, first)
        return cls(total / (m * q), rows, columns, samples.new_empty(0))

    @classmethod
    def white(cls, samples: Tensor) -> "Covariance":
        """The model without any correlation."""
        (_, m, q), total = samples.shape, _total_square(samples)
        return cls(total / (m * q) or 1.0, Spectrum(m), Spectrum(q), samples.new_empty(0))

    @property
    def is_white(self) -> bool:
        return self.rows.is_white and self.columns.is_white

    @cached_property
    def quiet_variance(self) -> float:
        """The variance along a median direction, of those in which X varies at all."""
        medians = []
        for values in self.rows.eigenvalues(), self.columns.eigenvalues():
            medians.append(
                values[values > values[0] * 3 * torch.finfo(self.empty.dtype).eps].median()
            )
        return self.variance * float(medians[0] * medians[1])

    @cached_property
    def in_cosines(self) -> "Covariance":
        """For a Hessian that is mostly the grid's Laplacian, which these bases diagonalise."""
        m, q = self.rows.size, self.columns.size
        rows = self.rows.in_cosines(self.empty, m <= q)
        return replace(self, rows=rows, columns=self.columns.in_cosines(self.empty, q <= m))

    @cached_property
    def with_bases(self) -> "Covariance":
        """For one that is partly so: cosines only on a side that has no basis of its own."""
        rows = self.in_cosines.rows if self.rows.basis is None else self.rows
        columns = self.in_cosines.columns if self.columns.basis is None else self.columns
        return replace(self, rows=rows, columns=columns)

    @property
    def may_be_spiked(self) -> bool:
        """Whether a few directions among many hold most of the variance."""
        count = self._n_spikes
        if not count or self.is_white:
            return False
        leading = torch.outer(*(side.eigenvalues()[:count] for side in (self.rows, self.columns)))
        total = self.rows.size * self.columns.size
        return bool(leading.flatten().topk(count).values.sum() > 0.9 * total)

    @property
    def _n_spikes(self) -> int:
        return min(_SPIKES, self.rows.size * self.columns.size // 4)

    def with_spikes(self, samples: Tensor) -> "Covariance":
        """With the spikes of `samples`, if they leave little out."""
        flat = samples.flatten(1)
        probes = flat[:: max(-(-len(flat) // self._n_spikes), 2)] / flat.abs().max() ** 2
        leading = torch.linalg.qr((probes @ flat.T).T).Q
        spikes = leading.T @ flat
        left_out = flat.addmm(leading, spikes, alpha=-1).square_().sum().item() / flat.shape[1]
        if left_out > 0.01 * self.variance:
            return self
        floor = max(UNEVENNESS * left_out, 1e-6 * self.variance)
        remainder = Covariance(
            floor, Spectrum(self.rows.size), Spectrum(self.columns.size), self.empty
        )
        spikes = spikes.view(-1, *samples.shape[1:])
        if self.rows.size > self.columns.size:  # products are quickest along the long side
            spikes = spikes.mT.contiguous().mT
        return replace(self, spikes=spikes, remainder=remainder)


def looks_white(samples: Tensor) -> bool:
    """Whether `Covariance.estimate` would find no correlation. Quicker, where there is some."""
    total = _total_square(samples)
    if not total > 0:
        return True
    (short, long), (m, q) = _lines(samples), samples.shape[1:]
    across = Spectrum(min(m, q)) if m != q else None
    return _is_chance(_gram(short, total), len(short)) and (
        _spectrum(long, total, denoise=True, across=across).is_white
    )


def _total_square(samples: Tensor) -> float:
    return torch.linalg.vector_norm(samples, dim=-1).double().square().sum().item()


def _lines(samples: Tensor) -> tuple[Tensor, Tensor]:
    """Every line of every sample, as rows: those of the short side, and those of the long one."""
    rows, columns = samples.flatten(0, 1), samples.mT.flatten(0, 1)
    return (columns, rows) if samples.shape[1] <= samples.shape[2] else (rows, columns)


def _gram(lines: Tensor, total: float) -> Tensor:
    """linesᵀ lines, whose trace is `total`, scaled to a mean eigenvalue of 1."""
    return lines.T @ lines * (lines.shape[1] / total)


def _is_chance(gram: Tensor, count: int) -> bool:
    """By Marchenko and Pastur, `count` white lines give eigenvalues of variance size / count."""
    return gram.square().sum().item() / len(gram) - 1 < 1.5 * len(gram) / count + 0.02


def _spectrum(
    lines: Tensor, total: float, denoise: bool, across: Spectrum | None = None
) -> Spectrum:
    """The spectrum of the lines' `_gram`. The longer side gets the other's."""
    count, size = lines.shape
    floor = 2 * torch.finfo(lines.dtype).eps
    if size <= _LONG_SIDE or across is None:
        gram = _gram(lines, total)
        if denoise and _is_chance(gram, count):
            return Spectrum(size)
        values, basis = torch.linalg.eigh(gram)
        return Spectrum(size, basis, values.clamp(min=floor * values.max()))

    lines = lines / total**0.5
    generator = torch.Generator().manual_seed(0)
    probe = torch.randn(size, _LEADING, generator=generator, dtype=lines.dtype).to(lines.device)
    basis = torch.linalg.qr(((lines @ probe).T @ lines).T).Q
    scores = lines @ basis
    values, rotation = torch.linalg.eigh(scores.T @ scores * size)
    if denoise:
        edge = 1.3 * (1 + (size / count) ** 0.5) ** 2 * across.eigenvalues()[0].item()
        strong = values > edge * (size - values.sum()) / (size - _LEADING)
        strong &= values[-1] > edge
        values, rotation = values[strong], rotation[:, strong]
    basis = basis @ rotation
    rest = torch.addmm(lines, scores @ rotation, basis.T, alpha=-1).square_().sum(0) * size
    rest = (rest + 0.1 * rest.mean()).clamp(min=floor)
    if not len(values):
        return Spectrum(size) if rest.var() < 0.1 + 3 / count else Spectrum(size, rest=rest)
    return Spectrum(size, basis, values.clamp(min=floor * values.max()), rest)


def weighted_median(values: Tensor, weights: Tensor) -> Tensor:
    """(..., n) -> (..., 1)."""
    ordered, order = values.sort(-1)
    below = weights.double().expand_as(values).gather(-1, order).cumsum(-1)
    return ordered.gather(-1, (below < (0.5 - 1e-6) * below[..., -1:]).sum(-1, keepdim=True))
