"""What a model remembers of its training images: a Gaussian for each class, in feature space.

It tells which images are unfamiliar (Lee, Lee, Lee and Shin, 2018), and it stands in for the old
images when the model learns new ones (feature replay).
"""

from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
import torch
from scipy import stats
from sklearn.covariance import oas
from torch import Tensor, nn

from torch_lowrank.vision.augmentation import VIEWS

_FALSE_ALARMS = 0.015  # if log distances were normal; their longer tail gives up to twice that
#: The score above which an image is unfamiliar.
LIMIT = float(stats.norm.isf(_FALSE_ALARMS))
_LEAST_TRUST = 0.01  # keeps the likeliest class ahead by more than rounding
# Log distances spread by about this much on real cells. It counts as that many held-out images.
_PRIOR_SPREAD, _PRIOR_IMAGES = 0.15, 4


class Memory(nn.Module):
    """One lesson's images, of M classes, with features (C, P) and p covariates.

    Attributes:
        mass: (K,) how much each of the model's classes weighed in training.
        maps, z: (M, C, P) and (M, p), the classes' means.
        noise, z_noise: (C,) and (p,), the spread between positions and within classes.
        centres, whitening: (M, C) and (C, C), the mean embeddings and a root of their precision.
        usual, spread: location and scale of the log distance of held-out images, for each count in
            `VIEWS`, since an average over more views lies nearer to its centre.
        trained, held: the fingerprints of the training and the validation images.
        earlier: those of training images whose memories this one has replaced.
    """

    mass: Tensor
    maps: Tensor
    z: Tensor
    noise: Tensor
    z_noise: Tensor
    centres: Tensor
    whitening: Tensor
    usual: Tensor
    spread: Tensor
    trained: Tensor
    held: Tensor
    earlier: Tensor

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.contiguous())

    @classmethod
    def of(
        cls,
        features: Iterable[Tensor],
        z: np.ndarray | None,
        targets: np.ndarray,
        held_out: Tensor,
        first: "Memory | None" = None,
        **known: Tensor,
    ) -> Self:
        """Summarise batches of `features` (B, C, P), and set the limit by `held_out` embeddings."""
        _, members, sizes = map(
            torch.tensor, np.unique(targets, return_inverse=True, return_counts=True)
        )

        def class_means(values: Tensor) -> Tensor:
            sums = values.new_zeros(len(sizes), values.shape[1]).index_add_(0, members, values)
            return sums / sizes[:, None]

        rows, maps, noise, done = [], None, torch.zeros(()), 0
        for batch in features:
            batch = batch.float().cpu()
            maps = batch.new_zeros(len(sizes), *batch.shape[1:]) if maps is None else maps
            maps.index_add_(0, members[done : (done := done + len(batch))], batch)
            noise = noise + batch.var(2, correction=0).sum(0)
            rows.append(embed(batch))
        assert maps is not None
        embeddings = torch.cat(rows).double()
        centres = class_means(embeddings)
        covariates = torch.zeros(done, 0) if z is None else torch.tensor(z)
        z_means = class_means(covariates)
        statistics = {
            "maps": maps / sizes[:, None, None],
            "noise": (noise / done).sqrt(),
            "z": z_means,
            "z_noise": (covariates - z_means[members]).square().mean(0).sqrt(),
            "centres": centres,
            "whitening": _whitening(embeddings - centres[members]),
        }
        memory = cls(**{name: value.float() for name, value in statistics.items()}, **known)
        memory._set_limit(held_out.float().cpu(), first)
        return memory

    def score(self, embeddings: Tensor) -> Tensor:
        """How far (B, views, C) lie from the nearest class, as a normal score of held-out ones."""
        index = VIEWS.index(embeddings.shape[1])
        return (self._log_distance(embeddings) - self.usual[index]) / self.spread[index]

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        """Features (count, C, P) and z (count, p) like those of the remembered images."""
        members = torch.multinomial(self.mass[self.mass > 0], count, replacement=True)
        centres, maps, z = self.centres[members], self.maps[members], self.z[members]
        embeddings = centres + torch.linalg.solve_triangular(
            self.whitening, torch.randn_like(centres), upper=True, left=False
        )
        maps = maps + self.noise[:, None] * torch.randn_like(maps)
        maps += (embeddings * embeddings.abs() - maps.mean(2))[:, :, None]
        return maps, z + self.z_noise * torch.randn_like(z)

    def _log_distance(self, embeddings: Tensor) -> Tensor:
        """The logarithm of the Mahalanobis distance from the views' mean to the nearest centre."""
        gaps = embeddings.mean(1, keepdim=True) @ self.whitening - self.centres @ self.whitening
        return gaps.square().sum(2).amin(1).clamp_min(1e-6).log() / 2

    def _set_limit(self, held_out: Tensor, first: "Memory | None") -> None:
        """Scale the scores to be standard normal for one more held-out image.

        A later lesson has few such images, and one stray among them would open the whole model
        to anything. So it takes their median, and the spread of the `first`.
        """
        log_distances = torch.stack([self._log_distance(held_out[:, :n]) for n in VIEWS], 1)
        n, usual = len(log_distances), log_distances.mean(0)
        squares = (log_distances - usual).square().sum(0) + _PRIOR_IMAGES * _PRIOR_SPREAD**2
        spread = (squares / (n - 1 + _PRIOR_IMAGES) * (1 + 1 / n)).sqrt()
        if first is not None:
            usual, spread = log_distances.quantile(0.5, 0), first.spread.cpu().clone()
        self.register_buffer("usual", usual)
        self.register_buffer("spread", spread)


def embed(features: Tensor) -> Tensor:
    """(B, C, P) -> (B, C): the signed root of the pooled features, which is nearer to Gaussian."""
    pooled = features.mean(2)
    return pooled.sign() * pooled.abs().sqrt()


def unfamiliarity(memories: Sequence[Memory], embeddings: Tensor) -> Tensor:
    """(B,) the score under the memory that knows each image best."""
    return torch.stack([memory.score(embeddings) for memory in memories]).amin(0)


def doubt(probabilities: Tensor, scores: Tensor, memories: Sequence[Memory]) -> Tensor:
    """Move the probabilities (B, K) of unfamiliar images toward the class frequencies.

    They keep the weight that the normal density gives to their score, relative to `LIMIT`. They
    stop short of the point where another class would lead, so the best guess is not lost.
    """
    count = probabilities.shape[1]
    mass = sum(nn.functional.pad(m.mass, (0, count - len(m.mass))) for m in memories)
    frequencies = mass / mass.sum()  # type: ignore[union-attr]
    top, leader = probabilities.max(1, keepdim=True)
    lag = (frequencies - frequencies[leader]).clamp_min(0)
    tie = (lag / (lag + top - probabilities).clamp_min(1e-12)).amax(1, keepdim=True)
    trust = ((LIMIT - scores).clamp_max(0.0) * (LIMIT + scores) / 2).exp().clamp_min(_LEAST_TRUST)
    return probabilities + (1 - trust[:, None]) * (1 - tie) * (frequencies - probabilities)


def _whitening(residuals: Tensor) -> Tensor:
    """Upper triangular W with W Wᵀ = Σ⁻¹, for the oracle-approximating shrinkage estimate Σ."""
    identity = torch.eye(residuals.shape[1], dtype=residuals.dtype)
    covariance = torch.from_numpy(oas(residuals.numpy(), assume_centered=True)[0])
    floor = 1e-6 * (covariance.diagonal().mean().item() or 1)  # copies of one image give 0
    root = torch.linalg.cholesky(covariance + floor * identity)
    return torch.linalg.solve_triangular(root.T, identity, upper=True)
