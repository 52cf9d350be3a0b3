"""Plans the restore of an optimizer's state, which follows each parameter by name.

A slot is one value that an optimizer keeps for one parameter, such as Adam's `exp_avg`.

A job's pipeline stages are saved as one optimizer, with the groups of one stage after those of the
last. In a group, each rank may take just some of its parameters, as long as every one is taken.
"""

import functools
import itertools
from typing import Any

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.text import listing
from tsckpt._values import leaf_types
from tsckpt._values.handlers.containers import container_of
from tsckpt._values.handlers.pytorch import memory
from tsckpt._values.handlers.pytorch.memory import is_torch_tensor
from tsckpt._values.handlers.pytorch.parameters import (
    Names,
    all_modules,
    fill_missing_names,
    group_sizes,
    is_module,
    is_param_group,
    merge_names,
    names_in_groups,
    names_in_modules,
    names_in_state,
    pair_by_name,
    parameter_keys,
    parameters_of,
    remembered_modules,
    share_a_name,
)
from tsckpt._values.handlers.pytorch.schedulers import GroupOrder
from tsckpt._values.handlers.pytorch.sharded_optimizers import (
    is_flat_shard,
    local_optimizer,
)
from tsckpt._values.handlers.pytorch.tensors import new_like, new_on
from tsckpt._values.keys import name_of_key
from tsckpt._values.read_queue import Thunk, require_match
from tsckpt._values.restoring import Restore
from tsckpt._values.saved import Cursor
from tsckpt._values.tree_spec import Branch, Leaf

STATE_KEYS = frozenset({"state", "param_groups"})

_WITH_OTHER_SHAPES = {"Adafactor.step", "LBFGS.step"}  # their slots differ from the parameters
_ADDED_OPTIONS = {"initial_lr", "param_names"}
_NOT_SETTINGS = ("params", "param_names")


