"""The handler for PyTorch's optimizers, and for wrappers, schedulers and trainers that hold one."""

import copy
import sys
from collections.abc import Iterator
from typing import Any

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._values.adapters import pytorch_modules
from tsckpt._values.changes import Load, Undo
from tsckpt._values.handlers.objects import Objects, is_stateful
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

# The lists in which schedulers keep a value for each group of parameters.
_PER_GROUP = {
    *("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs"),
    *("base_momentums", "max_momentums", "base_values"),
}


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
        hooks = (f"_optimizer_load_state_dict_{when}_hooks" for when in ("pre", "post"))
        return type(target).load_state_dict not in checked or any(
            getattr(target, n, ()) for n in hooks
        )

    def plan_load(self, restore: Restore, saved: Saved, target: Any) -> None:
        if (optimizer := _optimizer_for(saved, target)) is not None:
            self._plan_optimizer(restore, saved, target, optimizer)
            return
        live = self.state_of(target)
        self.compare_keys(restore, saved, target, live)
        built = restore.build(saved, live)
        state = restore.checked(saved, lambda: _regrouped(restore, target, built(), live))

        def run() -> None:
            target.load_state_dict(state())
            for optimizer, own in _states_like(live, state()):
                undo_casts(optimizer, own)

        load = Load(saved.path, run, lambda: self.back_up(restore, target), self.may_refuse(target))
        restore.changes.loads.append(load)

    def _plan_optimizer(self, restore: Restore, saved: Saved, target: Any, optimizer: Any) -> None:
        """Plan without `state_dict()`, which some optimizers refuse until they are consolidated."""
        state = restore.checked(saved, restore.build(saved, OptimizerState(optimizer, {})))

        def run() -> None:
            target.load_state_dict(state())
            undo_casts(optimizer, state())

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
        # Releases of PyTorch differ in private attributes, and in `verbose`.
        own, stored = (
            {name for name in map(name_of_key, keys) if name[:1] != "_" and name != "verbose"}
            for keys in (live, saved.branch.children)
        )
        if own - stored and stored - own and not _is_older_state(target, stored - own):
            raise InvalidArgumentError(
                f"it is the state of another kind of scheduler than {type(target).__name__}: "
                f"it has {sorted(stored - own)}, and lacks {sorted(own - stored)}"
            )


def _is_older_state(scheduler: Any, foreign: set[str]) -> bool:
    """Whether the keys that a scheduler does not save are ones that it used to."""
    return foreign <= {"anneal_func", "scale_fn", "mode_worse", "default_min_lr"}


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
    if depth > _MAX_SEARCHED_DEPTH or not isinstance(state, dict | list):
        return state
    marked = {key: _marked(child, owners, depth + 1) for key, child in _items(state)}
    if all(marked[key] is child for key, child in _items(state)):
        return state
    state = copy.copy(state)
    for key, child in marked.items():
        state[key] = child
    return state


def _items(container: Any) -> Any:
    return container.items() if isinstance(container, dict) else enumerate(container)


def _child(container: Any, key: Any) -> Any:
    if isinstance(container, dict):
        return container.get(key)
    return container[key] if isinstance(container, list) and key in range(len(container)) else None


def _states_like(live: Any, state: Any, depth: int = 0) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield each optimizer in a marked state, with the state in the same place of a new one."""
    if isinstance(live, OptimizerState):
        if is_state(state):
            yield live.optimizer, state
    elif depth <= _MAX_SEARCHED_DEPTH and isinstance(live, dict | list):
        for key, child in _items(live):
            yield from _states_like(child, _child(state, key), depth + 1)


def _regrouped(restore: Restore, holder: Any, state: Any, live: Any) -> Any:
    """Reorder the lists in a state that have a value for each group, if the groups have moved."""
    optimizers = [one for one in _optimizers_in(holder) if _wrapped_by(one) is one]
    moves = [
        restore.regrouped[id(one)] for one in _optimizers_in(holder) if id(one) in restore.regrouped
    ]
    if moves and len(optimizers) > 1:
        raise InvalidArgumentError(
            "it holds several optimizers, and the groups of one have changed; restore each "
            "optimizer and scheduler under a key of its own"
        )
    return _reordered(state, live, None, *moves[0]) if moves else state


def _reordered(value: Any, live: Any, key: Any, sources: list[int], count: int) -> Any:
    if isinstance(live, OptimizerState) or not isinstance(value, dict | list | tuple):
        return value
    is_nested = isinstance(value, dict) or any(isinstance(item, dict) for item in value)
    if key not in _PER_GROUP and is_nested:
        if not isinstance(value, tuple):
            for inner_key, child in list(_items(value)):
                value[inner_key] = _reordered(
                    child, _child(live, inner_key), inner_key, sources, count
                )
        return value
    if isinstance(value, dict) or len(value) != count:
        return value
    moved = type(value)(value[source] for source in sources)
    if key in _PER_GROUP or repr(moved) == repr(live):
        return moved
    if repr(value) in (repr(live), repr(moved)):
        return value
    raise InvalidArgumentError(
        f"its optimizer's groups have changed, and its {key!r:.100} may have a value for each"
    )
