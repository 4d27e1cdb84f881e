"""The steps of `finetune` on a folder of simulated cell crops, with an untrained ResNet-18."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fits import Row, timed
from PIL import Image

from torch_lowrank.vision import finetune, read_image, read_images

SIZE, CLASSES = 128, 5


def rows(seed: int, scale: float, device: torch.device) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        _draw_cells(Path(folder), round(400 * scale), seed)
        images = read_images(folder)
        options = {"pretrained": False, "image_size": SIZE, "device": device, "progress": False}
        model = finetune(images, epochs=0, **options)
        single = finetune(images, epochs=0, views=1, **options)
        jobs: dict[str, Callable[[], Any]] = {
            "read": lambda: [read_image(images.root / file, SIZE).shape for file in images.files],
            "predict, eight views": partial(model.predict, images),
            "predict, one view": partial(single.predict, images),
            "init_head": partial(model.init_head, images),
            "finetune, one epoch": partial(finetune, images, epochs=1, **options),
        }
        for name, job in jobs.items():
            yield {"name": f"{name}, {len(images)} images", "ours": timed(job)[0]}


def _draw_cells(folder: Path, count: int, seed: int) -> None:
    """Noisy rings of 100 px, whose radius depends on the class."""
    rng = np.random.default_rng(seed)
    distance = np.hypot(*np.mgrid[-50:50, -50:50])[..., None]
    for index in range(count):
        label = index % CLASSES
        ring = np.exp(-((distance - 20 - 4 * label - 2 * rng.normal()) ** 2) / 20)
        pixels = (180 - 90 * ring + 8 * rng.normal(size=(100, 100, 3))).clip(0, 255)
        (folder / str(label)).mkdir(exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / str(label) / f"{index}.png")
