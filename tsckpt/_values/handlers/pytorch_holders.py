"""Finds the optimizers that an object holds, and their states within its own `state_dict()`."""

import copy
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._values.adapters import pytorch_modules
from tsckpt._values.changes import Undo
from tsckpt._values.handlers import pytorch_groups, pytorch_parameters
from tsckpt._values.handlers.attributes import attributes_of
from tsckpt._values.handlers.plain import SIMPLE_TYPES
from tsckpt._values.handlers.pytorch_groups import GroupOrder
from tsckpt._values.handlers.pytorch_optimizers import (
    OptimizerState,
    fits,
    is_optimizer_state,
    undo_casts,
)
from tsckpt._values.restoring import Restore

# An object may refer to anything, so the search through its attributes has bounds.
_MAX_DEPTH = 6
_MAX_ITEMS = 256  # of one list or dict
_MAX_OBJECTS = 10_000
_SCHEDULER_DEPTH = 2  # a wrapped scheduler has its optimizer at `.scheduler.optimizer`


class Holder:
    """An object, with the optimizers that can be reached from it."""

    def __init__(self, target: Any) -> None:
        self._target = target
        self._optimizers: list[Any] = []
        self._scheduled: list[Any] = []  # those whose groups it may keep values for
        modules = []
        for depth, label, value in _reachable(target):
            if _is_optimizer(value):
                self._optimizers.append(value)
                self._scheduled += [value] * (depth <= _SCHEDULER_DEPTH)
            elif depth and pytorch_modules.is_module(value):
                modules.append((label, value))
        if self._optimizers:  # its state may have copies of the weights, which name no parameter
            inner = {id(child) for _, module in modules for child in module.children()}
            for label, module in modules:
                if id(module) not in inner:
                    pytorch_parameters.remember(module, label)

    def marked(self, get_state: Callable[[], Any]) -> Any:
        """Return the object's state, with an `OptimizerState` for each optimizer's within it."""
        calls: list[OptimizerState] = []
        hooks = [
            optimizer.register_state_dict_post_hook(
                lambda *call: calls.append(OptimizerState(*call))
            )
            for optimizer in self._optimizers
            if hasattr(optimizer, "_optimizer_state_dict_post_hooks")  # a wrapper may have none
        ]
        try:
            state = get_state()
        finally:
            for hook in hooks:
                hook.remove()
        if is_optimizer_state(state) and (optimizer := wrapped_by(self._target)) is not None:
            return OptimizerState(optimizer, state)
        return _marked(state, calls) if calls else state

    def with_groups_followed(self, restore: Restore, state: Any, live: Any) -> Any:
        """Reorder whatever in a new state has a value for each group, if the groups have moved."""
        own = {id(one): one for one in (*self._scheduled, *(o for o, _ in _within(live, state)))}
        orders = [_order_of(restore, optimizer) for optimizer in own.values()]
        changed = [order for order in orders if order and not order.is_unchanged]
        if not changed:
            return state
        if sum(wrapped_by(optimizer) is optimizer for optimizer in own.values()) > 1:
            raise InvalidArgumentError(
                "it holds several optimizers, and the groups of one have changed; restore each "
                "optimizer and scheduler under a key of its own"
            )
        return _reordered(None, state, live, changed[0])

    def finish_load(self, restore: Restore, state: Any, live: Any) -> None:
        """Follow up the object's `load_state_dict`, for each optimizer that it has loaded."""
        for optimizer, own in _within(live, state):
            undo_casts(optimizer, own)
            pytorch_groups.note_restored(optimizer, restore.group_orders.get(id(optimizer)))
        for optimizer in self._scheduled:
            if wrapped_by(optimizer) is optimizer and _order_of(restore, optimizer) is None:
                pytorch_groups.scheduled_early.add(optimizer)

    def back_up(self) -> Undo:
        """Back up the optimizers. A load replaces their state, so no tensor is copied."""
        old = [(vars(one), dict(vars(one))) for one in self._optimizers]
        return lambda: [attributes.update(values) for attributes, values in old]


def wrapped_by(target: Any) -> Any:
    """Return the one optimizer that the target wraps, or the target if it is one, or else None."""
    inner = list(filter(_is_optimizer, attributes_of(target).values()))
    if len(inner) == 1 and getattr(target, "param_groups", own := inner[0].param_groups) is own:
        return inner[0]
    return target if _is_optimizer(target) else None


