"""`tsckpt.copy_slice`, which copies between two in-memory slices of one tensor."""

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

_SEGMENT_BYTES = 32 << 20  # below this, starting a second thread costs more than it saves


def copy_slice(
    shape: Sequence[int],
    src_slice: TensorSlice | str,
    dst_slice: TensorSlice | str,
    src: Array,
    dst: Array,
) -> bool:
    """Copy the intersection of two slices of one tensor from `src` to `dst`.

    Args:
        shape: The shape of the whole tensor.
        src_slice: The part of the tensor that `src` holds, as a `TensorSlice` or text like "0,2:-".
        dst_slice: The part of the tensor that `dst` holds.
        src: A NumPy array of the elements of `src_slice`, either in that slice's shape or flat.
        dst: The same for `dst_slice`. It must be writable, and have the dtype of `src`.

    Returns:
        Whether the slices intersect. If they do not, `dst` is unchanged.

    Raises:
        InvalidArgumentError: A slice does not fit `shape`, an array does not fit its slice, the
            dtypes differ, or `dst` is read-only.

    Example:
        >>> import numpy as np, tsckpt
        >>> dst = np.zeros(3, int)  # elements 2 to 4
        >>> tsckpt.copy_slice([5], "0,4", "2,3", np.array([10, 11, 12, 13]), dst)
        True
        >>> dst
        array([12, 13,  0])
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
    src, dst = _subview("src", src, src_box, common), _subview("dst", dst, dst_box, common)
    if src.dtype.hasobject or np.may_share_memory(src, dst):
        dst[...] = src  # NumPy handles reference counts and overlapping memory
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


def _subview(role: str, array: Array, box: Box, part: Box) -> Array:
    """Return the view of `part` in an array that holds `box`. `role` names the array in errors."""
    shape = shape_of(box)
    if array.shape not in (shape, (math.prod(shape),)):
        raise InvalidArgumentError(f"{role} has shape {array.shape}, but its slice has {shape}")
    within = (range(p.start - b.start, p.stop - b.start) for p, b in zip(part, box, strict=True))
    return view(array.reshape(shape), tuple(within))
