"""Which values of a state hold other values, and how each is taken apart and put together."""

import copy
import dataclasses
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import NoneType, SimpleNamespace
from typing import Any, NamedTuple

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.limits import MAX_NESTING
from tsckpt._values.adapters import jax_trees, pytorch, pytorch_modules
from tsckpt._values.arrays import SCALAR_TYPES, Piece, is_tensor, to_brief_array
from tsckpt._values.structure import is_constant

SEQUENCES = (list, tuple)
WRAPPER = "wrapper"  # the kind of a container with one value, which takes the container's own name
# The name of a method by which one of tsckpt's own objects refuses a state, and changes nothing.
STATE_CHECK = "_tsckpt_check_state"

_LEAF_TYPES = (*SCALAR_TYPES, NoneType, Piece, type)


class Container(NamedTuple):
    """A container that has been taken apart."""

    kind: str  # as a checkpoint's structure records it
    keys: Sequence[Any]
    values: list[Any]
    rebuild: Callable[[list[Any]], Any]  # makes a new one like it, with other values
    is_record: bool = False  # its keys belong to its class, or to the program that made it
    maxlen: int | None = None


def open_container(value: Any) -> Container | None:
    """None for a leaf."""
    if isinstance(value, SEQUENCES):
        return None if is_one_tensor(value) else open_sequence(value)
    if isinstance(value, dict):
        return open_mapping(value)
    if isinstance(value, _LEAF_TYPES) or pytorch.is_tensor(value):
        return None
    if is_stateful(value):
        is_module = pytorch_modules.is_module(value)
        state = pytorch_modules.state_of(value) if is_module else value.state_dict()
        return _wrapper(state, lambda values: values[0])
    if node := jax_trees.open_node(value):
        if not is_tensor(value) and not jax_trees.is_variable(value):
            return Container("dict", node.keys, node.values, node.rebuild, is_record=True)
        if len(node.values) == 1:
            return _wrapper(node.values[0], node.rebuild)
    if isinstance(value, Mapping):
        return open_mapping(value)
    return None if is_tensor(value) else _open_other(value)


def is_stateful(value: Any) -> bool:
    kind = type(value)
    has_methods = hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")
    return has_methods and not isinstance(value, (Mapping, *SEQUENCES)) and not is_tensor(value)


def is_namespace(value: Any) -> bool:
    of_arguments = getattr(sys.modules.get("argparse"), "Namespace", SimpleNamespace)
    return isinstance(value, SimpleNamespace | of_arguments)


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether it is made of Python's own containers and scalars alone."""
    if isinstance(value, SCALAR_TYPES) or is_constant(value):
        return True
    if depth > MAX_NESTING or hasattr(value, "_fields"):
        return False
    items = value.values() if isinstance(value, dict) else value
    is_container = isinstance(value, (*SEQUENCES, deque, dict))
    return is_container and all(is_plain(item, depth + 1) for item in items)


def is_one_tensor(items: list[Any] | tuple[Any, ...]) -> bool:
    """Whether they are scalars that one array can hold, as `[1, 2.5]` are and `[1, "a"]` not."""
    if not has_only_scalars(items):
        return False
    if set(map(type, items)) <= {float, bool}:
        return True
    try:
        to_brief_array(items)
    except InvalidArgumentError:
        return False
    return True


def has_only_scalars(items: list[Any] | tuple[Any, ...], depth: int = 0) -> bool:
    if depth > MAX_NESTING or hasattr(items, "_fields"):  # a named tuple is a record
        return False
    kinds = {kind for kind in set(map(type, items)) if not issubclass(kind, SCALAR_TYPES)}
    return not kinds or (
        all(issubclass(kind, SEQUENCES) for kind in kinds)
        and all(has_only_scalars(item, depth + 1) for item in items if type(item) in kinds)
    )


def open_sequence(old: list[Any] | tuple[Any, ...]) -> Container:
    kind, is_named = "list" if isinstance(old, list) else "tuple", hasattr(old, "_fields")

    def rebuild(values: list[Any]) -> Any:
        return type(old)(*values) if is_named else type(old)(values)

    return Container(kind, range(len(old)), list(old), rebuild, is_named)


def open_mapping(old: Mapping[Any, Any]) -> Container:
    if type(old) is dict:
        keys, values = list(old), list(old.values())
    else:
        pairs = list(old.items())  # a subclass may order or make its keys and values in any way
        keys, values = [key for key, _ in pairs], [value for _, value in pairs]
    return Container(
        kind_of_mapping(old),
        keys,
        values,
        lambda new: mapping_like(old, zip(keys, new, strict=True)),
    )


def kind_of_mapping(mapping: Mapping[Any, Any]) -> str:
    if isinstance(mapping, OrderedDict):
        return "ordered dict"
    return "counter" if isinstance(mapping, Counter) else "dict"


def mapping_like(old: Mapping[Any, Any], pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """With just those items."""
    if type(old) is dict or not isinstance(old, dict):
        return dict(pairs)
    new = copy.copy(old)  # keeps a subclass's own state, such as a default factory
    new.clear()
    for key, value in pairs:  # a Counter's `update` would add
        new[key] = value
    return new


def _wrapper(value: Any, rebuild: Callable[[list[Any]], Any]) -> Container:
    return Container(WRAPPER, [None], [value], rebuild)


def _open_other(old: Any) -> Container | None:
    if isinstance(old, deque):
        limit = old.maxlen
        return Container(
            "deque", range(len(old)), list(old), lambda new: deque(new, limit), maxlen=limit
        )
    if dataclasses.is_dataclass(old):
        names = [field.name for field in dataclasses.fields(old) if hasattr(old, field.name)]
        return _open_record("dict", old, names)
    if is_namespace(old):
        kind = "simple namespace" if isinstance(old, SimpleNamespace) else "namespace"
        return _open_record(kind, old, list(vars(old)))
    return None


def _open_record(kind: str, old: Any, names: list[str]) -> Container:
    def rebuild(values: list[Any]) -> Any:
        new = copy.copy(old)  # its `__init__` may want other arguments, or change the values
        for name, value in zip(names, values, strict=True):
            object.__setattr__(new, name, value)  # even if it is frozen
        return new

    return Container(kind, names, [getattr(old, name) for name in names], rebuild, is_record=True)
