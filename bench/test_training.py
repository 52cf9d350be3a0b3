"""Committing the parts of many ranks."""

import os
import shutil

import numpy as np
import pytest

import tsckpt
from bench.race import Peer, race


@pytest.mark.large
def test_commit_parts(folder):
    ready = {}

    def prepare():
        """Commits use up their parts, so each run gets links to the same files."""
        for count in 100, 1000:
            if count not in ready:
                ready[count] = [save_part(count, rank) for rank in range(count)]
        for i, count in enumerate([1000] + [100] * 10):
            shutil.rmtree(folder / f"run{i}", ignore_errors=True)
            shutil.copytree(folder / str(count), folder / f"run{i}", copy_function=os.link)

    def save_part(count, rank):
        piece = tsckpt.Piece(np.ones((1, 4)), shape=(count, 4), start=(rank, 0))
        tensors = {f"layer_{i}": piece for i in range(100)}
        return tsckpt.save_part(folder / f"{count}/model", tensors, durable=False)

    def commit(i, count):
        tsckpt.commit_parts(folder / f"run{i}/model", ready[count], durable=False)
        return folder / f"run{i}/model"

    race(
        "Commit 1,000 parts of 100 tensors",
        lambda: commit(0, 1000),
        [Peer("ten small jobs", lambda: [commit(i, 100) for i in range(1, 11)][-1], 1 / 2)],
        lambda path: np.testing.assert_array_equal(tsckpt.open(path)["layer_7"], 1),
        prepare=prepare,
        rounds=3,
        touched=0,
    )
