"""Committing the parts of many ranks, and saving a step of a long run."""

import itertools
import os
import shutil
import time

import numpy as np
import pytest

import tsckpt
from bench.race import Peer, race
from tsckpt._formats.tensorflow.state import encode_state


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
        [Peer("ten small jobs", lambda: [commit(i, 100) for i in range(1, 11)][-1])],
        lambda path: np.testing.assert_array_equal(tsckpt.open(path)["layer_7"], 1),
        prepare=prepare,
        rounds=3,
        touched=0,
    )


@pytest.mark.parametrize(
    "retention", [{}, {"max_to_keep": 2, "keep_every": 2, "keep_best": "loss"}]
)
def test_a_long_run(folder, retention):
    """With retention, each save also prunes a step."""

    def saver(count):
        run, metrics = folder / str(count), {"loss": 1}
        tsckpt.CheckpointManager(run).save(0, {"w": 1}, metrics=metrics)
        names = [f"ckpt-{2 * step}" for step in range(count)]
        for file in list(run.glob("ckpt-0.*")):
            for name in names[1:]:
                shutil.copy(file, run / f"{name}{file.suffix}")
        (run / "checkpoint").write_bytes(encode_state(names, [time.time()] * count, 1))
        manager, steps = (
            tsckpt.CheckpointManager(run, **retention),
            itertools.count(2 * count + 1, 2),
        )
        return lambda: manager.save(next(steps), {"w": 1}, metrics=metrics) or manager

    def check(manager):
        assert manager.restore() == {"w": 1} and len(manager.steps()) > 100

    long, short = saver(10_000), saver(100)
    race(
        f"A step after 10,000 kept ones{', with pruning' if retention else ''}",
        long,
        [Peer("one after 100", short)],
        check,
        rounds=15,
        touched=0,
    )
