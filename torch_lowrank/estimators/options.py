"""Checks of the estimators' options, and the objects that their names stand for."""

import math
import operator
from functools import reduce
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

from torch_lowrank.losses import REGRESSION_LOSSES, Loss
from torch_lowrank.penalties import PENALTIES, Penalty


def check_number(name: str, value: Any, least: float, *, whole: bool = False) -> None:
    kind = Integral if whole else Real
    is_number = isinstance(value, kind) and not isinstance(value, bool)
    if not (is_number and least <= value < math.inf):
        expected = "an integer" if whole else "a finite number"
        raise ValueError(f"{name} must be {expected} of at least {least}, got {value!r}")


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if not isinstance(value, str | bool | np.bool_) or value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {value!r}")


def check_matrix_shape(shape: Any) -> None:
    if shape is not None and not (
        np.ndim(shape) == 1
        and len(shape) == 2
        and all(isinstance(side, Integral) and (int(side) > 0 or side == -1) for side in shape)
        and max(shape) > 0
    ):
        raise ValueError(
            f"matrix_shape must be two positive integers, or one and -1, got {shape!r}"
        )


def resolve_rank(name: str, rank: Any, shape: tuple[int, int]) -> int:
    if rank is None:
        return min(shape)
    check_number(name, rank, 1, whole=True)
    return min(int(rank), *shape)


def resolve_loss(loss: Any) -> Loss:
    if isinstance(loss, Loss):
        return loss
    if not isinstance(loss, str) or loss not in REGRESSION_LOSSES:
        raise ValueError(f"loss must be one of {tuple(REGRESSION_LOSSES)} or a Loss, got {loss!r}")
    return REGRESSION_LOSSES[loss]


def resolve_penalty(name: str, penalty: Any) -> Penalty:
    """A `Penalty`, a name, or names joined by "+"."""
    if isinstance(penalty, Penalty):
        return penalty
    names = [part.strip() for part in penalty.split("+")] if isinstance(penalty, str) else [""]
    if not set(names) <= set(PENALTIES):
        raise ValueError(
            f"{name} must be one of {tuple(PENALTIES)}, a sum such as 'l1+tv', or a Penalty, "
            f"got {penalty!r}"
        )
    return reduce(operator.add, (PENALTIES[part] for part in names))


def resolve_device(device: Any, X: Any) -> torch.device:
    """The named device, or else the one that X is on."""
    if device is None:
        return X.device if isinstance(X, torch.Tensor) else torch.device("cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ValueError(f"device {device!r} cannot be used: {error}") from None
