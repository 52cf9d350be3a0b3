"""Parses DCP's `.metadata`: a pickle that says where each chunk of each tensor is stored.

It has no checksum, but records most facts twice. Any contradiction between them counts as damage.
"""

import io
import itertools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from tsckpt._core.dtypes import DType
from tsckpt._core.errors import DataLossError, MissingFileError, Subject
from tsckpt._core.limits import MAX_NESTING, MAX_PICKLE_BYTES
from tsckpt._core.slices import Shape
from tsckpt._formats.archive import wrap_missing_fields, wrap_parse_errors
from tsckpt._formats.pytorch.tensors import parse_dtype, parse_shape
from tsckpt._formats.pytorch.unpickling import (
    VALUE_COST,
    Budget,
    pickled_pairs,
    unpickle,
    wrap_pickle_errors,
)
from tsckpt._storage.source import SourceFile

_SUBJECT = Subject("this file")
_MALFORMED = "is not sound metadata"
_Key = TypeVar("_Key")
# DCP's MetadataIndex: a name, and a chunk's start or None for a plain value.
_Index: TypeAlias = tuple[str, Shape | None]


class StorageInfo(NamedTuple):
    """The byte range that holds the `torch.save` output for one chunk or plain value."""

    file: str  # within the folder
    offset: int
    size: int
    is_transformed: bool  # by a DCP extension, such as compression


class Chunk(NamedTuple):
    """One stored slice of a tensor."""

    start: Shape
    shape: Shape
    stored: StorageInfo | None


class TensorInfo(NamedTuple):
    """A tensor's dtype, shape and chunks."""

    dtype: DType | str  # just the name, if tsckpt lacks the dtype
    shape: Shape
    chunks: dict[Shape, Chunk]  # by their starts


