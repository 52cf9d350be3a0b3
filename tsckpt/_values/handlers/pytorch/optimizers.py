"""Handlers for PyTorch optimizers, and for the wrappers, schedulers and trainers that own one.

An optimizer's state dict can lie anywhere in its owner's. `OptimizerOwner` finds it there and tags
it as an `OptimizerState`, whose handler saves the parameters' names and restores by them.
"""

import copy
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from tsckpt._core.collective import rank_count
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._values.handlers.base import Container, Flat, Handler, NamedValues, Wrapper
from tsckpt._values.handlers.containers import Mappings
from tsckpt._values.handlers.objects import STATE_CHECK, Objects, attributes_of, is_stateful
from tsckpt._values.handlers.plain import SIMPLE_TYPES
from tsckpt._values.handlers.pytorch.memory import is_torch_tensor
from tsckpt._values.handlers.pytorch.optimizer_plan import STATE_KEYS, OptimizerPlan
from tsckpt._values.handlers.pytorch.parameters import (
    fill_missing_names,
    group_sizes,
    is_module,
    is_param_group,
    names_in_modules,
    names_in_state,
    parameter_keys,
    parameters_of,
    remember_module,
    remembered_modules,
)
from tsckpt._values.handlers.pytorch.schedulers import (
    GroupOrder,
    may_be_per_group,
    reorder_per_group,
    require_same_scheduler,
    without_functions,
)
from tsckpt._values.handlers.pytorch.sharded_optimizers import (
    clear_local_state,
    giving_local_states,
    is_zero,
    local_optimizer,
    share_of,
)
from tsckpt._values.read_queue import Thunk
from tsckpt._values.restoring import PendingLoad, Restore, Undo
from tsckpt._values.saved import Cursor
from tsckpt._values.tree_spec import Branch, OptimizerShare

# An object may refer to anything, so the search through its attributes has bounds.
_MAX_DEPTH = 6
_MAX_ITEMS = 256  # of one list or dict
_MAX_OBJECTS = 10_000
_SCHEDULER_DEPTH = 2  # a wrapped scheduler has its optimizer at `.scheduler.optimizer`

# Each optimizer's group order from its last restore, kept until it is saved again.
_last_orders: weakref.WeakKeyDictionary[Any, GroupOrder] = weakref.WeakKeyDictionary()
# The optimizers whose scheduler was restored before them, and so has the saved group order.
_scheduler_restored_first: weakref.WeakSet[Any] = weakref.WeakSet()


class TrainingObjects(Objects):
    """Handles stateful objects in a program that uses PyTorch, since any may own optimizers.

    Those are restored by parameter name, and the owner's per-group values follow the groups.
    """

    def accepts(self, value: Any) -> bool:
        has_torch = sys.modules.get("torch.optim") is not None
        return has_torch and is_stateful(value) and not hasattr(value, STATE_CHECK)

    def state_of(self, target: Any) -> Any:
        state = OptimizerOwner(target).tagged_state(lambda: target.state_dict())
        return without_functions(state) if _is_scheduler(target) else state

    def may_raise(self, target: Any) -> bool:
        optim = sys.modules["torch"].optim
        checked = optim.Optimizer.load_state_dict, optim.lr_scheduler.LRScheduler.load_state_dict
        hooks = (
            getattr(target, f"_optimizer_load_state_dict_{n}_hooks", ()) for n in ("pre", "post")
        )
        return type(target).load_state_dict not in checked or any(hooks)

    def plan_load(self, restore: Restore, saved: Cursor, target: Any) -> None:
        owner, optimizer = OptimizerOwner(target), _optimizer_for(saved, target)
        if optimizer is None:
            live = owner.tagged_state(lambda: target.state_dict())
            self.compare_keys(restore, saved, target, live)
            state = owner.plan_state(restore, saved, restore.build(saved, live), live)
            back_up = functools.partial(self.back_up, restore, target)
        else:  # some optimizers refuse `state_dict()` until they are consolidated
            live = OptimizerState(optimizer, {})
            state = restore.checked(saved, restore.build(saved, live))
            restore.checked(saved, lambda: _require_no_early_scheduler(restore, optimizer))
            back_up = functools.partial(_back_up_optimizer, owner, target)
        run = functools.partial(owner.load, restore, target, state, live)
        restore.changes.loads.append(PendingLoad(saved.path, run, back_up, self.may_raise(target)))

    def compare_keys(self, restore: Restore, saved: Cursor, target: Any, live: Any) -> None:
        """Compare keys strictly for PyTorch's own schedulers, which load any state unchecked."""
        is_builtin = type(target).load_state_dict.__module__.startswith("torch.optim.")
        if _is_scheduler(target) and is_builtin and isinstance(live, dict):
            require_same_scheduler(saved, target, live)
        else:
            super().compare_keys(restore, saved, target, live)


