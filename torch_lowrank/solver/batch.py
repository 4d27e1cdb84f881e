"""What the solver is given and what it returns, for a batch of B fits."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from torch_lowrank.losses import Huber, Loss
from torch_lowrank.penalties import Penalty
from torch_lowrank.solver.arrays import Array, to_host, to_tensor
from torch_lowrank.solver.covariates import Covariates
from torch_lowrank.solver.design import Design


@dataclass
class PerFit:
    """A record whose arrays all have one row a fit, so that fits can leave the batch."""

    def map(self, change: Callable[[Array], Array]) -> Self:
        """A copy with every array changed."""
        return replace(self, **{name: _map(value, change) for name, value in vars(self).items()})

    def take(self, index: Array) -> Self:
        """A copy that holds the fits at `index`."""
        on_host, on_device = to_host(index), to_tensor(index)
        return self.map(
            lambda rows: (
                rows.index_select(0, on_device.to(rows.device))
                if isinstance(rows, Tensor)
                else rows[on_host]
            )
        )

    def put(self, index: NDArray, part: Self) -> None:
        """Overwrite the fits at `index` with those of `part`."""
        for name, value in vars(self).items():
            _put(value, index, getattr(part, name))


def _map(value: Any, change: Callable[[Array], Array]) -> Any:
    if isinstance(value, np.ndarray | Tensor):
        return change(value)
    if isinstance(value, list):
        return [_map(item, change) for item in value]
    return value.map(change) if isinstance(value, PerFit) else value


def _put(value: Any, index: NDArray, part: Any) -> None:
    if isinstance(value, np.ndarray):
        value[index] = part
    elif isinstance(value, Tensor):
        value.index_copy_(0, to_tensor(index).to(value.device), part)
    elif isinstance(value, list):
        for item, item_part in zip(value, part, strict=True):
            _put(item, index, item_part)
    elif isinstance(value, PerFit):
        value.put(index, part)


@dataclass(frozen=True)
class Problem:
    """What the fits of a batch share."""

    design: Design
    covariates: Covariates
    loss: Loss
    penalty: Penalty
    gamma_l1: float = 0.0


@dataclass
class Fits(PerFit):
    """What may differ from fit to fit. All but `rank` are float64."""

    y: Tensor  # (B, K, n)
    weights: Tensor  # (B, 1, n), summing to 1; a fold gives weight 0 to the samples it holds out
    alpha: Tensor  # (B,)
    rank: Tensor  # (B,)
    threshold: Tensor | None = None  # (B, K, 1): Huber's, where the loss leaves it open

    def bind(self, loss: Loss) -> Loss:
        return loss if self.threshold is None else Huber(self.threshold)

    def mean(self, values: Tensor) -> Tensor:
        """The weighted mean over samples: (B, K, n) -> (B, K)."""
        return (self.weights * values).sum(-1)


@dataclass
class Estimate(PerFit):
    """Coefficients and their predictor: the end of one fit, or the warm start of another."""

    coef: Tensor  # (B, K, m, q)
    offset: Tensor  # (B, K, P), as `Covariates` reads it
    eta: Tensor  # (B, K, n), for held-out samples too
    duals: list[Tensor] = field(default_factory=list)  # (B, K, E) for each norm in the objective
    support: Tensor | None = None  # (B, K, m, q): the entries that an `l1` penalty selects

    @classmethod
    def at(cls, problem: Problem, coef: Tensor, offset: Tensor) -> "Estimate":
        return cls(coef, offset, problem.design.apply(coef) + problem.covariates.apply(offset))


@dataclass
class Solution(PerFit):
    estimate: Estimate
    history: NDArray  # (B, iterations + 1): the objective; its last value repeats once a fit stops
    n_iter: NDArray  # (B,)
    converged: NDArray  # (B,)


def join(parts: list[tuple[NDArray, Solution]]) -> Solution:
    """One batch from parts, each with the places of its fits in the whole."""
    if len(parts) == 1:
        return parts[0][1]
    columns = np.arange(max(part.history.shape[1] for _, part in parts))
    for _, part in parts:
        part.history = part.history.take(columns, axis=1, mode="clip")
    whole = parts[0][1].take(np.zeros(sum(len(places) for places, _ in parts), np.int64))
    for places, part in parts:
        whole.put(places, part)
    return whole
