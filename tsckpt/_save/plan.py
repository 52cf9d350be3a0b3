"""The plan stage of a group's save: decides which rank writes which tensor or slice.

Replicas that are equal are written once, and the ranks share that work. Where they differ, each
distinct version is written once.

Rank 0 makes the plan from every rank's *layout*, the list of its tensors and slices, and their
digests. While the layouts stay the same, the plan is reused, and a rank sends only enough to show
that its replicas are still equal:

- one digest for all that it shares with one set of ranks;
- a digest for each *volatile* tensor, which is one whose replicas have differed in some save.

Rank 0 assigns the volatile tensors anew each time. If any others differ, it makes a new plan.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from tsckpt._core.collective import Collective
from tsckpt._core.errors import WHILE_SAVING, error_context
from tsckpt._formats.writer import name_is_taken
from tsckpt._save.assignment import (
    Assignment,
    Item,
    Key,
    LocalPlan,
    RankPlan,
    Slice,
    Summary,
    Versions,
)
from tsckpt._save.digests import combined, digests_of
from tsckpt._save.flatten import FlatState
from tsckpt._save.optimizers import Change, LocalOptimizer, changed, optimizers_in, plan_changes
from tsckpt._save.write import Destination
from tsckpt._values.arrays import describe, to_elements
from tsckpt._values.pieces import LazyTensor, Piece, Tie, box_of_piece, rewrap_array, unwrap_array
from tsckpt._values.variant import copy_objects


class Share(NamedTuple):
    """What one rank is to write. Only on rank 0, which commits, are the last two fields filled."""

    state: FlatState  # with the tree spec of the rank's whole state
    names: list[str]  # of all ranks' tensors
    versions: Versions


class Planner:
    """Plans the saves of one state on one rank, and keeps the last plan."""

    def __init__(self) -> None:
        self._optimizers: dict[str, LocalOptimizer] = {}
        self._changes: dict[str, Change] = {}  # to those optimizers
        self._layout: list[Item] = []
        self._plan: RankPlan | None = None
        self._assignment: Assignment | None = None  # on rank 0

    def share_of(
        self, ranks: Collective, stage: str, destination: Destination, state: FlatState
    ) -> Share:
        """Return what this rank is to write. `stage` must be the same on all ranks."""
        local = _LocalState(destination, state)
        volatile_writes = ranks.scatter(stage, lambda: self._summarize(local), self._reuse)
        if volatile_writes is None:
            volatile_writes = self._plan_anew(ranks, local)
        assert self._plan is not None
        own = local.select({*self._plan.writes, *volatile_writes}, self._plan.ties)
        job = self._assignment
        return Share(own, job.names, job.versions) if job else Share(own, [], {})

    def _summarize(self, local: "_LocalState") -> Summary | None:
        """Hash this rank's replicas. Return None if its layout has changed."""
        local.collect()
        if self._plan is None or local.optimizers != self._optimizers:
            return None
        if local.arrange(self._changes) != self._layout:
            return None
        replicas = [combined(local.digests(some)) for some in self._plan.replicas]
        return Summary(self._plan.id, replicas, local.digests(self._plan.volatile))

    def _reuse(self, summaries: list[Summary | None]) -> list[Any]:
        """Return the volatile items that each rank is to write, or None for all if no plan fits."""
        job, found = self._assignment, [one for one in summaries if one]
        if job and len(found) == len(summaries) and job.still_holds(found):
            return job.assign_volatile([one.volatile for one in found])
        return [None] * len(summaries)

    def _plan_anew(self, ranks: Collective, local: "_LocalState") -> list[int]:
        def join_optimizers(by_rank: list[dict[str, LocalOptimizer]]) -> list[dict[str, Change]]:
            with error_context(local.path, None, WHILE_SAVING):
                return plan_changes(by_rank)

        def describe_all() -> LocalPlan:
            self._layout = local.arrange(self._changes)
            return LocalPlan(self._layout, local.sizes(), local.digests(range(len(self._layout))))

        def assign(plans: list[LocalPlan]) -> list[Any]:
            was_volatile = self._assignment.volatile if self._assignment else ()
            self._assignment = job = Assignment(local.path, plans, was_volatile)
            pairs = zip(plans, job.plans, strict=True)
            digests = [[plan.digests[i] for i in own.volatile] for plan, own in pairs]
            return list(zip(job.plans, job.assign_volatile(digests), strict=True))

        self._plan, self._optimizers = None, local.optimizers
        self._changes = ranks.scatter("save: optimizers", lambda: local.optimizers, join_optimizers)
        self._plan, volatile_writes = ranks.scatter("save: plan", describe_all, assign)
        return list(volatile_writes)


