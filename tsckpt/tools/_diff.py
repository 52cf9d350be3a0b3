"""How two checkpoints differ."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tsckpt._api.reader import Checkpoint, handle_of
from tsckpt._core.casts import computable
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.slices import Shape, whole_box
from tsckpt._core.types import Array, Path
from tsckpt._formats.tensorflow.object_graph import GRAPH_KEY
from tsckpt._transfer.workers import Meter, Progress
from tsckpt.tools._reading import array_bytes, dtype_of, open_checkpoint, portions, read_box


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
    with open_checkpoint(a, storage_options) as old, open_checkpoint(b, storage_options) as new:
        # An export is complete without the object graph, which only TensorFlow has a use for.
        could_have_graphs = all(handle_of(one).format.holds_object_graph for one in (old, new))
        lone = (old.keys() ^ new.keys()) - (set() if could_have_graphs else {GRAPH_KEY})
        shared = [name for name in old if name in new]
        meter = Meter(progress, array_bytes(old, shared))
        changes = [_compare(old, new, name, rtol, atol, meter) for name in shared]
        meter.finish()
        return Difference(
            added=[name for name in new if name in lone],
            removed=[name for name in old if name in lone],
            changed=[change for change in changes if change],
            unchanged_count=changes.count(None),
        )


def _compare(
    old: Checkpoint, new: Checkpoint, name: str, rtol: float, atol: float, meter: Meter
) -> Change | None:
    first, second = dtype_of(old, name), dtype_of(new, name)
    dtypes, shapes = (first.name, second.name), (old[name].shape, new[name].shape)
    if shapes[0] != shapes[1] or (first != second and "O" in (first.kind, second.kind)):
        meter.advance(array_bytes(old, [name]))
        return Change(name, dtypes, shapes, None, None)
    count, largest = 0, None
    for box in portions(whole_box(shapes[0])):
        a, b = read_box(old[name], box).reshape(-1), read_box(new[name], box).reshape(-1)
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
