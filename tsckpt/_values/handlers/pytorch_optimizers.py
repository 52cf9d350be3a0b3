"""The handler for the state of a PyTorch optimizer, which follows its parameters by name."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.text import listing
from tsckpt._values import leaf_types
from tsckpt._values.adapters import pytorch, pytorch_modules
from tsckpt._values.handlers import pytorch_parameters as naming
from tsckpt._values.handlers.base import Container, Handler, NamedValues, Wrapper
from tsckpt._values.handlers.containers import container_of
from tsckpt._values.handlers.mappings import Mappings
from tsckpt._values.handlers.pytorch_groups import GroupOrder, forget
from tsckpt._values.handlers.pytorch_pairing import pair, share_a_name
from tsckpt._values.handlers.pytorch_parameters import Names
from tsckpt._values.handlers.pytorch_tensors import new_like, new_on
from tsckpt._values.keys import name_of_key
from tsckpt._values.reader import Later, require_match
from tsckpt._values.restoring import Restore
from tsckpt._values.saved import Saved
from tsckpt._values.tree_spec import Branch, Leaf

STATE_KEYS = frozenset({"state", "param_groups"})

_WITH_OTHER_SHAPES = {"Adafactor.step", "LBFGS.step"}
_ADDED_OPTIONS = {"initial_lr", "param_names"}
_NOT_SETTINGS = ("params", "param_names")


class OptimizerState(NamedTuple):
    """What an optimizer's `state_dict()` gave, together with the optimizer."""

    optimizer: Any
    state: dict[str, Any]


class OptimizerStates(Handler):
    """A fresh optimizer has no state yet, so its parameters say what the saved one must be like."""

    types = (OptimizerState,)

    def open(self, value: Any) -> Container | Wrapper | None:
        container = Mappings().container(value.state)
        if not fits(value.state, value.optimizer):
            return container
        return container._replace(annotate=functools.partial(_record_names, value.optimizer))

    def build(self, restore: Restore, saved: Saved, like: Any) -> Later:
        restore.claim(list(saved.values()))
        # The modules that name its parameters may come later in the template.
        return restore.defer(saved, lambda: _Plan(restore, saved, like).state())

    def copy(self, value: Any, copy_child: Callable[[Any], Any]) -> Any:
        return copy_child(value.state)


def _record_names(optimizer: Any, branch: Branch, state: NamedValues) -> None:
    """Note in a saved optimizer's branch what the rest of the state calls its parameters."""
    parameters, slots = naming.parameters_of(optimizer), optimizer.state.values()
    own = {id(one) for slot in slots if isinstance(slot, dict) for one in slot.values()}
    names = naming.names_in_state(parameters, (one for one in state if id(one[1]) not in own))
    if not all(names):
        outside = naming.names_in_modules(parameters, naming.remembered_modules())
        names = naming.completed(names, *outside)
    branch.parameters = tuple(names) if any(names) else None
    forget(optimizer)


