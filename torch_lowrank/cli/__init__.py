"""The `torch-lowrank` command."""

import sys
import warnings
from collections.abc import Sequence
from typing import Any

from torch_lowrank.cli.commands import app
from torch_lowrank.cli.messages import one_line


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. Bad input ends in one line on standard error and status 1."""
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            app(arguments, prog_name="torch-lowrank")
        except (ValueError, OSError, ModuleNotFoundError, MemoryError) as error:
            print(f"error: {one_line(error)}", file=sys.stderr)
            sys.exit(1)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {one_line(message)}", file=sys.stderr)
