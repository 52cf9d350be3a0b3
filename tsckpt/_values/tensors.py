"""What a caller gives to be saved, as named tensors and the structure around them."""

import functools
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tsckpt._core.errors import WHILE_SAVING, CheckpointError, InvalidArgumentError, add_context
from tsckpt._values import adapters, forms
from tsckpt._values.adapters import jax_trees, pytorch_modules
from tsckpt._values.arrays import SCALAR_TYPES, Piece, Tie, is_tensor
from tsckpt._values.containers import (
    SEQUENCES,
    STATE_CHECK,
    WRAPPER,
    Container,
    kind_of_mapping,
    open_container,
)
from tsckpt._values.keys import Escape, child_name, is_name, to_name
from tsckpt._values.nests import Nest, Visit, check_depth
from tsckpt._values.structure import (
    ARRAY,
    Branch,
    Constant,
    Leaf,
    Structure,
    add_child,
    is_constant,
)
from tsckpt._values.structure_json import encode_constant

_PYTHON_TYPES = (*SCALAR_TYPES, *SEQUENCES)


class Naming(NamedTuple):
    """How the keys on the way to a leaf become the name of its tensor."""

    escape: Escape = str
    finish: Callable[[str], str] | None = None


PLAIN = Naming()


class Tensors:
    """The (name, tensor) pairs in a state, or in an iterable of (name, value) pairs.

    Most containers are in memory, and are walked at once. An iterable, or a mapping of an unknown
    class, may load each value as it is asked for, so it is asked for one at a time. In that case
    the `structure` is complete only once all pairs have been taken.
    """

    structure: Branch

    def __init__(self, given: Any, naming: Naming = PLAIN) -> None:
        self._given, self._naming = given, naming
        self._walked: _Walked | None = None
        if not _are_pairs(given):
            nest = Nest(given, _open_if_held, naming.escape)
            if not nest.has_unnamed_leaf:
                self._walked = _Walked(nest, naming)
                assert isinstance(self._walked.structure, Branch)
                self.structure = self._walked.structure
                return
            self._given = nest.leaves[0]
        if isinstance(self._given, Mapping):
            self.structure = Branch(kind_of_mapping(self._given))
        elif _is_iterable(self._given):
            self.structure = Branch()
        else:
            raise InvalidArgumentError(
                f"expected a mapping or (name, value) pairs, got {type(self._given).__name__}"
            )

    @functools.cached_property
    def in_memory(self) -> list[Any] | None:
        """All the tensors, if they exist already, so that holding on to them costs nothing."""
        if self._walked is None:
            return None
        values = self._walked.values
        kinds = set(map(type, values))
        if any(issubclass(kind, Piece) for kind in kinds):
            kinds = {type(value.array if isinstance(value, Piece) else value) for value in values}
        return values if all(map(_holds_its_elements, kinds)) else None

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        if self._walked is None:
            return self._one_at_a_time(self._given, self.structure, None, depth=1)
        if self.in_memory is not None:
            return zip(self._walked.names, self._walked.values, strict=True)
        return self._with_mappings_opened(self._walked, depth=1)

    def _one_at_a_time(
        self, given: Any, branch: Branch, parent: str | None, depth: int
    ) -> Iterator[tuple[str, Any]]:
        is_mapping, (escape, finish) = isinstance(given, Mapping), self._naming
        for pair in given.items() if is_mapping else given:
            if not isinstance(pair, SEQUENCES) or len(pair) != 2:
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
                walked = _Walked(Nest(pair[1], _open_if_held, escape, name, depth), self._naming)
                yield from self._with_mappings_opened(walked, depth)
                add_child(branch, key, walked.structure)
                del walked
            del pair  # so that the next need not fit in memory beside this one

    def _with_mappings_opened(self, walked: "_Walked", depth: int) -> Iterator[tuple[str, Any]]:
        for name, value in zip(walked.names, walked.values, strict=True):
            if not isinstance(value, _Unopened):
                yield name, value
            else:
                check_depth(name, depth)
                yield from self._one_at_a_time(value.mapping, value.branch, name, depth + 1)


