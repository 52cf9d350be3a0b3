"""Writes a V1 checkpoint. reader.py has the layout.

A table needs the list of its tensors first and its keys in order, so nothing can be written until
all tensors are known. Until then an array is borrowed, or else spooled.
"""

from collections.abc import Iterator

from tsckpt._core.dtypes import E8M0, STRING, DType
from tsckpt._core.errors import InvalidArgumentError, UnimplementedError
from tsckpt._core.slices import whole_extents
from tsckpt._formats.spool import Spool, Spooled, as_streams
from tsckpt._formats.tensorflow import commit, files, version
from tsckpt._formats.tensorflow.keys import slice_key
from tsckpt._formats.tensorflow.table import OWN_BLOCK_BYTES, Value, write_table
from tsckpt._formats.tensorflow.v1 import values as v1_values
from tsckpt._formats.writer import FormatWriter, WriteOptions, WriteResult, check_shard_count, split
from tsckpt._kernels.encoding import _v1
from tsckpt._kernels.encoding._item import WriteItem
from tsckpt._storage.staging.base import Staging, UploadTarget
from tsckpt._transfer.output import Stream
from tsckpt._transfer.workers import ProgressTracker
from tsckpt._values.arrays import lengths_of
from tsckpt._values.tree_spec import Branch

MAX_SLICE_BYTES = 2**31 - 1024  # TensorFlow's bound on a value's label and worst-case elements
_MAX_EXTENT_BYTES = 24
_MAX_LABEL_BYTES = 4096  # of a whole tensor with an ordinary name


class V1Writer(FormatWriter):
    """Assigns each slice to a shard as it comes, and writes the shards' tables in `finish`."""

    def __init__(
        self, staging: Staging, prefix: str, options: WriteOptions, tracker: ProgressTracker
    ) -> None:
        super().__init__(staging, prefix, options, tracker)
        staging.inherit_permissions(lambda fs: files.paths_at(fs, prefix))
        self._max_shard_bytes = options.max_shard_bytes
        self._shards: list[dict[bytes, WriteItem]] = [{}]
        self._last_shard_cost = 0
        self._spool = Spool(staging, self._threads, tracker)

    def max_unprepared_bytes(self, dtype: DType) -> int:
        if not dtype.v1_max_bytes:
            return -1
        limit = min(MAX_SLICE_BYTES - _MAX_LABEL_BYTES, self._max_shard_bytes or MAX_SLICE_BYTES)
        return limit // dtype.v1_max_bytes * dtype.itemsize

    def prepare(self, item: WriteItem) -> list[WriteItem]:
        if not item.dtype.v1_max_bytes:
            other = "safetensors" if item.dtype is E8M0 else "V2"
            raise UnimplementedError(f"V1 cannot hold {item.dtype.name}; use {other}")
        try:
            item.name.decode()
        except UnicodeDecodeError:
            raise InvalidArgumentError("V1 needs a name that is valid UTF-8") from None
        items = [item]
        if self._options.split_large_slices:
            limit = MAX_SLICE_BYTES - len(item.name) - _MAX_EXTENT_BYTES * (len(item.shape) + 1)
            limit = min(limit, self._max_shard_bytes or limit)
            check_shard_count(
                item.array.size * item.dtype.v1_max_bytes // max(limit, item.dtype.v1_max_bytes)
            )
            items = list(split(item, _worst_cost, limit))
        for part in items:
            if len(_v1.label(part)) + _worst_cost(part) > MAX_SLICE_BYTES:
                raise InvalidArgumentError(
                    f"it could take {_worst_cost(part)} bytes, over V1's limit of 2 GiB for a "
                    "slice; save it in smaller slices, or use V2"
                )
        return items

    def _write_item(self, item: WriteItem) -> None:
        key = slice_key(item.name, item.extents or whole_extents(item.shape))
        if self._max_shard_bytes:
            cost = _worst_cost(item)
            self._last_shard_cost += cost
            if self._shards[-1] and self._last_shard_cost > self._max_shard_bytes:
                check_shard_count(len(self._shards) + 1)
                self._shards.append({})
                self._last_shard_cost = cost
        if key in self._shards[-1]:
            raise InvalidArgumentError("that slice is given twice")
        if not item.is_borrowed:
            item = item.with_array(
                item.extents, self._spool.put(v1_values.element_stream(item, self._threads.for_cpu))
            )
        self._shards[-1][key] = item

    def finish(self, tree_spec: Branch | None) -> WriteResult:
        return WriteResult(tuple(map(self._stage_table, self._shards)))

    def close(self) -> None:
        self._spool.close()

    def _upload_targets(self) -> list[UploadTarget]:
        return commit.file_upload_targets(self._staging.listing, self._prefix, len(self._shards))

    def _stage_table(self, slices: dict[bytes, WriteItem]) -> str:
        output = self._new_output()
        write_table(output, self._entries(slices))
        return output.finish()

    def _content(self, item: WriteItem) -> Stream | Spooled:
        if type(item.array) is Spooled:
            return item.array
        return v1_values.element_stream(item, self._threads.for_cpu)

    def _entries(self, slices: dict[bytes, WriteItem]) -> Iterator[tuple[bytes, Value]]:
        """Yield a shard's keys and values in key order, after its list of tensors."""
        metadata = _v1.tensor_list(list(slices.values()), version.CURRENT)
        yield b"", (b"", Stream.of(metadata)) if self._options.isolate_tensor_list else metadata
        keys = sorted(slices)
        items = list(map(slices.__getitem__, keys))
        are_plain = list(map(_v1.is_small_and_plain, items))
        others = (item for item, is_plain in zip(items, are_plain, strict=True) if not is_plain)
        streams = as_streams(map(self._content, others))
        for key, item, is_plain in zip(keys, items, are_plain, strict=True):
            if is_plain:
                yield key, _v1.small_value(item)
                self._tracker.advance(item.array.nbytes)
                continue
            stream = next(streams)
            frame = _v1.frame(item, stream.size)
            if len(key) + len(frame) + stream.size >= OWN_BLOCK_BYTES:
                yield key, (frame, stream)
            else:
                yield key, frame + stream.join()
                self._tracker.advance(stream.array_bytes)


def _worst_cost(item: WriteItem) -> int:
    """Return the most bytes that an item's elements can take in V1."""
    text_bytes = int(lengths_of(item.array).sum()) if item.dtype is STRING else 0
    return int(item.array.size * item.dtype.v1_max_bytes + text_bytes)
