"""The `finetune` command."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from torch_lowrank import vision
from torch_lowrank.cli.results import write_results
from torch_lowrank.io.models import remove_model
from torch_lowrank.vision.continuing import new_rows
from torch_lowrank.vision.runtime import is_main_process
from torch_lowrank.vision.storage import settings


def run(
    images: vision.ImageSet, out: Path, *, test: float, seed: int, overwrite: bool, **options: Any
) -> None:
    start = options["backbone"]
    if not isinstance(start, str | vision.ImageClassifier):
        raise ValueError(f"--from needs a model that finetune saved, not a {type(start).__name__}")
    rest, held = _hold_out(images, start, test, seed)
    if held is not None:  # a bad test image must not cost a whole run
        channels = rest.channels if isinstance(start, str) else start.channels
        held.check(channels)
        held.targets([*rest.classes, *([] if isinstance(start, str) else start.classes)])
    checkpoint = out / "checkpoint"
    try:
        model = vision.finetune(rest, seed=seed, checkpoint=checkpoint, **options)
    except KeyboardInterrupt:
        if checkpoint.exists():
            print("Interrupted. Run the same command again to resume.")
        raise
    if not is_main_process():
        return
    model.save(out, overwrite=overwrite)

    unit = "single images" if images.groups is None else f"{len(set(images.groups))} groups"
    unit = unit if images.stated() is None else "its own folders"
    last, name = model.history[-1], start if isinstance(start, str) else "the earlier model"
    report = [
        f"{images.root}: {len(images)} images of {len(images.classes)} classes, split by {unit}",
        f"Kept epoch {last['kept_epoch']} of {last['epoch']}, "
        f"at stage {settings(model)['stage']} of {name}",
    ]
    figures = {"contributions": vision.plot_contributions(model, held or images)}
    evaluation = None
    if held is not None:
        evaluation = vision.evaluate(model, held, workers=options["workers"], progress=True)
        report += [f"On {len(held)} images that training never saw:", str(evaluation)]
        figures["confusion"] = vision.plot_confusion(evaluation)
        figures["mistakes"] = vision.plot_mistakes(model, evaluation)
    write_results(out, report, figures, evaluation)
    remove_model(checkpoint)


def _hold_out(
    images: vision.ImageSet, start: str | vision.ImageClassifier, test: float, seed: int
) -> tuple[vision.ImageSet, vision.ImageSet | None]:
    if not test:
        parts = (
            None
            if images.parts is None
            else np.where(images.parts == "test", "train", images.parts)
        )
        return replace(images, parts=parts), None
    if isinstance(start, str):
        return images.split(test, seed=seed)
    held = new_rows(start, images, test, seed)
    return images.subset(~held), images.subset(held)
