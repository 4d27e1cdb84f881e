"""The `finetune` command."""

from pathlib import Path
from typing import Any

from torch_lowrank import vision
from torch_lowrank.cli.results import write_results
from torch_lowrank.io.models import remove_model
from torch_lowrank.vision.runtime import is_main_process


def run(
    images: vision.ImageSet, out: Path, *, test: float, seed: int, overwrite: bool, **options: Any
) -> None:
    rest, held = images.split(test, seed=seed) if test else (images, None)
    if held is not None:
        held.check()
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

    best = min(model.history, key=lambda line: line["validation_loss"])
    unit = "single images" if images.groups is None else f"{len(set(images.groups))} groups"
    report = [
        f"{images.root}: {len(images)} images of {len(images.classes)} classes, split by {unit}",
        f"Kept epoch {best['epoch']} of {len(model.history) - 1}, "
        f"at stage {model.net.backbone.stage} of {options['backbone']}",
    ]
    figures = {"contributions": vision.plot_contributions(model, held or images)}
    if held is not None:
        evaluation = vision.evaluate(model, held, workers=options["workers"], progress=True)
        report += [f"On {len(held)} images that training never saw:", str(evaluation)]
        figures["confusion"] = vision.plot_confusion(evaluation)
    write_results(out, report, figures)
    remove_model(checkpoint)
