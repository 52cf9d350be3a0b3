"""Restores stateful objects: each gets all that was saved under its name, once that is checked."""

import copy
import functools
from typing import Any

from tsckpt._api.states.filling import Filling, Later
from tsckpt._api.states.leaves import selection_for
from tsckpt._api.states.matching import Matching
from tsckpt._api.states.nested import NativeBuilder, container_of
from tsckpt._values import forms
from tsckpt._values.adapters import jax_arrays, pytorch, pytorch_objects
from tsckpt._values.arrays import SCALAR_TYPES, is_tensor
from tsckpt._values.containers import WRAPPER, Container, is_stateful, open_container
from tsckpt._values.keys import child_name, name_of_key
from tsckpt._values.structure import (
    SEQUENCE_KINDS,
    Branch,
    Constant,
    Leaf,
    Structure,
    tensor_name,
    tensors_in,
)

_EXTRA_STATE = "_extra_state"  # ends the key of what a module's `get_extra_state` gives


def restore_object(matching: Matching, node: Structure, path: str | None, target: Any) -> Later:
    """What it gives calls `load_state_dict`, and gives the object."""
    if pytorch_objects.is_module(target):
        state = _module_state(matching, node, path, target)
    elif pytorch_objects.is_optimizer(target):
        state = _optimizer_state(matching, node, path, target)
    else:
        state = functools.cache(_like(matching, node, path, target.state_dict(), is_record=True))
        if check := getattr(target, "_tsckpt_check_state", None):
            matching.checks.append(lambda: check(state()))

    def load() -> Any:
        target.load_state_dict(state())
        return target

    return load


def _module_state(matching: Matching, node: Structure, path: str | None, module: Any) -> Later:
    """Its tensors are filled in place, which leaves `load_state_dict` nothing to copy."""
    live, saved = module.state_dict(), matching.saved
    plain_keys, others = pytorch_objects.names_without_wrappers(module, live), {}
    for key, value in live.items():
        own_path = child_name(path, key)
        if key in plain_keys and saved.find(own_path) is None:  # unless saved with the wrappers
            own_path = child_name(path, plain_keys[key])
        if (own := saved.find(own_path)) is None:
            matching.note_missing(own_path)
        elif key.endswith(_EXTRA_STATE) or not _has_elements(value):
            others[key] = matching.replacement(own, own_path, value)
        elif name := _claim_tensor(matching, own, own_path):
            matching.attempt(matching.leaves.fill, name, value)
    matching.note_left_over(node, path)

    def state() -> Any:
        new = copy.copy(live)  # with the versions of the submodules
        new.update((key, value()) for key, value in others.items())
        return new

    return state


def _optimizer_state(matching: Matching, node: Structure, path: str | None, target: Any) -> Later:
    """A fresh optimizer has no state yet, so its parameters say where each tensor belongs."""
    matching.claimed.update(tensors_in(node, path))
    children = node.children if isinstance(node, Branch) else {}
    states, groups = children.get("state"), None
    if isinstance(states, Branch) and "param_groups" in children:
        groups = _read_now(matching, children["param_groups"], child_name(path, "param_groups"))
    if fault := pytorch_objects.fault_of_groups(target, groups):
        matching.note(path, fault)
        return dict
    assert isinstance(node, Branch) and isinstance(states, Branch) and groups is not None
    parameters = pytorch_objects.parameters_by_key(target, groups)

    def of_parameter(key: Any, own: Structure, own_path: str) -> Later:
        if key not in parameters or not isinstance(own, Branch):
            return matching.builder.build(own, own_path)
        return _each(own, own_path, functools.partial(_slot, matching, target, parameters[key]))

    def of_part(key: Any, own: Structure, own_path: str) -> Later:
        if key == "param_groups":
            return lambda: groups
        if key == "state":
            return _each(states, own_path, of_parameter)
        return matching.builder.build(own, own_path)

    return _each(node, path, of_part)


