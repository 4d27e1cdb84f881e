"""The training loop: one process or several, with checkpoints."""

import hashlib
import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from sklearn.utils.class_weight import compute_class_weight
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from tqdm.auto import tqdm

from torch_lowrank.io.models import INDEX, read_model, write_model
from torch_lowrank.optim import RiemannianAdamW
from torch_lowrank.vision import runtime
from torch_lowrank.vision.calibration import fit_temperature
from torch_lowrank.vision.classifier import ImageClassifier
from torch_lowrank.vision.images import ImageSet, flip_and_turn

_WARM_UP = 0.1  # of all steps


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train. The rates rise over a tenth of the steps, then fall along a cosine.

    Attributes:
        epochs: passes over the training images.
        batch_size: images for each step and process.
        head_lr, backbone_lr: peak rates of `RiemannianAdamW`. 0 freezes that part. The
            backbone's default is 3e-3 if it has batch normalisation, and 1e-4 otherwise.
        weight_decay: for matrices and kernels, not for biases and normalisation layers.
        class_weight: "balanced" makes each class count equally, however rare.
        mixed_precision: train in 16 bits where the device has them.
        seed: for the order of the images, the augmentation and dropout.
    """

    epochs: int = 15
    batch_size: int = 32
    head_lr: float = 1e-3
    backbone_lr: float | None = None
    weight_decay: float = 0.05
    class_weight: str | None = None
    mixed_precision: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        least = {"epochs": 0, "batch_size": 1, "head_lr": 0, "backbone_lr": 0, "weight_decay": 0}
        for name, bound in least.items():
            if (value := getattr(self, name)) is not None and not value >= bound:
                raise ValueError(f"{name}={value} must be at least {bound}")
        if self.class_weight not in (None, "balanced"):
            raise ValueError(f"class_weight={self.class_weight!r} must be None or 'balanced'")


def train(
    model: ImageClassifier,
    images: ImageSet,
    validation: ImageSet,
    recipe: Recipe,
    *,
    augment: Callable[[Tensor], Tensor] | None = flip_and_turn,
    checkpoint: str | Path | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> ImageClassifier:
    """Train `model` in place, on its device, and leave it calibrated at its best epoch.

    The best epoch has the least calibrated log loss on `validation`; the start counts as
    epoch 0. Each epoch is saved in the folder `checkpoint`, and a run found there is resumed.
    """
    for part in images, validation:
        model.check_covariates(part)
    device = model.mean.device
    progress = progress and runtime.is_main_process()
    targets = images.targets(model.classes)
    weight = compute_class_weight(
        recipe.class_weight, classes=np.arange(len(model.classes)), y=targets
    )
    with runtime.process_group(device):
        run = _Run(model, recipe, torch.tensor(weight, dtype=torch.float32))
        identity = asdict(recipe) | model.settings()
        identity |= {
            "backbone": model.net.backbone.likely_names,
            "images": _digest(images, validation),
        }
        if checkpoint is not None and has_checkpoint(checkpoint):
            run.restore(Path(checkpoint), identity)
        net = DistributedDataParallel(model.net) if dist.is_initialized() else model.net
        dataset = images.dataset(model.image_size, classes=model.classes, augment=augment)
        size, rank = (dist.get_world_size(), dist.get_rank()) if net is not model.net else (1, 0)
        sampler: DistributedSampler = DistributedSampler(dataset, size, rank, seed=recipe.seed)
        loader = runtime.make_loader(
            dataset, device, recipe.batch_size, workers, sampler=sampler, generator=None
        )
        with tqdm(
            desc="training",
            total=recipe.epochs * len(loader),
            initial=max(len(run.history) - 1, 0) * len(loader),
            disable=not (progress and recipe.epochs),
        ) as bar:
            for epoch in range(len(run.history), recipe.epochs + 1):
                sampler.set_epoch(epoch)
                # A seed for each epoch makes a resumed run equal an unbroken one.
                with runtime.seeded(hash((recipe.seed, epoch, rank)), device):
                    loss = run.train_epoch(net, loader, epoch, bar) if epoch else math.nan
                run.validate(validation, loss, workers)
                bar.set_postfix(epoch=epoch, error=run.history[-1]["validation_error"])
                if checkpoint is not None and rank == 0:
                    write_model(checkpoint, "checkpoint", run.state(identity), overwrite=True)
    model.load_state_dict(run.best)
    model.history = run.history
    return model.eval()


def has_checkpoint(checkpoint: str | Path | None) -> bool:
    return checkpoint is not None and Path(checkpoint, INDEX).exists()


def _digest(*sets: ImageSet) -> str:
    columns = [c.tolist() for s in sets for c in (s.files, s.labels, s.z) if c is not None]
    return hashlib.sha256(ascii(columns).encode()).hexdigest()[:16]


class _Run:
    """All that changes from epoch to epoch."""

    def __init__(self, model: ImageClassifier, recipe: Recipe, class_weight: Tensor) -> None:
        self.model, self.recipe, self.class_weight = model, recipe, class_weight
        self.device = model.mean.device
        self.dtype = runtime.fast_dtype(self.device) if recipe.mixed_precision else None
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        self.history: list[dict[str, float]] = []
        self.best: dict[str, Tensor] = {}
        head, backbone = model.net.head, model.net.backbone
        backbone.to(memory_format=torch.channels_last)
        backbone_lr = recipe.backbone_lr
        if backbone_lr is None:
            backbone_lr = 3e-3 if backbone.batch_norms() else 1e-4
        groups = []
        for part, rate in (head, recipe.head_lr), (backbone, backbone_lr):
            if not rate:
                part.requires_grad_(False)
            for decays in True, False:
                params = [p for p in part.parameters() if (p.ndim > 1) == decays]
                decay = recipe.weight_decay * decays
                groups.append({"params": params, "peak_lr": rate, "weight_decay": decay})
        self.optimizer = RiemannianAdamW([group for group in groups if group["params"]])

    def train_epoch(self, net: nn.Module, loader: DataLoader, epoch: int, bar: tqdm) -> float:
        """One pass over `loader`. Returns the mean loss."""
        net.train()
        weight = self.class_weight.to(self.device)
        total = torch.zeros((), device=self.device)
        for step, (images, *rest) in enumerate(loader, (epoch - 1) * len(loader)):
            done = (step + 0.5) / (self.recipe.epochs * len(loader))
            factor = min(done / _WARM_UP, 1) * (1 + math.cos(math.pi * done)) / 2
            for group in self.optimizer.param_groups:
                group["lr"] = group["peak_lr"] * factor
            if len(images) == 1:  # one image has no batch statistics worth the name
                self.model.net.backbone.eval()
            *z, targets = (column.to(self.device, non_blocking=True) for column in rest)
            with torch.autocast(self.device.type, self.dtype, enabled=self.dtype is not None):
                logits = net(self.model.normalize(images), *z)
            losses = F.cross_entropy(logits.float(), targets, weight, reduction="none")
            self.optimizer.zero_grad()
            self.scaler.scale(losses.mean()).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            total += losses.detach().mean()
            bar.update()
        return total.item() / len(loader)

    def validate(self, images: ImageSet, training_loss: float, workers: int | None) -> None:
        """Calibrate on `images`, add a line to the history and keep the model if it is the best."""
        if dist.is_initialized():
            for buffer in self.model.buffers():  # each process has its own batch statistics
                dist.broadcast(buffer, 0)
        logits = self.model.logits(images, batch_size=self.recipe.batch_size, workers=workers)
        if not logits.isfinite().all():
            raise ValueError(f"training diverged in epoch {len(self.history)}; lower the rates")
        targets = torch.from_numpy(images.targets(self.model.classes))
        temperature, loss = fit_temperature(logits, targets, self.class_weight)
        self.model.temperature.fill_(temperature)
        if all(loss < line["validation_loss"] for line in self.history):
            self.best = deepcopy(dict(self.model.state_dict()))
        self.history.append(
            {
                "epoch": len(self.history),
                "training_loss": training_loss,
                "validation_loss": loss,
                "validation_error": (logits.argmax(1) != targets).double().mean().item(),
            }
        )

    def state(self, identity: dict[str, Any]) -> dict[str, Any]:
        return {
            "identity": identity,
            "history": self.history,
            "scaler": self.scaler.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "weights": dict(self.model.state_dict()),
            "best": self.best,
        }

    def restore(self, checkpoint: Path, identity: dict[str, Any]) -> None:
        kind, state = read_model(checkpoint)
        if kind != "checkpoint":
            raise ValueError(f"{checkpoint} holds a saved {kind}, not a checkpoint")
        if changed := [key for key in identity if state["identity"].get(key) != identity[key]]:
            raise ValueError(
                f"{checkpoint} is from a run with other {', '.join(changed)}; "
                "repeat that run's settings, or remove the checkpoint to start afresh"
            )
        self.model.load_state_dict(state["weights"])
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        self.history, self.best = state["history"], state["best"]