class HeldTensors(Tensors):
    """Named tensors that are all in memory. Unlike in a dict, a name may have several pieces."""

    def __init__(self, pairs: list[tuple[str, Any]], structure: Branch) -> None:
        self._pairs, self.structure = pairs, structure
        self.in_memory = [tensor for _, tensor in pairs]

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self._pairs)


class _Unopened(NamedTuple):
    """A mapping that may make its values on demand, and the branch that is to describe them."""

    mapping: Mapping[Any, Any]
    branch: Branch


class _Walked:
    """Sorts a nest's leaves into what is stored as tensors and what lies in the structure."""

    def __init__(self, nest: Nest, naming: Naming) -> None:
        self._finish = naming.finish
        self._first_names: dict[Any, str] = {}  # by the identity of a tensor that can be tied
        self.names: list[str] = []
        self.values: list[Any] = []
        nodes: list[Structure]
        if nest.leaf_types == {np.ndarray} and not naming.finish:
            self.names, self.values, nodes = nest.names, nest.leaves, [ARRAY] * len(nest.names)
        else:
            nodes = list(map(self._take, nest.names, nest.leaves))
        self.structure = nest.fold(nodes, _branch)

    def _take(self, path: str, leaf: Any) -> Structure:
        try:
            if is_constant(leaf):
                encode_constant(leaf)  # refuses now what it could not store later
                return Constant(set(leaf) if isinstance(leaf, set) else leaf)
            if isinstance(leaf, Mapping):
                self._add(path, _Unopened(leaf, branch := Branch(kind_of_mapping(leaf))))
                return branch
            name = self._finish(path) if self._finish else path
            form = self._take_tensor(name, leaf)
        except CheckpointError as error:
            add_context(error, None, path, WHILE_SAVING)
            raise
        return Leaf(form, name if self._finish else None)

    def _take_tensor(self, name: str, leaf: Any) -> forms.Form:
        if isinstance(leaf, _PYTHON_TYPES):
            self._add(name, leaf)
            return forms.form_of(leaf)
        local = adapters.localise(leaf)
        first = self._first_names.setdefault(local.identity, name) if local.identity else name
        for start, array in local.arrays:
            value = array if start is None else Piece(array, shape=local.shape, start=start)
            self._add(name, value if first == name else Tie(first, value))
        return local.form

    def _add(self, name: str, value: Any) -> None:
        self.names.append(name)
        self.values.append(value)


def _branch(visit: Visit, children: list[Structure]) -> Structure:
    container = visit.container
    if container.kind == WRAPPER:
        return children[0]
    by_key = dict(zip(container.keys, children, strict=True))
    return Branch(
        container.kind, by_key, container.maxlen, pytorch_modules.versions_in(visit.value)
    )


def _are_pairs(given: Any) -> bool:
    """Whatever is iterable counts, unless it is plainly a state, such as a model."""
    if isinstance(given, Mapping) or not _is_iterable(given) or hasattr(given, "_fields"):
        return False
    if isinstance(given, (*SEQUENCES, deque)):
        first = next(iter(given), None)
        is_pair = isinstance(first, SEQUENCES) and len(first) == 2 and is_name(first[0])
        return is_pair or all(is_tensor(item) or isinstance(item, SCALAR_TYPES) for item in given)
    is_known = pytorch_modules.is_module(given) or hasattr(given, STATE_CHECK)
    return not is_known and jax_trees.open_node(given) is None


def _is_iterable(given: Any) -> bool:
    is_one_value = isinstance(given, str | bytes) or hasattr(given, "__array__")
    return isinstance(given, Iterable) and not is_one_value


def _open_if_held(value: Any) -> Container | None:
    return None if isinstance(value, Mapping) and not _is_held(value) else open_container(value)


def _is_held(mapping: Mapping[Any, Any]) -> bool:
    """A class with an `items` of its own may make its values on demand."""
    if isinstance(mapping, dict):
        return type(mapping).items in (dict.items, OrderedDict.items)
    return jax_trees.open_node(mapping) is not None


def _holds_its_elements(kind: type) -> bool:
    is_python = issubclass(kind, (*_PYTHON_TYPES, Tie)) and kind is not _Unopened
    return is_python or hasattr(kind, "__dlpack__")
