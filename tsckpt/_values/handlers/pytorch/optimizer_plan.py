"""Plans the restore of an optimizer's state, which follows each parameter by name.

A slot is one value that an optimizer keeps for one parameter, such as Adam's `exp_avg`.
"""

import functools
from typing import Any

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.text import listing
from tsckpt._values import leaf_types
from tsckpt._values.handlers.containers import container_of
from tsckpt._values.handlers.pytorch import memory, meta
from tsckpt._values.handlers.pytorch.memory import is_torch_tensor
from tsckpt._values.handlers.pytorch.pairing import Pairing
from tsckpt._values.handlers.pytorch.parameters import (
    parameter_keys,
    parameters_of,
)
from tsckpt._values.handlers.pytorch.schedulers import GroupOrder
from tsckpt._values.handlers.pytorch.sharded_optimizers import (
    local_optimizer,
)
from tsckpt._values.handlers.pytorch.tensors import new_like, new_on, new_padded
from tsckpt._values.keys import name_of_key
from tsckpt._values.mismatches import UnfitTensorError
from tsckpt._values.read_queue import Thunk
from tsckpt._values.restoring import Restore
from tsckpt._values.saved import Cursor
from tsckpt._values.tree_spec import Branch, Leaf

STATE_KEYS = frozenset({"state", "param_groups"})

_NOT_STARTING_AT_ZERO = {"ASGD.step", "Rprop.step"}  # so their slots cannot be padded
_ADDED_OPTIONS = {"initial_lr", "param_names"}
_NOT_SETTINGS = ("params", "param_names")


