"""Compare heads on folders of cell crops, each with a manifest.csv that has a `group` column.

    python scripts/microscopy.py FOLDER [FOLDER ...] --out RESULTS

A quarter of each folder is held out by group, and nothing is chosen on it. Every result is
stored in RESULTS as soon as it exists, so running the command again resumes.
"""

import argparse
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV

from torch_lowrank import LowRankClassifierCV, vision
from torch_lowrank.io import atomic_write
from torch_lowrank.vision import head_fit
from torch_lowrank.vision.finetuning import new_classifier
from torch_lowrank.vision.runtime import pick_device, seeded

BACKBONE = "resnet18.a1_in1k"
FROZEN_SIZE, TUNED_SIZE = 128, 64
SEEDS = (0, 1, 2)
STAGES = {32: (1, 2, 3), 64: (2, 3, 4), 128: (2, 3, 4), 224: (3, 4)}
PARTS = ("pixels", "frozen", "finetuned", "stages")

# A method maps training and test images to probabilities for the test images.
Method = Callable[[vision.ImageSet, vision.ImageSet], np.ndarray]


def untrained(
    images: vision.ImageSet, size: int, stage: int | None = None
) -> vision.ImageClassifier:
    model = new_classifier(vision.load_cnn(BACKBONE), images, image_size=size, stage=stage)
    return model.to(pick_device(None))


def on_pixels(training: vision.ImageSet, test: vision.ImageSet) -> np.ndarray:
    samples = training.samples(32)
    model = LowRankClassifierCV(penalties=["ridge", "tv"], cv=3)
    return model.fit(samples.X, samples.y, groups=samples.groups).predict_proba(test.samples(32).X)


def frozen_low_rank(
    training: vision.ImageSet,
    test: vision.ImageSet,
    size: int = FROZEN_SIZE,
    stage: int | None = None,
) -> np.ndarray:
    return untrained(training, size, stage).init_head(training).predict_proba(test)


@cache
@torch.no_grad()
def frozen_features(training: vision.ImageSet, test: vision.ImageSet) -> list[np.ndarray]:
    """Features (n, channels, positions) of both sets, standardised as the head does it."""
    model, parts = untrained(training, FROZEN_SIZE).eval(), []
    for images in training, test:
        loader = torch.utils.data.DataLoader(images.dataset(FROZEN_SIZE), 32)
        parts.append(torch.cat([model.net.backbone(model.normalize(x)).cpu() for (x,) in loader]))
    variance, mean = torch.var_mean(parts[0], (0, 2, 3), keepdim=True)
    scale = head_fit.channel_scale(variance) * parts[0].shape[-1]
    return [((part - mean) / scale).flatten(2).numpy() for part in parts]


def frozen_linear(training: vision.ImageSet, test: vision.ImageSet, positions: str) -> np.ndarray:
    """scikit-learn's logistic regression, with the folds, penalties and score of `init_head`."""
    X, X_test = frozen_features(training, test)
    side = round(X.shape[2] ** 0.5)
    basis = (head_fit.position_patterns((side, side)) | {"all": np.eye(side**2)})[positions]
    X, X_test = ((part @ np.float32(basis)).reshape(len(part), -1) for part in (X, X_test))
    if X.shape[1] > len(X):  # a ridge solution lies in the span of the training rows
        span = np.linalg.qr(X.T).Q
        X, X_test = X @ span, X_test @ span
    y = training.targets(training.classes)
    search = GridSearchCV(
        LogisticRegression(max_iter=1000),
        {"C": 1 / (len(y) * head_fit.ALPHAS)},
        cv=head_fit.stratified_folds(y, training.groups),
        scoring="neg_log_loss",
    )
    return search.fit(X, y).predict_proba(X_test)


def finetuned(training: vision.ImageSet, test: vision.ImageSet, head: str, seed: int) -> np.ndarray:
    """The steps of `finetune`, with the head exchanged. Only the low-rank one is on a manifold."""
    training, validation = training.split(0.15, seed=seed)
    with seeded(seed, pick_device(None)):
        model = untrained(training, TUNED_SIZE)
        backbone = model.net.backbone
        if head != "low-rank":
            model.net.head = vision.LowRankHead(
                backbone.channels,
                len(model.classes),
                grid=1 if head == "pooled" else backbone.grid,
                rank=backbone.channels,
                device=model.mean.device,
            )
    model.init_head(training)
    if head != "low-rank":
        model.net.head.layer = model.net.head.layer.to_dense()  # type: ignore[assignment]
    return vision.train(model, training, validation, vision.Recipe(seed=seed)).predict_proba(test)


def rows(part: str) -> dict[str, list[Method]]:
    """The table's rows, each with one method for each seed."""
    if part == "pixels":
        return {"pixels, standalone": [on_pixels]}
    if part == "frozen":
        return {
            "frozen, pooling + linear": [partial(frozen_linear, positions="uniform")],
            "frozen, dense": [partial(frozen_linear, positions="all")],
            "frozen, dense on symmetric patterns": [partial(frozen_linear, positions="symmetric")],
            "frozen, low-rank": [frozen_low_rank],
        }
    if part == "finetuned":
        heads = {"low-rank": "low-rank", "pooled": "pooling + linear", "dense": "dense"}
        return {
            f"fine-tuned, {title}": [partial(finetuned, head=head, seed=seed) for seed in SEEDS]
            for head, title in heads.items()
        }
    return {
        f"{size} px, stage {stage}": [partial(frozen_low_rank, size=size, stage=stage)]
        for size, stages in STAGES.items()
        for stage in stages
    }


def run(folder: Path, part: str, split: int, out: Path) -> None:
    training, test = vision.read_images(folder).split(0.25, seed=split)
    if part == "stages":  # this part informs a default, so it stays off the test images
        training, test = training.split(1 / 3)
    print(f"\n{folder.name}: error on {len(test)} images, after training on {len(training)}")
    for title, methods in rows(part).items():
        results = []
        for seed, method in enumerate(methods):
            stored = out / f"{folder.name}, split {split}" / f"{title}, seed {seed}.npy"
            if not stored.exists():
                with atomic_write(stored) as draft:
                    np.save(draft, method(training, test))
            result = vision.Evaluation.from_probabilities(np.load(stored), test, training.classes)
            vision.plot_confusion(result).savefig(stored.with_suffix(".png"), dpi=90)
            results.append(result)
        errors = [result.error.value for result in results]
        summary = f"{np.mean(errors):.3f}, by seed {np.round(errors, 3)}"
        log_loss = np.mean([result.log_loss for result in results])
        gap = np.mean([result.calibration_error for result in results])
        print(
            f"{title:36} {summary if errors[1:] else results[0].error}  "
            f"log loss {log_loss:.3f}  calibration error {gap:.3f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--split", type=int, default=0, help="seed of the test split")
    arguments = parser.parse_args()
    for part in arguments.parts:
        for folder in arguments.folders:
            run(folder, part, arguments.split, arguments.out)


if __name__ == "__main__":
    main()
