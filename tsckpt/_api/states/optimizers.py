"""Restores a PyTorch optimizer. A fresh one has no state, so its parameters say what is to come."""

import functools
from collections.abc import Callable
from typing import Any

from tsckpt._api.states.filling import Filling, Later
from tsckpt._api.states.leaves import selection_for
from tsckpt._api.states.matching import Matching
from tsckpt._api.states.nested import NativeBuilder, container_of
from tsckpt._values import forms
from tsckpt._values.adapters import pytorch, pytorch_optimizers
from tsckpt._values.keys import child_name
from tsckpt._values.structure import Branch, Leaf, Structure, tensor_name


def optimizer_for(node: Structure, target: Any) -> Any:
    """The optimizer whose state the target is to take, or None if it is some other object."""
    is_usual = isinstance(node, Branch) and {"state", "param_groups"} <= node.children.keys()
    if pytorch_optimizers.has_the_usual_state(target):
        return target
    return pytorch_optimizers.optimizer_in(target) if is_usual else None


def optimizer_state(matching: Matching, node: Structure, path: str | None, target: Any) -> Later:
    matching.claim(node, path)
    children = node.children if isinstance(node, Branch) else {}
    states, groups = children.get("state"), None
    if isinstance(states, Branch) and "param_groups" in children:
        groups = _read_now(matching, children["param_groups"], child_name(path, "param_groups"))
    if fault := pytorch_optimizers.fault_of_groups(target, groups):
        matching.note(path, fault)
        return dict
    assert isinstance(node, Branch) and isinstance(states, Branch) and groups is not None
    parameters = pytorch_optimizers.parameters_by_key(target, groups)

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
    is_array = isinstance(node, Leaf) and forms.is_array_form(node.form)
    if not isinstance(node, Leaf) or not is_array or pytorch.is_uninitialised(parameter):
        return matching.builder.build(node, path)
    catalog, name = matching.catalog, tensor_name(node, path)
    shape, dtype = catalog.entry(name).shape, pytorch.dtype_for(catalog.dtype(name).numpy)
    is_alike = (shape, dtype) == (parameter.shape, parameter.dtype)
    if shape and not is_alike and pytorch_optimizers.has_state_like_its_parameters(optimizer):
        matching.attempt(selection_for, catalog, name, parameter, "its parameter")
    live = optimizer.state.get(parameter, {}).get(key)
    if pytorch.is_tensor(live) and (live.shape, live.dtype) == (shape, dtype):
        matching.attempt(matching.leaves.fill, name, live)
        return lambda: live
    if shape == parameter.shape and dtype is not None and key != "step":
        new: Later = matching.attempt(matching.leaves.new_tensor, name, parameter)
        return new
    return matching.builder.leaf(name, forms.TORCH)


def _each(
    branch: Branch, path: str | None, restore: Callable[[Any, Structure, str], Later]
) -> Later:
    """The container of what `restore(key, child, its path)` gives."""
    values = [restore(key, child, child_name(path, key)) for key, child in branch.children.items()]
    return lambda: container_of(branch, [value() for value in values])


def _read_now(matching: Matching, node: Structure, path: str) -> Any:
    filling = Filling(matching.handle)
    value = NativeBuilder(matching.catalog, filling).build(node, path)
    filling.read_new()
    return value()
