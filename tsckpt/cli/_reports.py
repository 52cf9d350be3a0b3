"""Formats the results of the commands other than `ls`, and the tools' hints, as text."""

import contextlib
import math
import reprlib
import sys
import time
from collections.abc import Iterator

import numpy as np

from tsckpt._core.text import counted
from tsckpt._values.object_graph import VALUE_SUFFIX
from tsckpt.cli._terminal import as_printable, format_size, table, terminal_width
from tsckpt.tools import Change, Conversion, Copied, Difference, Run, Summary, Verdict, _hints
from tsckpt.tools._inspect.show import EDGE_ITEMS

_BAR_COLUMNS = 36
_MIN_HISTOGRAM_VALUES = 10
_MAX_STRING_CHARS = 200
_WITH_FLAGS = {
    _hints.REPLACE: "--force replaces it",
    _hints.USE_AS_PREFIX: "to use it as a prefix, add --format v2",
    _hints.EXCLUDE_OR_CAST: "use --exclude, or for floats, --cast float32",
    _hints.EXCLUDE_OR_SALVAGE: "--exclude leaves it out, and --salvage all that cannot be read",
    _hints.DROP_THE_GRAPH: "--plain-names leaves the graph out",
    _hints.USE_PLAIN_NAMES: "--plain-names would give the tensors their variables' names",
    _hints.KEEP_TEXT: "--keep-text would keep them",
    _hints.GIVE_A_NAME: "--checkpoint-name chooses one",
    _hints.STEPS_OR_AFTER: "give either steps or --after",
    _hints.STRIP_INSTEAD: "--strip-optimizer would keep the weights",
}


def summary_lines(summary: Summary) -> Iterator[str]:
    yield f"{_short(summary.name)}: {summary.dtype} {list(summary.shape)}"
    yield ""
    yield from _value_lines(summary)
    size = math.prod(summary.shape)
    if size < 2 or summary.dtype in ("string", "variant"):
        return
    yield ""
    numbers = {"min": summary.min, "max": summary.max, "mean": summary.mean}
    words = [f"{label} {_format_number(n)}" for label, n in numbers.items() if n is not None]
    if "float" in summary.dtype or "complex" in summary.dtype:
        words += f"NaN {summary.nan_count:,}", f"Inf {summary.inf_count:,}"
    yield ("magnitudes: " if "complex" in summary.dtype else "") + "   ".join(words)
    if len(summary.histogram) > 1 and size > _MIN_HISTOGRAM_VALUES:
        yield ""
        yield from _histogram_lines(summary.histogram)


def _value_lines(summary: Summary) -> list[str]:
    array = summary.edges if summary.values is None else summary.values
    if array is None:
        return ["(there are too many axes to abridge; choose a part)"]
    abridged = reprlib.Repr()
    abridged.maxother = _MAX_STRING_CHARS if array.size > 1 else sys.maxsize
    text = np.array2string(
        as_printable(array),
        max_line_width=(terminal_width() or 80) - 1,
        threshold=0 if summary.values is None else sys.maxsize,
        edgeitems=EDGE_ITEMS,
        formatter={"object": abridged.repr},
    )
    return text.split("\n")


def _histogram_lines(bins: list[tuple[float, float, int]]) -> Iterator[str]:
    most = max(count for _, _, count in bins)
    labels = [f">= {_format_number(low, 4)}" for low, _, _ in bins]
    bars = ["#" * math.ceil(_BAR_COLUMNS * count / most) for _, _, count in bins]
    return table(list(zip(labels, (f"{count:,}" for _, _, count in bins), bars, strict=True)), 1)


def verdict_lines(verdict: Verdict, finite: bool) -> Iterator[str]:
    yield from verdict.problems
    parts = verdict.checkpoints
    if not parts or (len(parts) == 1 and parts[0].problems == verdict.problems):
        yield _verdict_line(verdict, finite)
    else:
        yield from (_verdict_line(part, finite) for part in parts)
        outcome = "OK" if verdict.ok else counted(len(verdict.problems), "problem")
        yield f"{verdict.path}: {outcome}, {counted(len(parts), 'checkpoint')}"
    yield from (f"({note})" for note in verdict.notes)


def _verdict_line(verdict: Verdict, finite: bool) -> str:
    """Return the one line that sums up a checkpoint's verdict."""
    count = counted(verdict.tensor_count, "tensor")
    if verdict.format is None:
        return f"{verdict.path}: it cannot be opened"
    if not verdict.ok:
        problems = counted(len(verdict.problems), "problem")
        return f"{verdict.path}: {problems}, in {len(verdict.damaged):,} of {count}"
    return f"{verdict.path}: OK, {count}, all finite" if finite else f"{verdict.path}: OK, {count}"


