"""The tensors of a new checkpoint, each made from those of one name in some old ones."""

import functools
import itertools
import math
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tsckpt._api.checkpoint import Checkpoint, reader_of
from tsckpt._core.dtypes import NUMBERS, STRING, DType
from tsckpt._core.slices import Shape
from tsckpt._core.types import Array
from tsckpt._formats.row_blocks import RowBlocks, row_block_bytes
from tsckpt._transfer.workers import Scratch
from tsckpt._values.pieces import LazyTensor, Tie
from tsckpt.tools._common.reading import Runs, as_bytes, batches

_BLOCK_BYTES = 1 << 20  # of each source, that a recipe is given at a time


@dataclass(frozen=True, eq=False)
class Recipe:
    """How to compute tensors from sources of one dtype.

    `make(runs, out, scratch)` fills a flat array from the same elements of each source.
    """

    dtype: DType
    make: Callable[[Iterator[Array], Array, Scratch], None]


class _Scratches(threading.local):
    """A scratch for each thread. Bands are made one at a time, so all share the one for those."""

    def __init__(self, for_row_blocks: Scratch) -> None:
        self.mine, self.for_row_blocks = Scratch(), for_row_blocks


class Rewrite:
    """A tensor is copied from the last source, unless there is a recipe for its name.

    Making one reads no tensor, but raises for any that the indexes show to be unreadable.
    """

    def __init__(
        self, sources: list[Checkpoint], new_names: dict[str, str], recipes: Mapping[str, Recipe]
    ) -> None:
        self.foreign_labels: dict[str, Any] = {}  # by new name, of those that go as mere bytes
        self.new_names = dict(new_names)  # by old name
        self.added: dict[str, Array] = {}  # by new name, tensors that no source lists
        self.source, self._recipes = sources[-1], recipes
        self._runs = [Runs(source) for source in sources]
        self._entries = self._runs[-1].reader.entries
        self._scratches, self._row_blocks = _Scratches(Scratch()), RowBlocks()
        self._small = self._runs[-1].reader.small_among(new_names)
        for _, problem in self._runs[-1].reader.plan_checks(self._small)[1]:
            raise problem
        self.others: dict[str, Any] = {  # by old name; a tool may put bytes in a value's place
            name: self._unread(name) for name in new_names if name not in self._small
        }

    def drop(self, name: str) -> None:
        del self.new_names[name], self.others[name]

    def outline(self) -> Iterator[tuple[str, Any]]:
        """What `tensors` gives, with stand-ins for those that it would have to read."""
        entries = list(map(self._entries.__getitem__, self._small))
        codes, shapes = (map(operator.attrgetter(field), entries) for field in ("dtype", "shape"))
        recipes = map(self._recipes.get, self._small)
        return self._with_small(map(functools.cache(_stand_in), recipes, codes, shapes))

    def tensors(self) -> Iterator[tuple[str, Any]]:
        made = (self._made(names) for names, _ in batches(self._small))
        pairs = self._with_small(itertools.chain.from_iterable(made))
        if not (ties := self.ties()):
            return pairs
        return ((name, Tie(ties[name], value) if name in ties else value) for name, value in pairs)

    def ties(self) -> dict[str, str]:
        """By their new names, the tensors that are tied to an earlier one in every source."""
        first, *others = (runs.reader.ties() for runs in self._runs)
        shared = {n: to for n, to in first.items() if all(one.get(n) == to for one in others)}
        ties: dict[str, str] = {}
        first_kept: dict[tuple[str, Recipe | None], str] = {}
        for old, new in self.new_names.items() if shared else ():
            alike = shared.get(old, old), self._recipes.get(old)
            if (earlier := first_kept.setdefault(alike, new)) != new:
                ties[new] = earlier
        return ties

    def _with_small(self, small: Iterator[Array]) -> Iterator[tuple[str, Any]]:
        others = self.others
        values = (others[old] if old in others else next(small) for old in self.new_names)
        return itertools.chain(
            zip(self.new_names.values(), values, strict=True), self.added.items()
        )

    @property
    def nbytes(self) -> int:
        """With strings at their size on disk."""
        others = [*self.others.values(), *self.added.values()]
        return self._small_bytes + sum(len(v) if type(v) is bytes else v.nbytes for v in others)

    @property
    def array_bytes(self) -> int:
        """The progress that writing them makes."""
        return (
            self._small_bytes
            + sum(
                value.nbytes
                if isinstance(value, LazyTensor)
                else STRING.itemsize * getattr(value, "size", 1)
                for value in self.others.values()
            )
            + sum(array.nbytes for array in self.added.values())
        )

    @functools.cached_property
    def _small_bytes(self) -> int:
        recipes, entries = self._recipes, self._entries
        return sum(
            math.prod(entries[name].shape) * recipes[name].dtype.itemsize
            if name in recipes
            else size
            for name, size in self._small.items()
        )

    def _unread(self, name: str) -> Any:
        if foreign := self._runs[-1].reader.foreign(name):
            self.foreign_labels[self.new_names[name]] = foreign.label
            return as_bytes(foreign)
        dtype = self._runs[-1].reader.dtype(name)
        if dtype.kind == "O":
            return self.source[name]
        if (recipe := self._recipes.get(name)) is None:
            return self._runs[-1].lazy(name)
        # Only the result is kept in bands, so that memory does not grow with the sources.
        tensors, counts = zip(*(runs.with_columns(name) for runs in self._runs), strict=True)
        columns = max(counts)
        make = functools.partial(_make, recipe, tensors, row_block_bytes(columns), self._scratches)
        return self._row_blocks.of(LazyTensor(tensors[0].shape, recipe.dtype, make), columns)

    def _made(self, names: list[str]) -> Iterable[Array]:
        """A batch of small tensors. All with one recipe go through it as one run."""
        if not self._recipes:
            return self._runs[-1].read(names)
        recipes = list(map(self._recipes.get, names))
        made = {}
        for recipe in set(recipes):
            alike = [name for name, own in zip(names, recipes, strict=True) if own is recipe]
            made[recipe] = iter(
                self._made_by(recipe, alike) if recipe else self._runs[-1].read(alike)
            )
        return map(next, map(made.__getitem__, recipes))

    def _made_by(self, recipe: Recipe, names: list[str]) -> list[Array]:
        shapes = [self._entries[name].shape for name in names]
        ends = [0, *itertools.accumulate(map(math.prod, shapes))]
        out = np.empty(ends[-1], recipe.dtype.numpy)
        recipe.make((runs.read_as_one(names) for runs in self._runs), out, self._scratches.mine)
        return [out[ends[i] : ends[i + 1]].reshape(shape) for i, shape in enumerate(shapes)]


def recipes_by_name(
    source: Checkpoint, names: Iterable[str], by_dtype: Mapping[int, Recipe]
) -> dict[str, Recipe]:
    """Return the recipe for each of those tensors whose dtype has one."""
    entries = reader_of(source).entries
    return {name: by_dtype[code] for name in names if (code := entries[name].dtype) in by_dtype}


def _stand_in(recipe: Recipe | None, code: int, shape: Shape) -> Array:
    return np.broadcast_to(np.zeros((), (recipe.dtype if recipe else NUMBERS[code]).numpy), shape)


def _make(
    recipe: Recipe,
    tensors: Sequence[LazyTensor],
    row_block_size: int,
    scratches: _Scratches,
    start: int,
    out: Array,
) -> None:
    scratch = scratches.for_row_blocks if row_block_size else scratches.mine
    dtype = tensors[0].dtype

    def runs(start: int, count: int) -> Iterator[Array]:
        for tensor in tensors:
            tensor.fill(start, run := scratch.array(count, dtype.numpy))
            yield run

    step = (row_block_size or _BLOCK_BYTES) // max(dtype.itemsize, 4)
    for done in range(0, len(out), step):
        block = out[done : done + step]
        recipe.make(runs(start + done, len(block)), block, scratch.second)