def _is_optimizer(value: Any) -> bool:
    return issubclass(type(value), sys.modules["torch"].optim.Optimizer)


def _order_of(restore: Restore, optimizer: Any) -> GroupOrder | None:
    return restore.group_orders.get(id(optimizer)) or pytorch_groups.last_orders.get(optimizer)


def _reachable(root: Any) -> Iterator[tuple[int, str, Any]]:
    """Yield the objects that the root refers to, nearest first, each with its depth and path."""
    level, seen = [("", root)], {id(root)}
    for depth in range(_MAX_DEPTH + 1):
        yield from ((depth, label, value) for label, value in level)
        last, level = level, []
        for label, value in last:
            for key, part in _parts(value):
                if id(part) not in seen and len(seen) < _MAX_OBJECTS:
                    seen.add(id(part))
                    level.append((f"{label}/{key}".lstrip("/"), part))


def _parts(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yield a value's items and attributes, but for those that cannot lead to an optimizer."""
    if issubclass(
        type(value), (type, ModuleType, FunctionType, np.ndarray, sys.modules["torch"].Tensor)
    ):
        return
    parts: dict[Any, Any] = attributes_of(value)
    if _is_optimizer(value):
        parts = {name: part for name, part in parts.items() if _is_optimizer(part)}
    elif issubclass(type(value), sys.modules["torch"].nn.Module):
        parts = {name: part for name, part in parts.items() if name[:1] != "_"} | parts["_modules"]
    elif issubclass(type(value), dict | list | tuple) and len(value) <= _MAX_ITEMS:
        parts.update(dict.items(value) if isinstance(value, dict) else enumerate(value))
    yield from ((key, part) for key, part in parts.items() if type(part) not in SIMPLE_TYPES)


def _marked(state: Any, calls: list[OptimizerState]) -> Any:
    """Mark the optimizers' states within a state, given what each `state_dict()` call returned."""
    found = list(_optimizer_states(state))
    owners = {id(call.state["param_groups"]): call.optimizer for call in calls}
    copies = [one for one in found if id(one["param_groups"]) not in owners]
    kept = {id(one["param_groups"]) for one in found}
    unused = [call for call in calls if id(call.state["param_groups"]) not in kept]
    # A state that the object has copied is known by the order of the calls.
    if len(copies) == len(unused):
        for one, call in zip(copies, unused, strict=True):
            if fits(one, call.optimizer):
                owners[id(one["param_groups"])] = call.optimizer
    return _with_owners(state, owners)


def _optimizer_states(state: Any, depth: int = 0) -> Iterator[dict[str, Any]]:
    if is_optimizer_state(state):
        yield state
    elif depth < _MAX_DEPTH:
        for child in _children(state).values():
            yield from _optimizer_states(child, depth + 1)


def _with_owners(state: Any, owners: dict[int, Any], depth: int = 0) -> Any:
    if is_optimizer_state(state) and id(state["param_groups"]) in owners:
        return OptimizerState(owners[id(state["param_groups"])], state)
    children = _children(state) if depth < _MAX_DEPTH else {}
    return _with(state, {key: _with_owners(c, owners, depth + 1) for key, c in children.items()})


def _within(marked: Any, state: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield each optimizer in a marked state, with what a new state has in the same place."""
    if isinstance(marked, OptimizerState) and is_optimizer_state(state):
        yield marked.optimizer, state
    new = _children(state)
    for key, child in _children(marked).items():
        if key in new and type(child) not in SIMPLE_TYPES:
            yield from _within(child, new[key])


def _reordered(key: Any, value: Any, live: Any, order: GroupOrder) -> Any:
    """Return a part of a new state, with the values for each group in the live order."""
    if isinstance(live, OptimizerState):
        return value
    if pytorch_groups.may_go_by_group(key, value, order):
        return pytorch_groups.reordered(key, value, live, order)
    own = _children(live)
    return _with(
        value, {k: _reordered(k, c, own.get(k), order) for k, c in _children(value).items()}
    )


def _children(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        return value
    return dict(enumerate(value)) if type(value) in (list, tuple) else {}


def _with(container: Any, children: dict[Any, Any]) -> Any:
    """Return a container with those children, or the same one if it has them already."""
    old = _children(container)
    if all(child is old[key] for key, child in children.items()):
        return container
    if not isinstance(container, dict):
        return type(container)(children.values())
    (new := copy.copy(container)).update(children)
    return new
