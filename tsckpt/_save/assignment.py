"""Rank 0's side of the plan stage: chooses a writer for each version of each tensor or slice."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from tsckpt._core import dtypes
from tsckpt._core.errors import WHILE_SAVING, InvalidArgumentError
from tsckpt._core.names import encode_name
from tsckpt._core.slices import Box, Shape
from tsckpt._core.types import Ranks
from tsckpt._formats.writer import Validator

# The versions of tensors that differ from the lowest rank's: by writer and name, who holds each.
Versions: TypeAlias = dict[tuple[int, str], Ranks]


class Slice(NamedTuple):
    dtype: str
    shape: Shape  # of the whole tensor
    start: Shape
    size: Shape

    @property
    def box(self) -> Box:
        return tuple(range(at, at + n) for at, n in zip(self.start, self.size, strict=True))


Key: TypeAlias = tuple[str, Slice | None]  # which is equal for replicas


class Item(NamedTuple):
    """A tensor or a slice that a rank holds.

    A whole tensor's shape is left to its digest, so a list that grows does not change the layout.
    """

    name: str
    slice: Slice | None
    tied_to: str | None

    @property
    def key(self) -> Key:
        return self.name, self.slice


class LocalPlan(NamedTuple):
    """What a rank sends to have a new plan made."""

    layout: list[Item]
    sizes: list[int]  # of each item, in bytes
    digests: list[bytes]


class RankPlan(NamedTuple):
    """One rank's part of a plan. The numbers are positions in its layout."""

    id: bytes
    writes: list[int]  # apart from volatile tensors
    replicas: list[list[int]]  # those that it shares with each set of ranks
    volatile: list[int]
    ties: dict[str, str]  # those that hold on every rank, and are written with their first names


class Summary(NamedTuple):
    """What a rank sends to have a plan reused. The digests are in the order of its `RankPlan`."""

    id: bytes
    replicas: list[bytes]
    volatile: list[bytes]


class _Holder(NamedTuple):
    """A rank's replica of an item."""

    rank: int
    position: int  # in the rank's layout
    size: int
    digest: bytes


_Holders: TypeAlias = dict[Slice | None, list[_Holder]]  # of one tensor, by slice, in rank order