class _Plan:
    """Plans a state for `load_state_dict`, in the order of the live optimizer's parameters."""

    def __init__(self, restore: Restore, saved: Saved, like: OptimizerState) -> None:
        self._restore, self._saved, self._like = restore, saved, like
        self._optimizer = like.optimizer
        self._parameters = naming.parameters_of(like.optimizer)
        self._groups = self._read_groups()
        self._saved_keys = _keys_in(self._groups)
        self._order = self._pair()
        # The new state has the keys that the live one has, as some optimizers go by those alone.
        self._keys = _keys_in(like.state.get("param_groups", ()))
        if len(set(self._keys)) != len(self._parameters):
            self._keys = list(range(len(self._parameters)))

    def _read_groups(self) -> list[dict[str, Any]]:
        place = self._saved.child("param_groups")
        has_state = self._saved.child("state").branch is not None or not self._saved.tree.is_exact
        groups = self._restore.read_now(place) if place.node is not None and has_state else None
        if not isinstance(groups, list) or not all(map(_is_group, groups)):
            raise InvalidArgumentError(
                "into has an optimizer there, but what is saved is no optimizer's state"
            )
        return groups

    def _pair(self) -> list[int]:
        """Return the position among the saved parameters of each live one."""
        assert self._saved.branch is not None
        stored = naming.given_names(self._groups)
        if len(recorded := self._saved.branch.parameters or ()) == len(stored):
            stored = naming.joined(list(recorded), stored)
        renamed = {path for path, reason in self._restore.doubts.found if reason is None}
        if any(stored) and (order := pair(stored, self._live_names(stored), renamed)) is not None:
            return order
        saved, own = _sizes(self._groups), _sizes(self._optimizer.param_groups)
        if saved != own:
            raise InvalidArgumentError(
                f"its groups have {saved} parameters, but those of the optimizer in into {own}"
            )
        return list(range(len(stored)))

    def _live_names(self, stored: list[Names]) -> list[Names]:
        """Name the live parameters by the template, or else by modules outside of it."""
        visited = [
            (place.stored_path, value)
            for place, value in self._restore.visited
            if pytorch.is_tensor(value) or pytorch_modules.is_module(value)
        ]
        paths = naming.names_in_state(self._parameters, visited)
        given = naming.given_names(self._optimizer.param_groups)
        in_template = {path for path, _ in visited if path and "/" in path}
        if not any(paths) and all(not in_template.isdisjoint(names) for names in stored):
            raise InvalidArgumentError(
                "it was saved for the model beside it, but the optimizer in into has none of that "
                "model's parameters; make the optimizer after the model"
            )
        names = naming.joined(paths, given)
        for find_modules in naming.remembered_modules, naming.all_modules:
            if sum(map(bool, names)) < sum(map(bool, stored)) and not all(names):
                found = naming.names_in_modules(self._parameters, find_modules())
                names = naming.completed(
                    names, *(one for one in found if share_a_name(stored, one))
                )
        return names

    def state(self) -> Later:
        restore, saved = self._restore, self._saved
        assert saved.branch is not None
        planned = {"state": self._plan_slots(), "param_groups": self._plan_groups()}
        for key in saved.branch.children:
            if key not in STATE_KEYS:
                place, live = saved.exact_child(key), self._like.state
                planned[key] = (
                    restore.build(place, live[key]) if key in live else restore.new(place)
                )
        self._require_no_state_by_position(saved.branch)
        return lambda: {key: new() for key, new in planned.items()}

    def _require_no_state_by_position(self, branch: Branch) -> None:
        """Refuse to reorder where some of the state is not kept under its parameter."""
        if self._order == sorted(self._order):
            return
        others = [
            str(key)
            for key in branch.children.keys() - STATE_KEYS
            if isinstance(child := branch.children[key], Branch) or not _is_scalar(child)
        ]
        if others or type(self._optimizer).step.__qualname__ == "LBFGS.step":
            what = listing(others) if others else "its state"
            raise InvalidArgumentError(
                f"its parameters are in another order now, and {what} may go by their positions"
            )

    def _plan_groups(self) -> Later:
        """Give each live group the settings that its parameters were saved with."""
        group_of = [number for number, group in enumerate(self._groups) for _ in group["params"]]
        spare = [number for number, group in enumerate(self._groups) if not group["params"]]
        positions, keys, sources, planned = iter(self._order), iter(self._keys), [], []
        for number, live in enumerate(self._optimizer.param_groups):
            own = [next(positions) for _ in live["params"]]
            origins = list(dict.fromkeys(group_of[position] for position in own))
            if not origins and not spare:
                raise InvalidArgumentError(
                    f"group {number} in into is empty, and none such was saved"
                )
            sources.append(origins[0] if origins else spare.pop(0))
            for other in origins[1:]:
                self._require_same_settings(number, origins[0], other)
            planned.append(self._plan_group(sources[-1], live, {next(keys): at for at in own}))
        self._restore.group_orders[id(self._optimizer)] = GroupOrder(sources, len(self._groups))
        return lambda: [new() for new in planned]

    def _require_same_settings(self, number: int, first: int, other: int) -> None:
        a, b = self._groups[first], self._groups[other]
        keys = (a.keys() | b.keys()) - set(_NOT_SETTINGS)
        if differing := sorted(str(key) for key in keys if repr(a.get(key)) != repr(b.get(key))):
            raise InvalidArgumentError(
                f"group {number} in into has parameters of the saved groups {first} and {other}, "
                f"which differ in {listing(differing)}"
            )

    def _plan_group(self, source: int, live: dict[str, Any], positions: dict[Any, int]) -> Later:
        """Plan one group. `positions` has the saved position for each of its live keys."""
        restore, stored = self._restore, self._groups[source]
        # A scheduler or another release of PyTorch adds options, but takes none away.
        missing = self._optimizer.defaults.keys() - stored.keys()
        if missing and (foreign := stored.keys() - live.keys() - _ADDED_OPTIONS):
            kind = type(self._optimizer).__name__
            raise InvalidArgumentError(
                f"it is the state of another kind of optimizer than {kind}: "
                f"it has {sorted(map(str, foreign))}, and lacks {sorted(missing)}"
            )
        place = self._saved.child("param_groups").child(source)
        settings = {
            key: restore.build(place.child(key), live[key])
            if key in live
            else restore.new(place.child(key))
            for key in stored
            if key not in _NOT_SETTINGS
        }
        own = {"params": list(positions)}
        labels = [name for group in self._groups for name in group.get("param_names") or ()]
        if "param_names" in live:
            own["param_names"] = list(live["param_names"])
        elif len(labels) == len(self._keys) > 0:
            own["param_names"] = [labels[position] for position in positions.values()]
        order = dict.fromkeys(key for key in stored if key in settings or key in own)
        return lambda: order | {key: new() for key, new in settings.items()} | own

    def _plan_slots(self) -> Later:
        """Plan what the optimizer keeps for each parameter, such as its moments."""
        place = self._saved.child("state")
        # DCP turns keys into strings.
        live = zip(self._keys, self._parameters, strict=True)
        stored = (name_of_key(self._saved_keys[position]) for position in self._order)
        owners = dict(zip(stored, live, strict=True))
        planned = {}
        for stored_key in place.branch.children if place.branch else ():
            own = place.exact_child(stored_key)
            key, parameter = owners.get(name_of_key(stored_key), (stored_key, None))
            is_known = parameter is not None and own.branch is not None
            planned[key] = (
                self._plan_parameter(own, parameter) if is_known else self._restore.new(own)
            )
        return lambda: {key: new() for key, new in planned.items()}

    def _plan_parameter(self, saved: Saved, parameter: Any) -> Later:
        branch, planned = saved.branch, {}
        assert branch is not None
        for key in branch.children:
            place = saved.exact_child(key)
            planned[key] = self._restore.attempt(place, self._plan_slot, place, parameter, key)
        return lambda: container_of(branch, {key: new() for key, new in planned.items() if new})

    def _plan_slot(self, saved: Saved, parameter: Any, key: Any) -> Later:
        restore, node = self._restore, saved.node
        is_array = isinstance(node, Leaf) and leaf_types.is_array_leaf_type(node.leaf_type)
        if not is_array or pytorch.is_uninitialised(parameter):
            return restore.new(saved)
        shape, stored = restore.reader.describe(name := saved.tensor or "")
        dtype = pytorch.dtype_for(stored.numpy)
        if shape and (shape, dtype) != (parameter.shape, parameter.dtype) and self._has_plain_slots:
            own = tuple(parameter.shape), pytorch.dtype_of(parameter)
            require_match(restore.reader, name, *own, None, "its parameter")
        live = self._optimizer.state.get(parameter, {}).get(key)
        if pytorch.is_tensor(live) and (live.shape, live.dtype) == (shape, dtype):
            restore.handlers.for_tensor(live).fill(restore, name, live, None)
            return lambda: live
        if shape == parameter.shape and dtype is not None and key != "step":
            return new_like(restore, name, parameter)
        return new_on(restore, saved, "cpu")  # `load_state_dict` moves it if need be

    @functools.cached_property
    def _has_plain_slots(self) -> bool:
        """Whether each tensor of the state, if it is not a scalar, has its parameter's shape."""
        step = type(self._optimizer).step
        return (
            step.__module__.startswith("torch.optim.")
            and step.__qualname__ not in _WITH_OTHER_SHAPES
        )


