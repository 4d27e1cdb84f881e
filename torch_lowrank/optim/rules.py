"""The rules of a line search. Each works on floats, and elementwise on arrays."""

from math import inf
from typing import Any

ARMIJO_SHARE = 1e-4


def sufficient_decrease(value: Any, trial_value: Any, step: Any, slope: Any) -> Any:
    """Armijo's test: did the trial gain a share of the decrease that the slope promised?

    `slope` is the derivative along the direction at step 0, so it is negative. A trial value that
    is not finite fails.
    """
    return (trial_value <= value + ARMIJO_SHARE * step * slope) & (abs(trial_value) < inf)


def conjugate_coefficient(square: Any, cross: Any, previous_square: Any) -> Any:
    """Polak and Ribière's β, cut off at zero, which restarts the directions.

    `square` is ⟨g, g⟩, `cross` is ⟨g_previous, g⟩ and `previous_square` is the last step's
    `square`, which must be positive. All three are taken in the same metric.
    """
    beta = (square - cross) / previous_square
    return (beta + abs(beta)) / 2
