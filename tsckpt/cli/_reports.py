"""What the commands other than `ls` print.

The tools' hints, as they read on the command line.
"""

from __future__ import annotations

import math
import reprlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from tsckpt._core.text import counted
from tsckpt._values.object_graph import VALUE_SUFFIX
from tsckpt.cli._terminal import as_printable, size_text, table, terminal_width
from tsckpt.tools import _hints
from tsckpt.tools._common.reading import EDGE_ITEMS

if TYPE_CHECKING:
    from tsckpt.tools import Change, Conversion, Difference, Summary, Verdict

_BAR_COLUMNS = 36
_LEAST_FOR_HISTOGRAM = 10
_STRING_LETTERS = 200
_WITH_FLAGS = {
    _hints.REPLACE: "--force replaces it",
    _hints.USE_AS_PREFIX: "to use it as a prefix, add --format v2",
    _hints.EXCLUDE_OR_CAST: "use --exclude, or for floats, --cast float32",
    _hints.EXCLUDE_OR_SALVAGE: "--exclude leaves it out, and --salvage all that cannot be read",
    _hints.DROP_THE_GRAPH: "--plain-names leaves the graph out",
    _hints.USE_PLAIN_NAMES: "--plain-names would give the tensors their variables' names",
    _hints.KEEP_TEXT: "--keep-text would keep them",
    _hints.STRIP_INSTEAD: "--strip-optimizer would keep the weights",
}


def summary(found: Summary) -> Iterator[str]:
    yield f"{_short(found.name)}: {found.dtype} {list(found.shape)}"
    yield ""
    yield from _values(found)
    size = math.prod(found.shape)
    if size < 2 or found.dtype in ("string", "variant"):
        return
    yield ""
    numbers = {"min": found.min, "max": found.max, "mean": found.mean}
    words = [
        f"{label} {_number(number)}" for label, number in numbers.items() if number is not None
    ]
    if "float" in found.dtype or "complex" in found.dtype:
        words += f"NaN {found.nan_count:,}", f"Inf {found.inf_count:,}"
    yield ("magnitudes: " if "complex" in found.dtype else "") + "   ".join(words)
    if len(found.histogram) > 1 and size > _LEAST_FOR_HISTOGRAM:
        yield ""
        yield from _histogram(found.histogram)


def _values(found: Summary) -> list[str]:
    array = found.edges if found.values is None else found.values
    if array is None:
        return ["(there are too many axes to abridge; choose a part)"]
    abridged = reprlib.Repr()
    abridged.maxother = _STRING_LETTERS if array.size > 1 else sys.maxsize
    text = np.array2string(
        as_printable(array),
        max_line_width=(terminal_width() or 80) - 1,
        threshold=0 if found.values is None else sys.maxsize,
        edgeitems=EDGE_ITEMS,
        formatter={"object": abridged.repr},
    )
    return text.split("\n")


def _histogram(bins: list[tuple[float, float, int]]) -> Iterator[str]:
    most = max(count for _, _, count in bins)
    labels = [f">= {_number(low, 4)}" for low, _, _ in bins]
    bars = ["#" * math.ceil(_BAR_COLUMNS * count / most) for _, _, count in bins]
    return table(list(zip(labels, (f"{count:,}" for _, _, count in bins), bars, strict=True)), 1)


def verdict(found: Verdict, finite: bool) -> Iterator[str]:
    yield from found.problems
    parts = found.checkpoints
    if not parts or (len(parts) == 1 and parts[0].problems == found.problems):
        yield _outcome(found, finite)
    else:
        yield from (_outcome(part, finite) for part in parts)
        outcome = "OK" if found.ok else counted(len(found.problems), "problem")
        yield f"{found.path}: {outcome}, {counted(len(parts), 'checkpoint')}"
    yield from (f"({note})" for note in found.notes)


def _outcome(found: Verdict, finite: bool) -> str:
    count = counted(found.tensor_count, "tensor")
    if found.format is None:
        return f"{found.path}: it cannot be opened"
    if not found.ok:
        problems = counted(len(found.problems), "problem")
        return f"{found.path}: {problems}, in {len(found.damaged):,} of {count}"
    return f"{found.path}: OK, {count}, all finite" if finite else f"{found.path}: OK, {count}"


def difference(found: Difference) -> Iterator[str]:
    yield from (f"- {_short(name)}" for name in found.removed)
    yield from (f"+ {_short(name)}" for name in found.added)
    if found.changed:
        yield from table([(f"~ {_short(one.name)}", _change(one)) for one in found.changed])
    if found.same:
        yield f"no differences in {counted(found.unchanged_count, 'tensor')}"
        return
    counts = len(found.added), len(found.removed), len(found.changed), found.unchanged_count
    yield ""
    yield "{:,} added, {:,} removed, {:,} changed, {:,} unchanged".format(*counts)


def _change(change: Change) -> str:
    shapes = [list(shape) for shape in change.shapes]
    words = [f"{old} -> {new}" for old, new in (change.dtypes, shapes) if old != new]
    if change.count is not None:
        words.append(f"{change.count:,} of {math.prod(shapes[0]):,} differ")
    if change.max_difference is not None:
        words.append(f"max {_number(change.max_difference, 4)}")
    return ", ".join(words) or "the bytes differ"


def conversion(done: Conversion, dry_run: bool) -> Iterator[str]:
    if dry_run:
        yield from (f"drop    {_short(name)}" for name in done.dropped)
        for old, new in done.written.items():
            names = (_short(old), _short(new)) if _short(old) != _short(new) else (old, new)
            yield f"keep    {_short(old)}" if old == new else "rename  {} -> {}".format(*names)
        yield ""
    what = f"{counted(len(done.written), 'tensor')}, {size_text(done.nbytes)}"
    dropped = f"; {len(done.dropped):,} left out" if done.dropped else ""
    yield f"{'would write' if dry_run else 'wrote'} {done.path} ({done.format}): {what}{dropped}"


def _short(name: str) -> str:
    return name.removesuffix(VALUE_SUFFIX) or name


def _number(number: float, digits: int = 6) -> str:
    return str(number) if isinstance(number, int) else f"{number:.{digits}g}"


def with_flags(hint: str) -> str:
    """Reword a hint, or a note that ends in one."""
    start, separator, end = hint.rpartition("; ")
    return _WITH_FLAGS.get(hint) or start + separator + _WITH_FLAGS.get(end, end)
