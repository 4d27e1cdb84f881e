"""What the solver is given and what it returns, for a batch of B fits."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from torch_lowrank.losses import Huber, Loss
from torch_lowrank.penalties import Penalty
from torch_lowrank.solver.covariates import Covariates
from torch_lowrank.solver.design import Design


@dataclass
class PerFit:
    """A record whose tensors all have one row a fit, so that fits can leave the batch."""

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """A copy with every tensor changed."""
        return replace(self, **{name: _map(value, change) for name, value in vars(self).items()})

    def take(self, index: Tensor) -> Self:
        """A copy that holds the fits at `index`."""
        return self.map(lambda tensor: tensor.index_select(0, index))

    def put(self, index: Tensor, part: Self) -> None:
        """Overwrite the fits at `index` with those of `part`."""
        for name, value in vars(self).items():
            _put(value, index, getattr(part, name))


def _map(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, list):
        return [_map(item, change) for item in value]
    return value.map(change) if isinstance(value, PerFit) else value


def _put(value: Any, index: Tensor, part: Any) -> None:
    if isinstance(value, Tensor):
        value.index_copy_(0, index, part)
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
    history: Tensor  # (B, iterations + 1): the objective, its last value repeated once a fit stops
    n_iter: Tensor  # (B,)
    converged: Tensor  # (B,)


def join(parts: list[tuple[Tensor, Solution]]) -> Solution:
    """One batch from parts, each with the places of its fits in the whole."""
    if len(parts) == 1:
        return parts[0][1]
    length = max(part.history.shape[1] for _, part in parts)
    for _, part in parts:
        padding = part.history[:, -1:].expand(-1, length - part.history.shape[1])
        part.history = torch.cat([part.history, padding], 1)
    whole = parts[0][1].take(torch.zeros_like(torch.cat([places for places, _ in parts])))
    for places, part in parts:
        whole.put(places, part)
    return whole


def add_scaled(base: Tensor, scale: Tensor, term: Tensor) -> Tensor:
    """base + scale · term, with one scale a fit."""
    return torch.addcmul(base, scale.to(base.dtype).view(-1, *[1] * (base.ndim - 1)), term)
