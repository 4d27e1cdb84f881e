"""⟨X, C_k⟩ + b_k for C_k = left_k right_k, by the fastest of three equal routes.

The plain route forms C and takes one matrix product. It serves CUDA, autocast, half precision,
compilation and export. The other two, and the sizes at which they win, come from CPU timings.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear

from torch_lowrank._modes import autocasts, is_tracing, without_autocast

Route = Callable[[Tensor, Tensor, Tensor], Tensor]


def contract(x: Tensor, left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    """Map x (..., m, q), left (K, m, r) and right (K, r, q) to (..., K)."""
    route = _choose_route(x, left, right)
    if route is None:
        with without_autocast(left):
            C = torch.bmm(left, right)
        return linear(x.flatten(-2), C.flatten(1), bias)
    eta = route(x.reshape(-1, *x.shape[-2:]), left, right)
    eta = eta if bias is None else eta + bias
    return eta if x.ndim == 3 else eta.view(*x.shape[:-2], left.shape[0])


def _choose_route(x: Tensor, left: Tensor, right: Tensor) -> Route | None:
    if not x.is_cpu or is_tracing() or x.element_size() < 4 or autocasts(x):
        return None
    (outputs, m, rank), q = left.shape, right.shape[2]
    batch, entries = x.numel() // (m * q), outputs * m * q
    # Costs for each entry of C, in multiply-adds: the factors take r products where C takes one,
    # and a transposed copy of x.
    extra_cost = batch * (rank - 1 + 25 / outputs)
    # Forming C costs more as it outgrows the cache and then the allocator's pool of pages.
    forming_cost = min(max(25, entries * x.element_size() / 2**18), 140)
    if entries >= 2**16 and 0 < extra_cost < forming_cost:
        return _through_factors
    # In blocks, the gradient of x comes out transposed, and its copy costs more than they save.
    if outputs <= 64 and x.numel() >= 2**19 and not x.requires_grad and _row_blocks(m) > 1:
        return _in_blocks
    return None


def _through_factors(x: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Never form C."""
    if x.shape[1] < x.shape[2]:
        x, left, right = x.mT, right.mT, left.mT
    return (torch.einsum("kmr,bmq->krbq", left, x) * right.unsqueeze(2)).sum((1, 3)).T.contiguous()


def _in_blocks(x: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Give each thread a block of rows: BLAS threads a product with few outputs poorly."""
    blocks = _row_blocks(x.shape[1])
    C = (left.unflatten(1, (blocks, -1)).transpose(0, 1) @ right).flatten(2)
    return torch.bmm(C, x.reshape(x.shape[0], blocks, -1).permute(1, 2, 0)).mT.sum(0)


def _row_blocks(m: int) -> int:
    return math.gcd(m, torch.get_num_threads())
