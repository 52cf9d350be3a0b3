"""Four processes save a table by rows, and three restore it by columns: python reshard.py PREFIX"""

import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import tsckpt

SHAPE = (400, 300)


def table(rows, columns):
    return (rows[:, None] * SHAPE[1] + columns).astype(np.float32)


def save_rows(path, rank):
    mine = table(np.arange(100) + 100 * rank, np.arange(SHAPE[1]))
    piece = tsckpt.Piece(mine, shape=SHAPE, start=(100 * rank, 0))
    return tsckpt.save_part(path, {"table": piece, "step": 7})  # the step is kept once


def restore_columns(path, rank):
    with tsckpt.open(path) as checkpoint:
        mine = checkpoint["table"][:, 100 * rank : 100 * (rank + 1)]
    np.testing.assert_array_equal(mine, table(np.arange(SHAPE[0]), np.arange(100) + 100 * rank))
    return f"rank {rank} restored its {mine.shape} columns"


if __name__ == "__main__":
    path = sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__)
    with ProcessPoolExecutor(4) as ranks:
        tsckpt.commit_parts(path, ranks.map(save_rows, [path] * 4, range(4)))
    with ProcessPoolExecutor(3) as ranks:
        print(*ranks.map(restore_columns, [path] * 3, range(3)), sep="\n")