class OptimizerPlan:
    """Plans a state for `load_state_dict`, in the order of the live optimizer's parameters.

    `live` is the optimizer's current state dict, or {} if it was not asked for one.
    """

    def __init__(self, restore: Restore, saved: Cursor, optimizer: Any, live: Any) -> None:
        self._restore, self._saved, self._live = restore, saved, live
        self._optimizer = optimizer
        self._step = type(local_optimizer(optimizer)).step
        self._pairing = Pairing(restore, saved, optimizer)
        # Use the live state's keys, since some optimizers identify parameters by those alone.
        self._keys = parameter_keys(live.get("param_groups", ()))
        if len(set(self._keys)) != len(self._pairing.parameters):
            self._keys = list(range(len(self._pairing.parameters)))

    def state(self) -> Thunk:
        """Queue the reads, and return a thunk for the new state dict."""
        restore, saved = self._restore, self._saved
        planned = {"state": self._plan_slots(), "param_groups": self._plan_groups()}
        for key in saved.as_branch.children:
            if key not in STATE_KEYS:
                cursor, live = saved.exact_child(key), self._live
                planned[key] = (
                    restore.build(cursor, live[key]) if key in live else restore.new(cursor)
                )
        self._require_no_state_by_position(saved.as_branch)
        restore.consume(saved.values(saved.as_branch.children.keys() - {"state"}))
        return lambda: {key: new() for key, new in planned.items()}

    def _require_no_state_by_position(self, branch: Branch) -> None:
        """Raise if the parameters were reordered, and some state may depend on their positions."""
        if (
            self._pairing.order == list(self._pairing.positions_in(self._pairing.stage))
            and not self._pairing.fresh
        ):
            return
        others = [
            str(key)
            for key in branch.children.keys() - STATE_KEYS
            if isinstance(child := branch.children[key], Branch) or not _is_scalar(child)
        ]
        if others or type(self._optimizer).step.__qualname__ == "LBFGS.step":
            what = listing(others) if others else "its state"
            change = "include fresh ones" if self._pairing.fresh else "are in another order"
            raise InvalidArgumentError(
                f"its parameters {change} now, and {what} may go by their positions"
            )

    def _plan_groups(self) -> Thunk:
        """Plan `param_groups`, giving each live group the saved settings of its parameters."""
        group_of = [
            number for number, group in enumerate(self._pairing.groups) for _ in group["params"]
        ]
        spare = [
            number for number in self._pairing.stage if not self._pairing.groups[number]["params"]
        ]
        positions, keys, planned = iter(self._pairing.order), iter(self._keys), list[Thunk]()
        sources: list[int | None] = []
        for number, live in enumerate(self._optimizer.param_groups):
            own = {next(keys): next(positions) for _ in live["params"]}
            paired = [at for at in own.values() if at is not None]
            loaded = [at for at in paired if at not in self._pairing.dropped]
            origins = list(dict.fromkeys(group_of[position] for position in loaded or paired[:1]))
            if own and not origins:  # all its parameters are new, so it keeps its settings
                sources.append(None)
                planned.append(functools.partial(dict, live, params=list(own)))
                continue
            if not origins and not spare:
                raise InvalidArgumentError(
                    f"group {number} in into is empty, and none such was saved"
                )
            sources.append(source := origins[0] if origins else spare.pop(0))
            for other in origins[1:]:
                self._require_same_settings(number, source, other)
            planned.append(self._plan_group(source, live, own))
        # A scheduler knows only the groups of its own stage.
        starts = {number: stage.start for stage in self._pairing.stages for number in stage}
        sources = [None if n is None else n - starts[n] for n in sources]
        has_moved = not self._saved.tree.ranks.is_own or self._restore.has_moved_layers
        order = GroupOrder(
            sources, len(self._pairing.stage), has_moved and len(self._pairing.stages) > 1
        )
        self._restore.group_orders[id(self._optimizer)] = order
        return lambda: [new() for new in planned]

    def _require_same_settings(self, number: int, first: int, other: int) -> None:
        """Raise unless two saved groups, merged into group `number`, have equal settings."""
        a, b = self._pairing.groups[first], self._pairing.groups[other]
        keys = (a.keys() | b.keys()) - set(_NOT_SETTINGS)
        if differing := sorted(str(key) for key in keys if repr(a.get(key)) != repr(b.get(key))):
            raise InvalidArgumentError(
                f"group {number} in into has parameters of the saved groups {first} and {other}, "
                f"which differ in {listing(differing)}"
            )

    def _plan_group(
        self, source: int, live: dict[str, Any], positions: dict[Any, int | None]
    ) -> Thunk:
        """Plan one group from the saved group `source`.

        `positions` maps each of the group's live parameter keys to its saved position.
        """
        restore, stored = self._restore, self._pairing.groups[source]
        # A scheduler or another release of PyTorch adds options, but removes none.
        missing = local_optimizer(self._optimizer).defaults.keys() - stored.keys()
        if missing and (foreign := stored.keys() - live.keys() - _ADDED_OPTIONS):
            kind = type(self._optimizer).__name__
            raise InvalidArgumentError(
                f"it is the state of another kind of optimizer than {kind}: "
                f"it has {sorted(map(str, foreign))}, and lacks {sorted(missing)}"
            )
        cursor = self._saved.child("param_groups").child(source)
        settings = {
            key: restore.build(cursor.child(key), live[key])
            if key in live
            else restore.new(cursor.child(key))
            for key in stored
            if key not in _NOT_SETTINGS
        }
        own = {"params": list(positions)}
        labels = [name for group in self._pairing.groups for name in group.get("param_names") or ()]
        if "param_names" in live:
            own["param_names"] = list(live["param_names"])
        elif len(labels) == len(self._pairing.saved_keys) > 0 and not (
            self._pairing.fresh or self._saved.tree.new_keys
        ):
            own["param_names"] = [labels[at] for at in positions.values() if at is not None]
        order = dict.fromkeys(key for key in stored if key in settings or key in own)
        return lambda: order | {key: new() for key, new in settings.items()} | own

    def _plan_slots(self) -> Thunk:
        """Plan the "state" entry, which has the slots of each parameter."""
        cursor, pairing = self._saved.child("state"), self._pairing
        names = list(map(name_of_key, pairing.saved_keys))  # DCP turns keys into strings
        dropped = {names[position] for position in pairing.dropped}
        owners, planned = {}, dict[Any, Thunk]()
        for at, (key, parameter) in enumerate(zip(self._keys, pairing.parameters, strict=True)):
            if (position := pairing.order[at]) is not None:
                name = names[position]
                if at not in pairing.fresh and self._can_take_slots(parameter, cursor.child(name)):
                    owners[name] = key, parameter
                    continue
                dropped.add(name)
            if slots := self._initial_slots(parameter):
                planned[key] = slots.copy
        dropped -= owners.keys()
        of_other_ranks = set(names) - owners.keys() - dropped
        held = set(map(id, parameters_of(local_optimizer(self._optimizer))))
        if of_other_ranks:
            self._restore.require_all_consumed(cursor)
        for stored_key in cursor.branch.children if cursor.branch else ():
            own, name = cursor.exact_child(stored_key), name_of_key(stored_key)
            if name in of_other_ranks:
                continue
            self._restore.consume(own.values())
            key, parameter = owners.get(name, (stored_key, None))
            is_held = parameter is None or id(parameter) in held  # or another rank of a ZeRO has it
            if is_held and name not in dropped:
                is_known = parameter is not None and own.branch is not None
                planned[key] = (
                    self._plan_parameter(own, parameter) if is_known else self._restore.new(own)
                )
        return lambda: {key: new() for key, new in planned.items()}

    def _can_take_slots(self, parameter: Any, slots: Cursor) -> bool:
        """Return whether all of a parameter's saved slots are wanted, and can follow a resize."""
        if (excluded := self._restore.rules.excluded) and not excluded.isdisjoint(slots.values()):
            return False
        can_pad = (
            self._pairing.has_plain_slots and self._step.__qualname__ not in _NOT_STARTING_AT_ZERO
        )
        return can_pad or id(parameter) not in self._pairing.resized

    def _initial_slots(self, parameter: Any) -> dict[str, Any]:
        """Return the slots that an optimizer such as Adagrad makes before its first step."""
        slots = local_optimizer(self._optimizer).state.get(parameter, {})
        return slots if "step" in slots and not slots["step"] else {}

    def _plan_parameter(self, saved: Cursor, parameter: Any) -> Thunk:
        branch, planned = saved.as_branch, {}
        live = local_optimizer(self._optimizer).state.get(parameter, {})
        for key in branch.children:
            cursor = saved.exact_child(key)
            planned[key] = self._restore.attempt(
                cursor, self._plan_slot, cursor, parameter, key, live.get(key)
            )
        return lambda: container_of(branch, {key: new() for key, new in planned.items() if new})

    def _plan_slot(self, saved: Cursor, parameter: Any, key: Any, live: Any) -> Thunk:
        """Plan one slot. Fill the live tensor if it fits, and otherwise allocate a new one."""
        restore, node = self._restore, saved.node
        is_array = isinstance(node, Leaf) and leaf_types.is_array_leaf_type(node.leaf_type)
        if not is_array or memory.is_uninitialised(parameter):
            return restore.new(saved)
        shape, stored = restore.reads.describe(name := saved.tensor or "")
        dtype = memory.dtype_for(stored.numpy)
        if id(parameter) in self._pairing.resized:
            restore.rules.resizable.add(name)
        parameter = meta.replacement_of(restore, parameter)
        if parameter.is_meta:
            remedy = ("device",) if restore.rules.options.device is None else ()
            raise UnfitTensorError("its parameter is on the device meta", remedy)
        if (
            shape
            and (shape, dtype) != (parameter.shape, parameter.dtype)
            and self._pairing.has_plain_slots
        ):
            own = tuple(parameter.shape), memory.dtype_of(parameter)
            restore.rules.fit(name, (shape, stored), own, whose="its parameter")
            return new_padded(restore, name, parameter)
        is_cast = restore.rules.options.cast and stored.is_float and dtype != parameter.dtype
        if shape and is_cast and self._step.__module__.startswith("torch.optim."):  # Adafactor's
            return new_padded(restore, name, parameter.new_empty(shape))
        if is_torch_tensor(live) and (live.shape, live.dtype) == (shape, dtype):
            restore.handlers.for_tensor(live).fill(restore, name, live, None)
            return lambda: live
        if shape == parameter.shape and dtype is not None and key != "step":
            return new_like(restore, name, parameter)
        return new_on(restore, saved, "cpu")  # `load_state_dict` moves it if need be


def _is_scalar(node: Any) -> bool:
    """Return whether a leaf or a constant is something other than a list or tuple."""
    if isinstance(node, Leaf):
        return isinstance(node.leaf_type, str)
    return not isinstance(node.value, list | tuple)
