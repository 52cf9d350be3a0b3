"""Turns the records of a pickled state into a structure, and names its tensors."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.limits import MAX_NESTING
from tsckpt._core.metadata import checked_metadata
from tsckpt._core.types import Array
from tsckpt._formats.pytorch.tensors import Malformed, Unreadable, View, as_tensor
from tsckpt._formats.pytorch.unpickling import VALUE_COST, Allowance, Inert
from tsckpt._formats.pytorch.values import dtype_or_device, plain_value
from tsckpt._values import leaf_types
from tsckpt._values.keys import name_of_key, with_distinct_hashes
from tsckpt._values.tree_spec import Branch, Constant, Leaf, TreeSpec

Tensor: TypeAlias = View | Unreadable | Malformed

_BARE_TENSOR, _BARE_VALUE = "tensor", "value"  # the names of what is in no container
_SCALARS = {type(None), bool, int, float, str, bytes}
_MAPPINGS = {
    "builtins.dict": "dict",
    "collections.OrderedDict": "ordered dict",
    "collections.defaultdict": "dict",
    "collections.Counter": "counter",
}
_NAMESPACES = {"argparse.Namespace": "namespace", "types.SimpleNamespace": "simple namespace"}
_SETS = {"builtins.set": set, "builtins.frozenset": frozenset}
_MAX_NOTES = 20


class Walk:
    """Whatever it cannot make becomes None, and is noted. It may raise `OverLimitError`."""

    def __init__(self, allowance: Allowance) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.arrays: dict[str, Array] = {}  # NumPy's, which are constants in the structure
        self._allowance = allowance
        self._open: set[int] = set()  # the containers on the way to the present value
        self._open_objects = 0  # how many of those are objects of unknown classes
        self._opened: dict[int, Inert] = {}  # all such objects so far, by their ids
        self._remarks: dict[str, list[str]] = defaultdict(list)  # the names that each is about

    def notes(self) -> list[str]:
        notes = [
            f"{first!r:.200} and {len(others):,} more: {remark}"
            if others
            else f"{first!r:.200}: {remark}"
            for remark, (first, *others) in self._remarks.items()
        ]
        more = len(notes) - _MAX_NOTES
        return [*notes[:_MAX_NOTES], f"and {more:,} more notes"] if more > 0 else notes

    def state(self, root: Any) -> Branch:
        """Of a whole file."""
        if isinstance(root, list | tuple):
            node: TreeSpec = self._sequence(type(root).__name__, root, None, 0)
        else:
            node = self.node(root, None, 0)
        if isinstance(node, Branch):
            return node
        return Branch("dict", {_BARE_TENSOR if isinstance(node, Leaf) else _BARE_VALUE: node})

    def node(self, value: Any, name: str | None, depth: int) -> TreeSpec:
        self._allowance.spend(VALUE_COST + len(name or "") // 2 + _size(value), depth)
        if isinstance(value, Unreadable):
            return self._leaf(value, name or _BARE_TENSOR)
        if type(value) in _SCALARS or isinstance(value, bytearray):
            return Constant(value)
        if id(value) in self._open:
            return self.lost(name, "it holds itself")
        self._open.add(id(value))
        try:
            if isinstance(value, Inert):
                return self._object(value, name, depth)
            if not isinstance(value, list | tuple):
                return self.lost(name, "it is a storage or a buffer, with no tensor around it")
            if value and set(map(type, value)) <= _SCALARS:
                self._allowance.spend(sum(map(_size, value)))
                return Constant(value)
            return self._sequence(type(value).__name__, value, name, depth)
        finally:
            self._open.remove(id(value))

    def _object(self, record: Inert, name: str | None, depth: int) -> TreeSpec:
        try:
            tensor: Tensor | None = as_tensor(record)
        except ValueError as error:
            tensor = Malformed(str(error))
        if tensor is not None:
            return self._leaf(tensor, _BARE_TENSOR if name is None else name)
        if record.name in _MAPPINGS and record.arguments is not None:
            branch = self._mapping(_MAPPINGS[record.name], _pairs_of(record), name, depth)
            if branch.kind == "ordered dict":
                branch.versions = self._versions(record)
            return branch
        if record.name in _NAMESPACES and record.arguments is not None:
            pairs = list(self._fields(record.state).items())
            return self._mapping(_NAMESPACES[record.name], pairs, name, depth)
        if record.name == "collections.deque" and record.arguments is not None:
            branch = self._sequence("deque", _items_of(record), name, depth)
            limit = record.arguments[-1] if record.arguments else None
            if type(limit) is int and len(branch.children) <= limit < 2**63:
                branch.maxlen = limit
            return branch
        if named := dtype_or_device(record):
            return named
        with contextlib.suppress(ValueError):
            value = self._constant(record, depth)
            if isinstance(value, np.ndarray):
                self.arrays[self._unused(_BARE_VALUE if name is None else name)] = value
            return Constant(value)
        return self._unknown(record, name, depth)

    def _unknown(self, record: Inert, name: str | None, depth: int) -> TreeSpec:
        """Its class is never run, but what a module, a dict or a list holds is plain to see."""
        if self._fields(record.state).keys() >= {"_parameters", "_buffers", "_modules"}:
            self._note(name, f"the module {record.name} is read as its parameters and buffers")
            return self._mapping(
                "ordered dict", list(self._weights(record, "", depth)), name, depth
            )
        if record.pairs:
            self._note(name, f"the class {record.name} is read as a dict")
            return self._mapping("dict", record.pairs, name, depth)
        if record.items and record.name not in _SETS:
            self._note(name, f"the class {record.name} is read as a list")
            return self._sequence("list", record.items, name, depth)
        if record.is_new and record.state is None and len(fields := record.arguments or ()) > 1:
            self._note(name, f"the class {record.name} is read as a tuple")
            return self._sequence("tuple", fields, name, depth)
        if record.name.startswith("numpy."):
            return self.lost(name, "it is a NumPy value that is not made of numbers or text")
        if (attributes := self._attributes(record)) and self._may_open(record, depth):
            self._note(name, f"the class {record.name} is read as a dict of its attributes")
            self._open_objects += 1
            try:
                return self._mapping("dict", list(attributes.items()), name, depth)
            finally:
                self._open_objects -= 1
        return self.lost(name, f"it needs {record.name}, which tsckpt does not run")

    def _attributes(self, record: Inert) -> dict[str, Any]:
        """Return those of an object that is pickled in the default way, as a dataclass is."""
        if not record.is_new and not record.name.endswith("._reconstructor"):
            return {}
        states = record.state[:2] if isinstance(record.state, tuple) else [record.state]  # slots
        return {key: value for state in states for key, value in self._fields(state).items()}

    def _may_open(self, record: Inert, depth: int) -> bool:
        """Objects may refer to each other in a web, so within one, each is read only once."""
        is_repeated = self._open_objects > 0 and id(record) in self._opened
        self._opened[id(record)] = record
        return not is_repeated and depth < MAX_NESTING // 2

    def _weights(self, module: Any, scope: str, depth: int) -> Iterator[tuple[str, Any]]:
        self._allowance.spend(VALUE_COST + len(scope), depth)
        fields = self._fields(getattr(module, "state", None))
        if isinstance(module, Inert) and ("_modules" not in fields or "_packed_params" in fields):
            cause = f"the module {module.name} keeps its weights in a way of its own"
            yield scope.rstrip("."), Unreadable("packed", f"{cause}; save its state_dict()", (), ())
        unsaved = fields.get("_non_persistent_buffers_set")
        left_out = {key for key in self._listed(unsaved) if isinstance(key, str)}
        for kind in "_parameters", "_buffers", "_modules":
            for key, value in self._fields(fields.get(kind)).items():
                self._allowance.spend(len(scope) + len(key))
                if kind == "_modules":
                    yield from self._weights(value, f"{scope}{key}.", depth + 1)
                elif value is not None and key not in left_out:
                    yield scope + key, value

    def _leaf(self, tensor: Tensor, name: str) -> Leaf:
        self._allowance.spend(VALUE_COST + 8 * len(getattr(tensor, "shape", ())))
        self.tensors[name := self._unused(name)] = tensor
        return Leaf(leaf_types.TORCH, name)

    def _unused(self, name: str) -> str:
        while name in self.tensors or name in self.arrays:
            self._note(name, "a later tensor would have this name too, so a number is added")
            name = f"{name}~{len(self.tensors) + len(self.arrays)}"
        return name

    def _child(self, value: Any, parent: str | None, key: Any, depth: int) -> TreeSpec:
        if type(value) not in _SCALARS:
            return self.node(value, _within(parent, key), depth + 1)
        self._allowance.spend(VALUE_COST // 4 + len(parent or "") // 8 + _own_size(value))
        return Constant(value)  # there may be millions, and they need no names

    def _sequence(self, kind: str, items: Any, name: str | None, depth: int) -> Branch:
        nodes = (self._child(item, name, i, depth) for i, item in enumerate(items))
        return Branch(kind, dict(enumerate(nodes)))

    def _mapping(
        self, kind: str, pairs: list[tuple[Any, Any]], name: str | None, depth: int
    ) -> Branch:
        keys = [self._key(key, i, name, depth) for i, (key, _) in enumerate(pairs)]
        values = dict(zip(with_distinct_hashes(keys), (value for _, value in pairs), strict=True))
        nodes = (self._child(value, name, key, depth) for key, value in values.items())
        return Branch(kind, dict(zip(values, nodes, strict=True)))

    def _key(self, stated: Any, position: int, name: str | None, depth: int) -> Any:
        if type(stated) in (str, int):
            self._allowance.spend(_own_size(stated))
            return stated
        with contextlib.suppress(ValueError, TypeError):
            key = self._constant(stated, depth + 1)
            hash(key), name_of_key(key)
            return key.item() if isinstance(key, np.generic) else key
        self._note(name, "a key that is no plain value is replaced by its position")
        return f"<key {position}>"

    def _constant(self, value: Any, depth: int) -> Any:
        """Raises ValueError unless it is plain all through."""
        self._allowance.spend(VALUE_COST // 2 + _size(value), depth)
        if type(value) in _SCALARS:
            return value
        if isinstance(value, tuple):
            return tuple(self._constant(item, depth + 1) for item in value)
        if not isinstance(value, Inert):
            raise ValueError("it is no plain value")
        if value.name in _SETS and value.arguments is not None:
            items = [self._constant(item, depth + 1) for item in self._listed(value)]
            try:
                return _SETS[value.name](with_distinct_hashes(items))
            except TypeError as error:
                raise ValueError(str(error)) from None
        self._allowance.spend(8 * _bytes_in(value))
        return plain_value(value)

    def _versions(self, record: Inert) -> dict[str, Any] | None:
        """Those of the modules, if it is a state dict."""
        modules = self._fields(self._fields(record.state).get("_metadata"))
        with contextlib.suppress(InvalidArgumentError, ValueError):
            versions = {
                path: {key: self._constant(one, 0) for key, one in self._fields(fields).items()}
                for path, fields in modules.items()
            }
            return checked_metadata(versions) or None
        return None

    def _fields(self, mapping: Any) -> dict[str, Any]:
        pairs = _pairs_of(mapping) if isinstance(mapping, Inert) else []
        self._allowance.spend(sum(VALUE_COST // 8 + _size(key) for key, _ in pairs))
        return {key: value for key, value in pairs if isinstance(key, str)}

    def _listed(self, record: Any) -> list[Any]:
        items = _items_of(record) if isinstance(record, Inert) else []
        self._allowance.spend(len(items))
        return items

    def lost(self, name: str | None, cause: str) -> Constant:
        self._note(name, f"left out, with all that it holds, since {cause}")
        return Constant(None, leaf_types.UNKNOWN)

    def _note(self, name: str | None, remark: str) -> None:
        self._remarks[remark].append("the state" if name is None else name)


def _within(name: str | None, key: Any) -> str:
    own = str(key) if isinstance(key, tuple | bytes) else name_of_key(key)
    return own if name is None else f"{name}/{own}"


def _pairs_of(record: Inert) -> list[tuple[Any, Any]]:
    """Python 2's OrderedDict, and any Counter, is given its pairs as an argument."""
    given = record.arguments[0] if record.arguments else None
    if isinstance(given, list) and all(isinstance(p, list | tuple) and len(p) == 2 for p in given):
        return [*given, *record.pairs]
    return [*given.pairs, *record.pairs] if isinstance(given, Inert) else record.pairs


def _items_of(record: Inert) -> list[Any]:
    given = record.arguments[0] if record.arguments else None
    return [*given, *record.items] if isinstance(given, list | tuple) else record.items


def _size(value: Any) -> int:
    """What it costs to look at a value, but not into it."""
    if isinstance(value, Inert):
        return sum(map(_own_size, (value.pairs, value.items, *(value.arguments or ())[:1])))
    return _own_size(value)


def _own_size(value: Any) -> int:
    if isinstance(value, int):
        return value.bit_length() // 8
    if isinstance(value, Inert):
        return len(value.pairs)
    return (
        len(value) if isinstance(value, str | bytes | bytearray | memoryview | list | tuple) else 0
    )


def _bytes_in(record: Inert) -> int:
    """Of an array or the like, which has them among its arguments or in its state."""
    state = record.state if isinstance(record.state, tuple) else ()
    return sum(map(_size, (*(record.arguments or ())[:8], *state[:8])))
