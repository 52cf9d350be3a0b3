"""The plan stage: decides which rank writes which tensor or slice, so that each is written once.

Each rank lists what it holds in a local plan. After an all-gather of those, every rank computes
the same assignment.
"""

from collections import defaultdict
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tsckpt._core.collective import Collective
from tsckpt._core.errors import WHILE_SAVING, InvalidArgumentError, error_context, warn
from tsckpt._core.slices import Box, Shape, whole_box
from tsckpt._core.types import Array
from tsckpt._kernels.encoding import _crc32c
from tsckpt._save.flatten import FlatState
from tsckpt._values import tree_spec_json
from tsckpt._values.arrays import to_elements
from tsckpt._values.pieces import (
    Elements,
    LazyTensor,
    Piece,
    Tie,
    box_of_piece,
    rewrap_array,
    unwrap_array,
)
from tsckpt._values.tree_spec import Branch, merge_trees, tensors_in
from tsckpt._values.variant import copy_objects

_FULLY_COMPARED_BYTES = 1 << 20  # the ranks compare larger replicas only by samples
_SAMPLES, _SAMPLE_ELEMENTS = 4, 1024
_MAX_NAMED = 20

_Key: TypeAlias = tuple[str, Box]  # a tensor's name, and the box of it that one rank writes


class _LocalItem(NamedTuple):
    """A tensor or a slice that a rank holds."""

    name: str
    box: Box
    kind: tuple[str, Shape]  # the dtype and shape of the whole tensor
    nbytes: int
    digest: int
    tied_to: str | None


class _LocalPlan(NamedTuple):
    items: list[_LocalItem]
    tree_spec: bytes


def share_of(ranks: Collective, stage: str, prefix: str, state: FlatState) -> FlatState:
    """Return the tensors that this rank is to write. Only rank 0's share has the tree spec."""
    values: list[Any] = []

    def plan_locally() -> _LocalPlan:
        items = []
        for name, value in state:
            with error_context(prefix, name, WHILE_SAVING):
                # A generator may reuse its memory for the next value.
                values.append(value if state.is_in_memory else _copy_of(value))
                items.append(_local_item(name, values[-1]))
        if len(keys := [item[:2] for item in items if all(item.box)]) > len(set(keys)):
            name = next(key[0] for i, key in enumerate(keys) if key in keys[:i])
            reason = "that name is taken already"
            raise InvalidArgumentError(reason, path=prefix, tensor=name, wording=WHILE_SAVING)
        return _LocalPlan(items, tree_spec_json.encode(state.tree_spec or Branch()))

    local_plans = ranks.gather(stage, plan_locally)
    assignment = _Assignment(prefix, local_plans)
    if assignment.differing:
        warn(_warning(list(assignment.differing)))
    own = FlatState([], [], None if ranks.rank else assignment.tree_spec)
    for item, value in zip(local_plans[ranks.rank].items, values, strict=True):
        if assignment.writer_of(item) == ranks.rank:
            is_untied = isinstance(value, Tie) and item.name not in assignment.ties
            own.names.append(item.name)
            own.values.append(value.value if is_untied else value)
    return own


