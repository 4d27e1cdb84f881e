"""The arithmetic behind `FixedRank`, on the transposed blocks (Uᵀ, Sᵀ, Vᵀ) of a batch of points.

It runs in float64 on matrix products, Cholesky factors and triangular solves alone. Autocast and
TF32 therefore cannot touch it, and nothing reads a value on the host. The matrices are so small
that the cost is the number of calls, hence the fused `baddbmm(a, b, c)`, which is a + b c.
A name that ends in t is a transpose.
"""

import torch
from torch import Tensor, bmm

Blocks = tuple[Tensor, Tensor, Tensor]

# Damping below this share of a matrix's norm is lost in the rounding of its float64 Gram matrix.
_LEAST_DAMPING = 1e-7
# The tangent of the widest angle by which one retraction turns a basis. It bounds the condition
# number that `_orthonormalize` meets.
_WIDEST_TURN = 1e4
# Keeps a step finite where a basis has lost rank, as when a user has zeroed the parameters.
_RIDGE = 1e-14


def project(point: Blocks, vector: Blocks) -> Blocks:
    (Ut, _, Vt), (Upt, Mt, Vpt) = point, vector
    return Upt - Upt @ Ut.mT @ Ut, Mt, Vpt - Vpt @ Vt.mT @ Vt


def gradient(point: Blocks, grad: Blocks, dtype: torch.dtype) -> Blocks:
    (Ut, St, Vt), (gUt, gSt, gVt) = point, grad
    rounding = torch.finfo(dtype).eps
    damping = min(max(100 * rounding, _LEAST_DAMPING), 1e-2)
    identity = _identity(St)
    grams = [identity.baddbmm(B, B.mT, beta=max(rounding, _RIDGE)) for B in (Ut, Vt)]
    grams.append(_damped_gram(St, _norm(St), damping, identity))
    root = _inverse_root(torch.cat(grams), identity)
    # The first two are the identity on the manifold.
    metric_u, metric_v, inverse = bmm(root.mT, root).chunk(3)
    inverse = bmm(St.mT, inverse)
    if dtype == torch.float64:
        # One Newton step squares the relative error that the damping leaves.
        inverse = inverse.baddbmm(bmm(inverse, St), inverse, beta=2, alpha=-1)
    Upt = bmm(bmm(metric_v, inverse.mT), gUt)
    Vpt = bmm(bmm(metric_u, inverse), gVt)
    Upt.baddbmm_(bmm(bmm(Upt, Ut.mT), metric_u), Ut, alpha=-1)
    Vpt.baddbmm_(bmm(bmm(Vpt, Vt.mT), metric_v), Vt, alpha=-1)
    return Upt, bmm(bmm(metric_v, gSt), metric_u), Vpt


def retract(point: Blocks, tangent: Blocks) -> Blocks:
    (Ut, St, Vt), (Upt, Mt, Vpt) = point, tangent
    At = St + Mt
    identity = _identity(At)
    scale = _norm(At).add_(_norm(Upt).add_(_norm(Vpt)), alpha=1 / (_WIDEST_TURN * _LEAST_DAMPING))
    root = _inverse_root(_damped_gram(At, scale, _LEAST_DAMPING, identity), identity)
    inverse = bmm(bmm(root, At).mT, root)
    # Y V = U A + Up has the span of U + Up A⁻¹, whose columns lie next to those of U.
    U1t, root = _orthonormalize(Ut.baddbmm(inverse, Upt), identity)
    # U1ᵀ Y = B Vᵀ + overlap Vpᵀ, where B⁻¹ = A⁻¹ rootᵀ, and the same holds for its rows.
    overlap = bmm(U1t, Ut.mT)
    Bt = bmm(Upt, U1t.mT).baddbmm_(At, overlap.mT)
    V1t, _ = _orthonormalize(Vt.baddbmm(bmm(bmm(root, inverse).mT, overlap), Vpt), identity)
    return U1t, bmm(V1t, bmm(Bt.mT, Vt).baddbmm_(overlap, Vpt).mT), V1t


def transport(start: Blocks, end: Blocks, tangent: Blocks) -> Blocks:
    (Ut, _, Vt), (U1t, _, V1t), (Upt, Mt, Vpt) = start, end, tangent
    # The tangent is the matrix Z = leftᵀ right, of rank 2r.
    left, right = torch.cat([Upt.baddbmm(Mt, Ut), Ut], dim=1), torch.cat([Vt, Vpt], dim=1)
    along_u, along_v = bmm(U1t, left.mT), bmm(V1t, right.mT)
    M1t = bmm(along_v, along_u.mT)
    Up1t = bmm(along_v, left).baddbmm_(M1t, U1t, alpha=-1)
    Vp1t = bmm(along_u, right).baddbmm_(M1t.mT, V1t, alpha=-1)
    return Up1t, M1t, Vp1t


def retract_and_transport(point: Blocks, step: Blocks, tangent: Blocks) -> tuple[Tensor, ...]:
    end = retract(point, step)
    return *end, *transport(point, end, tangent)


def _norm(matrices: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)


def _identity(rows: Tensor) -> Tensor:
    return torch.eye(rows.shape[1], dtype=rows.dtype, device=rows.device)


def _inverse_root(gram: Tensor, identity: Tensor) -> Tensor:
    """L⁻¹, where gram = L Lᵀ."""
    return torch.linalg.solve_triangular(torch.linalg.cholesky_ex(gram).L, identity, upper=False)


def _damped_gram(core: Tensor, scale: Tensor, damping: float, identity: Tensor) -> Tensor:
    """core coreᵀ + λ² I with λ = damping · scale, positive even for a core of zeros."""
    return bmm(core, core.mT).addcmul_(scale.square().clamp_(min=1e-50), identity, value=damping**2)


def _orthonormalize(rows: Tensor, identity: Tensor) -> tuple[Tensor, Tensor]:
    """Orthonormal rows next to the given ones, and the matrix that maps those to these.

    Cholesky-QR alone twists the basis a little at each step, always the same way, and the twists
    add up until averaged weights are wrong. So a symmetric estimate of gram^(-1/2) goes first. It
    is exact if the basis turned in one plane, and right to first order otherwise.
    """
    gram = bmm(rows, rows.mT)
    excess = gram - identity
    secant_squared = _norm(excess).add_(1)
    estimate = identity.addcdiv(excess, secant_squared.sqrt().add_(secant_squared), value=-1)
    remainder = identity.baddbmm(bmm(estimate, gram), estimate, beta=_RIDGE)
    root = bmm(_inverse_root(remainder, identity), estimate)
    return bmm(root, rows), root
