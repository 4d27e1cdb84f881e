"""The products of a block of samples (rows, d) with C columns, on any device."""

import torch
from torch import Tensor

_MOST_LANES = 8


def forward(block: Tensor, columns: Tensor) -> Tensor:
    """(C, d) -> (C, rows)."""
    lanes, rest = _in_lanes(block, len(columns))
    eta = torch.bmm(columns.expand(len(lanes), -1, -1), lanes.mT).transpose(0, 1).flatten(1)
    return torch.cat([eta, columns @ rest.T], 1) if len(rest) else eta


def adjoint(block: Tensor, residual: Tensor) -> Tensor:
    """(C, rows) -> (C, d)."""
    lanes, rest = _in_lanes(block, len(residual))
    even, left_over = residual.tensor_split([len(block) - len(rest)], 1)
    parts = torch.bmm(even.unflatten(1, lanes.shape[:2]).transpose(0, 1), lanes)
    total = parts.sum(0) if len(parts) > 1 else parts[0]
    return total.addmm_(left_over, rest) if len(rest) else total


def _in_lanes(block: Tensor, n_columns: int) -> tuple[Tensor, Tensor]:
    """The block as (lanes, rows / lanes, d), and the rows that are left over.

    On the CPU each thread takes a lane, because BLAS may run a thin product on one core only.
    """
    threads = torch.get_num_threads() if block.is_cpu else 1
    lanes = min(threads, _MOST_LANES, 1 + len(block) // (2 * n_columns))
    even, rest = block.tensor_split([len(block) - len(block) % lanes])
    return even.unflatten(0, (lanes, -1)), rest
