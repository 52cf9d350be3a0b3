"""Pairs a live optimizer's parameters with the saved ones, by name where there are names.

A job's pipeline stages are saved as one optimizer, with the groups of one stage after those of the
last. In a group, each rank may take just some of its parameters, as long as every one is taken.
"""

import functools
import itertools
from typing import Any

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._values.handlers.pytorch.memory import is_torch_tensor
from tsckpt._values.handlers.pytorch.parameters import (
    DifferentSetsError,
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
from tsckpt._values.handlers.pytorch.sharded_optimizers import (
    is_flat_shard,
    local_optimizer,
)
from tsckpt._values.restoring import Restore
from tsckpt._values.saved import Cursor

_WITH_OTHER_SHAPES = {"Adafactor.step", "LBFGS.step"}  # their slots differ from the parameters


class Pairing:
    """Finds the saved position of each live parameter, or raises `InvalidArgumentError`.

    A position counts through all the groups. A parameter is *fresh* if it is to get no saved slots,
    because the template keeps its own value for it.
    """

    def __init__(self, restore: Restore, saved: Cursor, optimizer: Any) -> None:
        self._restore, self._saved, self._optimizer = restore, saved, optimizer
        self.parameters = parameters_of(optimizer)
        self.groups = self._read_groups()
        self.saved_keys = parameter_keys(self.groups)
        self.stages = self._groups_by_stage()
        self.stage = self.stages[0]  # the one that is most like the live optimizer
        self.fresh: set[int] = set()  # live positions
        self.dropped: set[int] = set()  # saved positions whose slots no parameter gets
        self.resized: set[int] = set()  # the ids of parameters that were saved with another shape
        self._paths: list[Names] = []  # of the live parameters, if anything is excluded or resized
        if restore.rules.may_exclude or restore.rules.options.resize:
            self._find_adapted()
        self.order = self._pair_or_refuse()

    @functools.cached_property
    def has_plain_slots(self) -> bool:
        """Whether every slot that is not a scalar must have its parameter's shape and dtype."""
        step = type(local_optimizer(self._optimizer)).step
        return (
            step.__module__.startswith("torch.optim.")
            and step.__qualname__ not in _WITH_OTHER_SHAPES
        )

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
        if not counts or sum(counts) != len(self.groups):
            return [range(len(self.groups))]
        ends = itertools.accumulate(counts, initial=0)
        return list(itertools.starmap(range, itertools.pairwise(ends)))

    def positions_in(self, stage: range) -> range:
        """Return the saved positions of a stage's parameters."""
        sizes = group_sizes(self.groups[: stage.stop])
        return range(sum(sizes[: stage.start]), sum(sizes))

    def _find_adapted(self) -> None:
        """Find the live parameters that are fresh or resized, and the excluded saved ones."""
        rules = self._restore.rules
        self._paths = names_in_state(self.parameters, self._visited())
        for position, paths in enumerate(self._paths):
            if paths and all(map(rules.keeps, paths)):
                self.fresh.add(position)
            elif any(map(rules.is_resized, paths)):
                self.resized.add(id(self.parameters[position]))
        for position, names in enumerate(self._stored_names()):
            paths = tuple(name for name in names if "/" in name) or names
            if paths and all(map(rules.drops, paths)):
                self.dropped.add(position)

    def _visited(self) -> list[tuple[str | None, Any]]:
        """Return the template's modules and tensors, with their paths."""
        return [
            (cursor.stored_path, value)
            for cursor, value in self._restore.visited
            if is_torch_tensor(value) or is_module(value)
        ]

    def _pair_or_refuse(self) -> list[int | None]:
        """Pair the parameters, unless this rank would get a state that belongs to another's."""
        ranks, slots = self._saved.tree.ranks, self._saved.child("state")
        is_resharded = not ranks.is_own and (ranks.saved_by > 1 or self._restore.is_distributed)
        if is_resharded and any(map(is_flat_shard, self.parameters)) and any(slots.values()):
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
        for parameter, position in zip(self.parameters, order, strict=True):
            if position is None or position in self.dropped or id(parameter) in self.resized:
                continue
            own = slots.child(self.saved_keys[position])
            if own.is_of_other_ranks or not self.has_plain_slots:
                continue
            for name in ranks.differing.intersection(own.values()).intersection(own.tree.tensors):
                if self._restore.reads.describe(name)[0] not in ((), parameter.shape):
                    raise _unmappable(f"it differed between the ranks, and {name!r} does not fit")
        return order

    def _stored_names(self) -> list[Names]:
        new_keys = self._saved.tree.new_keys
        stored = [
            tuple(new for name in names for new in new_keys.get(name, [name]))
            for names in names_in_groups(self.groups)
        ]
        recorded = self._saved.as_branch.parameters or ()
        return merge_names(list(recorded), stored) if len(recorded) == len(stored) else stored

    def _pair(self) -> list[int | None]:
        """Return the saved position of each live parameter, by name if possible.

        It is None for a fresh parameter that was not saved.
        """
        if any(stored := self._stored_names()) and (order := self._pair_named(stored)) is not None:
            return order
        saved, own = group_sizes(self.groups), group_sizes(self._optimizer.param_groups)
        if saved != own:
            raise InvalidArgumentError(
                f"its groups have {saved} parameters, but those of the optimizer in into {own}"
            )
        if not all(any(map(self._restore.rules.drops, self._paths[i])) for i in self.fresh):
            raise InvalidArgumentError(
                "its parameters have no names, and the model has gained some, so their positions "
                "may have changed"
            )
        return list(range(len(stored)))

    def _pair_named(self, stored: list[Names]) -> list[int | None] | None:
        restore, live = self._restore, self._live_names(stored)
        positions = list(range(len(stored)))
        if len(self.stages) > 1:
            positions = self._without_repeats(stored, live)
        renamed = {one.path for one in restore.soft_mismatches.found if one.reason is None}
        while True:
            old = [position for position in positions if position not in self.dropped]
            new = [position for position in range(len(live)) if position not in self.fresh]
            names = [stored[i] for i in old], [live[i] for i in new]
            try:
                order = pair_by_name(*names, renamed, restore.is_distributed)
                break
            except DifferentSetsError as error:
                if restore.rules.options.strict:
                    raise
                restore.tolerated.add(self._saved.path, error.reason)
                self.fresh.update(new[i] for i in error.live)
                if not restore.is_distributed:  # where the others may be another rank's
                    self.dropped.update(old[i] for i in error.saved)
        if order is None and new:
            return None
        pairs = dict(zip(new, (old[i] for i in order or ()), strict=True))
        # A fresh parameter stays in its saved group, for that group's settings.
        dropped = {name: position for position in self.dropped for name in stored[position]}
        pairs |= {i: dropped[name] for i in self.fresh for name in live[i] if name in dropped}
        return list(map(pairs.get, range(len(live))))

    def _without_repeats(self, stored: list[Names], live: list[Names]) -> list[int]:
        """Return one saved position for each parameter, although several stages may have had it.

        That is the position in the stage which is most like the live optimizer. If stages had it
        under different names, as with tied embeddings, their states must be equal.
        """
        own = set(live)
        self.stage = min(
            self.stages, key=lambda one: len(own ^ {stored[i] for i in self.positions_in(one)})
        )
        first: dict[Any, int] = {}
        for position in (*self.positions_in(self.stage), *range(len(stored))):
            first.setdefault(self.saved_keys[position], position)
        restore, positions = self._restore, set(first.values())
        by_name = {name: at for at in positions for name in stored[at] if "/" in name}
        for names in (names for names in live if len(names) > 1):
            kept, *others = sorted({by_name[name] for name in names if name in by_name}) or [0]
            for other in others:
                a, b = (self._saved.child("state").child(self.saved_keys[i]) for i in (kept, other))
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
        visited = self._visited()
        paths = names_in_state(self.parameters, visited)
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
                found = names_in_modules(self.parameters, find_modules())
                names = fill_missing_names(
                    names, *(one for one in found if share_a_name(stored, one))
                )
        return names


def _unmappable(cause: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"this optimizer state cannot be resharded: {cause}; resume on as many ranks as saved it, "
        "with group= and the same layers on each, or leave the optimizer out of into. To reshard "
        "it, save from there the optimizer itself beside its model, or under FSDP1, "
        "FSDP.optim_state_dict(model, optimizer)"
    )