def _slot(
    matching: Matching, optimizer: Any, parameter: Any, key: Any, node: Structure, path: str
) -> Later:
    """One value that an optimizer keeps for a parameter, such as its momentum."""
    if not isinstance(node, Leaf) or not forms.is_array_form(node.form):
        return matching.builder.build(node, path)
    catalog, name = matching.catalog, tensor_name(node, path)
    shape, dtype = catalog.entry(name).shape, pytorch.dtype_for(catalog.dtype(name).numpy)
    is_alike = (shape, dtype) == (parameter.shape, parameter.dtype)
    if shape and not is_alike and pytorch_objects.has_state_like_its_parameters(optimizer):
        matching.attempt(selection_for, catalog, name, parameter, "its parameter")
    live = optimizer.state.get(parameter, {}).get(key)
    if pytorch.is_tensor(live) and (live.shape, live.dtype) == (shape, dtype):
        matching.attempt(matching.leaves.fill, name, live)
        return lambda: live
    if shape == parameter.shape and dtype is not None and key != "step":
        new: Later = matching.attempt(matching.leaves.new_tensor, name, parameter)
        return new
    return matching.builder.leaf(name, forms.TORCH)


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
            return _like_container(matching, node, path, container, is_record)
        if is_record or container.is_record:
            matching.note(path, "it is one value, but into has a container there")
    elif _has_elements(live) and node != Constant(None):
        if (name := _claim_tensor(matching, node, path)) and isinstance(node, Leaf):
            new: Later = matching.attempt(matching.leaves.new_like, name, live, node.form)
            return new
    elif container and container.is_record and not list(tensors_in(node, path)):
        return lambda: live  # such as optax's EmptyState
    return matching.replacement(node, path, live)


def _like_container(
    matching: Matching, node: Branch, path: str | None, container: Container, is_record: bool
) -> Later:
    """A list may have grown or shrunk, and so may a dict of plain values within the state."""
    is_record |= container.is_record
    is_fixed = is_record or container.kind not in SEQUENCE_KINDS
    live = dict(zip(map(name_of_key, container.keys), container.values, strict=True))
    values = {}
    for key, child in node.children.items():
        name, own_path = name_of_key(key), child_name(path, key)
        if name in live:
            values[name] = _like(matching, child, own_path, live[name])
            continue
        if is_record or (is_fixed and _has_arrays(child)):
            matching.note_left_over(child, own_path)
        values[name] = matching.replacement(child, own_path, None)
    for name, value in live.items():
        if name not in values and _is_needed(matching, value, is_record, is_fixed):
            matching.note_missing(child_name(path, name))
    if values.keys() <= live.keys() and (is_record or len(values) == len(live)):
        return lambda: container.rebuild([values[n]() if n in values else live[n] for n in live])
    return lambda: container_of(node, [value() for value in values.values()])


def _is_needed(matching: Matching, value: Any, is_in_record: bool, is_fixed: bool) -> bool:
    if not matching.saved.is_recorded and value is None:
        return False
    return is_in_record or (is_fixed and _has_elements(value))


def _each(branch: Branch, path: str | None, restore: Any) -> Later:
    """The container of what `restore(key, child, its path)` gives."""
    values = [restore(key, child, child_name(path, key)) for key, child in branch.children.items()]
    return lambda: container_of(branch, [value() for value in values])


def _claim_tensor(matching: Matching, node: Structure, path: str | None) -> str | None:
    matching.claimed.update(tensors_in(node, path))
    if isinstance(node, Leaf):
        return tensor_name(node, path)
    matching.note(path, "what is saved there is no tensor, but into has one")
    return None


def _read_now(matching: Matching, node: Structure, path: str) -> Any:
    filling = Filling(matching.handle)
    value = NativeBuilder(matching.catalog, filling).build(node, path)
    filling.read_new()
    return value()


def _has_elements(value: Any) -> bool:
    """An array that has none, or a lazy module's parameter, may be waiting for its shape."""
    if isinstance(value, SCALAR_TYPES) or not (is_tensor(value) or jax_arrays.is_template(value)):
        return False
    if pytorch.is_tensor(value) and pytorch.is_uninitialised(value):
        return False
    return 0 not in getattr(value, "shape", (0,))


def _has_arrays(node: Structure) -> bool:
    if isinstance(node, Branch):
        return any(map(_has_arrays, node.children.values()))
    return isinstance(node, Leaf) and forms.is_array_form(node.form)
