"""Works out which part of a `DTensor` this rank holds, from its mesh and placements."""

from typing import Any

import numpy as np

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.slices import Shape
from tsckpt._core.types import Array


def shard_of(tensor: Any) -> tuple[Any, Shape | None]:
    """Return a `DTensor`'s local tensor and its start, which is None on a rank outside its mesh."""
    mesh, local = tensor.device_mesh, tensor.detach().to_local()
    local = local.wait() if hasattr(local, "wait") else local  # a collective may be filling it
    if (coordinate := mesh.get_coordinate()) is None:
        return local, None
    axes: list[range | Array] = list(map(range, tensor.shape))
    for placement, count, number in zip(tensor.placements, mesh.shape, coordinate, strict=True):
        if placement.is_partial():
            raise InvalidArgumentError(
                "this DTensor holds a sum that is still to be made; call redistribute() first"
            )
        if not placement.is_replicate():
            axes[placement.dim] = _shard_indices(axes[placement.dim], placement, count, number)
    is_a_box = all(not len(axis) or axis[-1] - axis[0] + 1 == len(axis) for axis in axes)
    if not is_a_box or tuple(map(len, axes)) != tuple(local.shape):
        raise InvalidArgumentError(
            f"the placements {tensor.placements} do not give this rank one box of the DTensor; "
            "call redistribute() first"
        )
    return local, tuple(int(axis[0]) if len(axis) else 0 for axis in axes)


def _shard_indices(axis: range | Array, placement: Any, count: int, number: int) -> range | Array:
    """Return the indices along an axis that shard `number` of `count` holds.

    FSDP over tensor parallelism has a `split_factor`: it shards each of that many parts.
    """
    if (factor := getattr(placement, "split_factor", 1)) == 1:
        return _chunk(axis, count, number)
    parts = (_chunk(_chunk(axis, factor, part), count, number) for part in range(factor))
    return np.concatenate([np.asarray(part, np.int64) for part in parts])


def _chunk(axis: range | Array, count: int, number: int) -> range | Array:
    """Return chunk `number` of `count`, cut as by `torch.chunk`, with empty ones at the end."""
    size = -(-len(axis) // count)
    return axis[number * size : (number + 1) * size]
