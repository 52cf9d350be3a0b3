"""Restores stateful objects: each gets all that was saved under its name, once that is checked."""

import copy
import functools
from typing import Any

import numpy as np

from tsckpt._api.states.filling import Later
from tsckpt._api.states.matching import LEFT_OVER, Matching, in_class_of
from tsckpt._api.states.nested import container_of
from tsckpt._api.states.optimizers import optimizer_for, optimizer_state
from tsckpt._values import forms
from tsckpt._values.adapters import jax_arrays, pytorch, pytorch_modules, pytorch_optimizers
from tsckpt._values.arrays import SCALAR_TYPES, is_tensor
from tsckpt._values.containers import (
    STATE_CHECK,
    WRAPPER,
    Container,
    is_plain,
    is_stateful,
    open_container,
)
from tsckpt._values.keys import child_name, name_of_key
from tsckpt._values.structure import (
    SEQUENCE_KINDS,
    Branch,
    Constant,
    Leaf,
    Structure,
    forms_in,
    tensor_name,
    tensors_in,
)

_EXTRA_STATE = "_extra_state"  # ends the key of what a module's `get_extra_state` gives


def restore_object(matching: Matching, node: Structure, path: str | None, target: Any) -> Later:
    """What it gives calls `load_state_dict`, and gives the object."""
    optimizer = None
    if pytorch_modules.is_module(target):
        state = _module_state(matching, node, path, target)
    elif (optimizer := optimizer_for(node, target)) is not None:
        state = optimizer_state(matching, node, path, optimizer)
    else:
        state = functools.cache(_like(matching, node, path, target.state_dict(), is_record=True))
        if check := getattr(target, STATE_CHECK, None):
            matching.checks.append(lambda: check(state()))

    def load() -> Any:
        target.load_state_dict(loaded := state())
        if optimizer is not None:
            pytorch_optimizers.undo_casts(optimizer, loaded)
        return target

    return load


def _module_state(matching: Matching, node: Structure, path: str | None, module: Any) -> Later:
    """Its tensors are filled in place, which leaves `load_state_dict` nothing to copy."""
    live, bare, others = module.state_dict(), pytorch_modules.BareNames(module), {}
    for key, value in live.items():
        own_path = child_name(path, key)
        if bare and matching.saved.find(own_path) is None:  # unless saved with the wrappers
            own_path = child_name(path, bare.of(key))
        if (own := matching.saved.find(own_path)) is None:
            matching.note_missing(own_path)
        elif key.endswith(_EXTRA_STATE) or not _has_elements(value):
            others[key] = matching.replacement(own, own_path, value)
        elif name := _claim_tensor(matching, own, own_path):
            matching.attempt(matching.leaves.fill, name, value)
    matching.note_left_over(node, path)

    def state() -> Any:
        new = copy.copy(live)
        new.update((key, value()) for key, value in others.items())
        saved = node.versions if isinstance(node, Branch) else None
        if saved and (own := pytorch_modules.versions_in(live)):
            versions = {at: saved.get(at, saved.get(bare.of(at), own[at])) for at in own}
            pytorch_modules.set_versions(new, versions)
        return new

    return state


def _like(
    matching: Matching, node: Structure, path: str | None, live: Any, is_record: bool = False
) -> Later:
    """New values for a part of some other object's state, whose memory may not be its own."""
    if is_stateful(live):
        return restore_object(matching, node, path, live)
    container = open_container(live)
    if container and container.kind == WRAPPER:
        inner = _like(matching, node, path, container.values[0])
        return lambda: container.rebuild([inner()])
    if container and container.keys:
        if isinstance(node, Branch):
            return _like_container(matching, node, path, live, container, is_record)
        if is_record or container.is_record:
            matching.note(path, "it is one value, but into has a container there")
    elif _has_elements(live) and not _is_none_or_array(node):
        if (name := _claim_tensor(matching, node, path)) and isinstance(node, Leaf):
            new: Later = matching.attempt(matching.leaves.new_like, name, live, node.form)
            return new
    elif container and container.is_record and not list(tensors_in(node, path)):
        return lambda: live  # such as optax's EmptyState
    return matching.replacement(node, path, live)


def _like_container(
    matching: Matching,
    node: Branch,
    path: str | None,
    old: Any,
    container: Container,
    is_record: bool,
) -> Later:
    """Plain values may have come or gone, unless it is a record, and so may any item of a deque."""
    live = dict(zip(map(name_of_key, container.keys), container.values, strict=True))
    if len(live) < len(container.keys):  # such as 1 and "1"
        return matching.replacement(node, path, old)
    is_record, is_free = is_record or container.is_record, container.kind == "deque"
    has_fixed_length = container.kind in SEQUENCE_KINDS and not is_plain(old)
    values = []
    for key, child in node.children.items():
        name, own_path = name_of_key(key), child_name(path, key)
        if name in live:
            values.append(_like(matching, child, own_path, live[name]))
        elif is_record or (not is_free and (has_fixed_length or _has_arrays(child))):
            matching.note(own_path, LEFT_OVER)
        else:
            values.append(matching.replacement(child, own_path, None))
    names = list(map(name_of_key, node.children))
    for name in sorted(live.keys() - names):
        has_no_trace = not matching.saved.is_recorded and live[name] is None
        if not has_no_trace and (is_record or not (is_free or is_plain(live[name]))):
            matching.note_missing(child_name(path, name))

    def rebuild() -> Any:
        new = dict(zip(names, (value() for value in values), strict=True))
        # The order of a dict's keys can be state too, as in a cache.
        is_alike = names == list(live) if matching.saved.is_recorded else new.keys() == live.keys()
        if is_record or is_alike:
            return container.rebuild([new.get(name, value) for name, value in live.items()])
        return in_class_of(old, container_of(node, list(new.values())))

    return rebuild


def _claim_tensor(matching: Matching, node: Structure, path: str | None) -> str | None:
    matching.claim(node, path)
    if isinstance(node, Leaf):
        return tensor_name(node, path)
    matching.note(path, "what is saved there is no tensor, but into has one")
    return None


def _has_elements(value: Any) -> bool:
    """An array that has none, or a lazy module's parameter, may be waiting for its shape."""
    if isinstance(value, SCALAR_TYPES) or not (is_tensor(value) or jax_arrays.is_template(value)):
        return False
    if pytorch.is_tensor(value) and pytorch.is_uninitialised(value):
        return False
    return 0 not in getattr(value, "shape", (0,))


def _is_none_or_array(node: Structure) -> bool:
    return isinstance(node, Constant) and isinstance(node.value, np.ndarray | None)


def _has_arrays(node: Structure) -> bool:
    return any(map(forms.is_array_form, forms_in(node)))
