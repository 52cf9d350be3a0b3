"""Row blocks: the elements that they return, and the memory that they take."""

import numpy as np

from tsckpt._core.dtypes import BY_NAME
from tsckpt._formats.row_blocks import RowBlocks, row_block_bytes
from tsckpt._values.pieces import LazyTensor

COLUMNS = 5
INT32 = BY_NAME["int32"]
LENGTH = row_block_bytes(COLUMNS) // INT32.itemsize


def counting_up(size):
    """Return a tensor of 0, 1, 2, ... read in row blocks, and the arrays that held the blocks."""
    made = []

    def make(start, out):
        out[:] = np.arange(start, start + len(out))
        made.append(out)

    return RowBlocks().wrap(LazyTensor((size,), INT32, make), COLUMNS), made


def take(tensor, starts, step):
    whole = np.empty(tensor.size, np.int32)
    for start in starts:
        tensor.fill(start, whole[start : start + step])
    return whole


def test_row_blocks_taken_in_order_share_one_buffer():
    size, step = LENGTH * 3 + 7, LENGTH // 3 + 1
    tensor, made = counting_up(size)
    np.testing.assert_array_equal(take(tensor, range(0, size, step), step), np.arange(size))
    assert len(made) == 4
    assert all(np.shares_memory(made[0], row_block) for row_block in made)


def test_a_row_block_that_is_partly_taken_keeps_its_buffer():
    size, step = LENGTH * 4, LENGTH // 2
    tensor, made = counting_up(size)
    starts = [number * step for number in (0, 2, 3, 4, 6, 7, 1, 5)]
    np.testing.assert_array_equal(take(tensor, starts, step), np.arange(size))
    assert len(made) == 4
