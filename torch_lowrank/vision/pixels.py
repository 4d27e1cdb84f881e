"""The pixels of a set of images at one size: decoded in threads, and cached for training."""

import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self, TypeVar

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from torch_lowrank.vision.decoding import Picture
from torch_lowrank.vision.lighting import relative_to_level
from torch_lowrank.vision.resizing import FORMAT_1_GAP, FORMAT_1_RESIZE, RESIZES
from torch_lowrank.vision.spooling import spool

if TYPE_CHECKING:
    from torch_lowrank.vision.images import ImageSet

MEMORY_BYTES = 2**29
_LUMINANCE = torch.tensor([0.299, 0.587, 0.114])
_AHEAD = 64  # images that are decoded while the network is busy
_MOST_NAMED = 5

Result = TypeVar("Result")


def as_tensor(picture: Picture, name: object, size: int, channels: int, resize: str) -> Tensor:
    """(channels, size, size) in float32, with white at 1."""
    if (pixels := picture.for_network(channels)) is None:
        count = picture.pixels.shape[2] - picture.alpha
        raise ValueError(
            f"{name} has {count} channels, but the model or the others have {channels}"
        )
    pixels = RESIZES[resize](pixels, size) / np.float32(picture.white)
    return torch.from_numpy(pixels).permute(2, 0, 1).expand(channels, -1, -1)


@dataclass(frozen=True, eq=False)
class Pixels:
    """`images` as tensors (channels, size, size).

    Attributes:
        workers: threads that decode; by default one fewer than torch has, up to 8.
    """

    images: "ImageSet"
    size: int
    channels: int
    resize: str = "bicubic"
    workers: int | None = None
    cache: Tensor | None = None

    def __len__(self) -> int:
        return len(self.images)

    def subset(self, rows: np.ndarray) -> Self:
        cache = None if self.cache is None else self.cache[rows]
        return replace(self, images=self.images.subset(rows), cache=cache)

    def read(self, row: int) -> Tensor:
        draft = FORMAT_1_GAP * self.size if self.resize == FORMAT_1_RESIZE else None
        picture, name = self.images.picture(row, draft), self.images.name(row)
        return as_tensor(picture, name, self.size, self.channels, self.resize)

    def batches(self, rows: list[Tensor]) -> Iterator[Tensor]:
        """A batch (B, channels, size, size) for each tensor of row numbers."""
        if self.cache is not None:
            yield from (self.cache[batch] for batch in rows)
            return
        images = in_threads(self.read, torch.cat(rows).tolist(), self.workers)
        for batch in rows:
            yield torch.stack([next(images) for _ in batch])

    def cached(self, progress: bool = False) -> Self:
        """Decode every image now, and keep the pixels in memory or in a temporary file.

        If they would fill over half of the free disk, they are only checked.
        """
        if self.cache is not None:
            return self
        shape = self.channels, self.size, self.size
        room = max(shutil.disk_usage(tempfile.gettempdir()).free / 2, MEMORY_BYTES)
        if 4 * len(self) * np.prod(shape) > room:
            self.check(progress)
            return self
        images = self._each(self.read, progress)
        cache = spool(map(Tensor.numpy, images), shape, MEMORY_BYTES)
        return replace(self, cache=torch.from_numpy(cache))

    def check(self, progress: bool = False) -> None:
        deque(self._each(self.read, progress), maxlen=0)

    def grey(self, keep_brightness: bool) -> np.ndarray:
        """Matrices (n, size, size): the luminance of RGB, or the mean of other channels."""
        weights = _LUMINANCE if self.channels == 3 else torch.ones(self.channels) / self.channels

        def matrix(row: int) -> np.ndarray:
            image = self.read(row) if keep_brightness else relative_to_level(self.read(row))
            return (image.permute(1, 2, 0) @ weights).numpy()

        matrices = self._each(matrix, progress=True)
        return spool(matrices, (self.size, self.size), MEMORY_BYTES)

    def _each(self, read: Callable[[int], Result], progress: bool) -> Iterator[Result]:
        """`read` of each row, and at the end a ValueError that names the images that failed."""

        def attempt(row: int) -> Result | ValueError:
            try:
                return read(row)
            except ValueError as error:
                return error

        problems = []
        results = in_threads(attempt, list(range(len(self))), self.workers)
        for result in tqdm(
            results, "reading", len(self), delay=2, leave=False, disable=not progress
        ):
            if isinstance(result, ValueError):
                problems.append(str(result))
            else:
                yield result
        if problems:
            more = len(problems) - _MOST_NAMED
            raise ValueError("; ".join(problems[:_MOST_NAMED]) + f"; and {more} more" * (more > 0))


def in_threads(
    read: Callable[[int], Result], rows: list[int], workers: int | None
) -> Iterator[Result]:
    """`map`, a bounded way ahead of its consumer. Decoders release the interpreter's lock."""
    if workers is None:
        workers = min(8, torch.get_num_threads() - 1)
    if not workers:
        yield from map(read, rows)
        return
    with ThreadPoolExecutor(workers) as pool:
        waiting: deque[Future[Result]] = deque()
        for row in rows:
            waiting.append(pool.submit(read, row))
            if len(waiting) > _AHEAD:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)
