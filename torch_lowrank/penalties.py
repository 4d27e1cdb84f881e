"""Penalties P(C) on matrices (..., m, q).

Call one on `layer.coef()` in a training loop, or hand it to an estimator. They add and scale:
`L1() + 2 * TotalVariation()` is a sparse fused lasso. To add a smooth one, subclass `Penalty` and
write `value`; to add a sparse one, subclass `Norm` and write `transform`.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_lowrank._autograd import gradient_of_sum

__all__ = ["L1", "Norm", "Nuclear", "Penalty", "Ridge", "Sum", "TotalVariation"]


class Penalty(ABC):
    """A penalty, taken to be differentiable unless it is a `Norm` or `Nuclear`."""

    curvature = 1.0
    """A typical eigenvalue of the Hessian. It sets the scale of steps, not the optimum."""

    on_differences = False
    """Whether the Hessian is shaped like the grid's Laplacian. This too only guides the steps."""

    @abstractmethod
    def value(self, coef: Tensor) -> Tensor:
        """P of each matrix: (..., m, q) -> (...)."""

    def gradient(self, coef: Tensor) -> Tensor:
        """∇P of each matrix: (..., m, q) -> (..., m, q)."""
        return gradient_of_sum(self.value, coef)

    def terms(self) -> "tuple[tuple[float, Penalty], ...]":
        """The (weight, penalty) pairs whose sum this is."""
        return ((1.0, self),)

    def __call__(self, coef: Tensor) -> Tensor:
        """P summed over all the matrices: a scalar to add to a loss."""
        return self.value(coef.to(torch.promote_types(coef.dtype, torch.float32))).sum()

    def __add__(self, other: "Penalty") -> "Sum":
        return Sum(self.terms() + other.terms())

    def __mul__(self, factor: float) -> "Sum":
        if not 0 < factor < math.inf:
            raise ValueError(f"the weight of a penalty must be positive and finite, got {factor}")
        return Sum(tuple((factor * weight, term) for weight, term in self.terms()))

    __rmul__ = __mul__


@dataclass(frozen=True)
class Sum(Penalty):
    """Σ weight · penalty, as made by `+` and `*`."""

    parts: tuple[tuple[float, Penalty], ...]

    def value(self, coef: Tensor) -> Tensor:
        return torch.stack([weight * term.value(coef) for weight, term in self.parts]).sum(0)

    def terms(self) -> tuple[tuple[float, Penalty], ...]:
        return self.parts


@dataclass(frozen=True)
class Ridge(Penalty):
    """½ ‖C‖²_F."""

    def value(self, coef: Tensor) -> Tensor:
        return 0.5 * coef.square().sum((-2, -1))

    def gradient(self, coef: Tensor) -> Tensor:
        return coef


@dataclass(frozen=True)
class Nuclear(Penalty):
    """The sum of the singular values."""

    def value(self, coef: Tensor) -> Tensor:
        return torch.linalg.svdvals(coef).sum(-1)


class Norm(Penalty):
    """‖D C‖ for a linear map D: the kind of penalty that sets entries of D C to zero.

    The norm is ℓ1 unless `norm` and `project` are overridden together. `curvature` is a typical
    eigenvalue of DᵀD.
    """

    @abstractmethod
    def transform(self, coef: Tensor) -> Tensor:
        """D C: (..., m, q) -> (..., E)."""

    def adjoint(self, dual: Tensor, coef: Tensor) -> Tensor:
        """Dᵀ u: (..., E) -> the shape of `coef`."""
        return gradient_of_sum(lambda coef, dual: self.transform(coef) * dual, coef, dual)

    def norm(self, transformed: Tensor) -> Tensor:
        """(..., E) -> (...)."""
        return transformed.abs().sum(-1)

    def project(self, dual: Tensor) -> Tensor:
        """The nearest point in the unit ball of the dual norm. It may overwrite `dual`."""
        return dual.clamp_(-1, 1)

    def value(self, coef: Tensor) -> Tensor:
        return self.norm(self.transform(coef))


@dataclass(frozen=True)
class L1(Norm):
    """Σ |C_ij|."""

    def transform(self, coef: Tensor) -> Tensor:
        return coef.flatten(-2)

    def adjoint(self, dual: Tensor, coef: Tensor) -> Tensor:
        return dual.reshape(coef.shape)


@dataclass(frozen=True)
class TotalVariation(Norm):
    """Σ |C_i+1,j − C_ij| + Σ |C_i,j+1 − C_ij|: the fused lasso on the grid."""

    curvature = 4.0
    on_differences = True

    def transform(self, coef: Tensor) -> Tensor:
        return torch.cat([coef.diff(dim=-2).flatten(-2), coef.diff(dim=-1).flatten(-2)], -1)

    def adjoint(self, dual: Tensor, coef: Tensor) -> Tensor:
        *batch, m, q = coef.shape
        down = dual[..., : (m - 1) * q].reshape(*batch, m - 1, q)
        across = dual[..., (m - 1) * q :].reshape(*batch, m, q - 1)
        result = torch.zeros_like(coef)
        result[..., 1:, :].add_(down)
        result[..., :-1, :].sub_(down)
        result[..., 1:].add_(across)
        result[..., :-1].sub_(across)
        return result


PENALTIES: dict[str, Penalty] = {
    "ridge": Ridge(),
    "l1": L1(),
    "tv": TotalVariation(),
    "nuclear": Nuclear(),
}