class DcpMetadata:
    """The contents of one metadata file, or of all ranks' files merged."""

    def __init__(self, sources: list[SourceFile]) -> None:
        self.values: dict[str, TensorInfo | StorageInfo | None] = {}  # in the order of the state
        self.keys: dict[str, tuple[str | int, ...]] = {}  # each value's path before flattening
        self.empty_chunks: dict[str, Chunk] = {}  # one chunk for each tensor with no elements
        self._budget = Budget(0)
        # Each with the name of its value, and the path of the metadata that lists it.
        self._stored: list[tuple[StorageInfo, str, str]] = []
        for source in sources:
            self._read(source)
        self._require_no_overlap()

    def _read(self, source: SourceFile) -> None:
        if not source.exists:
            reason = "this file is missing, and the data files beside it cannot be read without it"
            raise MissingFileError(reason, path=source.path)
        source.checked_head()
        self._budget.add(source.size)
        with wrap_pickle_errors(source.path), wrap_parse_errors(source.path, _MALFORMED, _SUBJECT):
            if source.size > MAX_PICKLE_BYTES:
                raise ValueError(f"it is over the limit of {MAX_PICKLE_BYTES:,} bytes")
            with wrap_missing_fields():
                record = unpickle(io.BytesIO(source.read(0, source.size, _SUBJECT)))
                self._add(self._fields(record), source.path)

    def _require_no_overlap(self) -> None:
        """Raise if two stored ranges overlap. DCP writes every chunk anew, even if it is tied."""
        for (first, name, _), (second, other, path) in itertools.pairwise(sorted(self._stored)):
            if first.file == second.file and first.offset + first.size > second.offset:
                both = f"{name!r:.200} and {other!r:.200}"
                reason = f"it puts {both} in the same bytes of {first.file!r:.200}"
                raise _SUBJECT.error(DataLossError, path, f"{_MALFORMED}: {reason}")

    def _add(self, fields: dict[str, Any], path: str) -> None:
        """Merge in the fields of one metadata file."""
        infos = _unique_dict(self._parse_info(*pair) for pair in fields["storage_data"].pairs)
        self._stored += [(stored, name, path) for (name, _), stored in infos.items() if stored.size]
        described: set[_Index] = set()
        for name, record in self._fields(fields["state_dict_metadata"]).items():
            self._budget.spend(len(name))
            if record.name.endswith(".BytesStorageMetadata"):
                self.values[name] = self.values.get(name) or infos.get((name, None))
                described.add((name, None))
            else:
                starts = self._add_tensor(name, self._fields(record), infos)
                described.update((name, start) for start in starts)
        for name, _ in itertools.filterfalse(described.__contains__, infos):
            raise ValueError(f"it has a place for data of {name!r:.200} that it does not describe")
        for name, keys in self._fields(fields.get("planner_data")).items():
            if isinstance(keys, tuple) and 0 < len(keys) <= MAX_NESTING and all(map(_is_key, keys)):
                self._budget.spend(sum(VALUE_COST + len(str(key)) for key in keys))
                if ".".join(map(str, keys)) != name:
                    raise ValueError(f"the keys of {name!r:.200} are {keys!r:.200}")
                self.keys[name] = keys

    def _add_tensor(
        self, name: str, fields: dict[str, Any], infos: dict[_Index, StorageInfo]
    ) -> list[Shape]:
        """Add a tensor's chunks, and return their starts."""
        properties = fields["properties"]
        is_listed = isinstance(properties.state, tuple)
        dtype = parse_dtype(properties.state[0] if is_listed else self._fields(properties)["dtype"])
        shape = self._shape(fields["size"])
        tensor = self.values.setdefault(name, TensorInfo(dtype, shape, {}))
        if not isinstance(tensor, TensorInfo) or (tensor.dtype, tensor.shape) != (dtype, shape):
            raise ValueError(f"another rank has another dtype or shape for {name!r:.200}")
        starts = []
        for chunk in map(self._fields, list(fields["chunks"])):
            start, size = self._shape(chunk["offsets"]), self._shape(chunk["sizes"])
            if len(start) != len(shape) or len(size) != len(shape):
                raise ValueError(f"a chunk of {name!r:.200} has another number of axes")
            starts.append(start)
            known, new = (tensor.chunks.get(start), Chunk(start, size, infos.get((name, start))))
            if 0 in size:
                if 0 in shape and new.stored:
                    self.empty_chunks[name] = new
            elif known is None or known.stored is None:
                tensor.chunks[start] = new
        return starts

    def _parse_info(self, index: Any, info: Any) -> tuple[_Index, StorageInfo]:
        """Parse one key and value of the metadata's `storage_data`."""
        wanted, found = self._fields(index), self._fields(info)
        name, start, file = wanted["fqn"], wanted.get("offset"), found["relative_path"]
        if not isinstance(name, str) or not isinstance(file, str):
            raise ValueError("a name in it is no string")
        self._budget.spend(len(file))
        offset, size = (self._shape((found[field],))[0] for field in ("offset", "length"))
        is_transformed = bool(found.get("transform_descriptors"))
        stored = StorageInfo(_relative_path(file), offset, size, is_transformed)
        return (name, None if start is None else self._shape(start)), stored

    def _shape(self, raw: Any) -> Shape:
        shape = parse_shape(raw)
        self._budget.spend(8 * len(shape))
        return shape

    def _fields(self, record: Any) -> dict[str, Any]:
        """Return the attributes of a pickled object, or the items of a dict, by string key."""
        self._budget.spend(VALUE_COST + 8 * len(pairs := pickled_pairs(record)))
        return _unique_dict((key, value) for key, value in pairs if isinstance(key, str))


def _unique_dict(pairs: Iterable[tuple[_Key, Any]]) -> dict[_Key, Any]:
    """Build a dict, and raise on a duplicate key, which in a pickle can only be damage."""
    found: dict[_Key, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"it has {key!r:.200} twice")
        found[key] = value
    return found


def _is_key(key: Any) -> bool:
    return isinstance(key, str) or (type(key) is int and 0 <= key < 2**31)


def _relative_path(raw: str) -> str:
    """Normalise a data file's relative path. Raise if it could lead out of the folder."""
    parts = [part for part in re.split(r"[/\\]", raw) if part != "."]
    if not parts or any(part in ("", "..") or ":" in part or "\0" in part for part in parts):
        raise ValueError(f"it names {raw!r:.200}, which is not within its folder")
    return "/".join(parts)
