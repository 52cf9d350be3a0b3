"""What the writers of both formats take in, and how they cut a tensor that is too large."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from tsckpt._core.boxes import cut
from tsckpt._core.dtypes import DType
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.limits import MAX_SHARDS
from tsckpt._core.slices import Extents, Shape, box_of, extents_for, whole_box, whole_extents
from tsckpt._core.types import Array
from tsckpt._values.lazy import Elements, Lazy


class Item(NamedTuple):
    """A tensor or one slice of it, on its way to a file."""

    name: bytes
    dtype: DType
    shape: Shape  # of the whole tensor
    extents: Extents | None  # None for all of it
    array: Elements

    @property
    def objects(self) -> Array:
        """The elements of a tensor of strings or variants, which is never lazy."""
        assert not isinstance(self.array, Lazy)
        return self.array


class Sink(Protocol):
    def prepare(self, item: Item) -> list[Item]:
        """The items to store for this one. Raises, with nothing written, if it cannot be stored."""

    def write(self, item: Item) -> None: ...

    def write_small(
        self, tensors: Iterator[tuple[str, Any]], names: set[bytes]
    ) -> tuple[str, Any] | None:
        """Writes tensors for as long as it has a short cut for them, and adds them to `names`.

        Gives the first that it has none for, or None at the end.
        """

    def commit(self) -> None: ...


def split(item: Item, cost: Callable[[Item], int], limit: int) -> Iterator[Item]:
    """Cuts an item into slices that each cost at most `limit` or have just one element."""
    array, total = item.array, cost(item)
    if total <= limit or array.size <= 1:
        yield item
        return
    count = max(array.size * limit // total, 1)
    if item.dtype.kind == "O":  # strings differ in cost, so halving bounds the recursion
        count = min(count, (array.size + 1) // 2)
    outer = box_of(item.extents or whole_extents(item.shape), item.shape)
    for box in cut(whole_box(array.shape), count):
        index = tuple(slice(axis.start, axis.stop) for axis in box)
        extents = extents_for(
            tuple(axis[i] for axis, i in zip(outer, index, strict=True)), item.shape
        )
        yield from split(item._replace(extents=extents, array=array[index]), cost, limit)


def check_shard_count(count: int) -> None:
    if count > MAX_SHARDS:
        raise InvalidArgumentError(
            f"it would take more than the limit of {MAX_SHARDS} shards; raise max_shard_bytes"
        )
