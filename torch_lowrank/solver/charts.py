"""Coordinates for C. A point is (B, K, D): the `size` coordinates of C, then the offset."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_lowrank.solver.covariance import Covariance, Spectrum

Inverse = Callable[[Tensor], list[Tensor]]


class Curvature(NamedTuple):
    """What a metric depends on, besides the point and the covariance of X."""

    loss: Tensor  # (B, K): the mean of ∂²ℓ/∂η²
    penalty: Tensor  # (B,): the penalties' Hessian is penalty · I + laplacian · Δ on the grid
    laplacian: Tensor | None  # (B,)
    nuclear: Tensor | None  # (B,): the strength of the nuclear norm
    reach: Tensor  # (B, K): the length that the next step is expected to have in C
    rank: Tensor  # (B,)


class Chart(ABC):
    """A map from coordinates to matrices of the given `shape`."""

    def __init__(self, shape: tuple[int, int], size: int) -> None:
        self.shape, self.size = shape, size

    def offset(self, point: Tensor) -> Tensor:
        return point[..., self.size :]

    @abstractmethod
    def coef(self, point: Tensor) -> Tensor:
        """C, (B, K, m, q)."""

    @abstractmethod
    def expand(self, path: list[Tensor]) -> list[Tensor]:
        """The coefficients of t, t², … in coef(path[0] + t · path[1] + t² · path[2] + …)."""

    @abstractmethod
    def pull_back(self, point: Tensor, gradient: Tensor) -> list[Tensor]:
        """A gradient in C, (B, K, m, q), in these coordinates: pieces (B, K, ·) to be joined."""

    @abstractmethod
    def pull_back_each(self, point: Tensor, matrices: Tensor) -> Tensor:
        """`pull_back` of each of k matrices (k, m, q) that all fits share: (B, K, k, size)."""

    @abstractmethod
    def inverse_metric(
        self, point: Tensor, covariance: Covariance, curvature: Curvature
    ) -> Inverse:
        """The inverse Hessian for a Kronecker covariance: stacks (B, K, s, ·) -> pieces."""


class Dense(Chart):
    """The entries of C themselves, for a rank that constrains nothing."""

    def __init__(self, shape: tuple[int, int]) -> None:
        super().__init__(shape, shape[0] * shape[1])

    def coef(self, point: Tensor) -> Tensor:
        return point[..., : self.size].unflatten(-1, self.shape).contiguous()

    def expand(self, path: list[Tensor]) -> list[Tensor]:
        return [self.coef(term) for term in path[1:]]

    def pull_back(self, point: Tensor, gradient: Tensor) -> list[Tensor]:
        return [gradient.flatten(2)]

    def pull_back_each(self, point: Tensor, matrices: Tensor) -> Tensor:
        return matrices.flatten(1).expand(*point.shape[:2], -1, -1)

    def inverse_metric(
        self, point: Tensor, covariance: Covariance, curvature: Curvature
    ) -> Inverse:
        """The inverse of C ↦ loss · A C B + penalty · C + laplacian · Δ C."""
        flip = self.shape[0] > self.shape[1]
        short, long = covariance.rows, covariance.columns
        if flip:
            short, long = long, short
        scale = (curvature.loss * covariance.variance).to(point.dtype)[..., None, None, None]
        if short.values is not None:
            scale = scale * short.values[:, None]
        shift = curvature.penalty.to(point.dtype).view(-1, 1, 1, 1, 1)
        laplacian = torch.zeros_like(shift)
        if curvature.laplacian is not None and short.roughness is not None:
            laplacian = curvature.laplacian.to(point.dtype).view_as(shift)
            shift = shift + laplacian * short.roughness[:, None]
        solve = long.function(
            lambda values, rough: 1 / (scale * values + shift + laplacian * rough), point
        )

        def inverse(stack: Tensor) -> list[Tensor]:
            matrix = stack[..., : self.size].unflatten(-1, self.shape)
            matrix = matrix.mT if flip else matrix
            if short.basis is None:
                matrix = solve(matrix)
            else:
                matrix = short.basis @ solve(short.basis.T @ matrix)
            return [(matrix.mT if flip else matrix).flatten(-2)]

        return inverse


class Factors(Chart):
    """C = Lᵀ R, with L (r, m) and R (r, q): the quotient form of the fixed-rank manifold.

    A fit of lower rank than r keeps its last rows at zero.
    """

    def __init__(self, shape: tuple[int, int], rank: int) -> None:
        super().__init__(shape, rank * sum(shape))
        self.rank = rank

    def factors(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """L (N, r, m) and R (N, r, q), as views of a contiguous point (..., D)."""
        m, q = self.shape
        width, start = point.shape[-1], point.storage_offset()
        count = point.numel() // width
        left = point.as_strided((count, self.rank, m), (width, m, 1), start)
        return left, point.as_strided((count, self.rank, q), (width, q, 1), start + self.rank * m)

    def coef(self, point: Tensor) -> Tensor:
        left, right = self.factors(point)
        return torch.bmm(left.mT, right).view(*point.shape[:2], *self.shape)

    def expand(self, path: list[Tensor]) -> list[Tensor]:
        pairs = [self.factors(term) for term in path]
        terms = path[0].new_zeros(2 * len(path) - 1, len(pairs[0][0]), *self.shape)
        for i, (left, _) in enumerate(pairs):
            for j, (_, right) in enumerate(pairs):
                terms[i + j].baddbmm_(left.mT, right)
        return list(terms[1:].unflatten(1, path[0].shape[:2]))

    def pull_back(self, point: Tensor, gradient: Tensor) -> list[Tensor]:
        left, right = self.factors(point)
        gradient, shape = gradient.flatten(0, 1), (*point.shape[:2], -1)
        return [torch.bmm(right, gradient.mT).view(shape), torch.bmm(left, gradient).view(shape)]

    def pull_back_each(self, point: Tensor, matrices: Tensor) -> Tensor:
        left, right = self.factors(point)
        shape = (len(matrices), *point.shape[:2], -1)
        left, right = (part.flatten(0, 1).expand(len(matrices), -1, -1) for part in (left, right))
        pieces = torch.bmm(right, matrices.mT), torch.bmm(left, matrices)
        return torch.cat([piece.view(shape).permute(1, 2, 0, 3) for piece in pieces], -1)

    def inverse_metric(
        self, point: Tensor, covariance: Covariance, curvature: Curvature
    ) -> Inverse:
        """The inverse of L ↦ loss · (R B Rᵀ) L A + penalty · (R Rᵀ) L, and likewise for R.

        A Laplacian adds (R Rᵀ) L Δ + (R Δ Rᵀ) L. The Gram matrices are damped by the length of
        the step to come, so that a component smaller than that step is not thrown about.
        """
        left, right = self.factors(point)
        spectra = covariance.rows, covariance.columns
        # Index 0 is the metric of L, made from R, and index 1 that of R.
        plain = torch.stack([torch.bmm(right, right.mT), torch.bmm(left, left.mT)])
        plain = plain.view(2, *point.shape[:2], self.rank, self.rank).double()
        identity = torch.eye(self.rank, dtype=torch.float64, device=point.device)
        rounding = 100 * torch.finfo(point.dtype).eps * plain.amax((0, 3, 4))
        damping = (0.1 * curvature.reach + rounding)[..., None, None] * identity
        weighted = plain = plain + damping
        if not covariance.is_white:
            weighted = (
                torch.stack([spectra[1].gram(right), spectra[0].gram(left)]).view_as(plain)
                + damping
            )
        data = (curvature.loss * covariance.variance)[..., None, None] * weighted
        total = torch.addcmul(data, curvature.penalty.view(-1, 1, 1, 1), plain)
        if curvature.nuclear is not None:
            total += curvature.nuclear.view(-1, 1, 1, 1) * identity
        if curvature.laplacian is not None:
            slopes = [factor.diff() for factor in (right, left)]
            across = torch.stack([torch.bmm(slope, slope.mT) for slope in slopes]).view_as(plain)
            total += curvature.laplacian.view(-1, 1, 1, 1) * across
        live = torch.arange(self.rank, device=point.device)[:, None] < curvature.rank.view(
            -1, 1, 1, 1
        )

        if covariance.is_white:
            inverses = (torch.linalg.inv_ex(total).inverse * live).to(point.dtype)[..., None, :, :]
            solvers = [inverses[0].matmul, inverses[1].matmul]
        else:
            # In the basis that diagonalises both matrices, the rows of a factor decouple.
            root = torch.linalg.solve_triangular(
                torch.linalg.cholesky_ex(total).L, identity, upper=False
            )
            shares, turn = torch.linalg.eigh((root @ data @ root.mT).nan_to_num_(0, 0, 0))
            bases, shares = root.mT @ turn * live, shares.clamp_(0, 1)
            along = torch.zeros_like(shares)
            if curvature.laplacian is not None:
                along = curvature.laplacian.view(-1, 1, 1) * (plain @ bases * bases).sum(-2)
            weights = torch.stack([shares, 1 - shares, along], 1).to(point.dtype)[
                ..., None, :, None
            ]
            bases = bases.to(point.dtype)[..., None, :, :]
            solvers = [_decoupled(*side) for side in zip(spectra, bases, weights, strict=True)]

        def inverse(stack: Tensor) -> list[Tensor]:
            shape = (*stack.shape[:3], self.rank, -1)
            pairs = zip(solvers, self.factors(stack), strict=True)
            return [solve(factor.view(shape)).flatten(-2) for solve, factor in pairs]

        return inverse


def _decoupled(spectrum: Spectrum, basis: Tensor, weights: Tensor) -> Callable[[Tensor], Tensor]:
    of_data, constant, of_roughness = weights
    solve = spectrum.function(
        lambda values, rough: 1 / torch.addcmul(constant + of_roughness * rough, of_data, values),
        basis,
    )
    return lambda rows: basis @ solve(basis.mT @ rows)
