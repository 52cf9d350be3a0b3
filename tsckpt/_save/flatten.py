"""The flatten stage: takes a caller's state apart into named tensors and a tree spec."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tsckpt._core.errors import (
    WHILE_SAVING,
    CheckpointError,
    InvalidArgumentError,
    add_context,
    error_context,
)
from tsckpt._values import leaf_types, object_graph
from tsckpt._values.handlers import HANDLERS
from tsckpt._values.handlers.base import (
    Container,
    LocalShards,
    NamedValues,
    Streamed,
    Wrapper,
    is_tensor,
)
from tsckpt._values.handlers.containers import Sequences
from tsckpt._values.handlers.plain import Scalars
from tsckpt._values.handlers.records import Dataclasses
from tsckpt._values.keys import Escape, check_depth, child_name, child_names, is_name, to_name
from tsckpt._values.leaf_types import SCALAR_TYPES
from tsckpt._values.pieces import Piece, Tie
from tsckpt._values.tree_spec import (
    ARRAY,
    NONE,
    SIMPLE_LEAVES,
    Branch,
    Constant,
    Leaf,
    TreeSpec,
    add_child,
    is_constant,
)

_LEAVES: dict[type, Leaf] = {np.ndarray: ARRAY, **SIMPLE_LEAVES}
_PYTHON_TYPES = (*SCALAR_TYPES, list, tuple)


class _Naming(NamedTuple):
    """How the keys on the way to a leaf become the name of its tensor."""

    escape: Escape = str  # is applied to each key
    finish: Callable[[str], str] | None = None  # is applied to the joined keys
    unescape: Callable[[str], str] = str  # undoes `escape` in a whole path


_PLAIN_NAMES = _Naming()
_OBJECT_GRAPH_NAMES = _Naming(object_graph.escape, object_graph.key_for, object_graph.unescape)


@dataclass
class FlatState:
    """Named tensors, and the tree spec that puts them together again. Iterating yields the pairs.

    A name may come several times, with different pieces.
    """

    names: list[str]
    values: list[Any]
    tree_spec: Branch | None = None
    # In place of the lists, pairs that are loaded one at a time, and can be iterated only once.
    # The tree spec is then complete only after the last of them.
    stream: Iterator[tuple[str, Any]] | None = None

    @property
    def is_in_memory(self) -> bool:
        """Whether all tensors exist already, so that holding on to them costs nothing."""
        return self.stream is None

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return self.stream or zip(self.names, self.values, strict=True)


def flatten(state: Any, path: str, with_object_graph: bool = False) -> FlatState:
    """Flatten a state, or an iterable of (name, value) pairs, for saving at `path`.

    Most containers are walked at once. An iterable, or a mapping of an unknown class, may load each
    value when it is asked for, so its values are taken only as they are written.
    """
    walk = _Walk(_OBJECT_GRAPH_NAMES if with_object_graph else _PLAIN_NAMES)
    with error_context(path, None, WHILE_SAVING):
        if _are_pairs(state):
            walk.add(None, Streamed(tree_spec := Branch(), state))
        elif isinstance(root := walk.run(state, None, 0), Branch):
            tree_spec = root
        else:
            raise InvalidArgumentError(
                f"expected a mapping or (name, value) pairs, got {type(state).__name__}"
            )
    if _are_in_memory(walk.values):
        return FlatState(walk.names, walk.values, tree_spec)
    return FlatState([], [], tree_spec, _with_streams(walk, depth=1))


def _with_streams(walk: "_Walk", depth: int) -> Iterator[tuple[str, Any]]:
    """Yield a walk's pairs, with each stream among them expanded in its place."""
    for name, value in zip(walk.names, walk.values, strict=True):
        if not isinstance(value, Streamed):
            yield name, value
        elif name is None:
            yield from _one_at_a_time(value, walk.naming, None, depth)
        else:
            check_depth(name, depth)
            yield from _one_at_a_time(value, walk.naming, name, depth + 1)


def _one_at_a_time(
    stream: Streamed, naming: _Naming, parent: str | None, depth: int
) -> Iterator[tuple[str, Any]]:
    """Yield the flattened pairs of a stream, adding to its tree spec as they come."""
    branch, state = stream
    is_mapping, (escape, finish, _) = isinstance(state, Mapping), naming
    for pair in state.items() if is_mapping else state:
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            kind = type(pair).__name__
            raise InvalidArgumentError(
                f"expected a (name, value) pair, got {kind}; put a state in a dict"
            )
        key = pair[0]
        name = child_name(parent, key if is_mapping else to_name(key), escape)
        if type(pair[1]) is np.ndarray and not finish:  # there is nothing to walk
            add_child(branch, key, ARRAY)
            yield name, pair[1]
        else:
            node = (walk := _Walk(naming)).run(pair[1], name, depth)
            yield from _with_streams(walk, depth)
            add_child(branch, key, node)
            del walk
        del pair  # so that the next need not fit in memory beside this one


