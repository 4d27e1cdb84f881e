"""The layer η = ⟨X, C⟩ + γᵀz + b with C of fixed rank, and its dense form for deployment."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from torch_lowrank._contraction import contract
from torch_lowrank._geoopt import ManifoldParameter
from torch_lowrank.manifold import FixedRank, check_count


class _MatrixLayer(nn.Module):
    """What both forms share: the sizes, the terms in z and b, and the checks of the input."""

    gamma: nn.Parameter | None
    bias: nn.Parameter | None

    def __init__(self, shape: tuple[int, int], out_features: int, n_covariates: int) -> None:
        super().__init__()
        self.shape = shape
        self.out_features = check_count("out_features", out_features, 1)
        self.n_covariates = check_count("n_covariates", n_covariates, 0)

    def extra_repr(self) -> str:
        return (
            f"shape={self.shape}, out_features={self.out_features}, "
            f"n_covariates={self.n_covariates}, bias={self.bias is not None}"
        )

    def _check_input(self, x: Tensor, z: Tensor | None) -> None:
        if x.shape[-2:] != self.shape:
            m, q = self.shape
            raise ValueError(f"x must end in shape {(m, q)}, got {tuple(x.shape)}")
        if z is None and not self.n_covariates:
            return
        expected = (*x.shape[:-2], self.n_covariates)
        if z is None or z.shape != expected:
            wanted = f"z of shape {expected}" if self.n_covariates else "no z"
            got = "no z" if z is None else f"z of shape {tuple(z.shape)}"
            raise ValueError(
                f"a layer with n_covariates={self.n_covariates} takes {wanted} for x of shape "
                f"{tuple(x.shape)}, got {got}"
            )

    def _add_covariates(self, eta: Tensor, z: Tensor | None) -> Tensor:
        return eta if z is None or self.gamma is None else eta + linear(z, self.gamma)

    def get_extra_state(self) -> Tensor:
        """An empty tensor of shape (m, q, 0), since the weights alone do not tell m from q.

        It holds no values, so casting or averaging a checkpoint cannot spoil it.
        """
        return torch.empty(*self.shape, 0, dtype=torch.float32, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """Nothing to restore: the shape has been checked before any weight was loaded."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        saved = state_dict.get(prefix + "_extra_state")
        if saved is not None and saved.shape[:2] != self.shape:
            *_, errors = args
            errors.append(
                f"shape mismatch for {prefix.rstrip('.') or 'the layer'}: the checkpoint is for "
                f"matrices of shape {tuple(saved.shape[:2])}, the layer for {self.shape}."
            )
        else:
            super()._load_from_state_dict(state_dict, prefix, *args)


