"""Errors in the command line's own terms."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_OPTIONS = {
    "overwrite=True": "--overwrite",
    "sample_axis=": "--sample-axis ",
    "group=False": "--no-group",
    "set backbone_lr": "set --backbone-lr",
    "give validation=": "give --validation",
    "keep_brightness=True": "--keep-brightness",
}


def one_line(problem: BaseException | str) -> str:
    if isinstance(problem, OSError) and problem.filename:
        return f"{problem.filename}: {problem.strerror}"
    text = " ".join(str(problem).split()) or type(problem).__name__
    for argument, option in _OPTIONS.items():
        text = text.replace(argument, option)
    return text


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Put the file's name before errors from code that sees only its arrays."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def check_output(out: Path, overwrite: bool, *, folder: bool) -> None:
    """Refuse, before any work is done, an output that is taken or cannot be written."""
    if out.exists() and out.is_dir() != folder:
        raise ValueError(f"{out} exists and is not a {'folder' if folder else 'file'}")
    taken = out.exists()
    if out.is_dir():  # an interrupted run leaves its checkpoint and hidden drafts
        taken = any(e.name != "checkpoint" and e.name[0] != "." for e in out.iterdir())
    if taken and not overwrite:
        raise FileExistsError(f"{out} exists already; pass --overwrite to replace it")
    nearest = next(
        path for path in (out / "_" if folder else out).absolute().parents if path.exists()
    )
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise ValueError(f"cannot write {out}: {nearest} is not a writable folder")
