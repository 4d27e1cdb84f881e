"""The course of a batch of fits, and the rule that stops them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_lowrank.solver.batch import PerFit
from torch_lowrank.solver.objective import Objective


@dataclass
class Progress(PerFit):
    """Iterations come in rounds, between which the multipliers and the metric are renewed."""

    places: Tensor  # (B,): where each fit stood in the batch at the start
    history: Tensor  # (B, iteration + 1): the true objective, above its floor
    negligible: Tensor  # (B,): a change too small to matter even if the objective reaches 0
    blur: Tensor  # (B,): the rounding of the loss, which float64 computes at the scale of y
    round_start: Tensor  # (B,): the smoothed objective when the round began
    checked_gain: Tensor  # (B,): the decrease that was expected at the last check for a stall
    tol: float  # of the objective
    eps: float
    is_smooth: bool
    iteration: int = 0
    round_end: int = 2

    @classmethod
    def begin(
        cls, objective: Objective, value: Tensor, null_loss: Tensor, tol: float
    ) -> "Progress":
        eps = torch.finfo(objective.problem.design.dtype).eps
        # Near a smooth optimum the objective is quadratic in the error; with a norm, partly linear.
        tol = max(tol**2, tol / 300) if objective.norms else tol**2
        negligible = (max(30 * eps, tol) ** 2 * null_loss.abs()).clamp(min=1e-40)
        if not objective.problem.loss.depends_on_residual:  # y keeps its level, and its rounding
            negligible += (30 * eps) ** 2 * objective.fits.mean(objective.fits.y.abs()).sum(1)
        places = torch.arange(len(value), device=value.device)
        blur, is_smooth = 1e-15 * null_loss.abs(), not objective.norms
        return cls(
            places, value[:, None], negligible, blur, value, value.abs(), tol, eps, is_smooth
        )

    @property
    def round_length(self) -> int:
        """Later rounds are longer, since a narrower smoothing is harder to minimise."""
        return 3 + self.iteration // 20

    def record(self, true_value: Tensor) -> bool:
        """Add an iteration, and tell whether it ends a round."""
        self.history = torch.cat([self.history, true_value[:, None]], 1)
        self.iteration += 1
        if self.iteration < self.round_end:
            return False
        self.round_end += min(self.iteration, 16) if self.is_smooth else self.round_length
        return True

    def allowance(self) -> Tensor:
        """The change of the objective (B,) that `tol` allows.

        With a norm the last digits can take thousands of iterations, so it grows a little.
        """
        patience = 1 if self.is_smooth else 1 + self.iteration / 1000
        return torch.add(self.negligible, self.history[:, -1].abs(), alpha=patience * self.tol)

    def with_rounding(self, value: Tensor) -> Tensor:
        """The most that rounding could have raised `value` to."""
        return torch.add(value + self.blur, value.abs(), alpha=16 * self.eps)

    def has_settled(self, value: Tensor) -> Tensor:
        """Whether the last eighth of the run changed little, and the smoothed `value` is true."""
        window = 1 + self.iteration // 8 + (0 if self.is_smooth else self.round_length)
        smoothing = (self.history[:, -1] - value).abs()
        return self._is_flat(window, 10 * self.allowance() - smoothing)

    def has_stalled(self, gain: Tensor) -> Tensor:
        """Whether rounding has put an end to progress, in the objective and in the `gain`."""
        is_stuck, self.checked_gain = ~(gain < 0.3 * self.checked_gain), gain
        return is_stuck & self._is_flat(4 * self.round_length, torch.zeros_like(gain))

    def _is_flat(self, window: int, margin: Tensor) -> Tensor:
        low, high = self.history[:, -1 - window :].aminmax(dim=1)
        return (high <= margin + self.with_rounding(self.with_rounding(low))) & (
            self.iteration >= window
        )
