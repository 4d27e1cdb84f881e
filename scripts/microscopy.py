"""Measure `finetune` beside the usual timm recipe, on folders of cell crops with a `group` column.

    python scripts/microscopy.py FOLDER FOLDER --out RESULTS [--parts rival heads]

A quarter of each folder is held out by group, once for each seed in --splits, and nothing is
chosen on it. The crops of each folder are the foreign ones of the other. Every result is stored in
RESULTS as soon as it exists, so running the command again resumes.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from torch_lowrank import vision
from torch_lowrank.io import atomic_write
from torch_lowrank.vision.runtime import fast_dtype, pick_device, seeded

BACKBONE = "resnet18.a1_in1k"
DEVICE = pick_device(None)
NEW_IMAGES = 60

Scores = dict[str, float]


def arrays(images: vision.ImageSet) -> list[np.ndarray]:
    return [np.array(Image.open(images.root / file).convert("RGB")) for file in images.files]


def conditions(images: vision.ImageSet) -> Iterator[tuple[str, list[np.ndarray]]]:
    """The test images under other lamps, in 8 bits, and with random gains in more bits."""
    clean, rng = arrays(images), np.random.default_rng(0)
    for name, gain in {"clean": 1, "lamp": 0.8, "cast": [0.99, 0.9, 0.81]}.items():
        yield name, [(pixels * np.array(gain)).round().astype(np.uint8) for pixels in clean]
    for bits in 8, 10, 12, 16:
        changed = []
        for pixels in clean:
            gain = np.minimum(rng.uniform(0.6, 1.2, 3), 255 / pixels.max((0, 1)))  # no clipping
            values = (pixels * gain * (2**bits - 1) / 255).round()
            changed.append(values.astype(np.uint8 if bits == 8 else np.uint16))
        yield f"gains, {bits} bits", changed


def blanks(images: vision.ImageSet) -> list[np.ndarray]:
    """Crops of each image's own background colour, with a faint gradient and camera noise."""
    rng, crops = np.random.default_rng(0), []
    for pixels in arrays(images):
        ramp = np.tensordot(rng.normal(0, 2, 2), np.mgrid[-1:1:64j, -1:1:64j], 1)[..., None]
        noise = rng.normal(0, rng.uniform(0, 4), (64, 64, 3))
        crop = np.median(pixels[[0, -1]], (0, 1)) + ramp + noise
        crops.append(crop.round().clip(0, 255).astype(np.uint8))
    return crops


def timed(job: Callable[[], Any]) -> tuple[Any, Scores]:
    wall, cpu = time.perf_counter(), time.process_time()
    result = job()
    return result, {"seconds": time.perf_counter() - wall, "CPU seconds": time.process_time() - cpu}


def error(predicted: np.ndarray, images: vision.ImageSet) -> float:
    return float(np.mean(predicted != images.labels))


def rival(training: vision.ImageSet, test: vision.ImageSet, **_: Any) -> Scores:
    """All of ResNet-18 with its pooled head, at 128 pixels, as an engineer would write it."""
    resize = [v2.Resize((128, 128)), v2.ToDtype(torch.float32, scale=True)]
    turns = v2.RandomChoice([partial(torch.rot90, k=k, dims=(-2, -1)) for k in range(4)])
    augment = [v2.RandomHorizontalFlip(), turns, v2.ColorJitter(0.2, 0.2, 0.1)]
    normalize = v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    dtype = fast_dtype(DEVICE)

    def logits(net: torch.nn.Module, images: torch.Tensor) -> torch.Tensor:
        with torch.autocast(DEVICE.type, dtype, enabled=dtype is not None):
            return net(images.to(DEVICE, memory_format=torch.channels_last)).float()

    def fit() -> torch.nn.Module:
        transform = v2.Compose([*resize, *augment, normalize])
        items = list(
            zip(
                map(v2.ToImage(), arrays(training)), training.targets(training.classes), strict=True
            )
        )

        def collate(batch: list[Any]) -> list[torch.Tensor]:
            return torch.utils.data.default_collate([(transform(x), y) for x, y in batch])

        loader = DataLoader(items, 32, shuffle=True, drop_last=True, collate_fn=collate)
        net = timm.create_model(BACKBONE, pretrained=True, num_classes=len(training.classes))
        net.to(DEVICE, memory_format=torch.channels_last)
        optimizer = torch.optim.AdamW(net.parameters(), weight_decay=0.05)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, 15 * len(loader))
        for _ in range(15):
            for images, labels in loader:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(logits(net, images), labels.to(DEVICE)).backward()
                optimizer.step()
                schedule.step()
        return net.eval()

    with seeded(0, DEVICE):
        net, scores = timed(fit)
    transform, classes = v2.Compose([v2.ToImage(), *resize, normalize]), np.array(training.classes)
    for name, crops in conditions(test):
        if crops[0].dtype == np.uint8:
            with torch.no_grad():
                found = [logits(net, x) for x in DataLoader(list(map(transform, crops)), 64)]
            scores[name] = error(classes[torch.cat(found).argmax(1).cpu()], test)
    return scores


