"""Opens a checkpoint that TensorFlow wrote, saves a model by rows, and restores it by columns."""

import tempfile
from pathlib import Path

import numpy as np

import tsckpt

WRITTEN_BY_TENSORFLOW = Path(__file__).parents[1] / "tests/fixtures/tensorflow/objects"

print("1. A checkpoint that TensorFlow wrote, opened without TensorFlow:\n")
with tsckpt.open(WRITTEN_BY_TENSORFLOW) as checkpoint:
    print(checkpoint)
    kernel = checkpoint["kernel/.ATTRIBUTES/VARIABLE_VALUE"]
    print("\nThe kernel is stored in the slices", *kernel.slices)
    print("kernel[1, 14:18] =", kernel[1, 14:18])

embedding = np.random.default_rng(0).standard_normal((4096, 384), np.float32)
with tempfile.TemporaryDirectory() as folder:
    print("\n2. A model saved in four blocks of rows, as four workers might hold it:\n")
    with tsckpt.Writer(f"{folder}/model") as writer:
        writer.add("step", 1000)
        for row in range(0, 4096, 1024):
            block = embedding[row : row + 1024]
            writer.add("embedding", tsckpt.Piece(block, shape=embedding.shape, start=(row, 0)))

    with tsckpt.open(folder) as checkpoint:
        print(checkpoint)
        print("\nThe embedding is stored in the slices", *checkpoint["embedding"].slices)
        print("\n3. The same model restored in three blocks of columns, with checksums verified:\n")
        for column in range(0, 384, 128):
            block = checkpoint["embedding"][:, column : column + 128]
            np.testing.assert_array_equal(block, embedding[:, column : column + 128])
            print(f"columns {column}-{column + 127}: {block.shape}, equal to what was saved")
