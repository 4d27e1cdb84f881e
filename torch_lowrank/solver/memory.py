"""Limited-memory BFGS for a batch of fits, in matrix form."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from torch_lowrank.solver.arrays import Array, library_of, like
from torch_lowrank.solver.batch import PerFit

LENGTH = 6


@dataclass
class Memory(PerFit):
    """The last steps S and changes of gradient Y, each (B, LENGTH, K·D), in a ring.

    `inverse` is R⁻¹, where R_ij = ⟨s_i, y_j⟩ if pair i is no newer than pair j and 0 otherwise. It
    turns the two-loop recursion into six products (Byrd, Nocedal and Schnabel's compact form). A
    pair whose row and column of R⁻¹ are zero is forgotten.
    """

    steps: Array
    changes: Array
    inverse: Array  # (B, LENGTH, LENGTH)
    products: Array  # (B, 1, LENGTH): ⟨s_i, y_i⟩
    scale: Array  # (B, 1, 1): the factor that the newest pair put on the preconditioner
    newest: int = 0

    @classmethod
    def empty(cls, point: Array) -> "Memory":
        (n_fits, n_outputs, width), xp = point.shape, library_of(point)
        shapes = [(LENGTH, n_outputs * width)] * 2 + [(LENGTH, LENGTH), (1, LENGTH)]
        steps, changes, inverse, products = (
            xp.zeros((n_fits, *shape), dtype=point.dtype, device=point.device) for shape in shapes
        )
        return cls(steps, changes, inverse, products, like(point, np.ones((n_fits, 1, 1))))

    def push(self, step: Array, change: Array) -> None:
        """Replace the oldest pair. One that shows no positive curvature is left out."""
        slot = self.newest = (self.newest + 1) % LENGTH
        xp, n_fits = library_of(step), step.shape[0]
        self.steps[:, slot] = step.reshape(n_fits, -1)
        self.changes[:, slot] = change.reshape(n_fits, -1)
        products = change.reshape(n_fits, 1, -1) @ self.steps.mT
        own = self.products[..., slot] = products[..., slot]
        reciprocal = 1 / own
        reciprocal = xp.where((own > 0) & xp.isfinite(reciprocal), reciprocal, 0)
        self.inverse[:, slot] = 0  # the oldest pair's column holds nothing else
        self.inverse[..., slot] = (products @ self.inverse.mT)[:, 0] * -reciprocal
        self.inverse[:, slot, slot] = reciprocal[:, 0]

    def forget(self, index: NDArray | slice) -> None:
        self.inverse[index] = 0
        self.products[index] = 0

    def direction(self, gradient: Array, precondition: Callable[[Array], Array]) -> Array:
        """−H g, where H updates `precondition`, a map on stacks (B, K, 2, D), with the pairs."""
        xp, (n_fits, n_outputs, _) = library_of(gradient), gradient.shape
        row, change = gradient.reshape(n_fits, 1, -1), self.changes[:, self.newest, None]
        along = row @ self.steps.mT @ self.inverse.mT
        stack = xp.concat([row - along @ self.changes, change], axis=1)
        solved = precondition(stack.reshape(n_fits, 2, n_outputs, -1).swapaxes(1, 2))
        solved = solved.swapaxes(1, 2).reshape(n_fits, 2, -1)
        on_changes = solved @ self.changes.mT
        # The newest pair corrects the preconditioner's scale.
        scale = self.products[..., self.newest, None] / on_changes[:, 1:, self.newest, None]
        self.scale = xp.where(scale > 0, scale, 1).clip(max=1e6)
        back = (self.scale * on_changes[:, :1] - along * self.products) @ self.inverse
        return (back @ self.steps - self.scale * solved[:, :1]).reshape(gradient.shape)
