"""The manifold of m × q matrices of rank r.

The geometry runs in float64, whatever the dtype of its arguments, on matrix products, Cholesky
factors and triangular solves alone. Autocast and TF32 therefore cannot touch it, and nothing
reads a value on the host.
"""

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, bmm

from torch_lowrank._geoopt import Manifold
from torch_lowrank._modes import is_tracing, without_autocast

Blocks = tuple[Tensor, Tensor, Tensor]

# Damping below this share of a matrix's norm is lost in the rounding of its float64 Gram matrix.
_LEAST_DAMPING = 1e-7
# The tangent of the widest angle by which one retraction turns a basis. It bounds the condition
# number that `_orthonormalize` meets.
_WIDEST_TURN = 1e4


class FixedRank(Manifold):
    """Matrices C = U S Vᵀ of shape (m, q) and rank r, with the Frobenius metric.

    A point packs [U; S; V] as (..., m + r + q, r). U and V have orthonormal columns. The core S is
    a full r × r matrix, so that the bases need not follow the singular vectors, which jump. S may
    be singular.

    A tangent vector packs [Up; M; Vp] in the same shape, with UᵀUp = 0 and VᵀVp = 0. It stands for
    U M Vᵀ + Up Vᵀ + U Vpᵀ, so the inner product is the plain sum over the packed entries.

    `projx`, `egrad2rgrad` and `retr` also hold where U and V are not orthonormal, as after a step
    of an ordinary optimizer or an average of weights.
    """

    name = "FixedRank"
    ndim = 2
    reversible = False

    def __init__(self, shape: Sequence[int], rank: int) -> None:
        super().__init__()
        if not (isinstance(shape, Sequence) and len(shape) == 2):
            raise ValueError(f"shape must be a pair (m, q), got {shape!r}")
        self.m, self.q = (check_count("each side of shape", side, 1) for side in shape)
        self.rank = check_count("rank", rank, 1)
        if self.rank > min(self.m, self.q):
            raise ValueError(
                f"rank must be at most {min(self.m, self.q)} for matrices of shape "
                f"{(self.m, self.q)}, got {rank}"
            )

    @property
    def dimension(self) -> int:
        """The number of free parameters of one matrix, r (m + q − r)."""
        return self.rank * (self.m + self.q - self.rank)

    def extra_repr(self) -> str:
        return f"shape={(self.m, self.q)}, rank={self.rank}"

    def pack_point(self, *blocks: Tensor) -> Tensor:
        """Stack U (..., m, r), S (..., r, r) and V (..., q, r), or the blocks of a tangent."""
        return torch.cat(blocks, dim=-2)

    def unpack_tensor(self, tensor: Tensor) -> Blocks:
        """Views of the three blocks of a point or a tangent."""
        if is_tracing():
            # ONNX cannot fold the constants behind a split, whose backward pass is the faster.
            end = self.m + self.rank
            return tensor[..., : self.m, :], tensor[..., self.m : end, :], tensor[..., end:, :]
        U, S, V = tensor.split_with_sizes((self.m, self.rank, self.q), dim=-2)
        return U, S, V

    def halves(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """U (..., m, r) and S Vᵀ (..., r, q), whose product is C. Differentiable."""
        U, S, V = self.unpack_tensor(x)
        with without_autocast(x):
            return U, (bmm if x.ndim == 3 else torch.matmul)(S, V.mT)

    def dense(self, x: Tensor) -> Tensor:
        """The matrices U S Vᵀ, (..., m, q). Differentiable."""
        with without_autocast(x):
            return torch.matmul(*self.halves(x))

    def svd(self, x: Tensor) -> Blocks:
        """U (..., m, r), descending Σ (..., r) and V (..., q, r). Differentiable."""
        U, S, V = self.unpack_tensor(x.double())
        (U, left), (V, right) = torch.linalg.qr(U), torch.linalg.qr(V)
        turn_u, values, turn_v = torch.linalg.svd(left @ S @ right.mT)
        return (U @ turn_u).to(x.dtype), values.to(x.dtype), (V @ turn_v.mT).to(x.dtype)

    @torch.no_grad()
    def from_svd(self, U: Tensor, values: Tensor, V: Tensor) -> Tensor:
        """The point nearest to U diag(values) Vᵀ, a thin SVD with any number of columns.

        Missing and null directions become random ones with a singular value of zero. Those of an
        SVD routine are coordinate axes, which never train if the data is blank there.
        """
        size = (*values.shape[:-1], self.m + self.rank + self.q, self.rank)
        generator = torch.Generator().manual_seed(0)
        spare = self.random(size, dtype=values.dtype, device=values.device, generator=generator)
        spare_u, _, spare_v = self.unpack_tensor(spare)
        padding = (0, self.rank - values.shape[-1])
        U, values, V = (torch.nn.functional.pad(block, padding) for block in (U, values, V))
        rounding = torch.finfo(torch.promote_types(values.dtype, torch.float32)).eps
        kept = (values > rounding * values[..., :1]).unsqueeze(-2)
        S = torch.diag_embed(values) * kept
        return self.projx(self.pack_point(U.where(kept, spare_u), S, V.where(kept, spare_v)))

    @torch.no_grad()
    def random(
        self,
        *size: Any,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Points with uniformly random bases and ‖C‖ = 1.

        `size` is the packed shape (..., m + r + q, r), and by default that of one point.
        """
        shape = size[0] if size and isinstance(size[0], Sequence) else size
        shape = tuple(shape) or (self.m + self.rank + self.q, self.rank)
        self._assert_check_shape(shape, "size")
        source = device if generator is None else generator.device
        x = torch.randn(shape, dtype=torch.float64, device=source, generator=generator)
        x = self.projx(x)
        # Distinct singular values, because singular vectors have no derivative at a tie.
        values = torch.linspace(1, 0.7, self.rank, dtype=x.dtype, device=x.device)
        self.unpack_tensor(x)[1].copy_(torch.diag(values / values.norm()))
        return x.to(device, dtype or torch.get_default_dtype())

    @torch.no_grad()
    def projx(self, x: Tensor) -> Tensor:
        """Make U and V orthonormal by QR. C stays the same, and so does an orthonormal basis."""
        U, S, V = self.unpack_tensor(x.double())
        U1, V1 = _positive_qr_basis(U), _positive_qr_basis(V)
        return self.pack_point(U1, (U1.mT @ U) @ S @ (V.mT @ V1), V1).to(x.dtype)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        """Remove from Up and Vp their parts along U and V."""
        return self._run(_project, x, u)[0]

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        """Turn autograd's gradient [g_U; g_S; g_V] into the tangent projection of ∂loss/∂C.

        M = g_S, Up = (I − UUᵀ) g_U S⁺ᵀ and Vp = (I − VVᵀ) g_V S⁺. The inverse is damped: a singular
        value at the level of rounding moves through M alone until it has grown.
        """
        return self._run(partial(_gradient, dtype=x.dtype), x, u)[0]

    def inner(
        self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False
    ) -> Tensor:
        u = u.to(torch.promote_types(u.dtype, torch.float32))
        return (u * (u if v is None else v)).sum((-2, -1), keepdim=keepdim)

    def component_inner(self, x: Tensor, u: Tensor, v: Tensor | None = None) -> Tensor:
        """The inner product per free parameter, which gives Adam its usual learning rates."""
        return self.inner(x, u, v, keepdim=True) / self.dimension

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        """The projector-splitting retraction, of second order.

        With Y = C + u, the new U spans Y V and the new matrix is U Uᵀ Y. It stays bounded however
        small the singular values are, and the new bases lie next to the old.
        """
        return self._run(_retract, x, u)[0]

    # The geodesics have no closed form.
    expmap = retr

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Project the matrix that `v` stands for at `x` onto the tangent space at `y`."""
        return self._run(_transport, x, y, v)[0]

    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        y, carried = self._run(_retract_and_transport, x, u, v)
        return y, carried

    def _run(self, kernel: Callable[..., Sequence[Tensor]], *packed: Tensor) -> list[Tensor]:
        """Apply a function of blocks to packed tensors, and pack each three blocks it returns."""
        like = packed[0]
        if any(tensor.shape != like.shape for tensor in packed):
            return self._run(kernel, *torch.broadcast_tensors(*packed))
        with torch.inference_mode():  # a tenth faster than no_grad on such small matrices
            blocks = kernel(*map(self._rows, packed))
        return [_packed(blocks[i : i + 3], like) for i in range(0, len(blocks), 3)]

    def _rows(self, packed: Tensor) -> Blocks:
        """The transposed blocks in float64, with one batch axis. Long rows multiply fastest."""
        if packed.ndim != 3:
            packed = packed.reshape(-1, *packed.shape[-2:])
        rows = packed.mT.to(torch.float64, memory_format=torch.contiguous_format)
        first, core, last = rows.split_with_sizes((self.m, self.rank, self.q), dim=2)
        return first, core, last

    def _check_shape(self, shape: Sequence[int], name: str) -> tuple[bool, str | None]:
        expected = (self.m + self.rank + self.q, self.rank)
        if tuple(shape[-2:]) == expected:
            return True, None
        return False, f"`{name}` on the {self} must end in shape {expected}, got {tuple(shape)}"

    def _check_point_on_manifold(
        self, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5
    ) -> tuple[bool, str | None]:
        if not x.isfinite().all():
            return False, "the point holds NaN or infinity"
        Ut, _, Vt = self._rows(x)
        for name, rows in ("U", Ut), ("V", Vt):
            if not torch.allclose(rows @ rows.mT, _identity(rows), atol=atol, rtol=rtol):
                return False, f"{name}ᵀ{name} is not the identity with atol={atol}, rtol={rtol}"
        return True, None

    def _check_vector_on_tangent(
        self, x: Tensor, u: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5
    ) -> tuple[bool, str | None]:
        if (self.norm(x, u - self.proju(x, u)) <= atol + rtol * self.norm(x, u)).all():
            return True, None
        return False, f"UᵀUp or VᵀVp is not zero with atol={atol}, rtol={rtol}"


def check_count(name: str, value: Any, least: int) -> int:
    """Return `value` as an int, or raise if it is not a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")
    return int(value)


def _project(point: Blocks, vector: Blocks) -> Blocks:
    (Ut, _, Vt), (Upt, Mt, Vpt) = point, vector
    return Upt - Upt @ Ut.mT @ Ut, Mt, Vpt - Vpt @ Vt.mT @ Vt


def _gradient(point: Blocks, grad: Blocks, dtype: torch.dtype) -> Blocks:
    (Ut, St, Vt), (gUt, gSt, gVt) = point, grad
    damping = min(max(100 * torch.finfo(dtype).eps, _LEAST_DAMPING), 1e-2)
    identity = _identity(St)
    grams = [bmm(Ut, Ut.mT), bmm(Vt, Vt.mT), _damped_gram(St, _norm(St), damping, identity)]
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


def _retract(point: Blocks, tangent: Blocks) -> Blocks:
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


def _transport(start: Blocks, end: Blocks, tangent: Blocks) -> Blocks:
    (Ut, _, Vt), (U1t, _, V1t), (Upt, Mt, Vpt) = start, end, tangent
    # The tangent is the matrix Z = leftᵀ right, of rank 2r.
    left, right = torch.cat([Upt.baddbmm(Mt, Ut), Ut], dim=1), torch.cat([Vt, Vpt], dim=1)
    along_u, along_v = bmm(U1t, left.mT), bmm(V1t, right.mT)
    M1t = bmm(along_v, along_u.mT)
    Up1t = bmm(along_v, left).baddbmm_(M1t, U1t, alpha=-1)
    Vp1t = bmm(along_u, right).baddbmm_(M1t.mT, V1t, alpha=-1)
    return Up1t, M1t, Vp1t


def _retract_and_transport(point: Blocks, step: Blocks, tangent: Blocks) -> tuple[Tensor, ...]:
    end = _retract(point, step)
    return *end, *_transport(point, end, tangent)


def _packed(rows: Sequence[Tensor], like: Tensor) -> Tensor:
    """The inverse of `FixedRank._rows`."""
    packed = torch.cat(rows, dim=2).mT.to(like.dtype, memory_format=torch.contiguous_format)
    return packed if like.ndim == 3 else packed.reshape(like.shape)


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
    root = bmm(_inverse_root(bmm(bmm(estimate, gram), estimate), identity), estimate)
    return bmm(root, rows), root


def _positive_qr_basis(columns: Tensor) -> Tensor:
    Q, R = torch.linalg.qr(columns)
    return Q.where(R.diagonal(dim1=-2, dim2=-1).unsqueeze(-2) >= 0, -Q)
