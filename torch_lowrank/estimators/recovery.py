"""A second look for a sparse C, when there are barely enough samples to find one.

Sparse low-rank recovery has a sharp threshold: a little below it every fit fails, a little above
it the error falls tenfold. All the data may lie above it while four fifths lie below, so that
ordinary folds see nothing. Folds that hold out only a few samples can, and those few suffice to
tell a tenfold difference from chance.
"""

from dataclasses import replace

import torch

from torch_lowrank.estimators.search import Folds, Search
from torch_lowrank.penalties import L1
from torch_lowrank.solver import Estimate

HELD_OUT = 10  # samples in each fold, at least
MOST_SPLITS = 50
N_TRIED = 5
_DECISIVE = 10.0  # how many times smaller the held-out loss must be


def may_recover(search: Search, ranks: list[int]) -> bool:
    """Whether the highest rank has more parameters than there are samples, and X is incoherent."""
    design = search.task.problem.design
    return (
        2 * N_TRIED * HELD_OUT <= design.n_samples < max(ranks) * sum(design.shape)
        and design.covariance.spikes is None
    )


def recover(search: Search, folds: Folds, ranks: list[int], alpha: float) -> Estimate | None:
    """An `l1` fit that beats the leader decisively on the samples that it held out, if any does.

    The rank climbs and then goes up and down, each fit starting from the last: dropping and
    regrowing components escapes poor local minima.
    """
    problem, fits = replace(search.task.problem, penalty=L1()), folds.fits(search.whole)
    fits.alpha = torch.full_like(fits.alpha, alpha)
    # The leader must be beaten both overall and on these same samples, which may be easy ones.
    leader = search.errors(search.leader.eta)
    by_sample = (leader * (search.folds.test > 0)[:, None]).sum(0)
    to_beat = folds.held_out(by_sample).clamp(max=search.folds.held_out(leader).mean())
    estimate, found, best = None, None, 1 / _DECISIVE
    for step, rank in enumerate([*ranks, *ranks[-2:] * 6, *ranks[len(ranks) // 2 :]]):
        if found and step >= len(ranks):
            break
        fits.rank = torch.full_like(fits.rank, rank)
        estimate = search.fit_roughly(problem, fits, estimate)
        ratio, index = (folds.held_out(search.errors(estimate.eta)) / to_beat).min(0)
        if ratio < best:
            found, best = estimate.take(index[None]), float(ratio)
    return found
