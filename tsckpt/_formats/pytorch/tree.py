"""Turns the records of a pickled state into a tree spec, and names its tensors."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.limits import MAX_NESTING
from tsckpt._core.metadata import checked_metadata
from tsckpt._core.types import Array
from tsckpt._formats.pytorch.sharded import LocalShards, ShardedParser
from tsckpt._formats.pytorch.tensors import (
    Malformed,
    StorageId,
    TensorView,
    Unreadable,
    as_sparse,
    as_tensor,
)
from tsckpt._formats.pytorch.unpickling import VALUE_COST, Budget, Inert
from tsckpt._formats.pytorch.values import dtype_or_device, plain_value
from tsckpt._values import leaf_types
from tsckpt._values.keys import check_hash_collisions, name_of_key
from tsckpt._values.tree_spec import Branch, Constant, Leaf, TreeSpec

Tensor: TypeAlias = TensorView | LocalShards | Unreadable | Malformed

_BARE_TENSOR, _BARE_VALUE = "tensor", "value"  # the names for a root that is not a container
_SCALARS = {type(None), bool, int, float, str, bytes}
_MAPPINGS = {
    "builtins.dict": "dict",
    "collections.OrderedDict": "ordered dict",
    "collections.defaultdict": "dict",
    "collections.Counter": "counter",
}
_NAMESPACES = {"argparse.Namespace": "namespace", "types.SimpleNamespace": "simple namespace"}
_SETS = {"builtins.set": set, "builtins.frozenset": frozenset}
_FACTORIES: dict[str, type] = {
    **{f"builtins.{kind.__name__}": kind for kind in (list, dict, set, int, float, bool)},
    **{"builtins.long": int, "builtins.unicode": str},  # as protocol 2 names them
}
_MAX_NOTES = 20


class TreeBuilder:
    """Walks the records of a pickle to build its tree spec, collecting tensors on the way.

    A value that cannot be rebuilt becomes None, with a note. Any method may raise `OverLimitError`.
    """

    def __init__(self, budget: Budget) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.arrays: dict[str, Array] = {}  # NumPy arrays, which are constants in the tree spec
        self.unknown_objects: dict[str, str] = {}  # name -> what it is, if it is not rebuilt
        self._budget, self._sharded = budget, ShardedParser(budget)
        self._ancestors: set[int] = set()  # the ids of the current value's ancestors
        self._object_depth = 0  # how many of those are objects of unknown classes
        self._expanded: dict[int, Inert] = {}  # all such objects so far, by their ids
        self._without_data: set[int] = set()  # the ids of the records that `_holds_data` denies
        self._notes: dict[str, list[str]] = defaultdict(list)  # note -> the names it is about

    def notes(self) -> list[str]:
        """Return a bounded list of notes about values that were changed or left out."""
        notes = [
            f"{first!r:.200} and {len(others):,} more: {note}"
            if others
            else f"{first!r:.200}: {note}"
            for note, (first, *others) in self._notes.items()
        ]
        more = len(notes) - _MAX_NOTES
        return [*notes[:_MAX_NOTES], f"and {more:,} more notes"] if more > 0 else notes

    def state(self, root: Any) -> Branch:
        """Return the tree spec of a whole file. A root that is no container is put in a dict."""
        if isinstance(root, list | tuple):
            node: TreeSpec = self._sequence(type(root).__name__, root, None, 0)
        else:
            node = self.node(root, None, 0)
        if isinstance(node, Branch):
            return node
        return Branch("dict", {_BARE_TENSOR if isinstance(node, Leaf) else _BARE_VALUE: node})

    def node(self, value: Any, name: str | None, depth: int) -> TreeSpec:
        """Return the tree spec of one value. `name` is its path, or None for the root."""
        self._budget.spend(VALUE_COST + len(name or "") // 2 + _cost(value), depth)
        if isinstance(value, Unreadable):
            return self._leaf(value, name or _BARE_TENSOR)
        if type(value) in _SCALARS or isinstance(value, bytearray):
            return Constant(value)
        if id(value) in self._ancestors:
            return self.drop(name, "it holds itself")
        self._ancestors.add(id(value))
        try:
            if isinstance(value, Inert):
                return self._object(value, name, depth)
            if not isinstance(value, list | tuple):
                return self.drop(name, "it is a storage or a buffer, with no tensor around it")
            if value and set(map(type, value)) <= _SCALARS:
                self._budget.spend(sum(map(_cost, value)))
                return Constant(value)
            return self._sequence(type(value).__name__, value, name, depth)
        finally:
            self._ancestors.remove(id(value))

    def _object(self, record: Inert, name: str | None, depth: int) -> TreeSpec:
        """Return the tree spec of a record, which may be a tensor, a container or any object."""
        if sparse := as_sparse(record):
            return self._mapping(sparse[0], list(sparse[1].items()), name, depth)
        try:
            tensor: Tensor | None = self._sharded.parse(record) or as_tensor(record)
        except ValueError as error:
            tensor = Malformed(str(error))
        if tensor is not None:
            return self._leaf(tensor, _BARE_TENSOR if name is None else name)
        if record.name in _MAPPINGS and record.arguments is not None:
            branch = self._mapping(_MAPPINGS[record.name], _pairs_of(record), name, depth)
            if branch.kind == "ordered dict":
                branch.versions = self._versions(record)
            elif record.name == "collections.defaultdict" and record.arguments:
                branch.default_factory = self._default_factory(record.arguments[0], name)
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
                self.arrays[self._unique_name(_BARE_VALUE if name is None else name)] = value
            return Constant(value)
        if record.name.startswith("omegaconf.") and (node := self._config(record, name, depth)):
            return node
        self._note_unknown(name, record.name if record.arguments is None else f"a {record.name}")
        return self._unknown(record, name, depth)

    def _default_factory(self, raw: Any, name: str | None) -> type | None:
        """Return the factory of a `defaultdict` if it is a built-in class, and otherwise None."""
        if isinstance(raw, Inert) and raw.arguments is None and raw.name in _FACTORIES:
            return _FACTORIES[raw.name]
        if raw is not None:
            self._note_unknown(name, "a defaultdict whose factory is no built-in class")
        return None

    def _config(self, record: Inert, name: str | None, depth: int) -> TreeSpec | None:
        """Return the plain values of an OmegaConf config, or None for one that needs resolving."""
        fields = self._fields(record.state)
        content = fields.get("_content", fields.get("_val", record))
        needs_resolving = isinstance(content, str) and ("${" in content or content == "???")
        return None if content is record or needs_resolving else self.node(content, name, depth + 1)

    def _unknown(self, record: Inert, name: str | None, depth: int) -> TreeSpec:
        """Return the contents of an object of an unknown class, without running that class.

        This works if it is pickled like a module, a dict, a list, a named tuple or a plain object.
        """
        if self._fields(record.state).keys() >= {"_parameters", "_buffers", "_modules"}:
            self._note(name, f"the module {record.name} is read as its parameters and buffers")
            weights = list(self._weights(record, "", depth))
            return self._mapping("ordered dict", weights, name, depth)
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
            return self.drop(name, "it is a NumPy value that is not made of numbers or text")
        if (attributes := self._attributes(record)) and self._may_expand(record, depth):
            self._note(name, f"the class {record.name} is read as a dict of its attributes")
            self._object_depth += 1
            try:
                return self._mapping("dict", list(attributes.items()), name, depth)
            finally:
                self._object_depth -= 1
        return self.drop(name, f"it needs {record.name}, which tsckpt does not run")

    def _attributes(self, record: Inert) -> dict[str, Any]:
        """Return the attributes of an object that is pickled by default, or that has tensors."""
        is_default = record.is_new or record.name.endswith("._reconstructor")
        if not is_default and not self._holds_data(record.state):
            return {}
        states = record.state[:2] if isinstance(record.state, tuple) else [record.state]  # slots
        return {key: value for state in states for key, value in self._fields(state).items()}

    def _may_expand(self, record: Inert, depth: int) -> bool:
        """Return whether to descend into an object's attributes.

        Objects may form a dense graph, so an object inside another one is expanded only once.
        """
        is_repeated = self._object_depth > 0 and id(record) in self._expanded
        self._expanded[id(record)] = record
        return not is_repeated and depth < MAX_NESTING // 2

    def _weights(self, module: Any, scope: str, depth: int) -> Iterator[tuple[str, Any]]:
        """Yield a pickled module's parameters and persistent buffers, named as in a state dict."""
        self._budget.spend(VALUE_COST + len(scope), depth)
        fields = self._fields(getattr(module, "state", None))
        if "_packed_params" in fields or ("_modules" not in fields and self._holds_data(module)):
            cause = (
                f"the module {getattr(module, 'name', '')} keeps its weights in a way of its own"
            )
            yield scope.rstrip("."), Unreadable("packed", f"{cause}; save its state_dict()", (), ())
        unsaved = fields.get("_non_persistent_buffers_set")
        left_out = {key for key in self._items(unsaved) if isinstance(key, str)}
        for kind in "_parameters", "_buffers", "_modules":
            for key, value in self._fields(fields.get(kind)).items():
                self._budget.spend(len(scope) + len(key))
                if kind == "_modules":
                    yield from self._weights(value, f"{scope}{key}.", depth + 1)
                elif value is not None and key not in left_out:
                    yield scope + key, value

    def _holds_data(self, root: Any) -> bool:
        """Return whether a record leads to any storage or NumPy array."""
        pending, seen = [root], set[int]()
        while pending:
            value = pending.pop()
            if isinstance(value, StorageId) or getattr(value, "name", "").startswith("numpy."):
                return True
            is_new = id(value) not in seen and id(value) not in self._without_data
            if is_new and isinstance(value, Inert | list | tuple):
                seen.add(id(value))
                self._budget.spend(len(inner := _parts_of(value)))
                pending += inner
        self._without_data |= seen
        return False

    def _leaf(self, tensor: Tensor, name: str) -> Leaf:
        self._budget.spend(VALUE_COST + 8 * len(getattr(tensor, "shape", ())))
        self.tensors[name := self._unique_name(name)] = tensor
        return Leaf(leaf_types.TORCH, name)

    def _unique_name(self, name: str) -> str:
        """Return the name, with a number appended if a tensor or an array has it already."""
        while name in self.tensors or name in self.arrays:
            self._note(name, "a later tensor would have this name too, so a number is added")
            name = f"{name}~{len(self.tensors) + len(self.arrays)}"
        return name

    def _child(self, value: Any, parent: str | None, key: Any, depth: int) -> TreeSpec:
        if type(value) not in _SCALARS:
            return self.node(value, _child_name(parent, key), depth + 1)
        self._budget.spend(VALUE_COST // 4 + len(parent or "") // 8 + _own_cost(value))
        return Constant(value)  # there may be millions, and they need no names

    def _sequence(self, kind: str, items: Any, name: str | None, depth: int) -> Branch:
        nodes = (self._child(item, name, i, depth) for i, item in enumerate(items))
        return Branch(kind, dict(enumerate(nodes)))

    def _mapping(
        self, kind: str, pairs: list[tuple[Any, Any]], name: str | None, depth: int
    ) -> Branch:
        keys = [self._key(key, i, name, depth) for i, (key, _) in enumerate(pairs)]
        values = dict(zip(check_hash_collisions(keys), (value for _, value in pairs), strict=True))
        nodes = (self._child(value, name, key, depth) for key, value in values.items())
        return Branch(kind, dict(zip(values, nodes, strict=True)))

    def _key(self, raw: Any, position: int, name: str | None, depth: int) -> Any:
        """Return a dict key, or a placeholder with its position if it is not a plain value."""
        if type(raw) in (str, int):
            self._budget.spend(_own_cost(raw))
            return raw
        with contextlib.suppress(ValueError, TypeError):
            key = self._constant(raw, depth + 1)
            hash(key), name_of_key(key)
            return key.item() if isinstance(key, np.generic) else key
        self._note_unknown(name, "a dict with a key that is no plain value")
        self._note(name, "a key that is no plain value is replaced by its position")
        return f"<key {position}>"

    def _constant(self, value: Any, depth: int) -> Any:
        """Rebuild a plain value. Raise ValueError if any part of it is not plain."""
        self._budget.spend(VALUE_COST // 2 + _cost(value), depth)
        if type(value) in _SCALARS:
            return value
        if isinstance(value, tuple):
            return tuple(self._constant(item, depth + 1) for item in value)
        if not isinstance(value, Inert):
            raise ValueError("it is no plain value")
        if value.name in _SETS and value.arguments is not None:
            items = [self._constant(item, depth + 1) for item in self._items(value)]
            try:
                return _SETS[value.name](check_hash_collisions(items))
            except TypeError as error:
                raise ValueError(str(error)) from None
        self._budget.spend(8 * _bytes_in(value))
        return plain_value(value)

    def _versions(self, record: Inert) -> dict[str, Any] | None:
        """Return the module versions in a state dict's `_metadata`, or None."""
        modules = self._fields(self._fields(record.state).get("_metadata"))
        with contextlib.suppress(InvalidArgumentError, ValueError):
            versions = {
                path: {key: self._constant(one, 0) for key, one in self._fields(fields).items()}
                for path, fields in modules.items()
            }
            return checked_metadata(versions) or None
        return None

    def _fields(self, mapping: Any) -> dict[str, Any]:
        """Return the items of a dict record that have string keys."""
        pairs = _pairs_of(mapping) if isinstance(mapping, Inert) else []
        self._budget.spend(sum(VALUE_COST // 8 + _cost(key) for key, _ in pairs))
        return {key: value for key, value in pairs if isinstance(key, str)}

    def _items(self, record: Any) -> list[Any]:
        items = _items_of(record) if isinstance(record, Inert) else []
        self._budget.spend(len(items))
        return items

    def drop(self, name: str | None, cause: str) -> Constant:
        """Note that a value is left out, and return the None that stands in for it."""
        self._note(name, f"left out, with all that it holds, since {cause}")
        self._note_unknown(name, f"an object that cannot be rebuilt, since {cause}")
        return Constant(None, leaf_types.UNKNOWN)

    def _note_unknown(self, name: str | None, what: str) -> None:
        self.unknown_objects.setdefault("the state" if name is None else name, what)

    def _note(self, name: str | None, note: str) -> None:
        self._notes[note].append("the state" if name is None else name)


def _child_name(name: str | None, key: Any) -> str:
    """Return the name of the child that has that key."""
    own = str(key) if isinstance(key, tuple | bytes) else name_of_key(key)
    return own if name is None else f"{name}/{own}"


def _pairs_of(record: Inert) -> list[tuple[Any, Any]]:
    """Return a mapping's items. Counter, and Python 2's OrderedDict, take them as an argument."""
    given = record.arguments[0] if record.arguments else None
    if isinstance(given, list) and all(isinstance(p, list | tuple) and len(p) == 2 for p in given):
        return [*given, *record.pairs]
    return [*given.pairs, *record.pairs] if isinstance(given, Inert) else record.pairs


def _items_of(record: Inert) -> list[Any]:
    given = record.arguments[0] if record.arguments else None
    return [*given, *record.items] if isinstance(given, list | tuple) else record.items


def _parts_of(value: Inert | list[Any] | tuple[Any, ...]) -> Sequence[Any]:
    if isinstance(value, Inert):
        return value.arguments, value.state, value.pairs, value.items
    return value


def _cost(value: Any) -> int:
    """Return the budget cost of looking at a value, without descending into it."""
    if isinstance(value, Inert):
        return sum(map(_own_cost, (value.pairs, value.items, *(value.arguments or ())[:1])))
    return _own_cost(value)


def _own_cost(value: Any) -> int:
    if isinstance(value, int):
        return value.bit_length() // 8
    if isinstance(value, Inert):
        return len(value.pairs)
    is_sized = isinstance(value, str | bytes | bytearray | memoryview | list | tuple)
    return len(value) if is_sized else 0


def _bytes_in(record: Inert) -> int:
    """Return the size of the data that an array or the like has in its arguments or state."""
    state = record.state if isinstance(record.state, tuple) else ()
    return sum(map(_cost, (*(record.arguments or ())[:8], *state[:8])))
