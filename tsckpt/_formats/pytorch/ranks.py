"""Joins the states that the ranks of a job saved with `torch.save`, each to a file of its own."""

import math
import re
from collections import defaultdict
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tsckpt._core.boxes import cut
from tsckpt._core.dtypes import DType
from tsckpt._core.errors import DataLossError, InvalidArgumentError, MissingFileError, Subject
from tsckpt._core.slices import Box, Shape, whole_box
from tsckpt._core.types import Array
from tsckpt._formats.pytorch.files import SavedFile
from tsckpt._formats.pytorch.payload import read_view
from tsckpt._formats.pytorch.rank_names import differ_beyond_rank, path_of_rank
from tsckpt._formats.pytorch.sharded import LocalShards
from tsckpt._formats.pytorch.tensors import Malformed, TensorView, Unreadable
from tsckpt._formats.pytorch.tree import Tensor
from tsckpt._values.tree_spec import Branch, merge_trees

# The usual names of counters, which differ between files only if those are from different saves.
_STEP = re.compile(r"(.*/)?_?(global_|last_)?(step|epoch|iter|iteration)s?", re.DOTALL)
_COMPARED_ELEMENTS = 1 << 20


class ParsedFile(NamedTuple):
    """One file, with the tree spec and the tensors of its state."""

    saved: SavedFile
    state: Branch
    tensors: dict[str, Tensor | Array]

    @property
    def rank(self) -> int | None:
        """The rank that saved it, if it has a sharded tensor that tells."""
        ranks = (one.rank for one in self.tensors.values() if isinstance(one, LocalShards))
        return next((rank for rank in ranks if rank is not None), None)


class Slice(NamedTuple):
    """One rank's shard of a joined tensor."""

    file: int
    box: Box
    view: TensorView


class Joined(NamedTuple):
    """A whole tensor that is made of the ranks' shards."""

    dtype: DType
    shape: Shape
    slices: tuple[Slice, ...]


Stored: TypeAlias = Tensor | Array | Joined
_Copies: TypeAlias = list[tuple[int, Any]]  # what each file has under one name, by its number


