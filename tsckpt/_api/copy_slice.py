"""Copies between two slices of one tensor in memory."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from tsckpt import _copy
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.slices import Box, TensorSlice, box_of, checked_shape, extents_of, shape_of, view
from tsckpt._core.types import Array
from tsckpt._transfer import workers
from tsckpt._transfer.workers import Scratch

_SEGMENT_BYTES = 32 << 20  # for less, starting a second thread costs more than it saves


def copy_slice(
    shape: Sequence[int],
    src_slice: TensorSlice | str,
    dst_slice: TensorSlice | str,
    src: Array,
    dst: Array,
) -> bool:
    """Copies what two slices of one tensor have in common. False if they have nothing.

    `src` and `dst` hold the two slices' elements, either in the slice's shape or flat.
    """
    shape = checked_shape(shape)
    src_box, dst_box = box_of(extents_of(src_slice), shape), box_of(extents_of(dst_slice), shape)
    common = tuple(
        range(max(a.start, b.start), min(a.stop, b.stop))
        for a, b in zip(src_box, dst_box, strict=True)
    )
    if not isinstance(src, np.ndarray) or not isinstance(dst, np.ndarray):
        raise InvalidArgumentError("src and dst must be NumPy arrays")
    if src.dtype != dst.dtype:
        raise InvalidArgumentError(f"src is {src.dtype} but dst is {dst.dtype}; nothing is cast")
    if not dst.flags.writeable:
        raise InvalidArgumentError("dst is read-only")
    if not all(common):
        return False
    src, dst = _part("src", src, src_box, common), _part("dst", dst, dst_box, common)
    if src.dtype.hasobject or np.may_share_memory(src, dst):
        dst[...] = src  # NumPy counts references and buffers an overlap
    elif dst.nbytes <= _SEGMENT_BYTES:
        _copy.copy(dst, src, 0, dst.nbytes)
    else:
        starts = range(0, dst.nbytes, _SEGMENT_BYTES)
        tasks = (functools.partial(_copy_segment, dst, src, start) for start in starts)
        workers.run(tasks, workers.Threads.chosen(None).for_cpu)
    return True


def _copy_segment(dst: Array, src: Array, start: int, _: Scratch) -> int:
    _copy.copy(dst, src, start, min(start + _SEGMENT_BYTES, dst.nbytes))
    return 0


def _part(role: str, array: Array, box: Box, part: Box) -> Array:
    shape = shape_of(box)
    if array.shape not in (shape, (math.prod(shape),)):
        raise InvalidArgumentError(f"{role} has shape {array.shape}, but its slice has {shape}")
    within = (range(p.start - b.start, p.stop - b.start) for p, b in zip(part, box, strict=True))
    return view(array.reshape(shape), tuple(within))
