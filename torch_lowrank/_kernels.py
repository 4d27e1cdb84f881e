"""The arithmetic behind `FixedRank`.

It runs in float64 on matrix products, Cholesky factors and triangular solves alone. Autocast and
TF32 therefore cannot touch it, and nothing reads a value on the host. The matrices are so small
that the cost is the number of calls. So independent r × r problems are stacked into one batch, and
sums are fused into `a.baddbmm(b, c)`, which is a + b c. A name that ends in t is a transpose.
"""

import torch
from torch import Tensor, bmm, cat

Blocks = tuple[Tensor, Tensor, Tensor]

# Damping below this share of a matrix's norm is lost in the rounding of its float64 Gram matrix.
_LEAST_DAMPING = 1e-7
# The tangent of the widest angle by which one retraction turns a basis. It bounds the condition
# number that `_orthonormalize` meets.
_WIDEST_TURN = 1e4
# Keeps a step finite where a basis has lost rank, as when a user has zeroed the parameters.
_RIDGE = 1e-14


def as_rows(packed: Tensor) -> Tensor:
    """A transposed float64 copy, (..., r, m + r + q). Long rows multiply fastest."""
    return packed.mT.to(torch.float64, copy=True, memory_format=torch.contiguous_format)


class Frame:
    """The geometry at a batch of packed points. Methods take and return the form of `as_rows`."""

    def __init__(self, point: Tensor, m: int, q: int) -> None:
        *self.batch, _, rank = point.shape
        self.sizes = m, rank, q
        self.dtype = point.dtype
        self.identity = torch.eye(rank, dtype=torch.float64, device=point.device)
        self.blocks = self.split(as_rows(point))

    def split(self, rows: Tensor) -> Blocks:
        """Views of the three transposed blocks, with one batch axis."""
        first, core, last = _batched(rows).split_with_sizes(self.sizes, 2)
        return first, core, last

    def join(self, *blocks: Tensor) -> Tensor:
        rows = cat(blocks, 2)
        return rows if len(self.batch) == 1 else rows.view(*self.batch, *rows.shape[1:])

    def project(self, vector: Tensor) -> Tensor:
        (Ut, _, Vt), (Upt, Mt, Vpt) = self.blocks, self.split(vector)
        return self.join(Upt - Upt @ Ut.mT @ Ut, Mt, Vpt - Vpt @ Vt.mT @ Vt)

    def gradient(self, grad: Tensor) -> Tensor:
        (Ut, St, Vt), (gUt, gSt, gVt) = self.blocks, self.split(grad)
        U, S, V = Ut.mT, St.mT, Vt.mT
        rounding = torch.finfo(self.dtype).eps
        ridge, damping = max(rounding, _RIDGE), min(max(100 * rounding, _LEAST_DAMPING), 1e-2)
        # The first two are the identity on the manifold.
        metric_u, metric_v, inverse = self._invert(
            self.identity.baddbmm(Ut, U, beta=ridge),
            self.identity.baddbmm(Vt, V, beta=ridge),
            self._damped(St, S, _norm(St), damping),
        )
        inverse = bmm(S, inverse)
        if self.dtype == torch.float64:
            # One Newton step squares the relative error that the damping leaves.
            inverse = inverse.baddbmm(bmm(inverse, St), inverse, beta=2, alpha=-1)
        Upt = bmm(bmm(metric_v, inverse.mT), gUt)
        Vpt = bmm(bmm(metric_u, inverse), gVt)
        Upt.baddbmm_(bmm(bmm(Upt, U), metric_u), Ut, alpha=-1)
        Vpt.baddbmm_(bmm(bmm(Vpt, V), metric_v), Vt, alpha=-1)
        return self.join(Upt, bmm(bmm(metric_v, gSt), metric_u), Vpt)

    def retract(self, step: Tensor) -> Tensor:
        """With A = S + M, the target is Y = (U A + Up) Vᵀ + U Vpᵀ.

        U1 spans Y V, as does U + Up (AᵀA)⁻¹Aᵀ, and V1 spans Yᵀ U1, as does
        V + Vp A (AᵀA + UpᵀUp)⁻¹. These columns lie next to the old ones. The new core is U1ᵀ Y V1.
        """
        (Ut, St, Vt), (Upt, Mt, Vpt) = self.blocks, self.split(step)
        At = St + Mt
        A, Up = At.mT, Upt.mT
        scale = _norm(At).add_(_norm(_batched(step)), alpha=1 / (_WIDEST_TURN * _LEAST_DAMPING))
        gram = self._damped(At, A, scale, _LEAST_DAMPING)
        inverse_u, inverse_v = self._invert(gram, gram.baddbmm(Upt, Up))
        U1t, V1t = self._orthonormalize(
            Ut.baddbmm(bmm(A, inverse_u), Upt), Vt.baddbmm(bmm(inverse_v, At), Vpt)
        )
        overlap = bmm(U1t, Ut.mT)
        U1tY = bmm(bmm(U1t, Up).baddbmm_(overlap, A), Vt).baddbmm_(overlap, Vpt)
        return self.join(U1t, bmm(V1t, U1tY.mT), V1t)

    def transport(self, end: Tensor, tangent: Tensor) -> Tensor:
        (Ut, _, Vt), (U1t, _, V1t) = self.blocks, self.split(end)
        Upt, Mt, Vpt = self.split(tangent)
        # The tangent is the matrix leftᵀ right, of rank 2r.
        left, right = cat((Upt.baddbmm(Mt, Ut), Ut), 1), cat((Vt, Vpt), 1)
        along_u, along_v = bmm(U1t, left.mT), bmm(V1t, right.mT)
        M1t = bmm(along_v, along_u.mT)
        Up1t = bmm(along_v, left).baddbmm_(M1t, U1t, alpha=-1)
        Vp1t = bmm(along_u, right).baddbmm_(M1t.mT, V1t, alpha=-1)
        return self.join(Up1t, M1t, Vp1t)

    def _damped(self, At: Tensor, A: Tensor, scale: Tensor, damping: float) -> Tensor:
        """AᵀA + λ² I with λ = damping · scale, positive even where all is zero."""
        gram = self.identity.baddbmm(At, A, beta=1e-60)
        return gram.addcmul_(scale * scale, self.identity, value=damping**2)

    def _invert(self, *grams: Tensor) -> tuple[Tensor, ...]:
        root = _solve_root(cat(grams), self.identity)
        return bmm(root.mT, root).chunk(len(grams))

    def _orthonormalize(self, Ut: Tensor, Vt: Tensor) -> tuple[Tensor, Tensor]:
        """Orthonormal rows next to the given ones.

        Cholesky-QR alone twists a basis a little at each step, always the same way, and the twists
        add up until averaged weights are wrong. So a symmetric estimate of gram^(-1/2) goes first.
        It is exact if the basis turned in one plane, and right to first order otherwise.
        """
        identity = self.identity
        gram = cat((bmm(Ut, Ut.mT), bmm(Vt, Vt.mT)))
        excess = gram - identity
        secant_squared = _norm(excess).add_(1)
        estimate = identity.addcdiv(excess, secant_squared.sqrt().add_(secant_squared), value=-1)
        remainder = identity.baddbmm(bmm(estimate, gram), estimate, beta=_RIDGE)
        root_u, root_v = _solve_root(remainder, estimate).chunk(2)
        return bmm(root_u, Ut), bmm(root_v, Vt)


def _batched(rows: Tensor) -> Tensor:
    return rows if rows.ndim == 3 else rows.view(-1, *rows.shape[-2:])


def _norm(matrices: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrices, 2, (1, 2), True)


def _solve_root(gram: Tensor, rhs: Tensor) -> Tensor:
    """L⁻¹ rhs, where gram = L Lᵀ."""
    return torch.linalg.solve_triangular(torch.linalg.cholesky_ex(gram).L, rhs, upper=False)