def difference_lines(diff: Difference) -> Iterator[str]:
    yield from (f"- {_short(name)}" for name in diff.removed)
    yield from (f"+ {_short(name)}" for name in diff.added)
    if diff.changed:
        yield from table([(f"~ {_short(one.name)}", _describe_change(one)) for one in diff.changed])
    if diff.same:
        yield f"no differences in {counted(diff.unchanged_count, 'tensor')}"
        return
    counts = len(diff.added), len(diff.removed), len(diff.changed), diff.unchanged_count
    yield ""
    yield "{:,} added, {:,} removed, {:,} changed, {:,} unchanged".format(*counts)


def _describe_change(change: Change) -> str:
    shapes = [list(shape) for shape in change.shapes]
    words = [f"{old} -> {new}" for old, new in (change.dtypes, shapes) if old != new]
    if change.count is not None:
        words.append(f"{change.count:,} of {math.prod(shapes[0]):,} differ")
    if change.max_difference is not None:
        words.append(f"max {_format_number(change.max_difference, 4)}")
    return ", ".join(words) or "the bytes differ"


def conversion_lines(result: Conversion, dry_run: bool) -> Iterator[str]:
    if dry_run:
        yield from (f"drop    {_short(name)}" for name in result.dropped)
        for old, new in result.written.items():
            names = (_short(old), _short(new)) if _short(old) != _short(new) else (old, new)
            yield f"keep    {_short(old)}" if old == new else "rename  {} -> {}".format(*names)
        yield ""
    what = f"{counted(len(result.written), 'tensor')}, {format_size(result.nbytes)}"
    dropped = f"; {len(result.dropped):,} left out" if result.dropped else ""
    verb = "would write" if dry_run else "wrote"
    yield f"{verb} {result.path} ({result.format}): {what}{dropped}"


def run_lines(run: Run) -> Iterator[str]:
    """Yield a table with a row for each step, and as many metrics as there is room for."""
    names = list(dict.fromkeys(name for step in run.steps for name in step.metrics))
    rows = [["step", "saved", "size", *names, ""]]
    for one in run.steps:
        flags = {"pinned": one.pinned, "abandoned": one.abandoned, "latest": one.step == run.latest}
        scores = [_format_number(one.metrics[n]) if n in one.metrics else "" for n in names]
        marks = ", ".join(flag for flag, is_set in flags.items() if is_set)
        rows.append(
            [str(one.step), _format_time(one.time), format_size(one.nbytes), *scores, marks]
        )
    widths, shown = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)], len(names)
    while shown and sum(widths[: 3 + shown]) + widths[-1] > (terminal_width() or math.inf):
        shown -= 1
    if run.steps:
        yield from table([[*row[: 3 + shown], row[-1]] for row in rows], 2)
        yield ""
    hidden = f"; --json has {counted(len(names) - shown, 'more metric')}" * (shown < len(names))
    yield f"{counted(len(run.steps), 'step')} in {run.path}{hidden}"


def removal_line(run: Run) -> str:
    steps = ", ".join(map(str, run.removed))
    what = f"step {steps}" if len(run.removed) == 1 else f"steps {steps}" if steps else "no step"
    rest = "none is left" if run.latest is None else f"the latest is now {run.latest}"
    return f"removed {what} from {run.path}; {rest}"


def copy_line(copied: Copied) -> str:
    step = "" if copied.step is None else f", as step {copied.step}"
    size = format_size(copied.nbytes)
    return f"copied {copied.source} to {copied.path} ({copied.format}): {size}{step}"


def _format_time(seconds: float | None) -> str:
    """Return a time in the local zone, or "" if it is unknown. A state file may hold any number."""
    with contextlib.suppress(ValueError, OverflowError, OSError):
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds)) if seconds else ""
    return ""


def _short(name: str) -> str:
    """Return a name without TensorFlow 2's "/.ATTRIBUTES/VARIABLE_VALUE" suffix."""
    return name.removesuffix(VALUE_SUFFIX) or name


def _format_number(number: float, digits: int = 6) -> str:
    return str(number) if isinstance(number, int) else f"{number:.{digits}g}"


def with_flags(hint: str) -> str:
    """Reword a hint, or a note that ends in one, to name flags instead of Python arguments."""
    start, separator, end = hint.rpartition("; ")
    return _WITH_FLAGS.get(hint) or start + separator + _WITH_FLAGS.get(end, end)
