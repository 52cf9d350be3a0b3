"""Reads `torch.save` files: a single one, a shard set, or one for each rank."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from tsckpt._core import dtypes
from tsckpt._core.dtypes import DType
from tsckpt._core.errors import CheckpointError, DataLossError, Subject
from tsckpt._core.selection import Region
from tsckpt._core.slices import Box, extents_for, whole_box, whole_extents
from tsckpt._core.types import Array
from tsckpt._formats.archive import MemberCache
from tsckpt._formats.pytorch.files import unlisted_problems
from tsckpt._formats.pytorch.payload import StoragePayload, ViewPayload, find_storage
from tsckpt._formats.pytorch.published import read_file
from tsckpt._formats.pytorch.ranks import Joined, JoinedState, ParsedFile, Slice, Stored
from tsckpt._formats.pytorch.sharded import LocalShards
from tsckpt._formats.pytorch.tensors import Malformed, TensorView, Unreadable
from tsckpt._formats.pytorch.tree import TreeBuilder
from tsckpt._formats.pytorch.unpickling import Budget, wrap_pickle_errors
from tsckpt._formats.reader import ties_among
from tsckpt._formats.shard_sets.reader import ShardSetReader
from tsckpt._kernels.encoding._index import Entry
from tsckpt._storage.source import SourceFile
from tsckpt._transfer.plan import Payload, Plan, Work
from tsckpt._values import leaf_types
from tsckpt._values.saved import RankView
from tsckpt._values.tree_spec import (
    Branch,
    Constant,
    Leaf,
    TreeSpec,
    copy_tree,
    drop_nodes,
    tensor_name,
)

_MAX_PLAIN_BYTES = 64 << 10  # for all of a file's NumPy arrays together


class PytorchReader(ShardSetReader):
    """Holds the tree specs and plain values in memory, and reads storages on demand."""

    warns_of_ranks = True  # a plain tensor may be a shard that the job has cut by hand
    _gap_error_type = DataLossError  # a sharded tensor's shards cover it

    def read_index(self) -> None:
        self._cache = MemberCache()
        self._files: dict[int, ParsedFile] = {}
        self._tensors: dict[Entry, Stored] = {}
        self._joined: JoinedState | None = None
        super().read_index()
        self.has_checksums = all(file.saved.crc is not None for file in self._files.values())

    def close(self) -> None:
        super().close()
        self._cache.clear()

    def fingerprint(self) -> list[int]:
        crcs = [file.saved.crc or 0 for file in self._files.values()]
        return crcs if self.has_checksums else super().fingerprint()

    def read_tree_spec(self) -> Branch:
        if self._joined:
            return copy_tree(self._joined.state)
        if len(self._files) == 1 == len(self.sources):
            return copy_tree(self._files[0].state)
        states = list(map(self._shard_state, self._files))
        children = {key: child for state in states for key, child in state.children.items()}
        versions = {key: one for state in states for key, one in (state.versions or {}).items()}
        kind = "ordered dict" if states[0].kind == "ordered dict" else "dict"
        return copy_tree(Branch(kind, children, None, versions or None))

    def ties(self) -> dict[str, str]:
        stored = ((name, self._slices(entry)) for name, entry in self.entries.items())
        return ties_among((name, own) for name, own in stored if own and own[0].view.end_byte)

    def index_problems(self) -> Iterator[CheckpointError]:
        listed: dict[int, set[str]] = {number: set() for number in self._files}
        for entry in self.entries.values():
            for one in self._slices(entry):
                listed[one.file].add(one.view.storage)
            if isinstance(tensor := self._tensors.get(entry), Unreadable):
                listed[entry.shard].update(tensor.storages)
        for number, keys in listed.items():
            try:
                saved = read_file(self.sources[number], self._cache)
            except CheckpointError as error:
                yield error
            else:
                yield from unlisted_problems(saved, keys)

    def plan_checks(self, names: Iterable[str]) -> tuple[Plan, list[tuple[str, CheckpointError]]]:
        for file in self._files.values():
            file.saved.forget_checks()
        return super().plan_checks(names)

    def file_of(self, name: str, number: int) -> str:
        slices = self._slices(self.entries[name])
        return self.sources[slices[number].file].path if slices else super().file_of(name, number)

    def select_rank(self, rank: int, count: int) -> None:
        ranks = {file.rank: number for number, file in self._files.items()}
        if self._joined and len(self._files) == count and ranks.keys() == set(range(count)):
            self.entries = dict(sorted(self._join(first=ranks[rank]).items()))
            self.rank_view = self.rank_view._replace(is_own=True, foreign=frozenset())

    def _merge_unindexed(
        self, found: dict[str, dict[str, Entry]], failures: dict[str, CheckpointError]
    ) -> dict[str, Entry]:
        tensors = (one for file in self._files.values() for one in file.tensors.values())
        if not any(isinstance(one, LocalShards) for one in tensors):
            return super()._merge_unindexed(found, failures)
        for failure in failures.values():  # no sharded tensor would be whole
            raise failure
        return self._join(first=min(self._files, key=lambda n: self._files[n].rank or 0))

    def _join(self, first: int) -> dict[str, Entry]:
        """Return the entries of per-rank files. Where they differ, file `first` counts."""
        self._joined = joined = JoinedState({first: self._files[first]} | self._files, self.prefix)
        self._tensors.clear()
        differing = frozenset(joined.differing)
        self.rank_view = RankView(len(self._files), False, differing, differing)
        return {name: self._entry(name, *stored) for name, stored in joined.tensors.items()}

    def _slices(self, entry: Entry) -> tuple[Slice, ...]:
        """Return the views that an entry is stored as. A whole tensor has one."""
        if isinstance(tensor := self._tensors.get(entry), TensorView):
            return (Slice(entry.shard, whole_box(tensor.shape), tensor),)
        return tensor.slices if isinstance(tensor, Joined) else ()

    def _shard_state(self, shard: int) -> Branch:
        """Return a shard's tree spec, without tensors that the index takes from other shards."""

        def is_elsewhere(node: TreeSpec, path: str) -> bool:
            entry = self.entries.get(tensor_name(node, path)) if isinstance(node, Leaf) else None
            return isinstance(node, Leaf) and (entry is None or entry.shard != shard)

        return drop_nodes(self._files[shard].state, is_elsewhere)

    def _read_entries(self, source: SourceFile, shard: int) -> dict[str, Entry]:
        saved = read_file(source, self._cache)
        builder = TreeBuilder(Budget(saved.pickle_bytes))
        with wrap_pickle_errors(source.path):
            state = builder.state(saved.root)
        arrays = _arrays_as_tensors(builder.arrays, has_tensors=bool(builder.tensors))
        state, tensors = _with_leaves_for(arrays, state), builder.tensors | arrays
        self._files[shard] = ParsedFile(saved._replace(root=None), state, tensors)
        self._notes = list(dict.fromkeys([*self._notes, *builder.notes()]))
        self.unknown_objects |= builder.unknown_objects
        unlisted = (name for name in builder.arrays if name not in arrays)
        self.unlisted_arrays = list(dict.fromkeys([*self.unlisted_arrays, *unlisted]))
        return {name: self._entry(name, shard, tensor) for name, tensor in tensors.items()}

    def _entry(self, name: str, shard: int, tensor: Stored) -> Entry:
        if isinstance(tensor, LocalShards):  # until it is joined, which a shard index prevents
            tensor = Unreadable("sharded", "it is one rank's shard", tensor.shape, ())
        if isinstance(tensor, Malformed):
            path, fault = self.sources[shard].path, f"is malformed: {tensor.fault}"
            error = Subject(tensor=name).error(DataLossError, path, fault)
            return self._damaged_entry(error, shard)
        if isinstance(tensor, TensorView):
            size = min(math.prod(tensor.shape) * tensor.dtype.itemsize, tensor.end_byte, 2**62)
            entry = Entry(tensor.dtype.code, tensor.shape, shard, 0, size)
        elif isinstance(tensor, Joined):
            size = min(math.prod(tensor.shape) * tensor.dtype.itemsize, 2**62)
            slices = tuple(extents_for(one.box, tensor.shape) for one in tensor.slices)
            slices = () if slices == (whole_extents(tensor.shape),) else slices
            entry = Entry(tensor.dtype.code, tensor.shape, shard, 0, size, slices=slices)
        elif isinstance(tensor, np.ndarray):
            entry = Entry(dtypes.resolve(tensor.dtype).code, tensor.shape, shard, 0, tensor.nbytes)
        else:
            entry = Entry(0, tensor.shape, shard)
            self._unknown_dtypes[entry] = tensor.kind
            self._read_errors[entry] = self._unreadable(name, tensor.cause)
        self._tensors[entry] = tensor
        return entry

    def _open_payload(self, name: str, dtype: DType, number: int, box: Box) -> Payload:
        if isinstance(tensor := self._tensors[entry := self.entries[name]], np.ndarray):
            return _ArrayPayload(tensor)
        if not (slices := self._slices(entry)):  # a sharded tensor with no elements
            return _ArrayPayload(np.empty(0, dtype.numpy))
        file, _, view = slices[number]
        return ViewPayload(view, self._files[file].saved, self.subject(name, number))

    def _payloads_of_unreadable(self, name: str) -> list[Payload] | None:
        if not isinstance(tensor := self._tensors.get(entry := self.entries[name]), Unreadable):
            return None
        saved, subject = self._files[entry.shard].saved, Subject(tensor=name)
        storages = (find_storage(saved, key, subject) for key in tensor.storages)
        return [StoragePayload(storage, subject) for storage in storages]


