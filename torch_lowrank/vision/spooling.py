"""Gathering an array that may not fit in memory."""

from collections.abc import Iterable
from tempfile import TemporaryFile

import numpy as np


def spool(chunks: Iterable[np.ndarray], row_shape: tuple[int, ...], budget: int) -> np.ndarray:
    """The chunks as one float32 array, mapped from a temporary file if it is over `budget` bytes.

    The file is written, not assigned to, so a full disk is an OSError and not a crash.
    """
    held = bytearray()
    with TemporaryFile() as file:
        for chunk in chunks:
            held += np.ascontiguousarray(chunk, np.float32).data
            if file.tell() + len(held) > budget:
                file.write(held)
                held.clear()
        if not file.tell():
            return np.frombuffer(held, np.float32).reshape(-1, *row_shape)
        file.flush()
        rows = file.tell() // (4 * int(np.prod(row_shape)))
        return np.memmap(file, np.float32, "r+", shape=(rows, *row_shape))  # outlives the file
