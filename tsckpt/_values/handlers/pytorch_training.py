"""The handler for PyTorch's optimizers, and for wrappers, schedulers and trainers that hold one."""

import copy
import sys
from collections.abc import Iterator
from typing import Any

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._values.adapters import pytorch_modules
from tsckpt._values.changes import Load, Undo
from tsckpt._values.handlers import pytorch_groups
from tsckpt._values.handlers.objects import Objects, is_stateful
from tsckpt._values.handlers.pytorch_groups import GroupOrder
from tsckpt._values.handlers.pytorch_optimizers import (
    STATE_KEYS,
    OptimizerState,
    is_state,
    undo_casts,
)
from tsckpt._values.keys import name_of_key
from tsckpt._values.restoring import Restore
from tsckpt._values.saved import Saved

_MAX_SEARCHED_ITEMS = 64  # of a list or dict that may hold optimizers or their states
_MAX_SEARCHED_DEPTH = 4

# Releases of PyTorch differ in these attributes of a scheduler, and in private ones.
_NOT_IN_EVERY_RELEASE = {"verbose", "anneal_func", "scale_fn", "mode_worse", "default_min_lr"}


class OptimizerHolders(Objects):
    """Their optimizers' states go by name, and lists with a value per group follow the groups."""

    def accepts(self, value: Any) -> bool:
        return is_stateful(value) and bool(_optimizers_in(value))

    def state_of(self, target: Any) -> Any:
        """Return its `state_dict()`, in which each optimizer's state is an `OptimizerState`."""
        owners: dict[int, tuple[Any, Any]] = {}  # by the id of the groups, which each keeps alive

        def note(optimizer: Any, state: dict[str, Any]) -> None:
            owners[id(state["param_groups"])] = optimizer, state

        optimizers = _optimizers_in(target)
        hooks = [
            optimizer.register_state_dict_post_hook(note)
            for optimizer in optimizers
            if hasattr(optimizer, "_optimizer_state_dict_post_hooks")  # a wrapper may have none
        ]
        try:
            state = target.state_dict()
        finally:
            for hook in hooks:
                hook.remove()
        if is_state(state) and (optimizer := _wrapped_by(target)) is not None:
            return OptimizerState(optimizer, state)
        return _marked(state, owners) if owners else state

    def may_refuse(self, target: Any) -> bool:
        optim = sys.modules["torch"].optim
        checked = optim.Optimizer.load_state_dict, optim.lr_scheduler.LRScheduler.load_state_dict
        hooks = (
            getattr(target, f"_optimizer_load_state_dict_{n}_hooks", ()) for n in ("pre", "post")
        )
        return type(target).load_state_dict not in checked or any(hooks)

    def plan_load(self, restore: Restore, saved: Saved, target: Any) -> None:
        if (optimizer := _optimizer_for(saved, target)) is not None:
            self._plan_optimizer(restore, saved, target, optimizer)
            return
        live = self.state_of(target)
        self.compare_keys(restore, saved, target, live)
        built = restore.build(saved, live)
        state = restore.checked(
            saved, lambda: _with_groups_followed(restore, target, built(), live)
        )

        def run() -> None:
            target.load_state_dict(state())
            for optimizer, own in _optimizer_states(live, state()):
                _finish_load(restore, optimizer, own)
            for optimizer in _optimizers_in(target):
                if _order_of(restore, optimizer) is None:
                    pytorch_groups.scheduled_early.add(optimizer)

        load = Load(saved.path, run, lambda: self.back_up(restore, target), self.may_refuse(target))
        restore.changes.loads.append(load)

    def _plan_optimizer(self, restore: Restore, saved: Saved, target: Any, optimizer: Any) -> None:
        """Plan without `state_dict()`, which some optimizers refuse until they are consolidated."""
        state = restore.checked(saved, restore.build(saved, OptimizerState(optimizer, {})))
        restore.checked(saved, lambda: _require_no_early_scheduler(restore, optimizer))

        def run() -> None:
            target.load_state_dict(state())
            _finish_load(restore, optimizer, state())

        def back_up() -> Undo:  # loading replaces the dicts of the state and of the groups
            old = [(vars(one), dict(vars(one))) for one in (target, optimizer)]
            return lambda: [attributes.update(values) for attributes, values in old]

        restore.changes.loads.append(Load(saved.path, run, back_up, self.may_refuse(target)))

    def compare_keys(self, restore: Restore, saved: Saved, target: Any, live: Any) -> None:
        """Refuse the state of another kind of scheduler, which PyTorch would take and not use."""
        scheduler = sys.modules["torch"].optim.lr_scheduler.LRScheduler
        is_stock = type(target).load_state_dict.__module__.startswith("torch.optim.")
        if not isinstance(target, scheduler) or not is_stock or not isinstance(live, dict):
            super().compare_keys(restore, saved, target, live)
            return
        if saved.branch is None or "optimizer" in saved.branch.children:  # as a pickled one has
            raise InvalidArgumentError("into has a scheduler there, but no state_dict() was saved")
        own, stored = (
            {name for name in map(name_of_key, keys) if name[:1] != "_"} - _NOT_IN_EVERY_RELEASE
            for keys in (live, saved.branch.children)
        )
        if own - stored and stored - own:
            raise InvalidArgumentError(
                f"it is the state of another kind of scheduler than {type(target).__name__}: "
                f"it has {sorted(stored - own)}, and lacks {sorted(own - stored)}"
            )


