"""The course of a batch of fits, and the rule that stops them."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from torch_lowrank.solver.arrays import sum_by_fit
from torch_lowrank.solver.batch import Estimate, PerFit, Solution
from torch_lowrank.solver.objective import Objective


@dataclass
class Progress(PerFit):
    """Iterations come in rounds, between which the multipliers and the metric are renewed."""

    places: NDArray  # (B,): where each fit stood in the batch at the start
    history: NDArray  # (B, iteration + 1): the true objective, above its floor
    negligible: NDArray  # (B,): a change too small to matter even if the objective reaches 0
    blur: NDArray  # (B,): the rounding of the loss, which float64 computes at the scale of y
    round_start: NDArray  # (B,): the smoothed objective when the round began
    checked_gain: NDArray  # (B,): the decrease that was expected at the last check for a stall
    tol: float  # of the objective
    eps: float
    is_smooth: bool
    iteration: int = 0
    round_end: int = 2

    @classmethod
    def begin(
        cls, objective: Objective, value: NDArray, null_loss: NDArray, tol: float
    ) -> "Progress":
        eps = torch.finfo(objective.problem.design.dtype).eps
        # Near a smooth optimum the objective is quadratic in the error; with a norm, partly linear.
        tol = max(tol**2, tol / 300) if objective.norms else tol**2
        negligible = np.maximum(max(30 * eps, tol) ** 2 * abs(null_loss), 1e-40)
        if not objective.problem.loss.depends_on_residual:  # y keeps its level, and its rounding
            negligible += (30 * eps) ** 2 * sum_by_fit(objective.fits.mean(objective.fits.y.abs()))
        places, history = np.arange(len(value)), value[:, None].copy()
        blur, is_smooth = 1e-15 * abs(null_loss), not objective.norms
        return cls(places, history, negligible, blur, value, abs(value), tol, eps, is_smooth)

    @property
    def round_length(self) -> int:
        """Later rounds are longer, since a narrower smoothing is harder to minimise."""
        return 3 + self.iteration // 20

    def record(self, true_value: NDArray) -> bool:
        """Add an iteration, and tell whether it ends a round."""
        self.history = np.concatenate([self.history, true_value[:, None]], 1)
        self.iteration += 1
        if self.iteration < self.round_end:
            return False
        self.round_end += min(self.iteration, 16) if self.is_smooth else self.round_length
        return True

    def allowance(self) -> NDArray:
        """The change of the objective (B,) that `tol` allows.

        With a norm the last digits can take thousands of iterations, so it grows a little.
        """
        patience = 1 if self.is_smooth else 1 + self.iteration / 1000
        return self.negligible + patience * self.tol * abs(self.history[:, -1])

    def with_rounding(self, value: NDArray) -> NDArray:
        """The most that rounding could have raised `value` to."""
        return value + self.blur + 16 * self.eps * abs(value)

    def has_settled(self, value: NDArray) -> NDArray:
        """Whether the last eighth of the run changed little, and the smoothed `value` is true."""
        window = 1 + self.iteration // 8 + (0 if self.is_smooth else self.round_length)
        smoothing = abs(self.history[:, -1] - value)
        return self._is_flat(window, 10 * self.allowance() - smoothing)

    def has_stalled(self, gain: NDArray) -> NDArray:
        """Whether rounding has put an end to progress, in the objective and in the `gain`."""
        is_stuck, self.checked_gain = ~(gain < 0.3 * self.checked_gain), gain
        return is_stuck & self._is_flat(4 * self.round_length, 0.0)

    def solution(self, estimate: Estimate, floor: NDArray, converged: NDArray) -> Solution:
        n_iter = np.full_like(self.places, self.iteration)
        return Solution(estimate, self.history + floor[:, None], n_iter, converged)

    def _is_flat(self, window: int, margin: NDArray | float) -> NDArray:
        recent = self.history[:, -1 - window :]
        ceiling = margin + self.with_rounding(self.with_rounding(recent.min(1)))
        return (recent.max(1) <= ceiling) & (self.iteration >= window)