class OptimizerPlan:
    """Plans a state for `load_state_dict`, in the order of the live optimizer's parameters.

    `live` is the optimizer's current state dict, or {} if it was not asked for one.
    """

    def __init__(self, restore: Restore, saved: Cursor, optimizer: Any, live: Any) -> None:
        self._restore, self._saved, self._live = restore, saved, live
        self._optimizer = optimizer
        self._parameters = parameters_of(optimizer)
        self._groups = self._read_groups()
        self._saved_keys = parameter_keys(self._groups)
        self._stages = self._groups_by_stage()
        self._stage = self._stages[0]  # the one that is most like the live optimizer
        self._order = self._pair_or_refuse()
        # Use the live state's keys, since some optimizers identify parameters by those alone.
        self._keys = parameter_keys(live.get("param_groups", ()))
        if len(set(self._keys)) != len(self._parameters):
            self._keys = list(range(len(self._parameters)))

    def _read_groups(self) -> list[dict[str, Any]]:
        """Read the saved `param_groups` immediately, since the rest of the plan depends on them."""
        cursor = self._saved.child("param_groups")
        has_state = self._saved.child("state").branch is not None or not self._saved.tree.is_exact
        groups = self._restore.read_now(cursor) if cursor.node is not None and has_state else None
        if not isinstance(groups, list) or not all(map(is_param_group, groups)):
            raise InvalidArgumentError(
                "into has an optimizer there, but what is saved is no optimizer's state"
            )
        return groups

    def _groups_by_stage(self) -> list[range]:
        counts = self._saved.as_branch.group_counts
        if not counts or sum(counts) != len(self._groups):
            return [range(len(self._groups))]
        ends = itertools.accumulate(counts, initial=0)
        return list(itertools.starmap(range, itertools.pairwise(ends)))

    def _positions_in(self, stage: range) -> range:
        """Return the saved positions of a stage's parameters."""
        sizes = group_sizes(self._groups[: stage.stop])
        return range(sum(sizes[: stage.start]), sum(sizes))

    def _pair_or_refuse(self) -> list[int]:
        """Pair the parameters, unless this rank would get a state that belongs to another's."""
        ranks, slots = self._saved.tree.ranks, self._saved.child("state")
        is_resharded = not ranks.is_own and (ranks.saved_by > 1 or self._restore.is_distributed)
        if is_resharded and any(map(is_flat_shard, self._parameters)) and any(slots.values()):
            raise _unmappable(
                "into has FSDP1's flat shards, and these are not the ranks that saved it"
            )
        if not ranks.differing or ranks.differing.isdisjoint(slots.values()):
            return self._pair()
        if not any(self._stored_names()) and (not ranks.is_own or self._restore.has_moved_layers):
            raise _unmappable("it differed between the ranks, and its parameters have no names")
        try:
            order = self._pair()
        except InvalidArgumentError as error:
            raise _unmappable(f"it differed between the ranks, and {error.reason}") from None
        for parameter, position in zip(self._parameters, order, strict=True):
            own = slots.child(self._saved_keys[position])
            if own.is_of_other_ranks or not self._has_plain_slots:
                continue
            for name in ranks.differing.intersection(own.values()).intersection(own.tree.tensors):
                if self._restore.reads.describe(name)[0] not in ((), parameter.shape):
                    raise _unmappable(f"it differed between the ranks, and {name!r} does not fit")
        return order

    def _stored_names(self) -> list[Names]:
        stored = names_in_groups(self._groups)
        recorded = self._saved.as_branch.parameters or ()
        return merge_names(list(recorded), stored) if len(recorded) == len(stored) else stored

    def _pair(self) -> list[int]:
        """Return the saved position of each live parameter, by name if possible."""
        if any(stored := self._stored_names()) and (order := self._pair_named(stored)) is not None:
            return order
        saved, own = group_sizes(self._groups), group_sizes(self._optimizer.param_groups)
        if saved != own:
            raise InvalidArgumentError(
                f"its groups have {saved} parameters, but those of the optimizer in into {own}"
            )
        return list(range(len(stored)))

    def _pair_named(self, stored: list[Names]) -> list[int] | None:
        live, positions = self._live_names(stored), list(range(len(stored)))
        if len(self._stages) > 1:
            positions = self._without_repeats(stored, live)
        renamed = {path for path, reason in self._restore.soft_mismatches.found if reason is None}
        names, may_be_subset = [stored[i] for i in positions], self._restore.is_distributed
        order = pair_by_name(names, live, renamed, may_be_subset)
        return None if order is None else [positions[i] for i in order]

    def _without_repeats(self, stored: list[Names], live: list[Names]) -> list[int]:
        """Return one saved position for each parameter, although several stages may have had it.

        That is the position in the stage which is most like the live optimizer. If stages had it
        under different names, as with tied embeddings, their states must be equal.
        """
        own = set(live)
        self._stage = min(
            self._stages, key=lambda one: len(own ^ {stored[i] for i in self._positions_in(one)})
        )
        first: dict[Any, int] = {}
        for position in (*self._positions_in(self._stage), *range(len(stored))):
            first.setdefault(self._saved_keys[position], position)
        restore, positions = self._restore, set(first.values())
        by_name = {name: at for at in positions for name in stored[at] if "/" in name}
        for names in (names for names in live if len(names) > 1):
            kept, *others = sorted({by_name[name] for name in names if name in by_name}) or [0]
            for other in others:
                a, b = (
                    self._saved.child("state").child(self._saved_keys[i]) for i in (kept, other)
                )
                if a.node is b.node is None or (
                    a.node
                    and b.node
                    and restore.are_equal(restore.read_now(a), restore.read_now(b))
                ):
                    restore.consume(b.values())
                    positions.discard(other)
        return sorted(positions)

    def _live_names(self, stored: list[Names]) -> list[Names]:
        """Name the live parameters by the template, or failing that by modules outside it."""
        visited = [
            (cursor.stored_path, value)
            for cursor, value in self._restore.visited
            if is_torch_tensor(value) or is_module(value)
        ]
        paths = names_in_state(self._parameters, visited)
        given = names_in_groups(self._optimizer.param_groups)
        in_template = {path for path, _ in visited if path and "/" in path}
        if not any(paths) and all(not in_template.isdisjoint(names) for names in stored):
            raise InvalidArgumentError(
                "it was saved for the model beside it, but the optimizer in into has none of that "
                "model's parameters; make the optimizer after the model"
            )
        names = merge_names(paths, given)
        for find_modules in remembered_modules, all_modules:
            if sum(map(bool, names)) < sum(map(bool, stored)) and not all(names):
                found = names_in_modules(self._parameters, find_modules())
                names = fill_missing_names(
                    names, *(one for one in found if share_a_name(stored, one))
                )
        return names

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
        if self._order == list(self._positions_in(self._stage)):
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

    def _plan_groups(self) -> Thunk:
        """Plan `param_groups`, giving each live group the saved settings of its parameters."""
        group_of = [number for number, group in enumerate(self._groups) for _ in group["params"]]
        spare = [number for number in self._stage if not self._groups[number]["params"]]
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
        # A scheduler knows only the groups of its own stage.
        sources = [n - stage.start for n in sources for stage in self._stages if n in stage]
        has_moved = not self._saved.tree.ranks.is_own or self._restore.has_moved_layers
        order = GroupOrder(sources, len(self._stage), has_moved and len(self._stages) > 1)
        self._restore.group_orders[id(self._optimizer)] = order
        return lambda: [new() for new in planned]

    def _require_same_settings(self, number: int, first: int, other: int) -> None:
        """Raise unless two saved groups, merged into group `number`, have equal settings."""
        a, b = self._groups[first], self._groups[other]
        keys = (a.keys() | b.keys()) - set(_NOT_SETTINGS)
        if differing := sorted(str(key) for key in keys if repr(a.get(key)) != repr(b.get(key))):
            raise InvalidArgumentError(
                f"group {number} in into has parameters of the saved groups {first} and {other}, "
                f"which differ in {listing(differing)}"
            )

    def _plan_group(self, source: int, live: dict[str, Any], positions: dict[Any, int]) -> Thunk:
        """Plan one group from the saved group `source`.

        `positions` maps each of the group's live parameter keys to its saved position.
        """
        restore, stored = self._restore, self._groups[source]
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
        labels = [name for group in self._groups for name in group.get("param_names") or ()]
        if "param_names" in live:
            own["param_names"] = list(live["param_names"])
        elif len(labels) == len(self._saved_keys) > 0:
            own["param_names"] = [labels[position] for position in positions.values()]
        order = dict.fromkeys(key for key in stored if key in settings or key in own)
        return lambda: order | {key: new() for key, new in settings.items()} | own

    def _plan_slots(self) -> Thunk:
        """Plan the "state" entry, which has the slots of each parameter."""
        cursor = self._saved.child("state")
        # DCP turns keys into strings.
        live = zip(self._keys, self._parameters, strict=True)
        stored = (name_of_key(self._saved_keys[position]) for position in self._order)
        owners = dict(zip(stored, live, strict=True))
        of_other_ranks = set(map(name_of_key, self._saved_keys)) - owners.keys()
        held = set(map(id, parameters_of(local_optimizer(self._optimizer))))
        if of_other_ranks:
            self._restore.require_all_consumed(cursor)
        planned = {}
        for stored_key in cursor.branch.children if cursor.branch else ():
            own = cursor.exact_child(stored_key)
            if name_of_key(stored_key) in of_other_ranks:
                continue
            self._restore.consume(own.values())
            key, parameter = owners.get(name_of_key(stored_key), (stored_key, None))
            if parameter is not None and id(parameter) not in held:  # another rank of a ZeRO has it
                continue
            is_known = parameter is not None and own.branch is not None
            planned[key] = (
                self._plan_parameter(own, parameter) if is_known else self._restore.new(own)
            )
        return lambda: {key: new() for key, new in planned.items()}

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
        if shape and (shape, dtype) != (parameter.shape, parameter.dtype) and self._has_plain_slots:
            own = tuple(parameter.shape), memory.dtype_of(parameter)
            require_match(restore.reads, name, *own, None, "its parameter")
        if is_torch_tensor(live) and (live.shape, live.dtype) == (shape, dtype):
            restore.handlers.for_tensor(live).fill(restore, name, live, None)
            return lambda: live
        if shape == parameter.shape and dtype is not None and key != "step":
            return new_like(restore, name, parameter)
        return new_on(restore, saved, "cpu")  # `load_state_dict` moves it if need be

    @functools.cached_property
    def _has_plain_slots(self) -> bool:
        """Whether every slot that is not a scalar must have its parameter's shape and dtype."""
        step = type(local_optimizer(self._optimizer)).step
        return (
            step.__module__.startswith("torch.optim.")
            and step.__qualname__ not in _WITH_OTHER_SHAPES
        )


def _unmappable(cause: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"this optimizer state cannot be resharded: {cause}; resume on as many ranks as saved it, "
        "with group= and the same layers on each, or leave the optimizer out of into. To reshard "
        "it, save from there the optimizer itself beside its model, or under FSDP1, "
        "FSDP.optim_state_dict(model, optimizer)"
    )


def _is_scalar(node: Any) -> bool:
    """Return whether a leaf or a constant is something other than a list or tuple."""
    if isinstance(node, Leaf):
        return isinstance(node.leaf_type, str)
    return not isinstance(node.value, list | tuple)
