"""The plan stage of a group's save: decides which rank writes which tensor or slice.

Replicas that are equal are written once, and the ranks share that work. Where they differ, each
distinct version is written once.

Rank 0 makes the plan from every rank's layout and digests. While the layouts stay the same, the
plan is reused, and a rank sends only enough to show that its replicas are still equal:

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
from tsckpt._save import optimizers
from tsckpt._save.assignment import Assignment, Item, Layout, RankPlan, Slice, Summary, Versions
from tsckpt._save.digests import combined, digests_of
from tsckpt._save.flatten import FlatState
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
        self._layout: tuple[list[Item], dict[str, optimizers.Stage]] | None = None
        self._numbering: dict[str, optimizers.Numbering] = {}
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
        if self._plan is None or local.layout != self._layout:
            return None
        local.renumber(self._numbering)
        replicas = [combined(local.digests(some)) for some in self._plan.replicas]
        return Summary(self._plan.id, replicas, local.digests(self._plan.volatile))

    def _reuse(self, summaries: list[Summary | None]) -> list[Any]:
        """Return the volatile items that each rank is to write, or None for all if no plan fits."""
        found = [one for one in summaries if one]
        if (
            self._assignment
            and len(found) == len(summaries)
            and self._assignment.still_holds(found)
        ):
            return self._assignment.assign_volatile([one.volatile for one in found])
        return [None] * len(summaries)

    def _plan_anew(self, ranks: Collective, local: "_LocalState") -> list[int]:
        self._plan, self._layout = None, local.layout
        self._numbering = ranks.scatter(
            "save: number parameters", lambda: local.layout[1], optimizers.number_parameters
        )

        def describe_all() -> Layout:
            local.renumber(self._numbering)
            digests = local.digests(range(len(local.items)))
            return list(zip(local.items, local.sizes(), digests, strict=True))

        def plan(layouts: list[Layout]) -> list[Any]:
            was_volatile = self._assignment.volatile if self._assignment else ()
            self._assignment = job = Assignment(local.path, layouts, was_volatile)
            pairs = zip(layouts, job.plans, strict=True)
            digests = [[layout[i][2] for i in own.volatile] for layout, own in pairs]
            return list(zip(job.plans, job.assign_volatile(digests), strict=True))

        self._plan, volatile_writes = ranks.scatter("save: plan", describe_all, plan)
        return list(volatile_writes)


class _LocalState:
    """One rank's tensors in one save."""

    def __init__(self, destination: Destination, state: FlatState) -> None:
        self.path, self._options, self._given = destination.prefix, destination.options, state
        self._state = self._original = FlatState([], [])
        self.items: list[Item] = []
        self.layout: tuple[list[Item], dict[str, optimizers.Stage]] = [], {}

    def collect(self) -> None:
        """Take all tensors from the state, and list them."""
        items: dict[tuple[str, Slice | None], tuple[Item, Any]] = {}
        for name, value in self._given:
            with error_context(self.path, name, WHILE_SAVING):
                # A generator may reuse its memory for the next value.
                item, value = _item_of(name, value if self._given.is_in_memory else _copy_of(value))
                if item[:2] in items and 0 not in describe(unwrap_array(value))[0]:
                    raise name_is_taken()
                items[item[:2]] = item, value
        self.items = [item for item, _ in items.values()]
        names, values = [item.name for item in self.items], [value for _, value in items.values()]
        self._state = self._original = FlatState(names, values, self._given.tree_spec)
        self.layout = self.items, optimizers.stages_in(self._state, self._options.object_graph)

    def renumber(self, numbering: dict[str, optimizers.Numbering]) -> None:
        """Give the optimizers' parameters the numbers that they have in the whole job."""
        if numbering or self._state is not self._original:
            self._state = optimizers.renumbered(
                self._original, numbering, self._options.object_graph
            )
            self.items = [
                Item(name, item.slice, value.first if isinstance(value, Tie) else None)
                for item, (name, value) in zip(self.items, self._state, strict=True)
            ]

    def digests(self, positions: Iterable[int]) -> list[bytes]:
        tensors = ((self._state.names[i], self._state.values[i]) for i in positions)
        return digests_of(tensors, self.path, self._options.threads)

    def sizes(self) -> list[int]:
        """Return the bytes of each item. Python's own values count as none."""
        return [getattr(unwrap_array(value), "nbytes", 0) for value in self._state.values]

    def select(self, positions: set[int], ties: dict[str, str]) -> FlatState:
        """Return the tensors at those positions, with the ties to them."""
        keys = {self.items[i][:2] for i in positions}
        own = FlatState([], [], self._state.tree_spec)
        for (name, slice, _), value in zip(self.items, self._state.values, strict=True):
            if (ties.get(name, name), slice) in keys:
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
