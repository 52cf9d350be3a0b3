"""What one process holds of a PyTorch tensor: all of it, or for a `DTensor`, one box."""

import sys
from collections.abc import Hashable
from typing import Any

import numpy as np

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.slices import Shape
from tsckpt._core.types import Array
from tsckpt._values import leaf_types
from tsckpt._values.adapters import pytorch, pytorch_devices
from tsckpt._values.adapters.local import Local


def is_sharded(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def localise(tensor: Any) -> Local:
    if not is_sharded(tensor):
        return Local(
            [(None, tensor)],
            leaf_type=pytorch_devices.leaf_type_of(tensor),
            identity=identity_of(tensor),
        )
    local, start = shard_of(tensor)
    identity = identity_of(local)
    arrays = [] if start is None else [(start, local)]
    shape = tuple(tensor.shape)
    return Local(
        list(arrays), shape, leaf_types.SHARDED_TORCH, identity and (identity, start, shape)
    )


def identity_of(tensor: Any) -> Hashable:
    """The same for two tensors if they are the same view of the same memory."""
    if pytorch.oddity(tensor) or not tensor.numel() or not (address := pytorch.address_of(tensor)):
        return None
    signs = tensor.is_conj(), tensor.is_neg()
    return tensor.device, address, tensor.dtype, tensor.shape, tensor.stride(), signs


def shard_of(tensor: Any) -> tuple[Any, Shape | None]:
    """The local tensor and its start, which is None on a rank outside of the tensor's mesh."""
    mesh, local = tensor.device_mesh, tensor.detach().to_local()
    local = local.wait() if hasattr(local, "wait") else local  # for a collective that fills it
    if (coordinate := mesh.get_coordinate()) is None:
        return local, None
    axes: list[range | Array] = list(map(range, tensor.shape))
    for placement, count, number in zip(tensor.placements, mesh.shape, coordinate, strict=True):
        if placement.is_partial():
            raise InvalidArgumentError(
                "this DTensor holds a sum that is still to be made; call redistribute() first"
            )
        if not placement.is_replicate():
            axes[placement.dim] = _share(axes[placement.dim], placement, count, number)
    is_a_box = all(not len(axis) or axis[-1] - axis[0] + 1 == len(axis) for axis in axes)
    if not is_a_box or tuple(map(len, axes)) != tuple(local.shape):
        raise InvalidArgumentError(
            f"the placements {tensor.placements} do not give this rank one box of the DTensor; "
            "call redistribute() first"
        )
    return local, tuple(int(axis[0]) if len(axis) else 0 for axis in axes)


def _share(axis: range | Array, placement: Any, count: int, number: int) -> range | Array:
    """FSDP over tensor parallelism has a `split_factor`: it shares out each of that many parts."""
    if (factor := getattr(placement, "split_factor", 1)) == 1:
        return _chunk(axis, count, number)
    parts = (_chunk(_chunk(axis, factor, part), count, number) for part in range(factor))
    return np.concatenate([np.asarray(part, np.int64) for part in parts])


def _chunk(axis: range | Array, count: int, number: int) -> range | Array:
    """As `torch.chunk` cuts, with empty ones at the end."""
    size = -(-len(axis) // count)
    return axis[number * size : (number + 1) * size]