def _optimizer_for(saved: Cursor, target: Any) -> Any:
    """Return the optimizer if the target's whole state is that optimizer's, and otherwise None."""
    if type(target).state_dict is sys.modules["torch"].optim.Optimizer.state_dict:
        return target
    keys = set(saved.branch.children) if saved.branch else set()
    return _unwrap_optimizer(target) if "param_groups" in keys and keys <= STATE_KEYS else None


def _back_up_optimizer(owner: "OptimizerOwner", target: Any) -> Undo:
    """Back up an optimizer or its wrapper, which may keep references to the state and groups."""
    undo, attributes = owner.back_up(), getattr(target, "__dict__", {})
    old = dict(attributes)
    return lambda: (undo(), attributes.update(old))


def _require_no_early_scheduler(restore: Restore, optimizer: Any) -> None:
    """Raise if an optimizer's groups moved after its scheduler was restored in the old order."""
    order = restore.group_orders.get(id(optimizer))
    if order and not order.is_unchanged and optimizer in _scheduler_restored_first:
        raise InvalidArgumentError(
            "its groups have changed, and its scheduler has been restored in their old order; "
            "restore the scheduler with the optimizer, or after it"
        )


class OptimizerState(NamedTuple):
    """An optimizer's state dict, tagged with the optimizer that it came from."""

    optimizer: Any
    state: dict[str, Any]


class OptimizerStates(Handler):
    """Handles an `OptimizerState`.

    A fresh optimizer has no state to serve as a template, so its parameters do.
    """

    types = (OptimizerState,)

    def unpack(self, value: Any) -> Container | Wrapper | None:
        container = Mappings().container(value.state)
        if not _has_same_group_sizes(value.state, value.optimizer):
            return container
        return container._replace(annotate=functools.partial(_record_names, value.optimizer))

    def flatten(self, value: Any) -> Flat:
        container = self.unpack(value)
        assert isinstance(container, Container)
        branch = container.branch
        branch.share = OptimizerShare() if container.annotate else None
        if container.annotate and is_zero(value.optimizer):
            branch.share, branch.group_counts = (
                share_of(*value),
                (len(value.optimizer.param_groups),),
            )
            if branch.share.copies is None and branch.share.rank_count > rank_count.get():
                raise InvalidArgumentError(OptimizerShare.missing(branch.share.rank_count))
        return container

    def build(self, restore: Restore, saved: Cursor, like: Any) -> Thunk:
        # The modules that name its parameters may come later in the template.
        return restore.defer(saved, lambda: OptimizerPlan(restore, saved, *like).state())

    def copy(self, value: Any, copy_child: Callable[[Any], Any]) -> Any:
        return copy_child(value.state)


