"""What a save and a restore cost one rank as the job grows, and real ranks against DCP."""

import json
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import tsckpt
from bench import simulated_ranks
from bench.inputs import GPT2, random_arrays
from bench.race import bytes_from_disk, evict, growth_of, record
from bench.report import Result


def test_from_4_ranks_to_64(folder):
    times = {size: [] for size in (4, 64)}
    for turn in range(3):
        for size, own in times.items():
            root, other = simulated_ranks.save(run := folder / f"{size}-{turn}", size, steps=8)
            restore = min(simulated_ranks.restore(run, size) for _ in range(7))
            own.append((other.repeated, root.repeated, restore))
    few, many = (np.min(own, axis=0) for own in times.values())
    works = "a background save blocks a rank", "it blocks rank 0", "a rank's restore"
    record(
        *(
            Result(f"64 ranks: {work}", ours, [("4 ranks", theirs)], None)
            for work, ours, theirs in zip(works, many, few, strict=True)
        )
    )


@pytest.mark.large
def test_1024_ranks(folder):
    root, other = simulated_ranks.save(folder, 1024, steps=4)
    restore = min(simulated_ranks.restore(folder, 1024) for _ in range(3))
    growth = growth_of(lambda: simulated_ranks.restore(folder, 1024))
    record(
        Result("1,024 ranks: a background save blocks a rank", other.repeated, [], other.growth),
        Result("1,024 ranks: it blocks rank 0", root.repeated, [], None),
        Result("1,024 ranks: rank 0's first plan", root.first, [], None),
        Result("1,024 ranks: rank 0's commit, in the background", root.commit, [], None),
        Result("1,024 ranks: a rank's restore", restore, [], growth, max_growth=256 << 20),
    )


def test_two_ranks_against_dcp(folder):
    command, env = [sys.executable, "-m", "bench.two_ranks", folder], {"GLOO_SOCKET_IFNAME": "lo"}
    options = {"env": os.environ | env | {"OMP_NUM_THREADS": "1"}, "cwd": Path(__file__).parents[1]}
    with subprocess.Popen([*command, "1"], **options):
        found = json.loads(subprocess.check_output([*command, "0"], **options).splitlines()[-1])
    record(
        *(
            Result(f"2 ranks: {work}", ours, [("DCP", theirs)], None)
            for work, (ours, theirs) in found.items()
        )
    )


def restore_replica(path, rank, connections):
    group = simulated_ranks.Rank(rank, 4, connections)
    state = {name: np.ones(shape, np.float32) for name, shape in GPT2.items()}
    group.allgather(None)
    before, start = bytes_from_disk(), time.perf_counter()
    tsckpt.load(path, into=state, group=group)
    found = time.perf_counter() - start, bytes_from_disk() - before
    assert all(array.max() < 1 for array in state.values())
    return group.allgather(found)


def test_four_ranks_read_a_replicated_model_about_once(path):
    tsckpt.save(path, random_arrays(GPT2))
    evict(*(files := tsckpt.open(path).files))
    own_ends, other_ends = zip(*(multiprocessing.Pipe() for _ in range(3)), strict=True)
    spawn = multiprocessing.get_context("spawn").Process
    others = [
        spawn(target=restore_replica, args=(path, rank, [end]))
        for rank, end in enumerate(other_ends, 1)
    ]
    for process in others:
        process.start()
    seconds, sizes = zip(*restore_replica(path, 0, own_ends), strict=True)
    for process in others:
        process.join()
    ratio = sum(sizes) / sum(map(os.path.getsize, files))
    record(Result(f"4 ranks: cold restore, reading {ratio:.2f}x the bytes", max(seconds), [], None))
    assert 0.9 < ratio <= 1.5
