"""Coordinates for C. A point is (B, K, D): the `size` coordinates of C, then the offset."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from operator import matmul
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torch_lowrank.solver.arrays import (
    Array,
    library_of,
    like,
    to_host,
)
from torch_lowrank.solver.covariance import Covariance, Spectrum

Inverse = Callable[[Array], list[Array]]


class Curvature(NamedTuple):
    """What a metric depends on, besides the point and the covariance of X."""

    loss: NDArray  # (B, K): the mean of ∂²ℓ/∂η²
    penalty: NDArray  # (B,): the penalties' Hessian is penalty · I + laplacian · Δ on the grid
    laplacian: NDArray | None  # (B,)
    nuclear: NDArray | None  # (B,): the strength of the nuclear norm
    reach: NDArray  # (B, K): the length that the next step is expected to have in C
    rank: NDArray  # (B,)


class Chart(ABC):
    """A map from coordinates to matrices of the given `shape`."""

    def __init__(self, shape: tuple[int, int], size: int) -> None:
        self.shape, self.size = shape, size

    def offset(self, point: Array) -> Array:
        return point[..., self.size :]

    @abstractmethod
    def coef(self, point: Array) -> Array:
        """C, (B, K, m, q)."""

    @abstractmethod
    def pull_back(self, point: Array, gradient: Array) -> list[Array]:
        """A gradient in C, (B, K, m, q), in these coordinates: pieces (B, K, ·) to be joined."""

    @abstractmethod
    def pull_back_each(self, point: Array, matrices: Array) -> Array:
        """`pull_back` of each of k matrices (k, m, q) that all fits share: (B, K, k, size)."""

    @abstractmethod
    def inverse_metric(self, point: Array, covariance: Covariance, curvature: Curvature) -> Inverse:
        """The inverse Hessian for a Kronecker covariance: stacks (B, K, s, ·) -> pieces."""


class Dense(Chart):
    """The entries of C themselves, for a rank that constrains nothing."""

    def __init__(self, shape: tuple[int, int]) -> None:
        super().__init__(shape, shape[0] * shape[1])

    def coef(self, point: Array) -> Array:
        return 1 * self._matrices(point)  # a contiguous copy

    def pull_back(self, point: Array, gradient: Array) -> list[Array]:
        return [_flat(gradient)]

    def pull_back_each(self, point: Array, matrices: Array) -> Array:
        flat = _flat(matrices)
        return library_of(point).broadcast_to(flat, (*point.shape[:2], *flat.shape))

    def inverse_metric(self, point: Array, covariance: Covariance, curvature: Curvature) -> Inverse:
        """The inverse of C ↦ loss · A C B + penalty · C + laplacian · Δ C."""
        flip = self.shape[0] > self.shape[1]
        short, long = covariance.rows, covariance.columns
        if flip:
            short, long = long, short
        scale = like(point, curvature.loss * covariance.variance)[..., None, None, None]
        shift = like(point, curvature.penalty).reshape(-1, 1, 1, 1, 1)
        basis, laplacian = None, 0
        if short.basis is not None:
            basis, scale = like(point, short.basis), scale * like(point, short.values)[:, None]
        if curvature.laplacian is not None:
            laplacian = like(point, curvature.laplacian).reshape(shift.shape)
            shift = shift + laplacian * like(point, short.roughness)[:, None]
        solve = long.function(
            lambda values, rough: 1 / (scale * values + shift + laplacian * rough), point
        )

        def inverse(stack: Array) -> list[Array]:
            matrix = self._matrices(stack).mT if flip else self._matrices(stack)
            matrix = solve(matrix) if basis is None else basis @ solve(basis.T @ matrix)
            return [_flat(matrix.mT if flip else matrix)]

        return inverse

    def _matrices(self, point: Array) -> Array:
        return point[..., : self.size].reshape(*point.shape[:-1], *self.shape)


class Factors(Chart):
    """C = Lᵀ R, with L (r, m) and R (r, q): the quotient form of the fixed-rank manifold.

    A fit of lower rank than r keeps its last rows at zero.
    """

    def __init__(self, shape: tuple[int, int], rank: int) -> None:
        super().__init__(shape, rank * sum(shape))
        self.rank = rank

    def factors(self, point: Array) -> tuple[Array, Array]:
        """L (..., r, m) and R (..., r, q), as views of a point (..., D)."""
        shape, middle = (*point.shape[:-1], self.rank, -1), self.rank * self.shape[0]
        return point[..., :middle].reshape(shape), point[..., middle : self.size].reshape(shape)

    def coef(self, point: Array) -> Array:
        left, right = self.factors(point)
        return left.mT @ right

    def pull_back(self, point: Array, gradient: Array) -> list[Array]:
        left, right = self.factors(point)
        return [_flat(right @ gradient.mT), _flat(left @ gradient)]

    def pull_back_each(self, point: Array, matrices: Array) -> Array:
        left, right = (part.reshape(-1, part.shape[-1]) for part in self.factors(point))
        pieces = right @ matrices.mT, left @ matrices
        shape = (len(matrices), point.shape[0] * point.shape[1], -1)
        joined = library_of(point).concat([piece.reshape(shape) for piece in pieces], axis=-1)
        return joined.swapaxes(0, 1).reshape(*point.shape[:2], -1, self.size)

    def inverse_metric(self, point: Array, covariance: Covariance, curvature: Curvature) -> Inverse:
        """The inverse of L ↦ loss · (R B Rᵀ) L A + penalty · (R Rᵀ) L, and likewise for R.

        A Laplacian adds (R Rᵀ) L Δ + (R Δ Rᵀ) L. The Gram matrices are damped by the length of
        the step to come, so that a component smaller than that step is not thrown about.
        """
        left, right = self.factors(point)
        spectra = covariance.rows, covariance.columns
        # Index 0 is the metric of L, made from R, and index 1 that of R.
        plain = _stacked(right @ right.mT, left @ left.mT)
        identity, eps = np.eye(self.rank), float(library_of(point).finfo(point.dtype).eps)
        damping = 0.1 * curvature.reach + 100 * eps * plain.max((0, 3, 4))
        damping = damping[..., None, None] * identity
        weighted = plain = plain + damping
        if not covariance.is_white:
            weighted = _stacked(spectra[1].gram(right), spectra[0].gram(left)) + damping
        data = (curvature.loss * covariance.variance)[..., None, None] * weighted
        total = data + curvature.penalty[:, None, None, None] * plain
        if curvature.nuclear is not None:
            total += curvature.nuclear[:, None, None, None] * identity
        if curvature.laplacian is not None:
            slopes = [factor[..., 1:] - factor[..., :-1] for factor in (right, left)]
            across = _stacked(*(slope @ slope.mT for slope in slopes))
            total += curvature.laplacian[:, None, None, None] * across
        values, turn = _eigh(total)
        root = turn / np.sqrt(np.maximum(values, 1e-15 * values[..., -1:]))[..., None, :]
        live = np.arange(self.rank)[:, None] < curvature.rank[:, None, None, None]

        if covariance.is_white:
            inverses = like(point, root * live @ root.mT)[..., None, :, :]
            solvers: list[Callable[[Array], Array]] = [
                partial(matmul, inverse) for inverse in inverses
            ]
        else:
            # In the basis that diagonalises both matrices, the rows of a factor decouple.
            shares, turn = _eigh(root.mT @ data @ root)
            bases, shares = root @ turn * live, np.minimum(np.maximum(shares, 0), 1)
            along = np.zeros_like(shares)
            if curvature.laplacian is not None:
                along = curvature.laplacian[:, None, None] * (plain @ bases * bases).sum(-2)
            weights = like(point, np.array([shares, 1 - shares, along]))[..., None, :, None]
            bases = like(point, bases)[..., None, :, :]
            solvers = [_decoupled(spectra[i], bases[i], *weights[:, i]) for i in (0, 1)]

        def inverse(stack: Array) -> list[Array]:
            left, right = self.factors(stack)
            return [_flat(solvers[0](left)), _flat(solvers[1](right))]

        return inverse


def _decoupled(
    spectrum: Spectrum, basis: Array, of_data: Array, constant: Array, of_roughness: Array
) -> Callable[[Array], Array]:
    solve = spectrum.function(
        lambda values, rough: 1 / (constant + of_roughness * rough + of_data * values), basis
    )
    return lambda rows: basis @ solve(basis.mT @ rows)


def _stacked(*grams: Array) -> NDArray:
    return np.array([to_host(gram) for gram in grams], np.float64)


def _eigh(matrices: NDArray) -> tuple[NDArray, NDArray]:
    """One fit that has overflowed must not stop the others."""
    return np.linalg.eigh(np.where(np.isfinite(matrices), matrices, 0))


def _flat(matrices: Array) -> Array:
    return matrices.reshape(*matrices.shape[:-2], -1)