def ours(
    training: vision.ImageSet, test: vision.ImageSet, foreign: vision.ImageSet, stem: Path
) -> Scores:
    model, scores = timed(partial(vision.finetune, training, progress=False))
    model.save(stem, overwrite=True)
    evaluation = vision.evaluate(model, test)
    vision.plot_confusion(evaluation).savefig(stem / "confusion.png", dpi=90)
    vision.plot_mistakes(model, evaluation, count=6).savefig(stem / "mistakes.png", dpi=80)
    scores |= {name: error(model.predict(crops), test) for name, crops in conditions(test)}
    scores |= {"calibration error": evaluation.calibration_error}
    scores |= {"familiar flagged": float(np.mean(evaluation.unfamiliar))}
    for name, crops in ("blank", blanks(test.subset(slice(None, None, 3)))), ("foreign", foreign):
        probabilities, unfamiliar = model.predictions(crops)
        scores[f"{name} flagged"] = float(np.mean(unfamiliar))
        scores[f"{name}, mean top probability"] = float(probabilities.max(1).mean())
    scores |= going_on(model, test, foreign)
    model.views = 1
    return scores | {"clean, one view": error(model.predict(test), test)}


def going_on(
    model: vision.ImageClassifier, test: vision.ImageSet, other: vision.ImageSet
) -> Scores:
    """Go on with 60 crops of two of the other folder's classes: as new classes, and as old ones.

    The second stands for a lab whose cells of two known classes look nothing like the old.
    """
    other = other.subset(np.isin(other.labels, other.classes[-2:]))
    scores = {}
    for case, names in ("new classes", other.classes), ("another lab", model.classes[:2]):
        labels = np.array(names)[other.targets(other.classes)]
        pool, new_test = vision.read_images(other, labels=labels).split(0.5)
        new = pool.subset(np.random.default_rng(0).permutation(len(pool))[:NEW_IMAGES])
        later = vision.finetune(new, model, progress=False)
        scores[f"{case}, old error"] = error(later.predict(test), test)
        scores[f"{case}, new error"] = error(later.predict(new_test), new_test)
    return scores


def with_pooled_head(training: vision.ImageSet, test: vision.ImageSet, **_: Any) -> Scores:
    """The steps of `finetune` with a head on a grid of one, which is pooling and a linear map."""
    rest, validation = training.split(150 / len(training))  # as `finetune` does at these sizes
    with seeded(0, DEVICE):
        net = vision.LowRankNet(
            vision.load_cnn(BACKBONE), len(rest.classes), stage=3, image_size=96
        )
        net.head = vision.LowRankHead(net.backbone.channels, len(rest.classes), grid=1)
    model = vision.ImageClassifier(net, rest.classes).to(DEVICE)
    vision.train(model, rest, validation, vision.Recipe(), init_head=True, progress=False)
    scores = {"clean": error(model.predict(test), test)}
    model.views = 1
    return scores | {"clean, one view": error(model.predict(test), test)}


PARTS: dict[str, dict[str, Callable[..., Scores]]] = {
    "rival": {"rival": rival, "finetune": ours},
    "heads": {"finetune, pooled head": with_pooled_head},
}


def measure(
    folder: Path, other: Path, methods: dict[str, Any], splits: list[int], out: Path
) -> None:
    results: dict[str, list[Scores]] = {title: [] for title in methods}
    for split in splits:
        training, test = vision.read_images(folder).split(0.25, seed=split)
        foreign = vision.read_images(other).split(0.25, seed=split)[1]
        for title, method in methods.items():
            stem = out / folder.name / f"{title}, split {split}"
            if not (stored := stem.with_suffix(".json")).exists():
                scores = method(training, test, foreign=foreign, stem=stem)
                with atomic_write(stored) as draft:
                    draft.write_text(json.dumps(scores, indent=1))
            results[title].append(json.loads(stored.read_text()))
    for title, runs in results.items():
        print(f"\n{folder.name}, {title}: the mean, and splits {splits}")
        for name in runs[0]:
            values = [run[name] for run in runs]
            print(f"  {name:32} {np.mean(values):8.3f}  {np.round(values, 3)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folders", type=Path, nargs=2)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--splits", nargs="+", type=int, default=[3, 4, 5])
    arguments = parser.parse_args()
    for part in arguments.parts:
        for folder, other in arguments.folders, arguments.folders[::-1]:
            measure(folder, other, PARTS[part], arguments.splits, arguments.out)


if __name__ == "__main__":
    main()
