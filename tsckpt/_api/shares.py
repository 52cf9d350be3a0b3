"""Divides a state among the ranks that hold it, so that each tensor or slice is written once."""

from collections import defaultdict
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tsckpt._core.collective import Collective
from tsckpt._core.errors import WHILE_SAVING, InvalidArgumentError, about, warn
from tsckpt._core.slices import Box, Shape, whole_box
from tsckpt._core.types import Array
from tsckpt._kernels.encoding import _crc32c
from tsckpt._save.flatten import HeldTensors, Tensors
from tsckpt._values import tree_spec_json
from tsckpt._values.arrays import to_elements
from tsckpt._values.pieces import (
    Elements,
    LazyTensor,
    Piece,
    Tie,
    array_in,
    box_of_piece,
    with_array,
)
from tsckpt._values.tree_spec import Branch, merged, tensors_in
from tsckpt._values.variant import unshare

SMALL_BYTES = 1 << 20  # up to which the ranks compare all of a value
_SAMPLES, _SAMPLE_ELEMENTS = 4, 1024  # of a larger one
_MAX_NAMED = 20

_Slot: TypeAlias = tuple[str, Box]  # what one rank writes


class _Offer(NamedTuple):
    """A tensor or a slice that a rank holds."""

    name: str
    box: Box
    kind: tuple[str, Shape]  # of the whole tensor
    nbytes: int
    digest: int
    tied_to: str | None


def share_of(ranks: Collective, stage: str, prefix: str, tensors: Tensors) -> HeldTensors:
    """What this rank is to write. Only rank 0's has the structure."""
    pairs: list[tuple[str, Any]] = []

    def offer() -> tuple[list[_Offer], bytes]:
        is_held, offers = tensors.in_memory is not None, []
        for name, value in tensors:
            with about(prefix, name, WHILE_SAVING):
                value = value if is_held else _copy_of(value)  # a generator may reuse its memory
                offers.append(_offer(name, value))
            pairs.append((name, value))
        if len(slots := [one[:2] for one in offers if all(one.box)]) > len(set(slots)):
            name = next(slot[0] for i, slot in enumerate(slots) if slot in slots[:i])
            reason = "that name is taken already"
            raise InvalidArgumentError(reason, path=prefix, tensor=name, wording=WHILE_SAVING)
        return offers, tree_spec_json.encode(tensors.tree_spec)

    gathered = ranks.gather(stage, offer)
    division = _Division(prefix, *map(list, zip(*gathered, strict=True)))
    if division.differing:
        warn(_warning(list(division.differing)))
    own = [
        (name, value.value if isinstance(value, Tie) and name not in division.ties else value)
        for (name, value), one in zip(pairs, gathered[ranks.rank][0], strict=True)
        if division.writer_of(one) == ranks.rank
    ]
    return HeldTensors(own, Branch() if ranks.rank else division.tree_spec)


