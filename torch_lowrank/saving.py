"""One way to save and to open every kind of model."""

from pathlib import Path
from typing import Any

from torch import nn

from torch_lowrank.io import SavedModel, read_model


def save(model: Any, path: str | Path, *, overwrite: bool = False) -> None:
    """Write a fitted estimator or an `ImageClassifier` to a folder, as safetensors and JSON."""
    if isinstance(model, nn.Module) and hasattr(model, "save"):
        model.save(path, overwrite=overwrite)  # type: ignore[operator]
    else:
        from torch_lowrank.estimators.saving import save_estimator

        save_estimator(model, path, overwrite=overwrite)


def load(path: str | Path, *, cnn: nn.Module | None = None) -> Any:
    """Open a saved estimator or `ImageClassifier`, on the CPU. No code in the files is run.

    `cnn` is needed only for a backbone or network that is not a stock model of timm or torchvision.
    """
    return restore(read_model(path), cnn)


def restore(saved: SavedModel, cnn: nn.Module | None = None) -> Any:
    # Each kind brings its own heavy imports, and images an optional extra.
    if saved.kind in ("ImageClassifier", "checkpoint"):
        from torch_lowrank.vision.storage import restore_checkpoint, restore_classifier

        opener = restore_checkpoint if saved.kind == "checkpoint" else restore_classifier
        return opener(saved.state, cnn)
    from torch_lowrank.estimators.saving import restore_estimator

    return restore_estimator(saved)