def _optimizers_in(holder: Any) -> list[Any]:
    """Return the object itself if it is an optimizer, and those among its attributes."""
    kind = getattr(sys.modules.get("torch.optim"), "Optimizer", None)
    if kind is None:
        return []
    found: dict[int, Any] = {}
    level = [holder]
    for _ in range(_MAX_SEARCHED_DEPTH):
        found |= {id(value): value for value in level if isinstance(value, kind)}
        level = [inner for value in level for inner in _searched(value, kind)]
    return list(found.values())


def _searched(value: Any, kind: type) -> Any:
    if is_stateful(value):
        attributes = getattr(value, "__dict__", {}).values()
        is_leaf = isinstance(value, kind) or pytorch_modules.is_module(value)
        return [one for one in attributes if isinstance(one, kind)] if is_leaf else attributes
    if isinstance(value, list | tuple | dict) and len(value) <= _MAX_SEARCHED_ITEMS:
        return value.values() if isinstance(value, dict) else value
    return ()


def _wrapped_by(target: Any) -> Any:
    """Return the one optimizer that the target wraps, or the target if it is one, or else None."""
    kind = sys.modules["torch"].optim.Optimizer
    inner = [one for one in getattr(target, "__dict__", {}).values() if isinstance(one, kind)]
    if len(inner) == 1 and getattr(target, "param_groups", own := inner[0].param_groups) is own:
        return inner[0]
    return target if isinstance(target, kind) else None


def _optimizer_for(saved: Saved, target: Any) -> Any:
    """Return the optimizer whose state is all that the target is to take, or else None."""
    if type(target).state_dict is sys.modules["torch"].optim.Optimizer.state_dict:
        return target
    keys = set(saved.branch.children) if saved.branch else set()
    return _wrapped_by(target) if "param_groups" in keys and keys <= STATE_KEYS else None


def _marked(state: Any, owners: dict[int, tuple[Any, Any]], depth: int = 0) -> Any:
    """Return a state with an `OptimizerState` for each one that an optimizer in `owners` made."""
    if is_state(state) and id(state["param_groups"]) in owners:
        return OptimizerState(owners[id(state["param_groups"])][0], state)
    children = _children(state) if depth <= _MAX_SEARCHED_DEPTH else {}
    return _with(state, {key: _marked(one, owners, depth + 1) for key, one in children.items()})


def _optimizer_states(marked: Any, state: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield each optimizer in a marked state, with what a new state has in the same place."""
    if isinstance(marked, OptimizerState) and is_state(state):
        yield marked.optimizer, state
    live = _children(marked)
    for key, child in _children(state).items():
        if key in live:
            yield from _optimizer_states(live[key], child)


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


def _order_of(restore: Restore, optimizer: Any) -> GroupOrder | None:
    return restore.group_orders.get(id(optimizer)) or pytorch_groups.last_orders.get(optimizer)


def _finish_load(restore: Restore, optimizer: Any, state: dict[str, Any]) -> None:
    undo_casts(optimizer, state)
    pytorch_groups.forget(optimizer)
    if order := _order_of(restore, optimizer):
        pytorch_groups.last_orders[optimizer] = order


def _require_no_early_scheduler(restore: Restore, optimizer: Any) -> None:
    order = restore.group_orders.get(id(optimizer))
    if order and not order.is_unchanged and optimizer in pytorch_groups.scheduled_early:
        raise InvalidArgumentError(
            "its groups have changed, and its scheduler has been restored in their old order; "
            "restore the scheduler with the optimizer, or after it"
        )


def _with_groups_followed(restore: Restore, holder: Any, state: Any, live: Any) -> Any:
    """Reorder the lists in a state that have a value for each group, if the groups have moved."""
    optimizers = _optimizers_in(holder)
    orders = [_order_of(restore, optimizer) for optimizer in optimizers]
    changed = [order for order in orders if order and not order.is_unchanged]
    if not changed:
        return state
    if sum(_wrapped_by(optimizer) is optimizer for optimizer in optimizers) > 1:
        raise InvalidArgumentError(
            "it holds several optimizers, and the groups of one have changed; restore each "
            "optimizer and scheduler under a key of its own"
        )
    return _reordered(None, state, live, changed[0])


def _reordered(key: Any, value: Any, live: Any, order: GroupOrder) -> Any:
    children, own = _children(value), _children(live)
    if isinstance(live, OptimizerState) or not children:
        return value
    has_dicts = any(isinstance(child, dict) for child in children.values())
    if not isinstance(value, dict) and (pytorch_groups.is_per_group(key) or not has_dicts):
        return pytorch_groups.reordered(key, value, live, order)
    return _with(value, {k: _reordered(k, one, own.get(k), order) for k, one in children.items()})
