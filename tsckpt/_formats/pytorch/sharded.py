"""Interprets the pickle records of a `DTensor` or a `ShardedTensor`, as one rank saved it."""

import itertools
import math
from typing import Any, NamedTuple

from tsckpt._core.boxes import c_strides, volume
from tsckpt._core.dtypes import DType
from tsckpt._core.slices import Box, Shape, box_of, shape_of, whole_box
from tsckpt._formats.pytorch.tensors import (
    TensorView,
    Unreadable,
    as_tensor,
    parse_dtype,
    parse_numbers,
    parse_shape,
    unwrap_parameter,
)
from tsckpt._formats.pytorch.unpickling import VALUE_COST, Budget, Inert, pickled_pairs


class LocalShards(NamedTuple):
    """The shards that one rank has of a tensor."""

    dtype: DType
    shape: Shape  # of the whole tensor
    shards: tuple[tuple[Box, TensorView], ...]  # without empty ones
    rank: int | None  # None if the rank is not in the tensor's mesh
    owners: tuple[int, ...]  # ranks that together have the tensor once, and include this one
    position: int | None  # in `owners`; replicas have the same
    mesh: int  # the first rank of its mesh, which tells the meshes of a job apart
    outside: frozenset[int] = frozenset()  # the ranks that its mesh was sliced apart from


class _Mesh(NamedTuple):
    """A `DeviceMesh`, as one rank sees it."""

    shape: Shape
    ranks: list[int]  # in C order
    coordinate: tuple[int, ...] | None
    outside: frozenset[int]  # the other ranks of its root mesh, where PyTorch records those


class _UnsupportedError(Exception):
    """The tensor is sound, but is sharded in a way that tsckpt cannot join."""


