"""How two checkpoints differ."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tsckpt._core.casts import computable
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.slices import Shape, whole_box
from tsckpt._core.types import Array, Path
from tsckpt._formats.tensorflow.object_graph import GRAPH_KEY
from tsckpt._transfer.workers import Meter, Progress
from tsckpt.tools._input import Input, blocks


@dataclass(frozen=True)
class Change:
    """A tensor that both checkpoints have, but not alike."""

    name: str
    dtypes: tuple[str, str]
    shapes: tuple[Shape, Shape]
    count: int | None  # of the elements that differ; None if they cannot be compared
    max_difference: float | None  # among those, if they are numbers; infinite for NaN against any


@dataclass(frozen=True)
class Difference:
    """What `diff` found."""

    added: list[str]  # only in the second
    removed: list[str]  # only in the first
    changed: list[Change]
    unchanged_count: int

    @property
    def same(self) -> bool:
        """Whether nothing was added, removed or changed."""
        return not (self.added or self.removed or self.changed)


def diff(
    a: Path,
    b: Path,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Difference:
    """Compares two checkpoints, whatever their formats and slices.

    Numbers are alike if `|a - b| <= atol + rtol * |b|`, or if both are NaN.
    """
    if not (rtol >= 0 and atol >= 0):
        raise InvalidArgumentError(f"rtol and atol must be 0 or more, not {rtol} and {atol}")
    with Input(a, storage_options) as old, Input(b, storage_options) as new:
        # An export is complete without the object graph, which only TensorFlow has a use for.
        is_export = not {old.catalog.format, new.catalog.format} <= {"v1", "v2"}
        lone = (old.entries.keys() ^ new.entries.keys()) - ({GRAPH_KEY} if is_export else set())
        shared = [name for name in old.entries if name in new.entries]
        meter = Meter(progress, old.array_bytes(shared))
        changes = [_compare(old, new, name, rtol, atol, meter) for name in shared]
        meter.finish()
        return Difference(
            added=[name for name in new.entries if name in lone],
            removed=[name for name in old.entries if name in lone],
            changed=[change for change in changes if change],
            unchanged_count=changes.count(None),
        )


def _compare(
    old: Input, new: Input, name: str, rtol: float, atol: float, meter: Meter
) -> Change | None:
    first, second = old.catalog.dtype(name), new.catalog.dtype(name)
    dtypes, shapes = (first.name, second.name), (old[name].shape, new[name].shape)
    if shapes[0] != shapes[1] or (first != second and "O" in (first.kind, second.kind)):
        meter.advance(old.array_bytes([name]))
        return Change(name, dtypes, shapes, None, None)
    count, largest = 0, None
    for box in blocks(whole_box(shapes[0])):
        a, b = old.read(name, box).reshape(-1), new.read(name, box).reshape(-1)
        if first.kind == "O":
            count += int((a != b).sum())
        elif first != second or not np.array_equal(a.view(np.uint8), b.view(np.uint8)):
            distances = _distances(computable(a, first), computable(b, second), rtol, atol)
            if distances.size:
                count += distances.size
                largest = max(largest or 0, distances.max().item())
        meter.advance(a.nbytes)
    return Change(name, dtypes, shapes, count, largest) if count or first != second else None


@np.errstate(all="ignore")
def _distances(a: Array, b: Array, rtol: float, atol: float) -> Array:
    """Between those elements that are not alike."""
    unequal = (a != b) & ~(np.isnan(a) & np.isnan(b))
    a, b = a[unequal], b[unequal]
    wide = np.result_type(a, b, np.float64)
    if np.result_type(a, b).kind in "biu":  # floats would round what lies beyond 2**53
        distances = np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)
    else:
        distances = np.abs(a.astype(wide) - b.astype(wide))
        distances[np.isnan(distances)] = np.inf
    is_close = np.isfinite(distances) & (distances <= atol + rtol * np.abs(b.astype(wide)))
    result: Array = distances[~is_close] if rtol or atol else distances
    return result
