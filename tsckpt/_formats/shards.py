"""Cuts a tensor that is too large for one shard, or for one slice."""

from collections.abc import Callable, Iterator

from tsckpt._core.boxes import cut
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.limits import MAX_SHARDS
from tsckpt._core.slices import box_of, extents_for, whole_box, whole_extents
from tsckpt._kernels.encoding._item import WriteItem


def split(item: WriteItem, cost: Callable[[WriteItem], int], limit: int) -> Iterator[WriteItem]:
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
        yield from split(item.part(extents, array[index]), cost, limit)


def check_shard_count(count: int) -> None:
    if count > MAX_SHARDS:
        raise InvalidArgumentError(
            f"it would take more than the limit of {MAX_SHARDS} shards; raise max_shard_bytes"
        )