class _Walk:
    """Flattens one value with the handlers, collecting its tensors in `names` and `values`."""

    def __init__(self, naming: _Naming) -> None:
        self.naming = naming
        self._escape, self._finish, self._unescape = naming
        self.names: list[Any] = []  # None stands for a root that is a stream
        self.values: list[Any] = []
        self._first_names: dict[Any, str] = {}  # by a tensor's identity, to find ties
        self._visited: NamedValues = []
        self._annotations: list[tuple[Branch, Callable[[Branch, NamedValues], None]]] = []
        self._functions: list[tuple[str | None, Any]] = []
        self._has_jax = False

    def run(self, value: Any, path: str | None, depth: int) -> TreeSpec:
        """Walk a value that lies at `path`, and return its tree spec."""
        node = self._node(value, path, depth)
        for branch, annotate in self._annotations:
            annotate(branch, self._visited)
        if self._functions and not self._has_jax:
            # Outside JAX's trees, a function is more likely a mistake than part of the model.
            path, function = self._functions[0]
            raise InvalidArgumentError(
                f"a {type(function).__name__} is code, and nothing is pickled; leave it out, save "
                "its name, or give its owner state_dict() and load_state_dict()",
                tensor=path,
                wording=WHILE_SAVING,
            )
        self._visited, self._annotations = [], []
        return node

    def add(self, name: str | None, value: Any) -> None:
        self.names.append(name)
        self.values.append(value)

    def _node(self, value: Any, path: str | None, depth: int) -> TreeSpec:
        if value is None:
            return NONE
        if (leaf := _LEAVES.get(type(value))) and not self._finish and not is_constant(value):
            self.add(path, value)
            return leaf
        try:
            flat = HANDLERS.for_value(value).flatten(value)
            if isinstance(flat, LocalShards):
                if flat.leaf_type != leaf_types.ARRAY and leaf_types.is_array_leaf_type(
                    flat.leaf_type
                ):
                    self._note(path, value)
                return self._add_leaf(flat, path)
        except CheckpointError as error:
            add_context(error, None, path, WHILE_SAVING)
            raise
        if isinstance(flat, Constant):
            if flat.leaf_type == leaf_types.FUNCTION:
                self._functions.append((path, value))
            return flat
        if isinstance(flat, Streamed):
            self.add(path, flat)
            return flat.branch
        check_depth(path or "", depth)
        if isinstance(flat, Container):
            return self._branch(flat, path, depth)
        return self._unwrapped(flat, value, path, depth)

    def _unwrapped(self, wrapper: Wrapper, value: Any, path: str | None, depth: int) -> TreeSpec:
        self._note(path, value)
        node = self._node(wrapper.inner, path, depth + 1)
        if isinstance(node, Branch) and wrapper.is_state_dict:
            node.is_state_dict = True
        return node

    def _branch(self, container: Container, path: str | None, depth: int) -> Branch:
        branch, children = container.branch, container.children
        self._has_jax |= container.is_jax_node
        if container.annotate:
            self._annotations.append((branch, container.annotate))
        prefix, values = "" if path is None else f"{path}/", list(children.values())
        if self._finish:
            names = [child_name(path, key, self._escape) for key in children]
        else:
            names = child_names(prefix, children)
        kinds = set(map(type, values))
        if self._finish or not _are_simple(values, kinds):
            nodes: Iterable[TreeSpec] = map(self._node, values, names, itertools.repeat(depth + 1))
            branch.children = dict(zip(children, nodes, strict=True))
            return branch
        # The usual case, in which no Python code runs for each value.
        self.names += names
        self.values += values
        branch.children = dict.fromkeys(children, _LEAVES[next(iter(kinds), np.ndarray)])
        if len(kinds) > 1:
            branch.children.update(
                zip(children, map(_LEAVES.__getitem__, map(type, values)), strict=True)
            )
        return branch

    def _add_leaf(self, local: LocalShards, path: str | None) -> Leaf:
        name = self._finish(path or "") if self._finish else path or ""
        first = self._first_names.setdefault(local.identity, name) if local.identity else name
        for start, array in local.arrays:
            value = array if start is None else Piece(array, shape=local.shape, start=start)
            self.add(name, value if first == name else Tie(first, value))
        self._has_jax |= leaf_types.is_jax_leaf_type(local.leaf_type)
        return Leaf(local.leaf_type, name if self._finish else None)

    def _note(self, path: str | None, value: Any) -> None:
        """Remember an object, so that an optimizer can later look up its parameters' names."""
        self._visited.append((path and self._unescape(path), value))


def _are_simple(values: list[Any], kinds: set[type]) -> bool:
    """Return whether each value is a NumPy array, or a scalar that is stored as a tensor."""
    if not kinds <= _LEAVES.keys():
        return False
    if kinds == {int}:
        values = [min(values), max(values)]
    return kinds.isdisjoint((int, str)) or not any(map(is_constant, values))


def _are_pairs(state: Any) -> bool:
    """Return whether a state is (name, value) pairs, as any iterable of an unknown class is."""
    handler = HANDLERS.for_value(state)
    if isinstance(handler, Sequences):
        first = next(iter(state), None)
        is_pair = isinstance(first, list | tuple) and len(first) == 2 and is_name(first[0])
        return is_pair or all(is_tensor(item) or isinstance(item, SCALAR_TYPES) for item in state)
    is_unknown = handler.holds_elements or isinstance(handler, Dataclasses | Scalars)
    is_one_value = isinstance(state, SCALAR_TYPES) or is_tensor(state)
    return is_unknown and isinstance(state, Iterable) and not is_one_value


def _are_in_memory(values: list[Any]) -> bool:
    """Return whether no value is a stream, or a tensor that loads its elements on demand."""
    kinds = set(map(type, values))
    if any(issubclass(kind, Piece) for kind in kinds):
        kinds = {type(value.array if isinstance(value, Piece) else value) for value in values}
    return all(map(_holds_its_elements, kinds))


def _holds_its_elements(kind: type) -> bool:
    is_python = issubclass(kind, (*_PYTHON_TYPES, Tie)) and kind is not Streamed
    return is_python or hasattr(kind, "__dlpack__")
