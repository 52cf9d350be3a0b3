"""Works out where each weight of a ZeRO checkpoint lies in the ranks' files.

Each rank's `*_optim_states.pt` has its partition of the float32 master weights, as one flat tensor
for each group of parameters. `*_model_states.pt` has their names and shapes, and the other weights.

stages 1 and 2    The parameters of a group are concatenated, and the result is cut into partitions.
stage 3           Each parameter is padded and cut into equal parts. A rank concatenates its own.
"""

import bisect
import contextlib
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from tsckpt._core import dtypes
from tsckpt._core.dtypes import DType
from tsckpt._core.errors import DataLossError, MissingFileError, UnimplementedError
from tsckpt._core.slices import Shape
from tsckpt._formats.archive import MemberCache, wrap_missing_fields, wrap_parse_errors
from tsckpt._formats.pytorch.files import FILE, SavedFile
from tsckpt._formats.pytorch.payload import read_view
from tsckpt._formats.pytorch.published import read_file
from tsckpt._formats.pytorch.tensors import TensorView, as_tensor, parse_numbers, parse_shape
from tsckpt._formats.pytorch.unpickling import (
    VALUE_COST,
    Budget,
    Inert,
    pickled_pairs,
    wrap_pickle_errors,
)
from tsckpt._storage.paths import folder_of, join, name_of
from tsckpt._storage.source import SourceFile

_OPTIMIZER_NAME = re.compile(r"(\w*?)zero_pp_rank_[0-9]+_mp_rank_00_optim_states\.pt")
_REFUSED_NAMES = {
    r"expert_|expp_rank": "expert parallelism",
    r"^layer_": "pipeline parallelism",
    r"mp_rank_(?!00_)": "tensor parallelism",
}
_FLOAT32 = dtypes.BY_NAME["float32"]


class Part(NamedTuple):
    """A tensor in one of the files."""

    saved: SavedFile
    view: TensorView


class Concatenation:
    """Flat tensors, one after another."""

    def __init__(self, parts: list[Part]) -> None:
        self._parts = parts
        self._starts = [0, *itertools.accumulate(part.view.shape[0] for part in parts)]
        self.size = self._starts[-1]

    def between(self, start: int, stop: int) -> Iterator[Part]:
        """Yield the parts that make up the elements `start:stop`."""
        while start < stop:
            number = bisect.bisect_right(self._starts, start) - 1
            (saved, view), count = self._parts[number], min(stop, self._starts[number + 1]) - start
            offset = view.offset + start - self._starts[number]
            yield Part(saved, view._replace(offset=offset, shape=(count,)))
            start += count


class Partitioned(NamedTuple):
    """A weight that is the elements `start:start + size` of each source in turn, then padding."""

    dtype: DType
    shape: Shape
    sources: tuple[Concatenation, ...]
    start: int
    size: int

    def between(self, start: int, stop: int) -> Iterator[Part]:
        """Yield the parts that make up the weight's elements `start:stop`, in C order."""
        while start < stop:
            number, first = divmod(start, self.size)
            count = min(stop - start, self.size - first)
            first += self.start
            yield from self.sources[number].between(first, first + count)
            start += count


class Whole(NamedTuple):
    """A weight that one file holds whole, perhaps in another dtype."""

    dtype: DType
    shape: Shape
    part: Part