class _Assignment:
    """The writer of each tensor or slice. It is deterministic, so every rank gets the same."""

    def __init__(self, prefix: str, plans: list[_LocalPlan]) -> None:
        self._prefix = prefix
        self.differing: dict[str, None] = {}  # an ordered set of the names that ranks disagree on
        self.tree_spec = self._merge_tree_specs(plans)
        self.ties = _common_ties(plans)
        self._writers: dict[_Key, int] = {}
        self._balance(self._replicas(plans), len(plans))

    def writer_of(self, item: _LocalItem) -> int | None:
        return self._writers.get((self.ties.get(item.name, item.name), item.box))

    def _merge_tree_specs(self, plans: list[_LocalPlan]) -> Branch:
        names = {item.name for plan in plans for item in plan.items}
        distinct = dict.fromkeys(plan.tree_spec for plan in plans)
        root, *others = (tree_spec_json.decode(one, names) for one in distinct)
        for other in others:
            root = merge_trees(root, other, None, lambda path, *_: self.differing.setdefault(path))
        return root

    def _replicas(self, plans: list[_LocalPlan]) -> dict[_Key, tuple[int, list[int]]]:
        """Return each item's size, and the ranks that hold the same values as the lowest does."""
        names = set(tensors_in(self.tree_spec)) - self.ties.keys()
        first_of_name: dict[str, _LocalItem] = {}
        first_of_key: dict[_Key, _LocalItem] = {}
        ranks: dict[_Key, list[int]] = defaultdict(list)
        for rank, plan in enumerate(plans):
            for item in (one for one in plan.items if one.name in names):
                if (first := first_of_name.setdefault(item.name, item)).kind != item.kind:
                    self._require_small(first, item, rank)
                elif first_of_key.setdefault(key := item[:2], item).digest == item.digest:
                    ranks[key].append(rank)
                    continue
                self.differing[item.name] = None
        return {key: (first_of_key[key].nbytes, ranks[key]) for key in ranks}

    def _require_small(self, first: _LocalItem, other: _LocalItem, rank: int) -> None:
        """Raise if a tensor whose dtype or shape differs between ranks is large or sliced.

        It is then likely a shard that was not given as a `Piece`, and dropping it would lose data.
        """
        items = first, other
        if any(i.nbytes > _FULLY_COMPARED_BYTES or i.box != whole_box(i.kind[1]) for i in items):
            kinds = [f"{dtype} {shape}" for dtype, shape in (other.kind, first.kind)]
            raise InvalidArgumentError(
                f"it is {kinds[0]} on rank {rank}, but {kinds[1]} on a lower one; give each "
                "rank's share as a Piece, or under a name of its own",
                path=self._prefix,
                tensor=other.name,
                wording=WHILE_SAVING,
            )

    def _balance(self, replicas: dict[_Key, tuple[int, list[int]]], rank_count: int) -> None:
        """Give each item to the least loaded rank that has it, the rarest and largest first."""
        loads = [0] * rank_count
        for key in sorted(replicas, key=lambda key: (len(replicas[key][1]), -replicas[key][0])):
            size, ranks = replicas[key]
            rank = ranks[0] if key[0] in self.differing else min(ranks, key=loads.__getitem__)
            self._writers[key] = rank
            loads[rank] += size


def _common_ties(plans: list[_LocalPlan]) -> dict[str, str]:
    """Return the ties that hold on every rank that has any elements of either name."""
    by_rank = [{item.name: item.tied_to for item in plan.items if item.nbytes} for plan in plans]
    anywhere = {name: first for ties in by_rank for name, first in ties.items() if first}
    return {
        name: first
        for name, first in anywhere.items()
        if all(ties.get(name) == first for ties in by_rank if name in ties or first in ties)
    }


def _local_item(name: str, value: Any) -> _LocalItem:
    tied_to, value = value if isinstance(value, Tie) else (None, value)
    elements, dtype = to_elements(unwrap_array(value))
    shape, box = elements.shape, whole_box(elements.shape)
    if isinstance(value, Piece):
        shape, box = value.shape, box_of_piece(value, elements.shape)
    return _LocalItem(name, box, (dtype.name, shape), elements.nbytes, _digest(elements), tied_to)


def _digest(elements: Elements) -> int:
    """Return a CRC of the elements, or of a few samples if they are many."""
    if isinstance(elements, np.ndarray) and elements.dtype.hasobject:
        items = (one if isinstance(one, bytes) else one.to_bytes() for one in elements.flat)
        return _crc32c.crc32c(b"".join(len(item).to_bytes(8) + item for item in items))
    samples = [(0, elements.size)]
    if elements.nbytes > _FULLY_COMPARED_BYTES:
        starts = np.linspace(0, elements.size - _SAMPLE_ELEMENTS, _SAMPLES, dtype=np.int64)
        samples = [(start, _SAMPLE_ELEMENTS) for start in starts.tolist()]
    return _crc32c.crc32c(b"".join(_flat_range(elements, *one).tobytes() for one in samples))


def _flat_range(elements: Elements, start: int, count: int) -> Array:
    """Return `count` elements from `start` on, in C order."""
    if isinstance(elements, LazyTensor):
        elements.fill(start, out := np.empty(count, elements.dtype.numpy))
        return out
    return elements if count == elements.size else elements.flat[start : start + count]


def _copy_of(value: Any) -> Any:
    elements, _ = to_elements(unwrap_array(value))
    copy = np.array(_flat_range(elements, 0, elements.size)).reshape(elements.shape)
    return rewrap_array(value, copy_objects(copy))


def _warning(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else ""
    return (
        f"the ranks hold different values for {', '.join(map(repr, names[:_MAX_NAMED]))}{more}; "
        "only rank 0's are saved, or those of the lowest rank that has them. To keep every "
        "rank's, put its number in the key"
    )
