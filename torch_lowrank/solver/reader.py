"""The one class that holds X, wherever it is stored and in whatever type."""

import warnings
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Samples = NDArray | Tensor

_CACHED_BYTES = 2**23  # a block that is still in the CPU's cache when it is read again
_BUFFER_BYTES = {"cpu": 2**25, "cuda": 2**30}
_BUFFERS_IN_PLACE = 8  # a block that needs no buffer has only to be short enough to interrupt
# Each block adds up sums of the size of a sample, which is dear unless it has many rows.
FEWEST_ROWS, _AMPLE_ROWS = 8, 128


class Reader:
    """X (n, m, q), less a `shift` (m, q), in the working type and on the working device.

    Blocks are views where X is already so. Otherwise each is converted into one reused buffer, so
    a memory map of any type costs only that buffer.
    """

    def __init__(self, X: Samples, dtype: torch.dtype, device: torch.device) -> None:
        self._n_samples, self._n_entries = len(X), X.shape[1] * X.shape[2]
        self._dtype, self._device = dtype, device
        self._source = _as_tensor(X) if _is_viewable(X) else X
        self._buffer: Tensor | None = None
        self._whole: Tensor | None = None  # X as (n, m·q), if it can be read in place
        self.buffer_rows = self._rows_in(_BUFFER_BYTES.get(device.type, _BUFFER_BYTES["cpu"]))
        self.shift: Tensor | None = None

    @property
    def most_rows(self) -> int:
        """The most samples that a block can hold."""
        return min(self.buffer_rows, self._n_samples) if self._whole is None else self._n_samples

    def move_to_device(self) -> None:
        """Keep X on the GPU if it fits there. Otherwise it streams."""
        if self._device.type == "cuda" and isinstance(self._source, Tensor):
            free, _ = torch.cuda.mem_get_info(self._device)
            if self._source.nbytes < 0.6 * free:
                self._source = self._source.to(self._device)

    def freeze(self) -> None:
        """Fix the `shift`. An X that fits in the buffer is then converted only once."""
        if self._n_samples <= self.buffer_rows:
            self._source = self._read(slice(None))
            self.shift = self._buffer = None
        if isinstance(self._source, Tensor) and self._is_ready(self._source):
            self._whole = self._source.view(self._n_samples, -1)

    def blocks(self, *, twice: bool) -> Iterator[tuple[slice, Tensor]]:
        """The rows of each block, and its samples (rows, m·q), to be read once or `twice`."""
        size = self.buffer_rows
        cached = min(self._rows_in(_CACHED_BYTES), size) if self._device.type == "cpu" else size
        if twice and self._n_samples > size and cached >= FEWEST_ROWS:
            size = cached
        elif self._whole is not None:
            size = max(_BUFFERS_IN_PLACE * size, _AMPLE_ROWS)
        else:
            size = min(size, max(cached, _AMPLE_ROWS))
        if self._whole is not None and self._n_samples <= size:
            yield slice(None), self._whole
            return
        for start in range(0, self._n_samples, size):
            rows = slice(start, start + size)
            yield rows, self._read(rows).view(-1, self._n_entries)

    def pick(self, index: Tensor) -> Tensor:
        """A copy of the samples at `index`."""
        source = self._source
        if isinstance(source, Tensor):
            picked = source.index_select(0, index.to(source.device))
        else:
            picked = _as_tensor(source[index.numpy()])
        picked = picked.to(self._device, self._dtype).contiguous()
        return picked if self.shift is None else picked.sub_(self.shift)

    def check_finite(self, result: Tensor) -> None:
        """NaN and infinity in X spread to whatever is computed from it, so X needs no scan."""
        if result.sum().isfinite():
            return
        for start in range(0, self._n_samples, self.buffer_rows):
            block = _as_tensor(self._source[start : start + self.buffer_rows])
            for sample, row, column in (~block.isfinite()).nonzero()[:1].tolist():
                raise ValueError(
                    f"X contains NaN or infinity: X[{start + sample}, {row}, {column}] is "
                    f"{block[sample, row, column].item()}"
                )

    def _is_ready(self, block: Tensor) -> bool:
        """Whether the products can take these samples as they are."""
        return (
            (block.dtype, block.device) == (self._dtype, self._device)
            and self.shift is None
            and block[0].is_contiguous()
            and block.stride(0) >= self._n_entries
        )

    def _read(self, rows: slice) -> Tensor:
        block = _as_tensor(self._source[rows])
        if self._is_ready(block):
            return block
        if self._buffer is None:
            shape = (min(self.buffer_rows, self._n_samples), *block.shape[1:])
            self._buffer = torch.empty(shape, dtype=self._dtype, device=self._device)
        staged = self._buffer[: len(block)].copy_(block.to(self._device))
        return staged if self.shift is None else staged.sub_(self.shift)

    def _rows_in(self, n_bytes: int) -> int:
        return max(n_bytes // (self._n_entries * self._dtype.itemsize), 2)


def _is_viewable(X: Samples) -> bool:
    return isinstance(X, Tensor) or (
        X.dtype.isnative and all(stride >= 0 and stride % X.itemsize == 0 for stride in X.strides)
    )


def _as_tensor(X: Samples) -> Tensor:
    if isinstance(X, Tensor):
        return X
    if not _is_viewable(X):
        X = np.array(X, dtype=X.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # only read
        return torch.from_numpy(X)