class JoinedState:
    """The state that the ranks' files make up. Of a value that differs, it has the first file's.

    `files` are given by their numbers, and `prefix` is the path by which they were opened. If that
    is one of them, the user has asked for that file alone, and so a missing rank is no error.
    """

    def __init__(self, files: dict[int, ParsedFile], prefix: str) -> None:
        self._files, self._prefix = files, prefix
        self._is_alone = [file.saved.path for file in files.values()] == [prefix]
        self.differing: set[str] = set()  # the paths of the values that differ between ranks
        self.state, *others = (file.state for file in files.values())
        for other in others:
            self.state = merge_trees(self.state, other, None, lambda at, *_: self.differing.add(at))
        by_name: dict[str, _Copies] = defaultdict(list)
        for number, file in files.items():
            for name, tensor in file.tensors.items():
                by_name[name].append((number, tensor))
        # Each tensor with the number of a file that has it.
        self.tensors = {name: self._join(name, copies) for name, copies in by_name.items()}
        self._require_one_save()
        self._require_every_mesh()

    def _require_one_save(self) -> None:
        paths = {file.rank: file.saved.path for file in self._files.values()}
        step = next(map(repr, filter(_STEP.fullmatch, sorted(self.differing))), None)
        if step or differ_beyond_rank({r: path for r, path in paths.items() if r is not None}):
            what = step or "another number in their names than the rank"
            reason = f"the files differ in {what}, so they are not all from the same save"
            raise DataLossError(reason, path=self._prefix)

    def _require_every_mesh(self) -> None:
        """Raise for a rank that is in none of the files' meshes, as another pipeline stage's is."""
        tensors = (one for file in self._files.values() for one in file.tensors.values())
        outsides = {one.outside for one in tensors if isinstance(one, LocalShards)}
        unseen = frozenset.intersection(*outsides) - {file.rank for file in self._files.values()}
        if unseen and not self._is_alone:
            raise self._missing_error(None, min(unseen), next(iter(self._files)))

    def _join(self, name: str, copies: _Copies) -> tuple[int, Stored]:
        for number, tensor in copies:
            if isinstance(tensor, Unreadable | Malformed):
                return number, tensor
        number, first = copies[0]
        expected = type(first), first.dtype, first.shape
        for other, tensor in copies:
            if (type(tensor), tensor.dtype, tensor.shape) != expected:
                cause = f"it has another class, dtype or shape in {self._path(other)}"
                return number, Unreadable("uneven", cause, first.shape, ())
        if isinstance(first, LocalShards):
            return number, self._join_shards(name, copies)
        if not all(self._are_equal(name, copies[0], copy) for copy in copies[1:]):
            self.differing.add(name)
        return number, first

    def _join_shards(self, name: str, copies: list[tuple[int, LocalShards]]) -> Stored:
        """Join a sharded tensor from the first replica of each shard."""
        first = copies[0][1]
        if unreadable := self._require_each_rank_once(name, copies):
            return unreadable
        chosen: dict[Box, tuple[Slice, int]] = {}
        for number, local in copies:
            for box, view in local.shards:
                own, mesh = chosen.setdefault(box, (Slice(number, box, view), local.mesh))
                if self._are_equal(name, (own.file, own.view), (number, view)):
                    continue
                if mesh != local.mesh:  # as when pipeline stages use the same names
                    cause = f"{self._path(number)} has another tensor of this name, on another mesh"
                    return Unreadable("ambiguous", cause, first.shape, ())
                self.differing.add(name)
        slices = sorted((own for own, _ in chosen.values()), key=_corner)
        if math.prod(first.shape) and not slices:
            return Malformed("no rank has a shard of it")
        return Joined(first.dtype, first.shape, tuple(slices))

    def _require_each_rank_once(
        self, name: str, copies: list[tuple[int, LocalShards]]
    ) -> Unreadable | None:
        """Raise if two files are of one rank, or if the files lack a shard, even an empty one."""
        by_rank: dict[int | None, int] = {}
        meshes: dict[int, tuple[int, LocalShards]] = {}
        for number, local in copies:
            if local.rank is not None and by_rank.setdefault(local.rank, number) != number:
                both = f"{self._path(by_rank[local.rank])} and {self._path(number)}"
                reason = f"{both} are both of rank {local.rank}, so these are several checkpoints"
                raise InvalidArgumentError(f"{reason}; choose one by a pattern", path=self._prefix)
            if local.mesh not in meshes or meshes[local.mesh][1].position is None:
                meshes[local.mesh] = number, local
        present = {(local.mesh, local.position) for _, local in copies}
        for mesh, (number, local) in meshes.items():
            for position, rank in enumerate(local.owners):
                if (mesh, position) in present:
                    continue
                if self._is_alone:
                    cause = f"rank {rank} has a shard of it; open the ranks' folder or a pattern"
                    return Unreadable("sharded", cause, local.shape, ())
                raise self._missing_error(name, rank, number)
        return None

    def _missing_error(self, name: str | None, rank: int, known: int) -> Exception:
        """Return the error for a rank's missing shard, given a file that has another."""
        for file in self._files.values():
            if file.rank == rank:
                fault = f"is not in this file of rank {rank}, or is sharded in another way there"
                return Subject(tensor=name).error(DataLossError, file.saved.path, fault)
        path = path_of_rank(self._path(known), self._files[known].rank or 0, rank)
        reason, wording = f"the file of rank {rank} is missing", "{reason}; it holds {subject}"
        return MissingFileError(reason, path=path or self._prefix, tensor=name, wording=wording)

    def _are_equal(self, name: str, one: tuple[int, Any], other: tuple[int, Any]) -> bool:
        """Return whether two files' tensors of one dtype and shape have the same bits."""
        if isinstance(one[1], np.ndarray):
            return bool(one[1].tobytes() == other[1].tobytes())
        pairs = [(view, self._files[number].saved) for number, view in (one, other)]
        crcs = {getattr(saved.storages.get(view.storage), "crc", None) for view, saved in pairs}
        if one == other or (one[1][1:] == other[1][1:] and len(crcs) == 1 and None not in crcs):
            return True
        return all(
            len({read_view(*pair, Subject(tensor=name), box).tobytes() for pair in pairs}) == 1
            for box in cut(whole_box(one[1].shape), _COMPARED_ELEMENTS)
        )

    def _path(self, number: int) -> str:
        return self._files[number].saved.path


def _corner(one: Slice) -> list[int]:
    return [axis.start for axis in one.box]