def _record_names(optimizer: Any, branch: Branch, state: NamedValues) -> None:
    """Record in an optimizer's branch the names of its parameters in the rest of the state."""
    parameters, slots = parameters_of(optimizer), optimizer.state.values()
    own = {id(one) for slot in slots if isinstance(slot, dict) for one in slot.values()}
    names = names_in_state(parameters, (one for one in state if id(one[1]) not in own))
    if not all(names):
        outside = names_in_modules(parameters, remembered_modules())
        names = fill_missing_names(names, *outside)
    branch.parameters = tuple(names) if any(names) else None
    _forget_order(optimizer)


def _has_same_group_sizes(state: dict[str, Any], optimizer: Any) -> bool:
    """Return whether a state dict has as many parameters in each group as the optimizer."""
    return group_sizes(state["param_groups"]) == group_sizes(optimizer.param_groups)


def _is_optimizer_state(value: Any) -> bool:
    """Return whether a value looks like an optimizer's `state_dict()`."""
    groups = value.get("param_groups") if isinstance(value, dict) else None
    return isinstance(groups, list) and "state" in value and all(map(is_param_group, groups))


def _undo_casts(optimizer: Any, state: dict[str, Any]) -> None:
    """Give loaded state its saved dtypes again. `load_state_dict` casts it to the parameter's."""
    keys = parameter_keys(state["param_groups"])
    for key, parameter in zip(keys, parameters_of(optimizer), strict=False):
        slots = optimizer.state.get(parameter, {})
        for name in slots.keys() & state["state"].get(key, {}).keys() if slots else ():
            saved, loaded = state["state"][key][name], slots[name]
            if is_torch_tensor(saved) and is_torch_tensor(loaded) and saved.dtype != loaded.dtype:
                slots[name] = saved.to(loaded.device)


def _forget_order(optimizer: Any) -> None:
    """Forget an optimizer's last restore, once it is saved or restored again."""
    _last_orders.pop(optimizer, None)
    _scheduler_restored_first.discard(optimizer)


