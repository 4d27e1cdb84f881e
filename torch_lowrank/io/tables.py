"""Text tables as spreadsheets save them, and CSV that is safe to open in one."""

import csv
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from torch_lowrank.io.atomic import atomic_write

MAX_TABLE_BYTES = 2**30
_HEADER_WITHIN = 50  # rows
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null"}
_NUMBER = r"[+-]?((\d+|[1-9]\d{{0,2}}([{0} '’]\d{{3}})+)([{1}]\d*)?|[{1}]\d+)([eE][+-]?\d+)?"
_NUMBER_WITH_MARK = {
    ".": re.compile(_NUMBER.format(",", ".")),
    ",": re.compile(_NUMBER.format(".", ",")),
}


def fold(text: str) -> str:
    """A form of `text` that ignores letter case, spacing and the Unicode composition."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _heading(text: str) -> str:
    return fold(re.sub("[_#-]", " ", text))


@dataclass(frozen=True)
class Table:
    """The rows under a header, by line number. Column names ignore case and spacing."""

    path: Path
    delimiter: str
    header: list[str]
    rows: dict[int, list[str]]

    def __contains__(self, column: str) -> bool:
        return _heading(column) in map(_heading, self.header)

    def text(self, column: str) -> list[str]:
        """The cells of a column, none of which may be empty."""
        found = [i for i, name in enumerate(self.header) if _heading(name) == _heading(column)]
        if len(found) != 1:
            raise ValueError(
                f"{self.path} has {len(found) or 'no'} columns named {column!r}; "
                f"its columns are {', '.join(self.header)}"
            )
        cells = [row[found[0]] if found[0] < len(row) else "" for row in self.rows.values()]
        for line, cell in zip(self.rows, cells, strict=True):
            if cell.lower() in _MISSING:
                raise self.error(line, f"{column!r} has no value ({cell!r})")
        return cells

    def categories(self, column: str) -> np.ndarray:
        """A column of labels or ids. Two spellings of what may be one name are refused."""
        cells = [unicodedata.normalize("NFC", cell) for cell in self.text(column)]
        spellings: dict[str, str] = {}
        for line, cell in zip(self.rows, cells, strict=True):
            if (first := spellings.setdefault(fold(cell), cell)) != cell:
                raise self.error(
                    line,
                    f"{column!r} holds both {first!r} and {cell!r}; spell them alike if they "
                    "are the same, or tell them apart by more than case and spacing",
                )
        return np.array(cells)

    def numbers(self, column: str) -> np.ndarray:
        """A column of numbers, written with a decimal point or a decimal comma throughout."""
        cells = [fold(cell).replace("−", "-") for cell in self.text(column)]
        marks = {".", ","}
        for line, cell in zip(self.rows, cells, strict=True):
            possible = {mark for mark in ".," if _NUMBER_WITH_MARK[mark].fullmatch(cell)}
            marks &= possible
            if not marks:
                cause = "has another decimal mark than the rest" if possible else "is not a number"
                raise self.error(line, f"{cell!r} in {column!r} {cause}")
        if len(marks) == 2:
            # Semicolons come from locales in which a point groups thousands.
            doubtful = re.compile("[.,]" if self.delimiter == ";" and self.header[1:] else ",")
            for line, cell in zip(self.rows, cells, strict=True):
                if doubtful.search(cell):
                    raise self.error(
                        line,
                        f"{cell!r} in {column!r} may hold decimals or thousands; save the column "
                        "without thousands separators, or with another number of decimals",
                    )
        mark, grouping = (".", ",") if "." in marks else (",", ".")
        plain = str.maketrans(mark, ".", grouping + " '’")
        return np.array([float(cell.translate(plain)) for cell in cells])

    def values(self, column: str) -> np.ndarray:
        """A column as numbers if most of its cells are numbers, else as categories."""
        cells = self.text(column)
        numeric = sum(bool(re.fullmatch(r"\W*\d[\W\deE]*", cell)) for cell in cells)
        return self.numbers(column) if 2 * numeric > len(cells) else self.categories(column)

    def error(self, line: int, cause: str) -> ValueError:
        return ValueError(f"{self.path}, line {line}: {cause}")


def read_table(path: str | Path, key: str) -> Table:
    """Read a table that has a column named `key`.

    That name settles the layout: the header is the widest row that holds it, under a comma, a
    semicolon, a tab or a bar as the separator. Lines above it and empty rows are skipped.
    """
    path = Path(path)
    text = _read_text(path)
    try:
        headers = [
            (line, row, delimiter)
            for delimiter in ";,\t|"
            for line, row in islice(_rows(text, delimiter, strict=False), _HEADER_WITHIN)
            if _heading(key) in map(_heading, row)
        ]
        if not headers:
            start = text.lstrip().partition("\n")[0].strip()[:80]
            raise ValueError(f"{path} has no column named {key!r}; it starts with {start!r}")
        header_line, header, delimiter = max(headers, key=lambda found: len(found[1]))
        rows = {line: row for line, row in _rows(text, delimiter) if line > header_line}
    except csv.Error as error:
        raise ValueError(f"{path} has a misplaced or unclosed quotation mark: {error}") from error
    table = Table(path, delimiter, header, rows)
    if not rows:
        raise table.error(header_line, "there are no rows under the header")
    for line, row in rows.items():
        if len(row) > len(header):
            raise table.error(line, f"{len(row)} cells under a header of {len(header)}")
    return table


def _read_text(path: Path) -> str:
    if (size := path.stat().st_size) > MAX_TABLE_BYTES:
        raise ValueError(f"{path} has {size:,} bytes; the limit for a table is {MAX_TABLE_BYTES:,}")
    content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))  # follows a byte-order mark
    except UnicodeDecodeError as error:
        raise ValueError(f'{path} is not Unicode text; save it as "CSV UTF-8"') from error


def _rows(text: str, delimiter: str, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    """Line numbers and cells of the rows that are not empty, less their trailing empty cells."""
    lines = StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    for row in reader:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield reader.line_num, cells


def write_table(
    path: str | Path, columns: Mapping[str, Sequence[Any] | np.ndarray], *, overwrite: bool = False
) -> None:
    """Write CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = StringIO()
    rows = [columns.keys(), *zip(*columns.values(), strict=True)]
    csv.writer(text).writerows(map(_inert, row) for row in rows)
    content = text.getvalue()
    with atomic_write(path, overwrite=overwrite) as draft:
        # Excel reads UTF-8 only after a byte-order mark, which ASCII can do without.
        draft.write_bytes(content.encode("ascii" if content.isascii() else "utf-8-sig"))


def class_columns(
    classes: Sequence[Any], probabilities: np.ndarray, unfamiliar: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """The columns that report a classifier's probabilities (n, K)."""
    columns = {"prediction": np.asarray(classes)[probabilities.argmax(1)]}
    columns |= {f"probability_{name}": p for name, p in zip(classes, probabilities.T, strict=True)}
    return columns if unfamiliar is None else columns | {"unfamiliar": unfamiliar}


def _inert(cell: Any) -> str:
    text = str(cell)
    formula = text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if formula and not _NUMBER_WITH_MARK["."].fullmatch(text) else text