class Partitions:
    """Parses the files of a step, and raises unless they are all there and of one save."""

    def __init__(self, sources: list[SourceFile], cache: MemberCache) -> None:
        self.weights: dict[str, Partitioned | Whole] = {}  # tied ones are the same object
        self.files: list[SavedFile] = []
        self.notes: list[str] = []
        self._cache, self._budget = cache, Budget(0)
        self._unread = {name_of(source.path): source for source in sources}
        self._folder = folder_of(sources[0].path)
        for pattern, feature in _REFUSED_NAMES.items():
            if any(re.search(pattern, name) for name in self._unread):
                raise self._refusal(feature)

        masters, paddings, is_stage_3 = self._read_optimizers()
        with self._open(_model_name(0, is_stage_3)) as (saved, model):
            self._require_data_parallel(model)
            groups = [self._shapes(group) for group in model["param_shapes"]]
            frozen = self._shapes(model.get("frozen_param_shapes"))
            if is_stage_3:
                self._add_stage_3(groups, masters)
                self._add_frozen(frozen, self._read_fragments(saved, model, frozen, len(masters)))
            else:
                self._add_stage_2(groups, masters, paddings)
                fragments = self._dict(model.get("frozen_param_fragments"))
                self.weights |= {name: _whole(saved, fragments[name]) for name in frozen}
            self._add_module(saved, model, is_stage_3)
        for source in self._unread.values():
            reason = f"it is left from another save, since this one had {len(masters)} ranks"
            raise DataLossError(reason, path=source.path)

    @contextlib.contextmanager
    def _open(self, name: str) -> Iterator[tuple[SavedFile, dict[str, Any]]]:
        """Parse a file and yield its top-level dict. An error in the block is that file's fault."""
        if name not in self._unread:
            reason = "this file is missing, and the weights cannot be joined without it"
            raise MissingFileError(reason, path=join(self._folder, name))
        saved = read_file(self._unread.pop(name), self._cache)
        root, saved = saved.root, saved._replace(root=None)
        self.files.append(saved)
        self._budget.add(saved.pickle_bytes)
        fault = "is not as DeepSpeed saves it"
        with (
            wrap_pickle_errors(saved.path),
            wrap_parse_errors(saved.path, fault, FILE),
            wrap_missing_fields(),
        ):
            yield saved, self._dict(root)

    def _read_optimizers(self) -> tuple[list[list[Part]], Any, bool]:
        """Return each rank's flat master weights, their paddings, and whether it is stage 3."""
        matches = filter(None, map(_OPTIMIZER_NAME.fullmatch, self._unread))
        start, *others = {match[1] for match in matches} or {""}  # "bf16_", or nothing
        if others:
            reason = "it has the optimizer's files from two saves, of which one was in bfloat16"
            raise DataLossError(reason, path=self._folder or ".")
        masters, steps, count = list[list[Part]](), list[Any](), 1
        while (rank := len(masters)) < count:
            name = f"{start}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
            with self._open(name) as (saved, root):
                state = self._dict(root["optimizer_state_dict"])
                counts = state["partition_count"]
                counts = set(parse_numbers([counts] if type(counts) is int else counts[:254]))
                if len(counts) > 1 or state.get("ds_zero_partition_groups"):
                    raise self._refusal("expert parallelism")
                is_stage_3 = "fp32_flat_groups" in state
                key = "fp32_flat_groups" if is_stage_3 else "single_partition_of_fp32_groups"
                if key not in state:
                    raise self._refusal("an optimizer that keeps no float32 partitions")
                self._budget.spend(VALUE_COST * len(state[key]))
                masters.append([_flat(saved, record) for record in state[key]])
                steps.append((counts, is_stage_3, len(masters[-1]), self._step_of(saved, state)))
                if steps[-1] != steps[0]:
                    raise _other_save_error(saved, self.files[0])
                if not rank:
                    count, paddings = max(counts), state.get("param_alignment_paddings")
        return masters, paddings, is_stage_3

    def _step_of(self, saved: SavedFile, state: dict[str, Any]) -> Any:
        """Return the step count of the optimizer that ZeRO wraps, or None if it keeps none."""
        inner = self._dict(state.get("base_optimizer_state", state.get("optimizer_state_dict")))
        for _, first in pickled_pairs(inner.get("state"))[:1]:
            step = self._dict(first).get("step")
            view = as_tensor(step) if isinstance(step, Inert) else None
            if isinstance(view, TensorView) and not view.shape:
                return read_view(view, saved, FILE).tobytes()
            return step if type(step) is int else None
        return None

    def _require_data_parallel(self, model: dict[str, Any]) -> None:
        degrees = self._dict(model.get("checkpoint_parallel_dimensions"))
        if any(map(model.get, ("num_experts", "ds_autoep_layers", "autoep_layers"))):
            raise self._refusal("expert parallelism")
        if degrees.get("pp_degree", 1) != 1 or model["module"] is None:
            raise self._refusal("pipeline parallelism")
        if degrees.get("tp_degree", 1) != 1 or model.get("mp_world_size", 1) != 1:
            raise self._refusal("tensor parallelism")
        if not isinstance(model.get("param_shapes"), list):
            raise self._refusal("no list of its parameters' shapes")

    def _add_stage_2(
        self, groups: list[dict[str, Shape]], masters: list[list[Part]], paddings: Any
    ) -> None:
        if len(groups) != len(masters[0]):
            raise ValueError(f"it has {len(groups)} groups, but the ranks have {len(masters[0])}")
        by_group = zip(groups, zip(*masters, strict=True), strict=True)
        for number, (shapes, parts) in enumerate(by_group):
            flat, start = Concatenation(list(parts)), 0
            gaps = paddings[number] if paddings else [0] * len(shapes)
            for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
                size = math.prod(shape)
                self.weights[name] = Partitioned(_dtype(parts), shape, (flat,), start, size)
                start += size + parse_numbers([gap])[0]
            if not 0 <= flat.size - start < 2 * len(masters):  # as far as ZeRO may pad it
                raise ValueError(f"a group has {start} elements, but the ranks have {flat.size}")

    def _add_stage_3(self, groups: list[dict[str, Shape]], masters: list[list[Part]]) -> None:
        flats, start = tuple(map(Concatenation, masters)), 0
        dtype = _dtype([part for parts in masters for part in parts])
        for name, shape in (pair for shapes in groups for pair in shapes.items()):
            size = -(-math.prod(shape) // len(flats))
            self.weights[name] = Partitioned(dtype, shape, flats, start, size)
            start += size
        for rank, flat in enumerate(flats):
            if start and not flat.size:
                raise self._refusal("its master weights offloaded to NVMe")
            if flat.size != start:
                raise ValueError(
                    f"a partition has {start} elements, but rank {rank} has {flat.size}"
                )

    def _read_fragments(
        self, saved: SavedFile, model: dict[str, Any], names: dict[str, Shape], rank_count: int
    ) -> list[dict[str, Part]]:
        """Return each rank's parts of the frozen parameters in stage 3, given rank 0's file."""

        def fragments_in(saved: SavedFile, model: dict[str, Any]) -> dict[str, Part]:
            records = self._dict(model.get("frozen_param_fragments"))
            return {name: _flat(saved, records[name]) for name in names}

        found, step = [fragments_in(saved, model)], parse_numbers([model["global_steps"]])
        for rank in range(1, rank_count):
            with self._open(_model_name(rank, is_stage_3=True)) as (other, own):
                if parse_numbers([own["global_steps"]]) != step:
                    raise _other_save_error(other, saved)
                found.append(fragments_in(other, own))
        return found

    def _add_frozen(self, shapes: dict[str, Shape], fragments: list[dict[str, Part]]) -> None:
        for name, shape in shapes.items():
            parts, size = [own[name] for own in fragments], -(-math.prod(shape) // len(fragments))
            if any(part.view.shape != (size,) for part in parts):
                raise ValueError(f"the ranks' parts of {name!r:.200} do not fit its shape")
            flat = Concatenation(parts)
            self.weights[name] = Partitioned(_dtype(parts), shape, (flat,), 0, flat.size)

    def _add_module(self, saved: SavedFile, model: dict[str, Any], is_stage_3: bool) -> None:
        """Add the rest of the module's state dict: buffers, ties, and stage 1's frozen parameters.

        In stage 3, that has only an empty tensor for each parameter.
        """
        buffers = {name for name in model["buffer_names"] if type(name) is str}
        shared = self._dict(model.get("shared_params"))
        # `shared` lacks the second names of a module that is used twice, but their views tell.
        owners: dict[TensorView, list[str]] = defaultdict(list)
        for name, record in self._dict(model["module"]).items():
            view = as_tensor(record) if isinstance(record, Inert) else None
            if not isinstance(view, TensorView):
                if name not in self.weights:
                    self.notes.append(f"{name!r:.200} is left out, since it is no plain tensor")
            elif name in self.weights:
                owners[view].append(name)
            elif name in shared:
                continue
            elif len(owners[view]) == 1:
                shared[name] = owners[view][0]
            elif name in buffers or not is_stage_3:
                dtype = _FLOAT32 if name in buffers and view.dtype.is_float else view.dtype
                self.weights[name] = Whole(dtype, view.shape, Part(saved, view))
                owners[view].append(name)
            else:
                self.notes.append(f"{name!r:.200} is left out, since no file has its values")
        for name, first in shared.items():
            if type(first) is str and first in self.weights:
                self.weights.setdefault(name, self.weights[first])

    def _shapes(self, record: Any) -> dict[str, Shape]:
        shapes = {name: parse_shape(raw) for name, raw in self._dict(record).items()}
        self._budget.spend(8 * sum(map(len, shapes.values())))
        return shapes

    def _dict(self, record: Any) -> dict[str, Any]:
        """Return the items of a pickled dict that have string keys, and none for anything else."""
        pairs = record.pairs if isinstance(record, Inert) else []
        self._budget.spend(VALUE_COST * (1 + len(pairs)))
        return {key: value for key, value in pairs if isinstance(key, str)}

    def _refusal(self, feature: str) -> UnimplementedError:
        reason = f"DeepSpeed saved this with {feature}, which tsckpt does not join"
        return UnimplementedError(reason, path=self._folder or ".")


def _model_name(rank: int, is_stage_3: bool) -> str:
    return f"zero_pp_rank_{rank}_" * is_stage_3 + "mp_rank_00_model_states.pt"


def _other_save_error(one: SavedFile, first: SavedFile) -> DataLossError:
    reason = f"it is from another save than {name_of(first.path)}, by its step or number of ranks"
    return DataLossError(reason, path=one.path)


def _whole(saved: SavedFile, record: Any) -> Whole:
    if not isinstance(view := as_tensor(record), TensorView):
        raise ValueError("it has a weight that is no plain tensor")
    return Whole(view.dtype, view.shape, Part(saved, view))


def _flat(saved: SavedFile, record: Any) -> Part:
    """Return a tensor that must have one axis, and no gaps between its elements."""
    view = (part := _whole(saved, record).part).view
    if len(view.shape) != 1 or (view.shape[0] > 1 and view.strides != (1,)):
        raise ValueError("it has a partition that is not flat")
    return part


def _dtype(parts: list[Part] | tuple[Part, ...]) -> DType:
    if len(found := {part.view.dtype for part in parts}) > 1:
        raise ValueError("the ranks' partitions differ in dtype")
    return found.pop() if found else _FLOAT32