class OptimizerOwner:
    """Finds the optimizers that an object refers to, and handles their part of its state."""

    def __init__(self, target: Any) -> None:
        self._target = target
        self._optimizers: list[Any] = []
        self._scheduled: list[Any] = []  # those for which it may be a scheduler
        modules = []
        for depth, label, value in _reachable(target):
            if _is_optimizer(value):
                self._optimizers.append(value)
                self._scheduled += [value] * (depth <= _SCHEDULER_DEPTH)
            elif depth and is_module(value):
                modules.append((label, value))
        if self._optimizers:  # its state may have copies of the weights, which name no parameter
            inner = {id(child) for _, module in modules for child in module.children()}
            for label, module in modules:
                if id(module) not in inner:
                    remember_module(module, label)

    def tagged_state(self, get_state: Callable[[], Any]) -> Any:
        """Return `get_state()`, with each optimizer's part wrapped in an `OptimizerState`."""
        calls: list[OptimizerState] = []
        hooks = [
            optimizer.register_state_dict_post_hook(
                lambda *call: calls.append(OptimizerState(*call))
            )
            for optimizer in self._optimizers
            if hasattr(optimizer, "_optimizer_state_dict_post_hooks")  # a wrapper may have none
        ]
        try:
            with giving_local_states(self._optimizers):
                state = get_state()
        finally:
            for hook in hooks:
                hook.remove()
        if (
            _is_optimizer_state(state)
            and (optimizer := _unwrap_optimizer(self._target)) is not None
        ):
            return OptimizerState(optimizer, state)
        return _tag_optimizer_states(state, calls) if calls else state

    def plan_state(self, restore: Restore, saved: Cursor, new: Thunk, live: Any) -> Thunk:
        """Return a checked thunk for the state to load: `new`, with per-group values reordered."""
        if _is_scheduler(self._target):
            restore.checked(saved, lambda: self._require_own_stage(restore, saved))
        return restore.checked(saved, lambda: self._reorder_groups(restore, new(), live))

    def _require_own_stage(self, restore: Restore, saved: Cursor) -> None:
        """Raise if pipeline stages had different schedulers, and this rank's stage has changed."""
        orders = filter(None, (_order_of(restore, optimizer) for optimizer in self._scheduled))
        differs = not saved.tree.ranks.differing.isdisjoint(saved.values())
        if differs and any(order.is_of_other_stages for order in orders):
            raise InvalidArgumentError(
                "the pipeline stages had different schedulers, and the layers are now split "
                "otherwise; leave it out of into, and set it up for the restored rates"
            )

    def _reorder_groups(self, restore: Restore, state: Any, live: Any) -> Any:
        """Reorder the per-group values in a new state, if the optimizer's groups have moved."""
        loaded = (optimizer for optimizer, _ in _paired_optimizer_states(live, state))
        own = {id(one): one for one in (*self._scheduled, *loaded)}
        orders = [_order_of(restore, optimizer) for optimizer in own.values()]
        changed = [order for order in orders if order and not order.is_unchanged]
        if not changed:
            return state
        if sum(_unwrap_optimizer(optimizer) is optimizer for optimizer in own.values()) > 1:
            raise InvalidArgumentError(
                "it holds several optimizers, and the groups of one have changed; restore each "
                "optimizer and scheduler under a key of its own"
            )
        return _reordered(None, state, live, changed[0])

    def load(self, restore: Restore, target: Any, state: Thunk, live: Any) -> None:
        """Call `load_state_dict`, then fix up the optimizers and record their group orders."""
        loaded = list(_paired_optimizer_states(live, state()))
        for optimizer, _ in loaded:
            clear_local_state(optimizer)
        target.load_state_dict(state())
        for optimizer, own in loaded:
            _undo_casts(optimizer, own)
            _forget_order(optimizer)
            if order := restore.group_orders.get(id(optimizer)):
                _last_orders[optimizer] = order
        for optimizer in self._scheduled:
            if _unwrap_optimizer(optimizer) is optimizer and _order_of(restore, optimizer) is None:
                _scheduler_restored_first.add(optimizer)

    def back_up(self) -> Undo:
        """Back up the optimizers. A load replaces their state, so no tensor needs copying."""
        inner = (local_optimizer(one) for one in self._optimizers if is_zero(one))
        groups = (group for one in inner for group in one.param_groups)  # set in place by a ZeRO
        dicts: list[Any] = [*map(vars, self._optimizers), *groups]
        old = [(one, dict(one)) for one in dicts]
        return lambda: [attributes.update(values) for attributes, values in old]


def _unwrap_optimizer(target: Any) -> Any:
    """Return the one optimizer that the target wraps, or the target if it is one, or else None."""
    inner = list(filter(_is_optimizer, attributes_of(target).values()))
    if len(inner) == 1 and getattr(target, "param_groups", own := inner[0].param_groups) is own:
        return inner[0]
    return target if _is_optimizer(target) else None


def _is_optimizer(value: Any) -> bool:
    return issubclass(type(value), sys.modules["torch"].optim.Optimizer)


def _is_scheduler(value: Any) -> bool:
    return isinstance(value, sys.modules["torch"].optim.lr_scheduler.LRScheduler)


def _order_of(restore: Restore, optimizer: Any) -> GroupOrder | None:
    """Return an optimizer's group order from this restore or an earlier one, or None."""
    return restore.group_orders.get(id(optimizer)) or _last_orders.get(optimizer)


def _reachable(root: Any) -> Iterator[tuple[int, str, Any]]:
    """Yield the objects that the root refers to, nearest first, each with its depth and path."""
    level, seen = [("", root)], {id(root)}
    for depth in range(_MAX_DEPTH + 1):
        yield from ((depth, label, value) for label, value in level)
        last, level = level, []
        for label, value in last:
            for key, part in _referents(value):
                if id(part) not in seen and len(seen) < _MAX_OBJECTS:
                    seen.add(id(part))
                    level.append((f"{label}/{key}".lstrip("/"), part))


