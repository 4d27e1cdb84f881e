"""The training loop: one process or several, with checkpoints."""

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm.auto import tqdm

from torch_lowrank.io.models import write_model
from torch_lowrank.optim import RiemannianAdamW
from torch_lowrank.vision import calibration, checkpoints, runtime, taps
from torch_lowrank.vision.augmentation import jitter
from torch_lowrank.vision.backbone import batch_norms
from torch_lowrank.vision.classifier import ImageClassifier
from torch_lowrank.vision.continuing import Replay, needs_replay
from torch_lowrank.vision.folders import Images
from torch_lowrank.vision.head import LowRankHead
from torch_lowrank.vision.net import LowRankNet
from torch_lowrank.vision.pixels import Pixels
from torch_lowrank.vision.recipe import Recipe, rate_factor, usual_rate

Augment = Callable[[Tensor], Tensor] | bool | None

_SHORT_RUN = 50  # steps, up to which the fitted head is the best start as it is
_IMAGES_FOR_START = 512
_LEAST_REPLAY_STEPS = 200  # a few new images are passed over more often, so that the head settles


def train(
    model: ImageClassifier,
    images: Images | Pixels,
    validation: Images | Pixels,
    recipe: Recipe,
    *,
    augment: Augment = True,
    init_head: bool = False,
    checkpoint: str | Path | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> ImageClassifier:
    """Train `model` in place, on its device, and leave it calibrated.

    It keeps the last epoch whose loss on `validation` is within a standard error of the least;
    the start counts as epoch 0. A trained model goes on as `finetune` describes.

    Args:
        augment: True for random turns, shifts and contrast; or a transform of one image (C, S, S).
        init_head: first fit a `LowRankHead` to the frozen features, if every class has images.
        checkpoint: a folder in which each epoch is saved, and from which the same run resumes.
    """
    device = model.mean.device
    progress = progress and runtime.is_main_process()
    images, validation = (
        model.pixels(part, labelled=True, workers=workers).cached(progress)
        for part in (images, validation)
    )
    sets = images.images, validation.images
    replay = Replay(model) if needs_replay(model, sets, recipe.backbone_lr) else None
    trained = bool(model.history or model.memories)
    if trained:
        model.add_classes(images.images.classes)
    if replay:
        recipe = replace(recipe, backbone_lr=0, epochs=max(recipe.epochs, 1))
    can_fit = isinstance(model.head, LowRankHead) and set(model.classes) <= set(sets[0].classes)
    init_head = init_head and can_fit and not replay
    calibration.measure_pixels(model, images)

    with runtime.process_group(device):
        runtime.share(model.state_dict().values())
        state, identity = None, None
        if checkpoint is not None:
            identity = checkpoints.identify(model, sets, recipe, augment, init_head)
            state = checkpoints.read_checkpoint(checkpoint, identity)
        if init_head and state is None:
            _start_head(model, images, recipe, progress)
        run = _Run(model, images, validation, recipe, augment, replay)
        if state is not None:
            run.restore(state)
        with runtime.frozen(run.idle):
            run.finish(checkpoint, identity, progress)

    model.load_state_dict(run.best)
    model.history = run.history
    if init_head or run.history[-1]["kept_epoch"] or not model.memories:
        model.views = recipe.views or (model.views if replay else 8 if augment is True else 1)
        calibration.calibrate(model, images, validation, recipe.class_weight, afresh=not replay)
    return model.eval()


def _start_head(model: ImageClassifier, images: Pixels, recipe: Recipe, progress: bool) -> None:
    """Fit the head to the frozen features: roughly and shrunken, if these are about to change.

    A fitted head is what a short run needs. In a long one it holds the backbone to its old
    features (Ash and Adams, "On warm-starting neural network training", 2020), so it is scaled
    down in proportion to the number of steps.
    """
    if not (recipe.epochs and recipe.head_lr) or recipe.backbone_lr == 0:
        model.init_head(images, class_weight=recipe.class_weight, progress=progress)
        return
    rows = images.images.thinned(_IMAGES_FOR_START)
    model.init_head(images.subset(rows), class_weight=recipe.class_weight, progress=progress)
    scale = min(1, _SHORT_RUN * recipe.batch_size / (recipe.epochs * len(images)))
    layer = model.head.layer
    with torch.no_grad():
        terms = layer.coef(), layer.bias, layer.gamma
        model.head.assign(*(None if term is None else scale * term for term in terms))


class _Run:
    """All that changes from epoch to epoch."""

    def __init__(
        self,
        model: ImageClassifier,
        images: Pixels,
        validation: Pixels,
        recipe: Recipe,
        augment: Augment,
        replay: Replay | None,
    ) -> None:
        self.model, self.images, self.validation = model, images, validation
        self.recipe, self.augment, self.replay = recipe, augment, replay
        self.device = model.mean.device
        self.dtype = runtime.fast_dtype(self.device) if recipe.mixed_precision else None
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        self.columns = images.images.columns(model.classes)
        self.truth = validation.images.columns(model.classes)[-1]
        self.class_weight = calibration.class_weights(
            recipe.class_weight, self.columns[-1].numpy(), len(model.classes)
        )
        self.history: list[dict[str, float]] = []
        self.best: dict[str, Tensor] = {}
        self.least_losses: Tensor | None = None
        self.rank, self.processes = runtime.rank_and_size()
        self.steps = math.ceil(len(images) / (self.processes * recipe.batch_size))
        self.passes = math.ceil(_LEAST_REPLAY_STEPS / (recipe.epochs * self.steps)) if replay else 1
        if isinstance(model.net, LowRankNet):
            model.net.backbone.to(memory_format=torch.channels_last)
        self._make_optimizer()

    def finish(self, checkpoint: str | Path | None, identity: Any, progress: bool) -> None:
        """Run the epochs that are left."""
        net, epochs = self.model.net, self.recipe.epochs
        if dist.is_initialized():
            net = DistributedDataParallel(
                net, find_unused_parameters=not isinstance(net, LowRankNet)
            )
        with tqdm(
            desc="training",
            total=epochs * self.passes * self.steps,
            initial=max(len(self.history) - 1, 0) * self.passes * self.steps,
            disable=not (progress and epochs),
        ) as bar:
            for epoch in range(len(self.history), epochs + 1):
                # A seed for each epoch makes a resumed run equal an unbroken one.
                with runtime.seeded(hash((self.recipe.seed, epoch, self.rank)), self.device):
                    loss = self._train_epoch(net, epoch, bar) if epoch else math.nan
                self._validate(loss)
                bar.set_postfix(epoch=epoch, error=self.history[-1]["validation_error"])
                if checkpoint is not None and self.rank == 0:
                    write_model(checkpoint, "checkpoint", self._state(identity), overwrite=True)

    def restore(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["weights"])
        self.optimizer.load_state_dict(state["optimizer"])
        for parameter, moments in self.optimizer.state.items():
            for name, saved in moments.items():  # a fused step needs the parameter's strides
                if isinstance(saved, Tensor) and saved.shape == parameter.shape:
                    moments[name] = torch.empty_like(parameter.data).copy_(saved)
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        self.history, self.best = state["history"], state["best"]
        self.least_losses = state["least_losses"]

    def _state(self, identity: dict[str, Any]) -> dict[str, Any]:
        return {
            "identity": identity,
            "history": self.history,
            "least_losses": self.least_losses,
            "scaler": self.scaler.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "weights": dict(self.model.state_dict()),
            "best": self.best,
        }

    def _make_optimizer(self) -> None:
        recipe, net = self.recipe, self.model.net
        head = list(self.model.head.parameters())
        backbone = [p for p in net.parameters() if p not in set(head)]
        backbone_lr = usual_rate(net) if recipe.backbone_lr is None else recipe.backbone_lr
        self.backbone_is_frozen = not backbone_lr
        self.idle: list[nn.Parameter] = []
        groups = []
        for part, rate in (head, recipe.head_lr), (backbone, backbone_lr):
            self.idle += [] if rate else part
            for decays in True, False:
                if params := [p for p in part if (p.ndim > 1) == decays]:
                    decay = recipe.weight_decay * decays
                    groups.append({"params": params, "peak_lr": rate, "weight_decay": decay})
        if recipe.epochs and not (recipe.head_lr or backbone_lr):
            raise ValueError("with head_lr=0 and a frozen backbone there is nothing to train")
        self.optimizer = RiemannianAdamW(groups, fused=self.device.type in ("cpu", "cuda") or None)

    def _rows(self, epoch: int) -> list[Tensor]:
        """This process's batches: as many as the others have, and all of nearly one size."""
        generator = torch.Generator().manual_seed(hash((self.recipe.seed, epoch)))
        rows: list[Tensor] = []
        for _ in range(self.passes):
            order = torch.randperm(len(self.images), generator=generator)
            order = order[torch.arange(len(order) + -len(order) % self.processes) % len(order)]
            rows += order[self.rank :: self.processes].tensor_split(self.steps)
        return rows

    def _train_epoch(self, net: nn.Module, epoch: int, bar: tqdm) -> float:
        """Returns the mean loss."""
        batches = self._rows(epoch)
        weight = self.class_weight.to(self.device)
        total = torch.zeros((), device=self.device)
        # One image has no batch statistics worth the name.
        net.train(not self.backbone_is_frozen)
        for norm in batch_norms(net) if len(batches[-1]) == 1 else ():
            norm.eval()
        for step, (rows, images) in enumerate(
            zip(batches, self.images.batches(batches), strict=True)
        ):
            factor = rate_factor((epoch - 1 + (step + 0.5) / len(batches)) / self.recipe.epochs)
            for group in self.optimizer.param_groups:
                group["lr"] = group["peak_lr"] * factor
            *z, targets = (runtime.to_device(column[rows], self.device) for column in self.columns)
            images = self._augmented(images)
            with self._autocast():
                logits = taps.call(net, images, *z).float()
            losses = F.cross_entropy(
                logits, targets, reduction="none", label_smoothing=self.recipe.label_smoothing
            )
            loss = (losses * weight[targets]).mean()
            total += loss.detach()
            self.optimizer.zero_grad()
            self.scaler.scale(self.replay.mixed_with(loss) if self.replay else loss).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            bar.update()
        self.optimizer.zero_grad()
        return total.item() / len(batches)

    def _augmented(self, images: Tensor) -> Tensor:
        if callable(self.augment):
            images = torch.stack([self.augment(image) for image in images])
        images = self.model.normalize(images)
        return taps.in_best_layout(
            self.model.net, jitter(images) if self.augment is True else images
        )

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype is not None)

    def _validate(self, training_loss: float) -> None:
        """Add a line to the history, and keep the weights unless earlier ones beat them."""
        model, epoch = self.model, len(self.history)
        runtime.share(model.buffers())  # each process has its own batch statistics
        with runtime.evaluating(model), self._autocast():
            batches = model.batches(self.validation, batch_size=self.recipe.batch_size)
            logits = torch.cat([model.run(*batch)[0] for batch in batches]).float().cpu()
        if not logits.isfinite().all():
            raise ValueError(f"training diverged in epoch {epoch}; lower the rates")
        losses = calibration.fit_temperature(logits, self.truth, self.class_weight)[1]
        if self.least_losses is None or losses.mean() < self.least_losses.mean():
            self.least_losses = losses
        excess = losses - self.least_losses
        # New images alone cannot judge a model that must also serve the old ones.
        keep = (
            self.replay is not None
            or excess.mean() <= excess.std(correction=0) / len(excess) ** 0.5
        )
        if keep:
            self.best = deepcopy(dict(model.state_dict()))
        self.history.append(
            {
                "epoch": epoch,
                "training_loss": training_loss,
                "validation_loss": losses.mean().item(),
                "validation_error": (logits.argmax(1) != self.truth).double().mean().item(),
                "kept_epoch": epoch if keep else self.history[-1]["kept_epoch"],
            }
        )