def _arrays_as_tensors(arrays: Mapping[str, Array], has_tensors: bool) -> dict[str, Array]:
    """Return the NumPy arrays in a pickle that count as tensors: all numeric ones, or none.

    Arrays may be the weights. A few small ones beside real tensors are more likely something like a
    random generator's state, and stay plain values.
    """
    numbers = {name: array for name, array in arrays.items() if array.dtype.kind not in "SU"}
    are_few = sum(array.nbytes for array in numbers.values()) <= _MAX_PLAIN_BYTES
    return {} if has_tensors and are_few else numbers


def _with_leaves_for(arrays: Mapping[str, Array], root: Branch) -> Branch:
    """Return the tree spec with the constants for those arrays replaced by tensor leaves."""
    names = {id(array): name for name, array in arrays.items()}

    def replaced(node: TreeSpec) -> TreeSpec:
        if isinstance(node, Constant) and id(node.value) in names:
            return Leaf(leaf_types.ARRAY, names[id(node.value)])
        return within(node) if isinstance(node, Branch) else node

    def within(branch: Branch) -> Branch:
        return replace(branch, children={key: replaced(c) for key, c in branch.children.items()})

    return within(root) if names else root


class _ArrayPayload(Payload):
    """A NumPy array, which was read and verified as part of the pickle."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def read(self, region: Region, verify: bool) -> Work:
        region.out[...] = region.pick(self._array)
        yield region.out.nbytes

    def verify(self) -> Work:
        yield 0