def _referents(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yield a value's items and attributes, except those that cannot lead to an optimizer."""
    torch = sys.modules["torch"]
    if issubclass(type(value), (type, ModuleType, FunctionType, np.ndarray, torch.Tensor)):
        return
    parts: dict[Any, Any] = attributes_of(value)
    if _is_optimizer(value):
        parts = {name: part for name, part in parts.items() if _is_optimizer(part)}
    elif issubclass(type(value), torch.nn.Module):
        parts = {name: part for name, part in parts.items() if name[:1] != "_"} | parts["_modules"]
    elif issubclass(type(value), dict | list | tuple) and len(value) <= _MAX_ITEMS:
        parts.update(dict.items(value) if isinstance(value, dict) else enumerate(value))
    yield from ((key, part) for key, part in parts.items() if type(part) not in SIMPLE_TYPES)


def _tag_optimizer_states(state: Any, calls: list[OptimizerState]) -> Any:
    """Tag the optimizers' state dicts within a state, given what each `state_dict()` returned."""
    found = list(_optimizer_states(state))
    owners = {id(call.state["param_groups"]): call.optimizer for call in calls}
    copies = [one for one in found if id(one["param_groups"]) not in owners]
    kept = {id(one["param_groups"]) for one in found}
    unused = [call for call in calls if id(call.state["param_groups"]) not in kept]
    # If the object copied the state dicts, identify them by the order of the calls.
    if len(copies) == len(unused):
        for one, call in zip(copies, unused, strict=True):
            if _has_same_group_sizes(one, call.optimizer):
                owners[id(one["param_groups"])] = call.optimizer
    return _with_owners(state, owners)


def _optimizer_states(state: Any, depth: int = 0) -> Iterator[dict[str, Any]]:
    """Yield every dict within a state that looks like an optimizer's state dict."""
    if _is_optimizer_state(state):
        yield state
    elif depth < _MAX_DEPTH:
        for child in _children(state).values():
            yield from _optimizer_states(child, depth + 1)


def _with_owners(state: Any, owners: dict[int, Any], depth: int = 0) -> Any:
    """Tag each state dict whose `param_groups` has its id in `owners`, with that optimizer."""
    if _is_optimizer_state(state) and id(state["param_groups"]) in owners:
        return OptimizerState(owners[id(state["param_groups"])], state)
    children = _children(state) if depth < _MAX_DEPTH else {}
    return _with_children(
        state, {key: _with_owners(c, owners, depth + 1) for key, c in children.items()}
    )


def _paired_optimizer_states(tagged: Any, state: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield each optimizer in a tagged state, with the state dict at the same path in `state`."""
    if isinstance(tagged, OptimizerState) and _is_optimizer_state(state):
        yield tagged.optimizer, state
    new = _children(state)
    for key, child in _children(tagged).items():
        if key in new and type(child) not in SIMPLE_TYPES:
            yield from _paired_optimizer_states(child, new[key])


def _reordered(key: Any, value: Any, live: Any, order: GroupOrder) -> Any:
    """Return a part of a new state, with all per-group values in it in the live order."""
    if isinstance(live, OptimizerState):
        return value
    if may_be_per_group(key, value, order):
        return reorder_per_group(key, value, live, order)
    own = _children(live)
    return _with_children(
        value, {k: _reordered(k, c, own.get(k), order) for k, c in _children(value).items()}
    )


def _children(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        return value
    return dict(enumerate(value)) if type(value) in (list, tuple) else {}


def _with_children(container: Any, children: dict[Any, Any]) -> Any:
    """Return a copy of a container with these children, or the container if it has them already."""
    old = _children(container)
    if all(child is old[key] for key, child in children.items()):
        return container
    if not isinstance(container, dict):
        return type(container)(children.values())
    (new := copy.copy(container)).update(children)
    return new
