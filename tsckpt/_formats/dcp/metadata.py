"""A folder's `.metadata`: a pickle that says where each chunk of each tensor lies.

It has no checksum, but states most facts twice. Any contradiction between them is damage.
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
from tsckpt._formats.archive.members import as_damage
from tsckpt._formats.pytorch.tensors import dtype_named, shape_in
from tsckpt._formats.pytorch.unpickling import VALUE_COST, Allowance, pairs_in, refusing, unpickle
from tsckpt._storage.source import SourceFile

_SUBJECT = Subject("this file")
_UNSOUND = "is not sound metadata"
_Key = TypeVar("_Key")
# A name, and a chunk's start or None for a plain value.
_Index: TypeAlias = tuple[str, Shape | None]


class Place(NamedTuple):
    """Where what `torch.save` made of a chunk or of a plain value lies."""

    file: str  # within the folder
    offset: int
    size: int
    is_transformed: bool  # such as by compression


class Chunk(NamedTuple):
    start: Shape
    shape: Shape
    place: Place | None


class Sliced(NamedTuple):
    """A tensor."""

    dtype: DType | str  # the name of one that tsckpt lacks
    shape: Shape
    chunks: dict[Shape, Chunk]  # by their starts


class Contents:
    """What one metadata file says, or those of all ranks together."""

    def __init__(self, sources: list[SourceFile]) -> None:
        self.values: dict[str, Sliced | Place | None] = {}  # in the order of the state
        self.keys: dict[str, tuple[str | int, ...]] = {}  # on the way to each, before flattening
        self.empty_chunks: dict[str, Chunk] = {}  # one of each tensor that has no elements
        self._allowance = Allowance(0)
        # Each with the name of its value, and the path of the metadata that lists it.
        self._places: list[tuple[Place, str, str]] = []
        for source in sources:
            self._read(source)
        self._require_places_apart()

    def _read(self, source: SourceFile) -> None:
        if not source.exists:
            reason = "this file is missing, and the data files beside it cannot be read without it"
            raise MissingFileError(reason, path=source.path)
        source.checked_head()
        self._allowance.add(source.size)
        with refusing(source.path), as_damage(source.path, _UNSOUND, _SUBJECT):
            if source.size > MAX_PICKLE_BYTES:
                raise ValueError(f"it is over the limit of {MAX_PICKLE_BYTES:,} bytes")
            try:
                record = unpickle(io.BytesIO(source.read(0, source.size, _SUBJECT)))
                self._add(self._fields(record), source.path)
            except (AttributeError, KeyError) as error:
                raise ValueError(f"it lacks a field ({error})") from None

    def _require_places_apart(self) -> None:
        """Raise if two places share bytes. DCP writes every chunk anew, even of tied weights."""
        for (first, name, _), (second, other, path) in itertools.pairwise(sorted(self._places)):
            if first.file == second.file and first.offset + first.size > second.offset:
                both = f"{name!r:.200} and {other!r:.200}"
                reason = f"it puts {both} in the same bytes of {first.file!r:.200}"
                raise _SUBJECT.error(DataLossError, path, f"{_UNSOUND}: {reason}")

    def _add(self, fields: dict[str, Any], path: str) -> None:
        places = _without_repeats(self._place(*pair) for pair in fields["storage_data"].pairs)
        self._places += [(place, name, path) for (name, _), place in places.items() if place.size]
        claimed: set[_Index] = set()
        for name, record in self._fields(fields["state_dict_metadata"]).items():
            self._allowance.spend(len(name))
            if record.name.endswith(".BytesStorageMetadata"):
                self.values[name] = self.values.get(name) or places.get((name, None))
                claimed.add((name, None))
            else:
                starts = self._add_tensor(name, self._fields(record), places)
                claimed.update((name, start) for start in starts)
        for name, _ in itertools.filterfalse(claimed.__contains__, places):
            raise ValueError(f"it has a place for data of {name!r:.200} that it does not describe")
        for name, keys in self._fields(fields.get("planner_data")).items():
            if isinstance(keys, tuple) and 0 < len(keys) <= MAX_NESTING and all(map(_is_key, keys)):
                self._allowance.spend(sum(VALUE_COST + len(str(key)) for key in keys))
                if ".".join(map(str, keys)) != name:
                    raise ValueError(f"the keys of {name!r:.200} are {keys!r:.200}")
                self.keys[name] = keys

    def _add_tensor(
        self, name: str, fields: dict[str, Any], places: dict[_Index, Place]
    ) -> list[Shape]:
        """Add a tensor's chunks, and return their starts."""
        properties = fields["properties"]
        is_listed = isinstance(properties.state, tuple)
        dtype = dtype_named(properties.state[0] if is_listed else self._fields(properties)["dtype"])
        shape = self._shape(fields["size"])
        tensor = self.values.setdefault(name, Sliced(dtype, shape, {}))
        if not isinstance(tensor, Sliced) or (tensor.dtype, tensor.shape) != (dtype, shape):
            raise ValueError(f"another rank has another dtype or shape for {name!r:.200}")
        starts = []
        for chunk in map(self._fields, list(fields["chunks"])):
            start, size = self._shape(chunk["offsets"]), self._shape(chunk["sizes"])
            if len(start) != len(shape) or len(size) != len(shape):
                raise ValueError(f"a chunk of {name!r:.200} has another number of axes")
            starts.append(start)
            known, new = tensor.chunks.get(start), Chunk(start, size, places.get((name, start)))
            if 0 in size:
                if 0 in shape and new.place:
                    self.empty_chunks[name] = new
            elif known is None or known.place is None:
                tensor.chunks[start] = new
        return starts

    def _place(self, index: Any, info: Any) -> tuple[_Index, Place]:
        wanted, found = self._fields(index), self._fields(info)
        name, start, file = wanted["fqn"], wanted.get("offset"), found["relative_path"]
        if not isinstance(name, str) or not isinstance(file, str):
            raise ValueError("a name in it is no string")
        self._allowance.spend(len(file))
        offset, size = (self._shape((found[field],))[0] for field in ("offset", "length"))
        place = Place(_within_folder(file), offset, size, bool(found.get("transform_descriptors")))
        return (name, None if start is None else self._shape(start)), place

    def _shape(self, stated: Any) -> Shape:
        shape = shape_in(stated)
        self._allowance.spend(8 * len(shape))
        return shape

    def _fields(self, record: Any) -> dict[str, Any]:
        self._allowance.spend(VALUE_COST + 8 * len(pairs := pairs_in(record)))
        return _without_repeats((key, value) for key, value in pairs if isinstance(key, str))


def _without_repeats(pairs: Iterable[tuple[_Key, Any]]) -> dict[_Key, Any]:
    """Make a dict. In a pickled one, a key can only come twice through damage."""
    found: dict[_Key, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"it has {key!r:.200} twice")
        found[key] = value
    return found


def _is_key(key: Any) -> bool:
    return isinstance(key, str) or (type(key) is int and 0 <= key < 2**31)


def _within_folder(stated: str) -> str:
    parts = [part for part in re.split(r"[/\\]", stated) if part != "."]
    if not parts or any(part in ("", "..") or ":" in part or "\0" in part for part in parts):
        raise ValueError(f"it names {stated!r:.200}, which is not within its folder")
    return "/".join(parts)