class Assignment:
    """The plan of all ranks, which only rank 0 has."""

    def __init__(self, path: str, local: list[LocalPlan], was_volatile: Iterable[str]) -> None:
        self._path, self._id = path, os.urandom(8)
        self._ties = _common_ties([plan.layout for plan in local])
        tensors: dict[str, _Holders] = defaultdict(lambda: defaultdict(list))
        for rank, plan in enumerate(local):
            for position, (item, size, digest) in enumerate(zip(*plan, strict=True)):
                tensors[item.name][item.slice].append(_Holder(rank, position, size, digest))
        self._require_whole(tensors)
        self.names = list(tensors)
        self._aliases: dict[str, list[str]] = defaultdict(list)
        for name, first in self._ties.items():
            self._aliases[first].append(name)
            del tensors[name]

        differing = {name for name, holders in tensors.items() if not _are_equal(holders)}
        names = differing.union(was_volatile)
        self.volatile = {name: tensors.pop(name) for name in list(tensors) if name in names}
        self.versions: Versions = {}
        self.plans = [RankPlan(self._id, [], [], [], self._ties) for _ in local]
        self._loads = [0] * len(local)  # the bytes that each rank writes, without volatile ones
        self._replica_sets: list[list[int]] = [[] for _ in local]  # a number for each `replicas`
        self._assign([some for holders in tensors.values() for some in holders.values()])
        for holders in self.volatile.values():
            for holder in (one for some in holders.values() for one in some):
                self.plans[holder.rank].volatile.append(holder.position)

    def still_holds(self, summaries: list[Summary]) -> bool:
        """Return whether all ranks have this plan, and the replicas that were equal still are."""
        first: dict[int, bytes] = {}
        return all(summary.id == self._id for summary in summaries) and all(
            first.setdefault(number, digest) == digest
            for numbers, summary in zip(self._replica_sets, summaries, strict=True)
            for number, digest in zip(numbers, summary.replicas, strict=True)
        )

    def assign_volatile(self, digests: list[list[bytes]]) -> list[list[int]]:
        """Return the volatile items that each rank is to write, and set `versions`."""
        writes: list[list[int]] = [[] for _ in digests]
        loads, by_rank = list(self._loads), list(map(iter, digests))
        versions: Versions = {}  # a new dict, as a background save may be using the last
        for name, planned in self.volatile.items():
            holders = {
                slice: [_Holder(rank, at, size, next(by_rank[rank])) for rank, at, size, _ in some]
                for slice, some in planned.items()
            }
            for ranks, items, is_default in self._versions_of(name, holders):
                writer = min(ranks, key=loads.__getitem__)
                writes[writer] += (holder.position for holder in items[writer])
                loads[writer] += sum(holder.size for holder in items[writer])
                if not is_default:
                    versions |= {(writer, one): ranks for one in (name, *self._aliases[name])}
        self.versions = versions
        return writes

    def _assign(self, replicas: list[list[_Holder]]) -> None:
        """Give each item to the least loaded rank that has it, the rarest and largest first."""
        by_ranks: dict[Ranks, list[list[_Holder]]] = defaultdict(list)
        for holders in sorted(replicas, key=lambda holders: (len(holders), -holders[0].size)):
            writer = holders[0]
            if len(holders) > 1:
                writer = min(holders, key=lambda holder: self._loads[holder.rank])
                by_ranks[tuple(holder.rank for holder in holders)].append(holders)
            self.plans[writer.rank].writes.append(writer.position)
            self._loads[writer.rank] += writer.size
        for number, shared in enumerate(by_ranks.values()):
            for own in zip(*shared, strict=True):
                self.plans[own[0].rank].replicas.append([holder.position for holder in own])
                self._replica_sets[own[0].rank].append(number)

    def _versions_of(
        self, name: str, holders: _Holders
    ) -> Iterator[tuple[Ranks, dict[int, list[_Holder]], bool]]:
        """Yield the ranks of each version of a tensor, their items, and whether it is the default.

        The default versions hold each slice once, as the lowest rank has it.
        """
        if _are_equal(holders):
            for some in holders.values():
                yield tuple(one.rank for one in some), {one.rank: [one] for one in some}, True
            return
        items: dict[int, list[_Holder]] = defaultdict(list)
        contents: dict[int, list[tuple[Slice | None, bytes]]] = defaultdict(list)
        for slice, some in holders.items():
            for holder in some:
                items[holder.rank].append(holder)
                contents[holder.rank].append((slice, holder.digest))
        by_content: dict[Any, list[int]] = defaultdict(list)
        for rank in sorted(contents):
            by_content[tuple(contents[rank])].append(rank)
        uncovered = set(holders)
        for content, ranks in by_content.items():
            slices = {slice for slice, _ in content if slice is None or all(slice.size)}
            if is_default := slices <= uncovered:
                uncovered -= slices
            yield tuple(ranks), items, is_default
        if any(slice and all(slice.size) for slice in uncovered):
            raise self._error(
                name,
                "ranks hold different values for one of its pieces, but do not all hold the same "
                "other pieces; make the replicas equal, or give each rank's its own name",
            )

    def _require_whole(self, tensors: dict[str, _Holders]) -> None:
        """Raise unless the slices of each tensor agree on its shape, and tile it."""
        validator, checked = Validator(), set()
        for name, holders in tensors.items():
            if (slices := tuple(holders)) in checked or slices == (None,):
                continue
            checked.add(slices)
            if None in holders:  # as when a tensor has one row, and so all of it is on one rank
                slices = tuple(one for one in slices if one is None or all(one.size))
            examples = {one and (one.dtype, one.shape): one for one in reversed(slices)}
            kinds = {_kind_of(one): holders[one][0].rank for one in examples.values()}
            if len(kinds) > 1:
                first, second, *_ = (
                    f"{k} on rank {kinds[k]}" for k in sorted(kinds, key=kinds.__getitem__)
                )
                raise self._error(name, f"it is {first}, but {second}; give each its own name")
            for one in filter(None, slices):
                code = dtypes.BY_NAME[one.dtype].code
                validator.add_slice(encode_name(name), code, one.shape, one.box)
        validator.check_coverage(self._path, allow_gaps=False)

    def _error(self, name: str, reason: str) -> InvalidArgumentError:
        return InvalidArgumentError(reason, path=self._path, tensor=name, wording=WHILE_SAVING)


def _kind_of(slice: Slice | None) -> str:
    return "whole" if slice is None else f"a piece of {slice.dtype} {slice.shape}"


def _are_equal(holders: _Holders) -> bool:
    return all(len({one.digest for one in some}) == 1 for some in holders.values() if len(some) > 1)


def _common_ties(layouts: list[list[Item]]) -> dict[str, str]:
    """Return the ties that hold on every rank that has any elements of either name."""
    anywhere = {item.name: item.tied_to for items in layouts for item in items if item.tied_to}
    if not anywhere:
        return {}
    by_rank = [
        {item.name: item.tied_to for item in items if item.slice is None or all(item.slice.size)}
        for items in layouts
    ]
    return {
        name: first
        for name, first in anywhere.items()
        if all(ties.get(name) == first for ties in by_rank if name in ties or first in ties)
    }
