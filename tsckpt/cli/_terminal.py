"""Prints lines, tables, JSON and the progress bar."""

import contextlib
import dataclasses
import json
import math
import shutil
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO

import numpy as np

from tsckpt._core.text import printable
from tsckpt._core.types import Array
from tsckpt._transfer.workers import Progress

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
_MIN_NAME_COLUMNS = 20
_MAX_NAME_COLUMNS = 200


def print_lines(lines: Iterable[str], file: TextIO | None = None) -> None:
    """Print the lines with control characters escaped, since names come from untrusted files."""
    (file or sys.stdout).writelines(f"{printable(line)}\n" for line in lines)


def print_json(result: Any, **extra: Any) -> None:
    """Print a result's fields, and the `extra` keys, as one JSON object."""
    print(json.dumps(_to_json(result) | extra, indent=2, allow_nan=False))


def _to_json(value: Any) -> Any:
    """Convert a value to JSON's types. NaN and infinities become strings, and complex a pair."""
    if isinstance(value, str | int | None):
        return value
    if dataclasses.is_dataclass(value):
        return _to_json(vars(value))
    if isinstance(value, dict):
        return {key: _to_json(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return _to_json(as_printable(value).tolist())
    if isinstance(value, list | tuple):
        return list(map(_to_json, value))
    if isinstance(value, complex):
        return _to_json([value.real, value.imag])
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value if isinstance(value, float) and math.isfinite(value) else str(value)


def as_printable(array: Array) -> Array:
    """Return a quantized array as its plain integers, and any other array unchanged."""
    return array.view(array.dtype[0]) if array.dtype.names else array


def format_size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{size / 1024**power:.{1 if power else 0}f} {_UNITS[power]}"


def terminal_width() -> int | None:
    """Return the width of the terminal, or None if standard output is not one."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def table(rows: Sequence[Sequence[str]], right_aligned: int | None = None) -> Iterator[str]:
    """Yield the rows with their columns aligned. `right_aligned` is the index of one column.

    A first cell that would push the other columns off the terminal gets a line to itself.
    """
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(_display_width, column)) for column in zip(*cells, strict=True)]
    room = _MAX_NAME_COLUMNS
    if columns := terminal_width():
        room = max(columns - sum(width + 2 for width in widths[1:] if width), _MIN_NAME_COLUMNS)
    widths[:1] = [max((w for row in cells if (w := _display_width(row[0])) <= room), default=0)]
    for row in cells:
        if columns and _display_width(row[0]) > room:
            yield row[0]
            row[0] = ""
        gaps = [
            " " * (width - _display_width(cell)) for cell, width in zip(row, widths, strict=True)
        ]
        padded = [
            gap + cell if i == right_aligned else cell + gap
            for i, (cell, gap) in enumerate(zip(row, gaps, strict=True))
        ]
        if line := "  ".join(padded).rstrip():
            yield line


def _display_width(text: str) -> int:
    """Return the terminal columns that text takes, allowing for wide and combining characters."""
    if text.isascii():
        return len(text)
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide - sum(map(bool, map(unicodedata.combining, text)))


@contextlib.contextmanager
def progress_bar() -> Iterator[Progress | None]:
    """Yield a progress callback that draws a bar, or None if standard error is no terminal.

    The bar appears only after a second.
    """
    if not sys.stderr.isatty():
        yield None
        return
    from tqdm import tqdm

    with tqdm(
        unit="B", unit_scale=True, unit_divisor=1024, delay=1, leave=False, miniters=0
    ) as bar:

        def update(done: int, total: int | None) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield update
