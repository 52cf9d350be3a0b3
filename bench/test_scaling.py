"""Time grows in step with the job. One large job races ten jobs that are each a tenth its size."""

import itertools

import numpy as np
import pytest

import tsckpt
from bench.peers import data_file
from bench.race import Peer, race, warm

INTS_IN_8_GIB = 2**30


def race_tenth(work, run, size, check, **options):
    """`run` takes a size, and `check` takes that and the result."""

    def check_all(results):
        for result in results:
            check(size // len(results), result)

    peer = Peer("ten small jobs", lambda: [run(size // 10) for _ in range(10)])
    race(work, lambda: [run(size)], [peer], check_all, rounds=3, **{"touched": 128 << 20} | options)


def counts_up(n, values):
    """In blocks, as there is no room for a second 8 GiB."""
    assert len(values) == n
    for start in range(0, n, 1 << 20):
        block = np.ravel(values[start : start + (1 << 20)])
        assert np.array_equal(block, np.arange(start, start + len(block)))


def file_counts_up(n, path):
    counts_up(n, tsckpt.open(path)["w"])


def has_length(n, result):
    assert len(result) == n


ON_TENSORS = {
    "Open": (tsckpt.open, has_length),
    "List": (lambda path: [tensor.shape for tensor in tsckpt.open(path).values()], has_length),
    "Load": (tsckpt.load, lambda n, arrays: counts_up(n, list(arrays.values()))),
}


@pytest.mark.parametrize("count", [100_000, pytest.param(1_000_000, marks=pytest.mark.large)])
@pytest.mark.parametrize("work", ON_TENSORS)
def test_tensors(path, work, count):
    for n in count // 10, count:
        tsckpt.save(f"{path}{n}", ((f"layer_{i:07}/kernel", np.array([i])) for i in range(n)))
    run, check = ON_TENSORS[work]
    race_tenth(f"{work} {count:,} tensors", lambda n: run(f"{path}{n}"), count, check)


def save_slices(path, n):
    pieces = (tsckpt.Piece(np.array([[i]]), shape=(n, 1), start=(i, 0)) for i in range(n))
    tsckpt.save(path, (("w", piece) for piece in pieces), durable=False)
    return path


def read_each_row(path):
    stored = tsckpt.open(path)["w"]
    return [stored[i][0] for i in range(len(stored))]


ON_SLICES = {"Load": lambda path: tsckpt.load(path)["w"], "Read each row of": read_each_row}


def test_saving_slices(path, empty_folder):
    numbers = itertools.count()

    def run(n):
        return save_slices(f"{path}{next(numbers)}", n)

    race_tenth("Save 10,000 slices", run, 10_000, file_counts_up, prepare=empty_folder)


@pytest.mark.parametrize(
    "work", ["Load", pytest.param("Read each row of", marks=pytest.mark.large)]
)
def test_reading_slices(path, work):
    paths, read = {n: save_slices(f"{path}{n}", n) for n in (1000, 10_000)}, ON_SLICES[work]
    race_tenth(f"{work} 10,000 slices", lambda n: read(paths[n]), 10_000, counts_up)


def test_row_by_row_without_chunk_checksums(path):
    for n in 1000, 10_000:
        tsckpt.ops.SaveV2(f"{path}{n}", ["w"], [""], [np.indices((n, 1024))[0]])
        warm(data_file(f"{path}{n}"))
    work = "Read each of 10,000 rows, TensorFlow's file"
    race_tenth(work, lambda n: read_each_row(f"{path}{n}"), 10_000, counts_up)


@pytest.mark.large
def test_saving_8_gib(path, empty_folder):
    array, numbers = np.arange(INTS_IN_8_GIB), itertools.count()

    def save(n):
        tsckpt.save(name := f"{path}{next(numbers)}", {"w": array[:n]}, durable=False)
        return name

    options = {"prepare": empty_folder, "memory": True, "touched": 8 << 30}
    race_tenth("Save 8 GiB", save, len(array), file_counts_up, **options)


@pytest.mark.large
def test_loading_8_gib(path):
    for n in INTS_IN_8_GIB // 10, INTS_IN_8_GIB:
        tsckpt.save(f"{path}{n}", {"w": np.arange(n)}, durable=False)

    def load(n):
        return tsckpt.load(f"{path}{n}")["w"]

    options = {"memory": True, "touched": 8 << 30}
    race_tenth("Load 8 GiB", load, INTS_IN_8_GIB, counts_up, **options)