class ShardedParser:
    """Parses the sharded tensors of one pickle, which share their meshes."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._meshes: dict[int, _Mesh] = {}  # by the id of the record
        self._owners: dict[tuple[int, ...], tuple[int, ...]] = {}  # by that id and the sharded axes

    def parse(self, record: Inert) -> LocalShards | Unreadable | None:
        """Interpret a record as a sharded tensor, or return None. Raise ValueError if malformed."""
        record = unwrap_parameter(record)
        if not record.name.endswith("_rebuild_from_type_v2") or len(record.arguments or ()) != 4:
            return None
        _, tensor_class, arguments, state = record.arguments or ()
        module, _, kind = getattr(tensor_class, "name", "").rpartition(".")
        if not module.startswith("torch.distributed.") or kind not in ("DTensor", "ShardedTensor"):
            return None
        try:
            dtype, shape = parse_dtype(arguments[1]), parse_shape(arguments[2])
            if isinstance(dtype, str):
                return Unreadable(dtype, f"tsckpt has no dtype for {dtype}", shape, ())
            parse = self._dtensor if kind == "DTensor" else self._sharded_tensor
            return parse(dtype, shape, state)
        except _UnsupportedError as error:
            return Unreadable(kind, str(error), shape, ())
        except (TypeError, LookupError, AttributeError):
            raise ValueError(f"its {kind} lacks a field, or has one of the wrong kind") from None

    def _dtensor(self, dtype: DType, shape: Shape, state: Any) -> LocalShards:
        fields = self._fields(state)
        spec = self._fields(fields["_spec"])
        mesh = self._mesh(spec["mesh"])
        if mesh.coordinate is None:
            return LocalShards(dtype, shape, (), None, tuple(mesh.ranks), None, mesh.ranks[0])
        box, axes = list(whole_box(shape)), []
        for dim, order in self._shard_order(spec, mesh.shape).items():
            for axis in order:  # as `torch.chunk` does, which leaves the last ones short or empty
                size = -(-len(box[dim]) // mesh.shape[axis])
                box[dim] = box[dim][size * mesh.coordinate[axis] :][:size]
            axes += order
        shards = _shard(dtype, tuple(box), fields["_local_tensor"])

        # Its owners are the ranks whose coordinates differ from its own only on the sharded axes.
        strides, axes = c_strides(mesh.shape), sorted(axes)
        if (key := (id(spec["mesh"]), *axes)) not in self._owners:
            self._budget.spend(8 * len(mesh.ranks))
            indices = [
                range(mesh.shape[axis]) if axis in axes else [own]
                for axis, own in enumerate(mesh.coordinate)
            ]
            flat = (_dot(one, strides) for one in itertools.product(*indices))
            self._owners[key] = tuple(mesh.ranks[index] for index in flat)
        own = [mesh.coordinate[axis] for axis in axes]
        position = _dot(own, c_strides(tuple(mesh.shape[axis] for axis in axes)))
        owners = self._owners[key]
        return LocalShards(
            dtype, shape, shards, owners[position], owners, position, mesh.ranks[0], mesh.outside
        )

    def _shard_order(self, spec: dict[str, Any], mesh_shape: Shape) -> dict[int, list[int]]:
        """Return for each sharded axis of the tensor the axes of the mesh that cut it, in turn.

        That is from left to right, except that FSDP's `_StridedShard` cuts after tensor parallelism
        has. Its split factor is the number of parts that the tensor is in by then.
        """
        placements, order = spec["placements"], dict[int, list[int]]()
        if len(placements) != len(mesh_shape):
            raise ValueError("its placements do not fit its mesh")
        for axis, placement in reversed(list(enumerate(placements))):
            kind, fields = placement.name.rpartition(".")[2], self._fields(placement)
            if kind == "Replicate":
                continue
            if kind not in ("Shard", "_StridedShard"):
                raise _UnsupportedError(f"its placement is {kind}; redistribute it before saving")
            (dim,) = parse_numbers([fields["dim"]])
            earlier, factor = order.setdefault(dim, []), fields.get("split_factor", 1)
            parts = list(
                itertools.accumulate((mesh_shape[i] for i in earlier), int.__mul__, initial=1)
            )
            if factor not in parts:
                raise _UnsupportedError("its shards are interleaved; redistribute it before saving")
            earlier.insert(parts.index(factor), axis)
        for entry in spec.get("shard_order") or ():
            dim, axes = entry.arguments
            if parse_numbers(axes) != tuple(order[parse_numbers([dim])[0]]):
                raise _UnsupportedError("it has a shard order of its own")
        return order

    def _mesh(self, record: Any) -> _Mesh:
        if id(record) not in self._meshes:
            fields = self._fields(record)
            own = fields["_coordinate_on_dim"]
            coordinate = None if own is None else parse_numbers(own)
            if "_flatten_rank_map" in fields:  # since PyTorch 2.10
                shape, ranks = self._mapped_ranks(fields)
            else:
                tensor: Any = as_tensor(fields["mesh"])
                shape, ranks = tensor.shape, list(fields["_flatten_mesh_list"])
            self._budget.spend(
                VALUE_COST * len(all_ranks := fields.get("_flatten_rank_map", ranks))
            )
            if not 0 < len(ranks) == math.prod(shape) or not all(map(_is_rank, all_ranks)):
                raise ValueError("the ranks of its mesh do not fit that mesh's shape")
            if own is not None and not all(i < n for i, n in zip(own, shape, strict=True)):
                raise ValueError("its rank lies outside its mesh")
            self._meshes[id(record)] = _Mesh(
                shape, ranks, coordinate, frozenset(all_ranks) - set(ranks)
            )
        return self._meshes[id(record)]

    def _mapped_ranks(self, mesh: dict[str, Any]) -> tuple[Shape, list[int]]:
        """Return the shape and ranks of a mesh that is a strided view of its root mesh's ranks.

        The view has no offset. That follows from where this rank lies in each of the two meshes.
        """
        all_ranks, own = mesh["_flatten_rank_map"], []
        for fields in self._fields(mesh.get("_root_mesh")) or mesh, mesh:
            shape, offsets = self._layout(fields["_layout"], len(all_ranks))
            coordinate = parse_numbers(fields["_coordinate_on_dim"] or ())
            own.append(offsets[_dot(coordinate, c_strides(shape))])
        return shape, [all_ranks[own[0] - own[1] + offset] for offset in offsets]

    def _layout(self, record: Any, rank_count: int) -> tuple[Shape, list[int]]:
        """Return a mesh's shape, and for each of its ranks in C order an index into all ranks.

        One axis of a mesh may be made of several, each with a size and a stride.
        """
        fields = self._fields(record)
        if "axes" in fields:
            pairs = [(one["shape"], one["stride"]) for one in map(self._fields, fields["axes"])]
        else:
            pairs = list(zip(_items(fields["shape"]), fields["stride"], strict=True))
        shape, offsets = [], [0]
        for pair in pairs:
            sizes, strides = (parse_numbers(_items(one)) for one in pair)
            for size, stride in zip(sizes, strides, strict=True):
                if len(offsets) * size > rank_count:
                    raise ValueError("its mesh is larger than its job")
                offsets = [offset + i * stride for offset in offsets for i in range(size)]
                self._budget.spend(VALUE_COST + len(offsets))
            shape.append(math.prod(sizes))
        return parse_shape(shape), offsets

    def _sharded_tensor(self, dtype: DType, shape: Shape, state: Any) -> LocalShards:
        local_shards, metadata, group = state[:3]
        rank, shards = self._fields(group)["global_rank"], list[tuple[Box, TensorView]]()
        for shard in map(self._fields, local_shards):
            own = self._fields(shard["metadata"])
            extents = map(parse_numbers, (own["shard_offsets"], own["shard_sizes"]))
            box = box_of(tuple(zip(*extents, strict=True)), shape)
            shards += _shard(dtype, box, shard["tensor"])
        listed = map(self._fields, self._fields(metadata)["shards_metadata"])
        ranks = [self._fields(one["placement"])["_rank"] for one in listed]
        if not all(map(_is_rank, [rank, *ranks])):
            raise _UnsupportedError("its shards are placed on workers, and not on ranks")
        owners = tuple(sorted(set(ranks)))
        position = owners.index(rank) if rank in owners else None
        return LocalShards(dtype, shape, tuple(shards), rank, owners, position, owners[0])

    def _fields(self, record: Any) -> dict[str, Any]:
        """Return an object's attributes. Those of a class with slots are pickled as two dicts."""
        state = record.state if isinstance(getattr(record, "state", None), tuple) else record
        parts = state[:2] if isinstance(state, tuple) else [state]
        pairs = [pair for part in parts for pair in pickled_pairs(part)]
        self._budget.spend(VALUE_COST // 4 + len(pairs))
        return {key: value for key, value in pairs if isinstance(key, str)}


def _shard(dtype: DType, box: Box, record: Any) -> tuple[tuple[Box, TensorView], ...]:
    """Return a local tensor with its box, or nothing if it is empty. Raise unless they fit."""
    view = as_tensor(record)
    if isinstance(view, Unreadable):
        raise _UnsupportedError(view.cause)
    if view is None or view.dtype != dtype:
        raise ValueError("its shard is no tensor of its dtype")
    if not volume(box) and 0 in view.shape:
        return ()
    if view.shape != shape_of(box):
        raise _UnsupportedError(
            f"a shard has the shape {view.shape}, where its placements give {shape_of(box)}"
        )
    return ((box, view),)


def _items(raw: Any) -> Any:
    """Return the items of a tuple or a `torch.Size`. A lone number stands for a tuple of one."""
    return (raw,) if type(raw) is int else parse_shape(raw) if isinstance(raw, Inert) else raw


def _dot(indices: Any, strides: tuple[int, ...]) -> int:
    return sum(map(int.__mul__, indices, strides))


def _is_rank(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**31
