"""A network together with all that is needed to use it on image files."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from torch_lowrank.io import atomic_write, write_model
from torch_lowrank.vision.backbone import Backbone
from torch_lowrank.vision.folders import read_images
from torch_lowrank.vision.images import ImageSet
from torch_lowrank.vision.net import LowRankNet
from torch_lowrank.vision.runtime import evaluating, make_loader
from torch_lowrank.vision.zoo import load_cnn

Images = ImageSet | str | Path


class ImageClassifier(nn.Module):
    """Maps RGB images in [0, 1], and covariates in their own units, to class probabilities.

    Args:
        net: the network, which sees (images − mean) / std.
        classes: the name of each of its outputs.
        covariates: the name of each column of z.

    Attributes:
        temperature: divides the logits, which calibrates the probabilities.
        history: a dict for each epoch that `train` ran.
    """

    mean: Tensor
    std: Tensor
    temperature: Tensor

    def __init__(
        self,
        net: LowRankNet,
        classes: Sequence[str],
        *,
        covariates: Sequence[str] = (),
        mean: Sequence[float] = (0.485, 0.456, 0.406),
        std: Sequence[float] = (0.229, 0.224, 0.225),
    ) -> None:
        super().__init__()
        layer = net.head.layer
        if (len(classes), len(covariates)) != (layer.out_features, layer.n_covariates):
            raise ValueError(
                f"got {len(classes)} class names and {len(covariates)} covariate names for a "
                f"network with {layer.out_features} classes and {layer.n_covariates} covariates"
            )
        self.net = net
        self.classes = [str(name) for name in classes]
        self.covariates = tuple(covariates)
        self.image_size = net.backbone.image_size
        self.resize = "bicubic"
        self.history: list[dict[str, float]] = []
        self.register_buffer("mean", net.head.mean.new_tensor(mean).view(3, 1, 1))
        self.register_buffer("std", net.head.mean.new_tensor(std).view(3, 1, 1))
        self.register_buffer("temperature", net.head.mean.new_ones(()))

    def forward(self, images: Tensor, z: Tensor | None = None) -> Tensor:
        """Map images (B, 3, S, S) in [0, 1] and z (B, p) to probabilities (B, K)."""
        return (self.net(self.normalize(images), z) / self.temperature).softmax(-1)

    def normalize(self, images: Tensor) -> Tensor:
        """What the network sees, on its device and in the layout that convolutions like best."""
        images = (images.to(self.mean, non_blocking=True) - self.mean) / self.std
        exporting = torch.compiler.is_exporting()  # a layout would tie the graph to a batch size
        return images if exporting else images.contiguous(memory_format=torch.channels_last)

    def init_head(
        self, images: ImageSet, *, class_weight: Any = None, progress: bool = False, **options: Any
    ) -> Self:
        """Fit the head to the frozen features of labelled images; see `LowRankNet.init_head`."""
        batches = self._batches(images, classes=self.classes, progress=progress, **options)
        self.net.init_head(
            batches, groups=images.groups, class_weight=class_weight, progress=progress
        )
        return self

    def predict(self, images: Images, **options: Any) -> np.ndarray:
        """The class name of each image of an `ImageSet`, a folder (sorted by path) or a file."""
        return np.array(self.classes)[self.logits(images, **options).argmax(1).numpy()]

    def predict_proba(self, images: Images, **options: Any) -> np.ndarray:
        """Calibrated probabilities (n, K), in the order of `classes`."""
        return (self.logits(images, **options) / self.temperature.item()).softmax(1).numpy()

    def logits(self, images: Images, **options: Any) -> Tensor:
        """Uncalibrated logits (n, K). The options are `batch_size`, `workers` and `progress`."""
        with evaluating(self):
            batches = self._batches(images, **options)
            return torch.cat([self.net(*batch).float().cpu() for batch in batches])

    def contributions(self, images: Images, **options: Any) -> np.ndarray:
        """Each position's part in each of the `logits`, (n, K, H, W)."""
        with evaluating(self):
            features = (self.net.backbone(x) for x, *_ in self._batches(images, **options))
            return torch.cat([self.net.head.contributions(f).cpu() for f in features]).numpy()

    def check_covariates(self, images: ImageSet) -> None:
        if images.covariates != self.covariates:
            raise ValueError(
                f"the model takes the covariates {list(self.covariates)}, "
                f"but the images in {images.root} come with {list(images.covariates)}"
            )

    def _batches(
        self,
        images: Images,
        *,
        classes: list[str] | None = None,
        batch_size: int = 32,
        workers: int | None = None,
        progress: bool = False,
    ) -> Iterator[list[Tensor]]:
        if not isinstance(images, ImageSet):
            images = read_images(images, covariates=self.covariates, labelled=False)
        self.check_covariates(images)
        dataset = images.dataset(self.image_size, classes=classes, resize=self.resize)
        loader = make_loader(dataset, self.mean.device, batch_size, workers)
        for pixels, *rest in tqdm(loader, "reading", delay=1, leave=False, disable=not progress):
            yield [self.normalize(pixels), *(column.to(self.mean.device) for column in rest)]

    def settings(self) -> dict[str, Any]:
        """What, beside the architecture and the state dict, makes up this model."""
        return {
            "classes": self.classes,
            "covariates": list(self.covariates),
            "image_size": self.image_size,
            "stage": self.net.backbone.stage,
            "rank": getattr(self.net.head.layer, "rank", None),
        }

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write a folder that `torch_lowrank.load` opens without the network or a download."""
        state = self.settings() | {
            "architecture": self._architecture(),
            "resize": self.resize,
            "history": self.history,
            "weights": dict(self.state_dict()),
        }
        write_model(path, "ImageClassifier", state, overwrite=overwrite)

    @classmethod
    def restore(cls, state: dict[str, Any], cnn: nn.Module | None = None) -> Self:
        """The model whose `save` wrote `state`; `torch_lowrank.load` calls this."""
        if cnn is None and state["architecture"] is None:
            raise ValueError("the model has a custom backbone; open it with load(path, cnn=...)")
        with torch.random.fork_rng([]):
            size = state["image_size"]
            net = LowRankNet(
                cnn or load_cnn(state["architecture"], pretrained=False, image_size=size),
                len(state["classes"]),
                rank=state["rank"],
                stage=state["stage"],
                image_size=size,
                n_covariates=len(state["covariates"]),
            )
        model = cls(net, state["classes"], covariates=state["covariates"])
        model.load_state_dict(state["weights"])
        model.history, model.resize = state["history"], state["resize"]
        return model.eval()

    def _architecture(self) -> str | None:
        """The name of a stock model that, given our weights, computes the same features."""
        ours = deepcopy(self.net.backbone).to("cpu", torch.float32)
        with torch.random.fork_rng([]):
            image = torch.randn(1, 3, self.image_size, self.image_size)
            for name in ours.likely_names:
                try:
                    cnn = load_cnn(name, pretrained=False, image_size=self.image_size)
                    stock = Backbone(cnn, stage=ours.stage, image_size=self.image_size)
                    stock.load_state_dict(ours.state_dict())
                    with evaluating(stock), evaluating(ours):
                        torch.testing.assert_close(stock(image), ours(image), rtol=1e-3, atol=1e-3)
                except (ValueError, RuntimeError, AssertionError):
                    continue
                return name
        return None

    def export(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write `forward`, for any batch size, as an .onnx file or a `torch.export` .pt2 file."""
        suffix = Path(path).suffix.lower()
        if suffix not in (".onnx", ".pt2"):
            raise ValueError(f"{path} must end in .onnx or .pt2")
        if suffix == ".onnx" and find_spec("onnxscript") is None:
            raise ModuleNotFoundError("ONNX needs the 'onnx' extra: pip install \".[onnx]\"")
        model: Any = deepcopy(self).cpu().to(memory_format=torch.contiguous_format).eval()
        model.net.head.layer = model.net.head.layer.to_dense()
        inputs = {"images": model.mean.new_zeros(2, 3, self.image_size, self.image_size)}
        if self.covariates:
            inputs["z"] = model.mean.new_zeros(2, len(self.covariates))
        example = tuple(inputs.values())
        batch = tuple({0: torch.export.Dim.DYNAMIC} for _ in inputs)
        with atomic_write(path, overwrite=overwrite) as draft:
            program = torch.export.export(model, example, dynamic_shapes=batch)
            if suffix == ".pt2":
                torch.export.save(program, draft)
            else:
                torch.onnx.export(
                    program,
                    f=draft,
                    input_names=list(inputs),
                    output_names=["probabilities"],
                    external_data=False,
                    verbose=False,
                )
