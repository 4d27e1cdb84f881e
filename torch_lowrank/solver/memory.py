"""Limited-memory BFGS for a batch of fits, in matrix form."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_lowrank.solver.batch import PerFit

LENGTH = 6


@dataclass
class Memory(PerFit):
    """The last steps S and changes of gradient Y, each (B, LENGTH, K·D), in a ring.

    `inverse` is R⁻¹, where R_ij = ⟨s_i, y_j⟩ if pair i is no newer than pair j and 0 otherwise. It
    turns the two-loop recursion into six products (Byrd, Nocedal and Schnabel's compact form). A
    pair whose row and column of R⁻¹ are zero is forgotten.
    """

    steps: Tensor
    changes: Tensor
    inverse: Tensor  # (B, LENGTH, LENGTH)
    products: Tensor  # (B, 1, LENGTH): ⟨s_i, y_i⟩
    scale: Tensor  # (B, 1, 1): the factor that the newest pair put on the preconditioner
    newest: int = 0

    @classmethod
    def empty(cls, point: Tensor) -> "Memory":
        n_fits, size = len(point), point[0].numel()
        shapes = [(LENGTH, size), (LENGTH, size), (LENGTH, LENGTH), (1, LENGTH)]
        steps, changes, inverse, products = (point.new_zeros(n_fits, *shape) for shape in shapes)
        return cls(steps, changes, inverse, products, point.new_ones(n_fits, 1, 1))

    def push(self, step: Tensor, change: Tensor) -> None:
        """Replace the oldest pair. One that shows no positive curvature is left out."""
        slot = self.newest = (self.newest + 1) % LENGTH
        self.steps[:, slot], self.changes[:, slot] = step.flatten(1), change.flatten(1)
        products = torch.bmm(change.view(len(change), 1, -1), self.steps.mT)
        own = products[..., slot]
        reciprocal = own.reciprocal().clamp_(min=0).nan_to_num_(0, 0, 0)
        self.inverse[:, slot] = 0
        self.inverse[..., slot] = 0
        self.inverse[..., slot] = torch.bmm(products, self.inverse.mT)[:, 0] * -reciprocal
        self.inverse[:, slot, slot : slot + 1] = reciprocal
        self.products[..., slot] = own

    def forget(self, index: Tensor | slice) -> None:
        self.inverse[index] = 0
        self.products[index] = 0

    def direction(self, gradient: Tensor, precondition: Callable[[Tensor], Tensor]) -> Tensor:
        """−H g, where H updates `precondition`, a map on stacks (B, K, 2, D), with the pairs."""
        row = gradient.view(len(gradient), 1, -1)
        along = torch.bmm(torch.bmm(row, self.steps.mT), self.inverse.mT)
        change = self.changes[:, self.newest, None]
        reduced = torch.baddbmm(row, along, self.changes, alpha=-1)
        stack = torch.stack([reduced.view_as(gradient), change.view_as(gradient)], 2)
        base, solved = precondition(stack).transpose(1, 2).flatten(2).chunk(2, 1)
        # The newest pair corrects the preconditioner's scale.
        scale = self.products[..., self.newest, None] / torch.bmm(change, solved.mT)
        self.scale = torch.where(scale > 0, scale, 1).clamp_(max=1e6)
        base = base * self.scale
        back = torch.baddbmm(along * self.products, base, self.changes.mT, alpha=-1)
        result = torch.baddbmm(base, torch.bmm(back, self.inverse), self.steps, beta=-1, alpha=-1)
        return result.view(gradient.shape)