class _Division:
    """Every rank works out the same one, from the offers of all."""

    def __init__(self, prefix: str, offers: list[list[_Offer]], tree_specs: list[bytes]) -> None:
        self._prefix = prefix
        self.differing: dict[str, None] = {}  # an ordered set
        self.tree_spec = self._merge(tree_specs, {one.name for own in offers for one in own})
        self.ties = _ties_of_all(offers)
        self._writers: dict[_Slot, int] = {}
        self._assign(self._holders(offers), len(offers))

    def writer_of(self, offer: _Offer) -> int | None:
        return self._writers.get((self.ties.get(offer.name, offer.name), offer.box))

    def _merge(self, tree_specs: list[bytes], names: set[str]) -> Branch:
        root, *others = (tree_spec_json.decode(one, names) for one in dict.fromkeys(tree_specs))
        for other in others:
            root = merged(root, other, None, lambda path, *_: self.differing.setdefault(path))
        return root

    def _holders(self, offers: list[list[_Offer]]) -> dict[_Slot, tuple[int, list[int]]]:
        """The size of each, and the ranks that hold the same values for it as the first does."""
        names = set(tensors_in(self.tree_spec)) - self.ties.keys()
        first_of_name: dict[str, _Offer] = {}
        first_of_slot: dict[_Slot, _Offer] = {}
        holders: dict[_Slot, list[int]] = defaultdict(list)
        for rank, own in enumerate(offers):
            for offer in (one for one in own if one.name in names):
                if (first := first_of_name.setdefault(offer.name, offer)).kind != offer.kind:
                    self._require_small(first, offer, rank)
                elif first_of_slot.setdefault(slot := offer[:2], offer).digest == offer.digest:
                    holders[slot].append(rank)
                    continue
                self.differing[offer.name] = None
        return {slot: (first_of_slot[slot].nbytes, holders[slot]) for slot in holders}

    def _require_small(self, first: _Offer, other: _Offer, rank: int) -> None:
        if any(o.nbytes > SMALL_BYTES or o.box != whole_box(o.kind[1]) for o in (first, other)):
            kinds = [f"{dtype} {shape}" for dtype, shape in (other.kind, first.kind)]
            raise InvalidArgumentError(
                f"it is {kinds[0]} on rank {rank}, but {kinds[1]} on a lower one; give each "
                "rank's share as a Piece, or under a name of its own",
                path=self._prefix,
                tensor=other.name,
                wording=WHILE_SAVING,
            )

    def _assign(self, sizes: dict[_Slot, tuple[int, list[int]]], count: int) -> None:
        """First what only few can write, and then the largest, each to the least busy rank."""
        loads = [0] * count
        for slot in sorted(sizes, key=lambda slot: (len(sizes[slot][1]), -sizes[slot][0])):
            size, holders = sizes[slot]
            is_doubtful = slot[0] in self.differing
            self._writers[slot] = rank = (
                holders[0] if is_doubtful else min(holders, key=loads.__getitem__)
            )
            loads[rank] += size


def _ties_of_all(offers: list[list[_Offer]]) -> dict[str, str]:
    """Those that hold on every rank that has any elements of either name."""
    by_rank = [{one.name: one.tied_to for one in own if one.nbytes} for own in offers]
    claimed = {name: first for ties in by_rank for name, first in ties.items() if first}
    return {
        name: first
        for name, first in claimed.items()
        if all(ties.get(name) == first for ties in by_rank if name in ties or first in ties)
    }


def _offer(name: str, value: Any) -> _Offer:
    tied_to, value = value if isinstance(value, Tie) else (None, value)
    elements, dtype = to_elements(array_in(value))
    shape, box = elements.shape, whole_box(elements.shape)
    if isinstance(value, Piece):
        shape, box = value.shape, box_of_piece(value, elements.shape)
    return _Offer(name, box, (dtype.name, shape), elements.nbytes, _digest(elements), tied_to)


def _digest(elements: Elements) -> int:
    if isinstance(elements, np.ndarray) and elements.dtype.hasobject:
        items = (one if isinstance(one, bytes) else one.to_bytes() for one in elements.flat)
        return _crc32c.crc32c(b"".join(len(item).to_bytes(8) + item for item in items))
    runs = [(0, elements.size)]
    if elements.nbytes > SMALL_BYTES:
        starts = np.linspace(0, elements.size - _SAMPLE_ELEMENTS, _SAMPLES, dtype=np.int64)
        runs = [(start, _SAMPLE_ELEMENTS) for start in starts.tolist()]
    return _crc32c.crc32c(b"".join(_run_of(elements, *run).tobytes() for run in runs))


def _run_of(elements: Elements, start: int, count: int) -> Array:
    if isinstance(elements, LazyTensor):
        elements.fill(start, run := np.empty(count, elements.dtype.numpy))
        return run
    return elements if count == elements.size else elements.flat[start : start + count]


def _copy_of(value: Any) -> Any:
    elements, _ = to_elements(array_in(value))
    copy = np.array(_run_of(elements, 0, elements.size)).reshape(elements.shape)
    return with_array(value, unshare(copy))


def _warning(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else ""
    return (
        f"the ranks hold different values for {', '.join(map(repr, names[:_MAX_NAMED]))}{more}; "
        "only rank 0's are saved, or those of the lowest rank that has them. To keep every "
        "rank's, put its number in the key"
    )