def _sizes(groups: Any) -> list[int]:
    return [len(group["params"]) for group in groups]


def _keys_in(groups: Any) -> list[Any]:
    return [key for group in groups for key in group["params"]]


def fits(state: dict[str, Any], optimizer: Any) -> bool:
    """Whether a state has as many parameters in each group as the optimizer."""
    return _sizes(state["param_groups"]) == _sizes(optimizer.param_groups)


def _is_group(group: Any) -> bool:
    keys = group.get("params") if isinstance(group, dict) else None
    return isinstance(keys, list) and all(isinstance(key, int | str) for key in keys)


def _is_scalar(node: Any) -> bool:
    if isinstance(node, Leaf):
        return isinstance(node.leaf_type, str)
    return not isinstance(node.value, list | tuple)


def is_optimizer_state(value: Any) -> bool:
    """Whether a value looks like an optimizer's `state_dict()`."""
    groups = value.get("param_groups") if isinstance(value, dict) else None
    return isinstance(groups, list) and "state" in value and all(map(_is_group, groups))


def undo_casts(optimizer: Any, state: dict[str, Any]) -> None:
    """Give the loaded state its saved dtypes. `load_state_dict` casts all to the parameter's."""
    keys = _keys_in(state["param_groups"])
    for key, parameter in zip(keys, naming.parameters_of(optimizer), strict=False):
        slots = optimizer.state.get(parameter, {})
        for name in slots.keys() & state["state"].get(key, {}).keys() if slots else ():
            saved, loaded = state["state"][key][name], slots[name]
            if (
                pytorch.is_tensor(saved)
                and pytorch.is_tensor(loaded)
                and saved.dtype != loaded.dtype
            ):
                slots[name] = saved.to(loaded.device)