class LowRankBilinearLayer(_MatrixLayer):
    """η_k = ⟨X, C_k⟩ + γ_kᵀz + b_k for k = 1, …, K, where each C_k has rank at most r.

    Args:
        shape: (m, q), the shape of one sample.
        out_features: K.
        rank: r, from 1 to min(m, q).
        n_covariates: p, the length of z.
        bias: whether to learn b.

    Attributes:
        factors: (K, m + r + q, r), the packed [U; S; V] of each C_k, on a `FixedRank` manifold.
        gamma: (K, p), or None without covariates.
        bias: (K,), or None.
    """

    factors: ManifoldParameter

    def __init__(
        self,
        shape: Sequence[int],
        out_features: int = 1,
        *,
        rank: int,
        n_covariates: int = 0,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        manifold = FixedRank(shape, rank)
        super().__init__((manifold.m, manifold.q), out_features, n_covariates)
        if dtype is not None and not dtype.is_floating_point:
            raise ValueError(f"dtype must be a real floating-point type, got {dtype}")
        self.manifold = manifold
        self.rank = manifold.rank

        def parameter(*size: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(self.out_features, *size, device=device, dtype=dtype))

        self.factors = parameter(sum(self.shape) + self.rank, self.rank)
        self.register_parameter("gamma", parameter(self.n_covariates) if n_covariates else None)
        self.register_parameter("bias", parameter() if bias else None)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw each C_k with ‖C_k‖ = 1, so that unit inputs give outputs of order 1 at any size."""
        factors = self.factors
        if factors.is_meta:
            return
        factors.copy_(
            self.manifold.random(factors.shape, dtype=factors.dtype, device=factors.device)
        )
        if self.gamma is not None:
            self.gamma.uniform_(-(self.n_covariates**-0.5), self.n_covariates**-0.5)
        if self.bias is not None:
            self.bias.zero_()

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        """Map x (..., m, q) and z (..., p) to η (..., K)."""
        self._check_input(x, z)
        return self._add_covariates(contract(x, *self.manifold.halves(self.factors), self.bias), z)

    def coef(self) -> Tensor:
        """The dense C, (K, m, q). Differentiable, and in the layer's dtype even under autocast."""
        return self.manifold.dense(self.factors)

    def svd(self) -> tuple[Tensor, Tensor, Tensor]:
        """U (K, m, r), descending Σ (K, r) and V (K, q, r), with C = U diag(Σ) Vᵀ.

        As in `torch.linalg.svd`, U and V have no gradient where singular values tie.
        """
        return self.manifold.svd(self.factors)

    @classmethod
    @torch.no_grad()
    def from_dense(
        cls, C: Tensor, rank: int, *, gamma: Tensor | None = None, bias: Tensor | bool | None = None
    ) -> Self:
        """The layer whose coefficients are the best approximation of C with the given rank.

        Args:
            C: (m, q) or (K, m, q). It sets the layer's device and dtype.
            gamma: (K, p), or (p,) for one output. By default the layer takes no covariates.
            bias: (K,), or False for a layer without one. By default it starts at zero.
        """
        C = torch.as_tensor(C)
        if C.ndim not in (2, 3):
            raise ValueError(f"C must have shape (m, q) or (K, m, q), got {tuple(C.shape)}")
        if C.is_complex() or not C.isfinite().all():
            raise ValueError("C must be real and hold no NaN or infinity")
        dtype = C.dtype if C.is_floating_point() else torch.get_default_dtype()
        U, values, Vt = torch.linalg.svd(C.reshape(-1, *C.shape[-2:]).double(), full_matrices=False)
        if bias is None or isinstance(bias, bool):
            bias = None if bias is False else torch.zeros(len(values))
        return cls._from_svd(U.to(dtype), values.to(dtype), Vt.mT.to(dtype), rank, gamma, bias)

    @torch.no_grad()
    def with_rank(self, rank: int) -> Self:
        """A copy with another rank. It needs a new optimizer.

        A lower rank keeps the largest singular values. A higher one gives the same outputs, and
        its new directions start to train from zero.
        """
        layer = self._from_svd(*self.svd(), rank, self.gamma, self.bias)
        for name, parameter in layer.named_parameters():
            parameter.requires_grad_(self.get_parameter(name).requires_grad)
        return layer.train(self.training)

    @torch.no_grad()
    def to_dense(self) -> "DenseBilinearLayer":
        """A copy with C formed once and ordinary parameters, for deployment."""
        return DenseBilinearLayer(self.coef(), self.gamma, self.bias).train(self.training)

    @classmethod
    def _from_svd(
        cls, U: Tensor, values: Tensor, V: Tensor, rank: int, gamma: Any, bias: Any
    ) -> Self:
        outputs = len(values)
        terms = {}
        if gamma is not None and (gamma := torch.as_tensor(gamma, dtype=U.dtype)).numel():
            terms["gamma"] = torch.atleast_2d(gamma)
        if bias is not None:
            terms["bias"] = torch.atleast_1d(torch.as_tensor(bias, dtype=U.dtype))
        layer = cls(
            (U.shape[1], V.shape[1]),
            outputs,
            rank=rank,
            n_covariates=terms["gamma"].shape[-1] if "gamma" in terms else 0,
            bias="bias" in terms,
            device="meta",  # draws no random numbers
            dtype=U.dtype,
        ).to_empty(device=U.device)
        layer.factors.copy_(layer.manifold.from_svd(U, values, V))
        for name, term in terms.items():
            parameter = layer.get_parameter(name)
            if term.shape != parameter.shape:
                raise ValueError(
                    f"{name} must have shape {tuple(parameter.shape)}, got {tuple(term.shape)}"
                )
            parameter.copy_(term)
        return layer

    # torch makes a plain parameter of `factors` on three routes: assignment, conversion and
    # loading. Optimizers would then leave the manifold in silence.

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._keep_on_manifold()

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        self._keep_on_manifold()
        return self

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        self._keep_on_manifold()

    def _keep_on_manifold(self) -> None:
        factors: Any = getattr(self, "factors", None)
        if type(factors) is nn.Parameter:
            # In place, because an optimizer may hold this very object.
            vars(factors)["manifold"] = self.manifold
            factors.__class__ = ManifoldParameter


class DenseBilinearLayer(_MatrixLayer):
    """The same map with C held whole, as `LowRankBilinearLayer.to_dense` returns it.

    Attributes:
        weight: (K, m·q), as in an `nn.Linear` on the flattened input.
        gamma: (K, p), or None.
        bias: (K,), or None.
    """

    def __init__(self, C: Tensor, gamma: Tensor | None = None, bias: Tensor | None = None) -> None:
        outputs, m, q = C.shape
        super().__init__((m, q), outputs, 0 if gamma is None else gamma.shape[1])
        self.weight = nn.Parameter(C.detach().flatten(1).clone())
        for name, term in ("gamma", gamma), ("bias", bias):
            copy = None if term is None else nn.Parameter(term.detach().clone())
            self.register_parameter(name, copy)

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        """Map x (..., m, q) and z (..., p) to η (..., K)."""
        self._check_input(x, z)
        return self._add_covariates(linear(x.flatten(-2), self.weight, self.bias), z)

    def coef(self) -> Tensor:
        """C, (K, m, q)."""
        return self.weight.unflatten(1, self.shape)
