"""Geometry of boxes, the rectangular parts of a tensor: overlaps, gaps and tiling."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from tsckpt._core.slices import Box, Shape, shape_of
from tsckpt._core.types import Array

_LEAF_SIZE = 64


class _Node:
    """A node of a `BoxTree`: some boxes, and their bounding box from `low` to `high`."""

    def __init__(self, lows: Array, highs: Array, members: Array) -> None:
        self._lows, self._highs, self.members = lows, highs, members  # the last indexes the others
        self.low: list[int] = lows[members].min(axis=0).tolist()
        self.high: list[int] = highs[members].max(axis=0).tolist()

    @functools.cached_property
    def children(self) -> list["_Node"]:
        """Its two halves, or none for a leaf. One query so builds only its own path of the tree."""
        if len(self.members) <= _LEAF_SIZE or not self.low:
            return []
        # Halve along the axis where the boxes are thinnest, relative to their spread.
        low, high = self._lows[self.members], self._highs[self.members]
        axis = np.argmin((high - low).mean(axis=0) / np.subtract(self.high, self.low))
        halves = np.array_split(self.members[np.argsort(low[:, axis], kind="stable")], 2)
        return [_Node(self._lows, self._highs, half) for half in halves]


class BoxTree:
    """A bounding-volume tree over the stored slices of a tensor.

    It keeps queries about n boxes from taking O(n * n) time, whether or not they form a grid. It is
    made from two arrays with a row for each box: its first corner, and the corner after its last.
    """

    def __init__(self, low: Array, high: Array) -> None:
        self._low, self._high = low, high
        nonempty = np.flatnonzero((high > low).all(axis=1))
        self._roots = [_Node(low, high, nonempty)] if nonempty.size else []

    @classmethod
    def of(cls, boxes: Sequence[Box]) -> "BoxTree":
        """Return a tree over one or more boxes."""
        low = np.array([[axis.start for axis in box] for box in boxes], np.int64)
        return cls(low, np.array([[axis.stop for axis in box] for box in boxes], np.int64))

    def box(self, number: int) -> Box:
        return tuple(map(range, self._low[number].tolist(), self._high[number].tolist()))

    def subtree(self, numbers: list[int]) -> "BoxTree":
        """Return a tree over some of the boxes, which it numbers from 0."""
        return BoxTree(self._low[numbers], self._high[numbers])

    def _intersecting(self, members: Array, low: list[int], high: list[int]) -> Array:
        """Return those of `members` that intersect the box with corners `low` and `high`."""
        touches = (self._low[members] < high) & (self._high[members] > low)
        result: Array = members[touches.all(axis=1)]
        return result

    def touching(self, box: Box) -> list[int]:
        """Return the sorted indices of the boxes that intersect `box`, ignoring its steps."""
        low, high = [axis[0] for axis in box], [axis[-1] + 1 for axis in box]
        found: list[int] = []
        pending = list(self._roots)
        while pending:
            node = pending.pop()
            if all(map(int.__lt__, node.low, high)) and all(map(int.__gt__, node.high, low)):
                pending += node.children
                if not node.children:
                    found += self._intersecting(node.members, low, high).tolist()
        return sorted(found)

    def find_overlap(self) -> tuple[int, int] | None:
        """Return the indices of two boxes that overlap, lower first, or None if none do."""
        pending = [(root, root.members) for root in self._roots]
        while pending:
            node, near = pending.pop()
            near = self._intersecting(near, node.low, node.high)
            pending += [(child, near) for child in node.children]
            if not node.children:
                own = node.members[:, None]
                overlaps = (self._low[own] < self._high[near]) & (self._high[own] > self._low[near])
                for i, j in np.argwhere(overlaps.all(axis=2) & (own != near))[:1]:
                    first, second = sorted((int(node.members[i]), int(near[j])))
                    return first, second
        return None


def volume(box: Box) -> int:
    """Return the number of elements in a box."""
    return math.prod(map(len, box))


def sub_box(outer: Box, inner: Box) -> Box:
    """Return the part of `outer` that `inner` selects. `inner` is relative to `outer`'s corner."""
    return tuple(a[b.start : b.stop] for a, b in zip(outer, inner, strict=True))


def find_gap(boxes: Sequence[Box], within: Box) -> Box | None:
    """Return a part of `within` that no box covers, or None if all of it is covered.

    The boxes must lie inside `within` and must not overlap.
    """
    if sum(map(volume, boxes)) == volume(within):
        return None
    boxes = [box for box in boxes if all(box)]
    gap = []
    for axis, indices in enumerate(within):
        # Sweep this axis for a range whose cross-section is not full, then search within it.
        changes = Counter({indices.start: 0, indices.stop: 0})
        for box in boxes:
            changes[box[axis].start] += volume(box[axis + 1 :])
            changes[box[axis].stop] -= volume(box[axis + 1 :])
        covered = 0
        for start, stop in itertools.pairwise(sorted(changes)):
            covered += changes[start]
            if covered < volume(within[axis + 1 :]):
                gap.append(range(start, stop))
                boxes = [box for box in boxes if start in box[axis]]
                break
    return tuple(gap)


def cut(box: Box, max_elements: int) -> Iterator[Box]:
    """Split `box` into boxes of at most `max_elements`, each contiguous in `box`'s C order."""
    shape = shape_of(box)
    if volume(box) <= max_elements:
        yield box
        return
    axis = next(i for i in range(len(box)) if math.prod(shape[i + 1 :]) <= max_elements)
    step = max_elements // math.prod(shape[axis + 1 :])
    for outer in itertools.product(*box[:axis]):
        for start in range(0, shape[axis], step):
            yield (*(range(i, i + 1) for i in outer), box[axis][start:][:step], *box[axis + 1 :])


def c_strides(shape: Shape) -> tuple[int, ...]:
    """Return the strides, in elements, of a contiguous tensor in C order."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def flat_boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Split the elements `start:stop` of a tensor, in C order, into a few boxes in that order."""
    strides = c_strides(shape)
    if not shape and start < stop:
        yield ()
    while shape and start < stop:
        axis = next(i for i, n in enumerate(strides) if start % n == 0 and start + n <= stop)
        corner = [start // stride % dim for stride, dim in zip(strides, shape, strict=True)]
        rows = range(corner[axis], shape[axis])[: (stop - start) // strides[axis]]
        yield (*(range(i, i + 1) for i in corner[:axis]), rows, *map(range, shape[axis + 1 :]))
        start += len(rows) * strides[axis]


def split_flat_range(shape: Shape, start: int, out: Array) -> Iterator[tuple[Box, Array]]:
    """Split a contiguous range of a tensor's elements into a few boxes.

    `out` is a flat array for the elements from `start` on, in C order. Each box is yielded with its
    view of `out`.
    """
    for box in flat_boxes(shape, start, start + len(out)):
        yield box, out[: volume(box)].reshape(shape_of(box))
        out = out[volume(box) :]
