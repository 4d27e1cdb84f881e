"""The manifold of m × q matrices of rank r."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, bmm

from torch_lowrank._geoopt import Manifold
from torch_lowrank._kernels import Blocks, Frame, as_rows
from torch_lowrank._modes import is_tracing, without_autocast


class FixedRank(Manifold):
    """Matrices C = U S Vᵀ of shape (m, q) and rank r, with the Frobenius metric.

    A point packs [U; S; V] as (..., m + r + q, r). U and V have orthonormal columns. The core S is
    a full r × r matrix, so that the bases need not follow the singular vectors, which jump. S may
    be singular.

    A tangent vector packs [Up; M; Vp] in the same shape, with UᵀUp = 0 and VᵀVp = 0. It stands for
    U M Vᵀ + Up Vᵀ + U Vpᵀ, so the inner product is the plain sum over the packed entries.

    `projx`, `egrad2rgrad` and `retr` also hold where U and V are not orthonormal, as after a step
    of an ordinary optimizer or an average of weights. They compute in float64, without autograd.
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
        return self._run(Frame.project, x, u)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        """Turn autograd's gradient [g_U; g_S; g_V] into the tangent projection of ∂loss/∂C.

        M = g_S, Up = (I − UUᵀ) g_U S⁺ᵀ and Vp = (I − VVᵀ) g_V S⁺. The inverse is damped: a singular
        value at the level of rounding moves through M alone until it has grown.
        """
        return self._run(Frame.gradient, x, u)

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
        return self._run(Frame.retract, x, u)

    # The geodesics have no closed form.
    expmap = retr

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Project the matrix that `v` stands for at `x` onto the tangent space at `y`."""
        return self._run(Frame.transport, x, y, v)

    def _run(self, kernel: Callable[..., Tensor], x: Tensor, *others: Tensor) -> Tensor:
        """Apply a method of the `Frame` at `x` to packed tensors."""
        if any(tensor.shape != x.shape for tensor in others):
            return self._run(kernel, *torch.broadcast_tensors(x, *others))
        with torch.inference_mode():  # a tenth faster than no_grad on such small matrices
            packed = kernel(Frame(x, self.m, self.q), *map(as_rows, others)).mT
        return packed.to(x.dtype, copy=True, memory_format=torch.contiguous_format)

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
        U, _, V = self.unpack_tensor(x.double())
        identity = torch.eye(self.rank, dtype=U.dtype, device=U.device)
        for name, basis in ("U", U), ("V", V):
            if not torch.allclose(basis.mT @ basis, identity, atol=atol, rtol=rtol):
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


def _positive_qr_basis(columns: Tensor) -> Tensor:
    Q, R = torch.linalg.qr(columns)
    return Q.where(R.diagonal(dim1=-2, dim2=-1).unsqueeze(-2) >= 0, -Q)