class _LocalState:
    """One rank's tensors in one save. Call `collect`, then `arrange`, and then the rest."""

    def __init__(self, destination: Destination, state: FlatState) -> None:
        self.path, self._options, self._given = destination.prefix, destination.options, state
        self.optimizers: dict[str, LocalOptimizer] = {}
        self._items: list[Item] = []
        self._state = state  # with a value for each of the items

    def collect(self) -> None:
        """Take all values from a generator, and find the optimizers."""
        if not (given := self._given).is_in_memory:
            self._given = copied = FlatState([], [], given.tree_spec)
            for name, value in given:
                with error_context(self.path, name, WHILE_SAVING):
                    copied.names.append(name)
                    copied.values.append(_copy_of(value))  # the generator may reuse its memory
        self.optimizers = optimizers_in(self._given, self._options.object_graph)

    def arrange(self, changes: dict[str, Change]) -> list[Item]:
        """Apply the changes to the optimizers, and return the layout that results."""
        state = changed(self._given, changes, self._options.object_graph)
        found: dict[Key, tuple[Item, Any]] = {}
        for name, given in state:
            with error_context(self.path, name, WHILE_SAVING):
                item, value = _item_of(name, given)
                if item.key in found and 0 not in describe(unwrap_array(value))[0]:
                    raise name_is_taken()
                found[item.key] = item, value
        self._items, values = [item for item, _ in found.values()], [v for _, v in found.values()]
        self._state = FlatState([item.name for item in self._items], values, state.tree_spec)
        return self._items

    def digests(self, positions: Iterable[int]) -> list[bytes]:
        tensors = ((self._state.names[i], self._state.values[i]) for i in positions)
        return digests_of(tensors, self.path, self._options.threads)

    def sizes(self) -> list[int]:
        """Return the bytes of each item. Python's own values count as none."""
        return [getattr(unwrap_array(value), "nbytes", 0) for value in self._state.values]

    def select(self, positions: set[int], ties: dict[str, str]) -> FlatState:
        """Return the tensors at those positions, with the ties to them."""
        keys = {self._items[i].key for i in positions}
        own = FlatState([], [], self._state.tree_spec)
        for item, (name, value) in zip(self._items, self._state, strict=True):
            if (ties.get(name, name), item.slice) in keys:
                own.names.append(name)
                is_untied = isinstance(value, Tie) and name not in ties
                own.values.append(value.value if is_untied else value)
        return own


def _item_of(name: str, value: Any) -> tuple[Item, Any]:
    """Describe a tensor or piece. A piece of an empty tensor is replaced by that whole tensor."""
    tied_to, piece = value if isinstance(value, Tie) else (None, value)
    if not isinstance(piece, Piece):
        return Item(name, None, tied_to), value
    size, dtype = describe(piece.array)
    box_of_piece(piece, size)  # raises if it does not fit
    if 0 in piece.shape:
        return Item(name, None, None), np.empty(piece.shape, dtype.numpy)
    slice = None if size == piece.shape else Slice(dtype.name, piece.shape, piece.start, size)
    return Item(name, slice, tied_to), value


def _copy_of(value: Any) -> Any:
    elements, dtype = to_elements(unwrap_array(value))
    if isinstance(elements, LazyTensor):
        elements.fill(0, flat := np.empty(elements.size, dtype.numpy))
        return rewrap_array(value, flat.reshape(elements.shape))
    return rewrap_array(value, copy_objects(np.array(elements)))
