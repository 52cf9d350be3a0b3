"""The `show` command, which reads one tensor's values and computes its statistics."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tsckpt._api.checkpoint import reader_of
from tsckpt._api.stored import StoredTensor
from tsckpt._core.boxes import volume
from tsckpt._core.casts import computable
from tsckpt._core.errors import error_context
from tsckpt._core.selection import Selection, select
from tsckpt._core.slices import Shape
from tsckpt._core.types import Array, Path
from tsckpt._transfer.workers import Progress, ProgressTracker
from tsckpt.tools._common.names import Aliases
from tsckpt.tools._common.reading import open_checkpoint, read_box, split_box

_MAX_EDGE_VALUES = 20_000
_BINS = 10
EDGE_ITEMS = 3  # how many values are shown at each end of a long axis


@dataclass(frozen=True)
class Summary:
    """The result of `show`.

    The statistics cover only finite values. For complex numbers they describe the magnitudes.
    `min`, `max` and `mean` are None if there is no finite number.

    Attributes:
        name: The tensor's full name.
        dtype: The name of its dtype.
        shape: The shape of the requested part.
        values: The requested part, or None if it has more than `max_values` elements.
        edges: If `values` is None, the part with each long axis cut to its first 4 and last 3
            positions. None otherwise, or if even that would be too large.
        min: The smallest value.
        max: The largest value.
        mean: The mean.
        nan_count: The number of NaNs.
        inf_count: The number of infinities.
        histogram: Up to 10 bins, each `(low, high, count)`. Only the last includes `high`.
    """

    name: str
    dtype: str
    shape: Shape
    values: Array | None
    edges: Array | None
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    nan_count: int = 0
    inf_count: int = 0
    histogram: list[tuple[float, float, int]] = field(default_factory=list)


def show(
    path: Path,
    name: str,
    index: Any = ...,
    *,
    max_values: int = 1000,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Summary:
    """Return the values and statistics of one tensor, or of a part of it.

    Args:
        path: The checkpoint, given by any path that `tsckpt.open` accepts.
        name: Any name that `ls` shows for the tensor.
        index: The part to summarise, as a basic NumPy index. The default is the whole tensor.
        max_values: Return only the edges of a part that has more elements than this.
        progress: A function that is called with `(done_bytes, total_bytes)` as the work advances.
        storage_options: Options for the fsspec file system of a path that is a URL.

    Returns:
        A `Summary`.

    Raises:
        CheckpointNotFoundError: There is no checkpoint at the path, or a data file is missing.
        TensorNotFoundError: No tensor has that name.
        InvalidArgumentError: The index is invalid, or several variables have that name.
        DataLossError: The checkpoint is damaged.
        UnimplementedError: tsckpt does not support the tensor's dtype.

    Example:
        >>> import tsckpt
        >>> tsckpt.save("model", {"w": [1.0, 2.0, 6.0]})
        >>> summary = tsckpt.tools.show("model", "w")
        >>> summary.min, summary.max, summary.mean
        (1.0, 6.0, 3.0)
    """
    with open_checkpoint(path, storage_options) as source:
        tensor = Aliases(source).find(name)
        key, dtype = tensor.name, reader_of(source).dtype(tensor.name)
        with error_context(source.path, key):
            selection = select(index, tensor.shape)
        size = volume(selection.ranges)
        values = tensor.read(index) if size <= max_values else None
        edges = _read_edges(tensor, selection) if values is None else None
        summary = Summary(key, dtype.name, selection.shape, values, edges)
        if dtype.kind == "O":
            return summary
        tracker = ProgressTracker(progress, 2 * size * dtype.itemsize)

        def read_blocks() -> Iterator[Array]:
            for box in split_box(selection.ranges):
                yield computable(block := read_box(tensor, box), dtype).reshape(-1)
                tracker.advance(block.nbytes)

        with np.errstate(all="ignore"):
            summary = _add_statistics(summary, read_blocks)
        tracker.finish()
        return summary


def _read_edges(tensor: StoredTensor, selection: Selection) -> Array | None:
    """Read both ends of each long axis of the selection, or return None if that is too much.

    Each long axis keeps 7 positions. NumPy prints "..." in place of the middle one, so the result
    prints just as the whole selection would.
    """
    kept = 2 * EDGE_ITEMS + 1
    shape = tuple(min(dim, kept) for dim in selection.shape)
    if math.prod(shape) > _MAX_EDGE_VALUES:
        return None
    edges = np.empty(shape, tensor.dtype)
    ends = [np.s_[: EDGE_ITEMS + 1], np.s_[-EDGE_ITEMS:]]
    choices = [ends if len(axis) > kept else [np.s_[:]] for axis in selection.ranges]
    ascending = edges[selection.to_axes]
    for corner in itertools.product(*choices):
        box = tuple(axis[end] for axis, end in zip(selection.ranges, corner, strict=True))
        ascending[(*corner, ...)] = read_box(tensor, box)
    return edges


def _add_statistics(summary: Summary, read_blocks: Callable[[], Iterator[Array]]) -> Summary:
    """Return the summary with statistics. The histogram takes a second pass over the blocks."""
    size = math.prod(summary.shape)
    scale = 2.0 ** -size.bit_length()  # exact, and keeps a sum of large values finite
    extremes: list[Any] = []
    count, nans, total = 0, 0, 0.0
    for block in read_blocks():
        nans += int(np.isnan(block).sum())
        if (finite := _finite_values(block)).size:
            extremes = [min([finite.min(), *extremes]), max([finite.max(), *extremes])]
            count += finite.size
            total += float(np.multiply(finite, scale, dtype=np.float64).sum())
    summary = replace(summary, nan_count=nans, inf_count=size - count - nans)
    if not count:
        return summary
    low, high = (extreme.item() for extreme in extremes)
    bounds = _bin_bounds(low, high)
    counts = sum(np.histogram(_finite_values(block), bounds)[0] for block in read_blocks())
    bins = list(
        zip(bounds[:-1].tolist(), bounds[1:].tolist(), np.asarray(counts).tolist(), strict=True)
    )
    return replace(summary, min=low, max=high, mean=total / count / scale, histogram=bins)


def _finite_values(block: Array) -> Array:
    """Return the finite values, or magnitudes if complex, in a dtype that suits statistics."""
    if block.dtype.kind in "biu":
        return block.view(np.uint8) if block.dtype == bool else block
    finite: Array = block[np.isfinite(block)]
    if block.dtype.kind == "c":
        return np.abs(finite.astype(np.complex128)).clip(max=np.finfo(np.float64).max)
    return finite.astype(np.float32) if block.dtype == np.float16 else finite


def _bin_bounds(low: float, high: float) -> Array:
    """Return the histogram's bin edges. Each bin but the last excludes its upper edge."""
    if isinstance(low, int) and isinstance(high, int):
        width = (high - low) // _BINS + 1
        return np.array([*range(low, high + 1, width), high], np.uint64 if low >= 0 else np.int64)
    fraction = np.linspace(0, 1, _BINS + 1)
    spaced = low * (1 - fraction) + high * fraction  # high - low may overflow
    bounds = np.unique(spaced.clip(low, high))
    return bounds if len(bounds) > 1 else np.array([low, high])
