"""Fitting a head to frozen features with the full-batch solver."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations_with_replacement
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from scipy.fft import dct
from sklearn.base import clone
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold
from sklearn.preprocessing import StandardScaler
from torch import Tensor
from torch.utils.data import RandomSampler

from torch_lowrank.estimators import LowRankClassifierCV
from torch_lowrank.vision.spooling import spool

if TYPE_CHECKING:
    from torch_lowrank.vision.head import LowRankHead

_FOLDS = 3
ALPHAS = np.geomspace(1, 1e-4, 9)
_GAMMA_L1 = 1e-3  # keeps γ finite when z alone separates the classes

Batches = Iterable[Sequence[Tensor]]


def position_patterns(grid: tuple[int, int]) -> dict[str, np.ndarray]:
    """Orthonormal bases (H·W, d) for three families of smooth position weights.

    "uniform" is average pooling, which the others include. "symmetric" spans the slow cosines
    that flips and quarter turns leave unchanged: centre against rim, whatever the orientation.
    "free" spans the four slowest cosines along each side.
    """
    rows, columns = (dct(np.eye(side), norm="ortho", axis=0) for side in grid)
    even_rows, even_columns = rows[:6:2], columns[:6:2]
    symmetric = np.kron(even_rows, even_columns)
    if grid[0] == grid[1]:
        pairs = combinations_with_replacement(even_rows, 2)
        symmetric = np.stack([np.kron(a, b) + np.kron(b, a) for a, b in pairs])
        symmetric /= np.linalg.norm(symmetric, axis=1, keepdims=True)
    free = np.kron(rows[:4], columns[:4])
    return {"uniform": free[:1].T, "symmetric": symmetric.T, "free": free.T}


def fit_head(
    head: "LowRankHead",
    batches: Batches,
    groups: Any,
    class_weight: Any,
    cache_bytes: int,
    progress: bool,
) -> None:
    """Set the head's statistics and parameters from one pass over (features, [z], labels).

    Cross-validation picks the ridge penalty and one of the `position_patterns`. Only the
    features' coordinates in those bases are kept, at most 23 for each channel.
    """
    refuse_shuffled(batches, groups)
    families = position_patterns(head.grid)
    bases = list(families.values())
    X, z, y, statistics = _collect(head, batches, np.hstack(bases), cache_bytes)
    if z is not None:
        scaler = StandardScaler().fit(z)
        z = scaler.transform(z)
        statistics |= {"z_mean": scaler.mean_, "z_scale": scaler.scale_}

    search = LowRankClassifierCV(
        ranks=[head.layer.rank],
        penalties=["ridge"],
        cv=stratified_folds(y, groups),
        class_weight=class_weight,
        gamma_l1=_GAMMA_L1,
        progress=progress,
    )
    fits: list[LowRankClassifierCV] = []
    ends = np.cumsum([basis.shape[1] for basis in bases])
    for name, part in zip(families, np.split(X, ends[:-1], axis=2), strict=True):
        # The largest family is the dearest, and more freedom needs no less penalty.
        alphas = fits[-1].alpha_ * np.array([10**0.5, 1]) if name == "free" else ALPHAS
        fits.append(clone(search).set_params(alphas=alphas).fit(part, y, z=z))
    best = int(np.argmax([fit.cv_results_["mean_test_score"].max() for fit in fits]))

    fit = fits[best]
    terms = [fit.coef_ @ bases[best].T, fit.intercept_, fit.gamma_]
    if len(fit.classes_) == 2:  # one log-odds, which the two logits share
        terms = [np.stack([-term, term]) / 2 for term in terms]
    head.assign(*map(torch.tensor, terms))
    for name, values in statistics.items():
        head.get_buffer(name).copy_(torch.from_numpy(values))


def refuse_shuffled(loader: Batches, groups: Any) -> None:
    if groups is not None and isinstance(getattr(loader, "sampler", None), RandomSampler):
        raise ValueError("groups cannot be matched with a shuffled loader")


def _collect(
    head: "LowRankHead", batches: Batches, patterns: np.ndarray, cache_bytes: int
) -> tuple[np.ndarray, np.ndarray | None, np.ndarray, dict[str, np.ndarray]]:
    """X = standardised features @ patterns, z, y, and the channels' "mean" and "scale"."""
    patterns = (patterns / len(patterns) ** 0.5).astype(np.float32)
    device = head.mean.device
    total, squares = torch.zeros(2, len(head.mean), dtype=torch.float64)
    covariates: list[list[float]] = []
    labels: list[int] = []

    def coordinates() -> Iterator[np.ndarray]:
        for features, *z, y in batches:
            features = features.to(head.mean)
            head(features[:1], *(column[:1].to(device) for column in z))  # refuses wrong shapes
            features = head.as_matrix(features).float().cpu()
            variance, mean = map(Tensor.double, torch.var_mean(features, (0, 2), correction=0))
            total.add_(len(y) * mean)
            squares.add_(len(y) * (variance + mean**2))
            labels.extend(y.tolist())
            covariates.extend(z[0].tolist() if z else [])
            with torch.autocast("cpu", enabled=False):
                projected = features @ torch.from_numpy(patterns)
            yield projected.numpy()

    X = spool(coordinates(), (len(total), patterns.shape[1]), cache_bytes)
    if set(labels) != set(range(count := head.layer.out_features)):
        raise ValueError(f"the labels must cover 0 to {count - 1}, got {sorted(set(labels))}")
    mean = total / len(X)
    scale = channel_scale((squares / len(X) - mean**2).clamp_min(0))
    statistics = {"mean": mean.float().numpy(), "scale": scale.float().numpy()}
    X -= statistics["mean"][:, None] * patterns.sum(0)
    X /= statistics["scale"][:, None]
    return X, np.array(covariates) if covariates else None, np.array(labels), statistics


def channel_scale(variance: Tensor) -> Tensor:
    """The standard deviations, with a floor for channels that hardly ever fire."""
    scale = (variance + 1e-3 * variance.mean()).sqrt()
    return scale.where(scale > 0, 1)


def stratified_folds(y: np.ndarray, groups: Any) -> list[tuple[np.ndarray, np.ndarray]]:
    """Stratified folds. A class within a single group is always trained on and never scored."""
    if groups is not None and len(groups) != len(y):
        raise ValueError(f"groups has {len(groups)} entries, but the loader gave {len(y)} images")
    units = np.arange(len(y)) if groups is None else np.asarray(groups)
    rare = [k for k in np.unique(y) if len(set(units[y == k])) == 1]
    count = min(_FOLDS, np.bincount(y).max(), len(set(units)))
    folds = []
    if count > 1:
        splitter = (StratifiedKFold if groups is None else StratifiedGroupKFold)(count)
        with warnings.catch_warnings(action="ignore"):
            for rest, held in splitter.split(y, y, groups):
                kept = np.isin(units[held], units[np.isin(y, rare)])
                rest, held = np.union1d(rest, held[kept]), held[~kept]
                if len(held) and set(y[rest]) == set(y):
                    folds.append((rest, held))
    if not folds and groups is not None:  # the choice of a penalty is not worth a refusal
        return stratified_folds(y, None)
    if not folds:
        raise ValueError("there are too few images in each class to choose a penalty")
    return folds
