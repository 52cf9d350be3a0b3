"""The index of a V2 checkpoint.

    ""          Header: 1 shard count, 2 endianness, 3 Version
    name        an Entry that points at a payload, or one that lists slices
    slice key   an Entry that points at that slice's payload

tsckpt adds four fields, which TensorFlow skips. The first is a large payload's, in its Entry:

    7001        1 chunk size, 2 the CRC of each chunk of the payload (packed fixed32, unmasked)
    7002        in the Header: the state's tree spec, as _values/tree_spec_json.py encodes it
    7003        in the Header: the user's metadata, a JSON object
    7004        in the Header: the values in which a group's ranks differ, as ranks.py encodes them
"""

import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

from tsckpt._core.errors import CheckpointError, DataLossError, InvalidArgumentError
from tsckpt._core.limits import MAX_INDEX_BYTES, MAX_NAME_BYTES, MAX_SHARDS
from tsckpt._core.names import decode_name
from tsckpt._formats.tensorflow import version
from tsckpt._formats.tensorflow.table import INDEX, Table, read_value, write_table
from tsckpt._kernels.encoding import _wire
from tsckpt._kernels.encoding._index import Entry, Rows, decode_entries
from tsckpt._kernels.encoding._wire import delimited, encode_varint
from tsckpt._storage.source import SourceFile
from tsckpt._storage.staging.base import Staging
from tsckpt._transfer.byte_range import ChunkCrcs
from tsckpt._transfer.output import Output
from tsckpt._values import tree_spec_json
from tsckpt._values.tree_spec import Branch

_CHUNK_CRCS_FIELD = 7001
_TREE_SPEC_FIELD = 7002
_METADATA_FIELD = 7003
_RANKS_FIELD = 7004


class Header(NamedTuple):
    """What the index says of the checkpoint as a whole."""

    shard_count: int
    is_big_endian: bool = False
    version: bytes = version.CURRENT
    tree_spec: bytes = b""
    metadata: bytes = b""
    ranks: bytes = b""

    def encode(self) -> bytes:
        return b"".join([
            b"\x08" + encode_varint(self.shard_count),
            b"\x10\x01" if self.is_big_endian else b"",
            delimited(3, self.version),
            delimited(_TREE_SPEC_FIELD, self.tree_spec) if self.tree_spec else b"",
            delimited(_METADATA_FIELD, self.metadata) if self.metadata else b"",
            delimited(_RANKS_FIELD, self.ranks) if self.ranks else b"",
        ])  # fmt: skip


class Index(NamedTuple):
    """An index in memory. Its entries' shard numbers count the files of one `WriteResult`."""

    header: Header
    rows: Rows
    origin: str | None = None  # the prefix of the committed checkpoint that it was read from

    def entries(self) -> dict[bytes, Entry]:
        """Return a new copy of each entry, in key order."""
        encoded = dict(self.rows.in_key_order())
        entries: list[Entry] = []
        decode_entries(tuple(encoded.values()), entries)
        return dict(zip(encoded, entries, strict=True))


def read_header(table: Table) -> Header:
    path, value = table.source.path, table.get(b"", INDEX)
    try:
        if value is None:
            raise ValueError("it has no header")
        fields = _wire.decode_fields(read_value(value, verify=True))
        count, endianness, stated = fields.get(1, 0), fields.get(2, 0), fields.get(3, b"")
        if not isinstance(count, int) or endianness not in (0, 1) or isinstance(stated, int):
            raise ValueError("its header is of another kind, perhaps that of a V1 checkpoint")
        if count > MAX_SHARDS + 1:
            raise ValueError(f"{count} shards are over the limit of {MAX_SHARDS}")
        version.check(stated, path)
    except CheckpointError:
        raise
    except ValueError as error:
        raise DataLossError(f"this is not a sound V2 index: {error}", path=path) from None
    added = map(fields.get, (_TREE_SPEC_FIELD, _METADATA_FIELD, _RANKS_FIELD))
    tree_spec, metadata, ranks = (field if isinstance(field, bytes) else b"" for field in added)
    return Header(count, endianness == 1, stated, tree_spec, metadata, ranks)


def decode_tree_spec(header: Header, tensors: Collection[str], path: str) -> Branch | None:
    try:
        return tree_spec_json.decode(header.tree_spec, tensors) if header.tree_spec else None
    except ValueError as error:
        raise DataLossError(f"its structure is malformed: {error}", path=path) from None


def read_entries(table: Table) -> Iterator[tuple[list[bytes], list[Entry]]]:
    """Yield the keys and entries of each block, without the header."""
    if table.source.size > MAX_INDEX_BYTES:
        raise DataLossError(
            f"an index is limited to {MAX_INDEX_BYTES} bytes", path=table.source.path
        )
    for keys, values in table.blocks():
        skip = 1 if keys and not keys[0] else 0  # the header
        entries: list[Entry] = []
        try:
            decode_entries(tuple(values[skip:]), entries)
        except ValueError as error:
            name = decode_name(keys[skip + len(entries)][:MAX_NAME_BYTES])
            raise DataLossError(
                f"is malformed: {error}",
                path=table.source.path,
                tensor=name,
                wording="the entry of {subject} {reason}",
            ) from None
        yield keys[skip:], entries


def read_index(source: SourceFile) -> Index:
    """Read a whole index file into memory."""
    header, rows = read_header(table := Table(source)), Rows()
    for keys, entries in read_entries(table):
        for key, entry in zip(keys, entries, strict=True):
            rows.add(key, entry)
    return Index(header, rows)


def stage_index(staging: Staging, index: Index, shard_count: int) -> str:
    """Write the index of a checkpoint with that many shards, and return its staged path."""
    output, header = Output(staging.create()), index.header._replace(shard_count=shard_count)
    write_table(output, itertools.chain([(b"", header.encode())], index.rows.in_key_order()))
    if output.size > MAX_INDEX_BYTES:
        raise InvalidArgumentError(f"the index would be over its limit of {MAX_INDEX_BYTES} bytes")
    return output.finish()


def encode_chunk_crcs(chunks: ChunkCrcs) -> bytes:
    body = b"\x08" + encode_varint(chunks.size) + delimited(2, chunks.packed)
    return delimited(_CHUNK_CRCS_FIELD, body)


def decode_chunk_crcs(entry: Entry) -> ChunkCrcs | None:
    """Return an entry's chunk CRCs, unchecked, or None if its field 7001 is another program's."""
    try:
        body = _wire.decode_fields(entry.other_fields).get(_CHUNK_CRCS_FIELD)
        fields = _wire.decode_fields(body) if isinstance(body, bytes) else {}
    except ValueError:
        return None
    size, packed = fields.get(1), fields.get(2)
    return ChunkCrcs(size, packed) if isinstance(size, int) and isinstance(packed, bytes) else None
