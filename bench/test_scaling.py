"""Time grows in step with the job. The peer is tsckpt itself, on a tenth of the job ten times."""

import itertools

import numpy as np
import pytest

import tsckpt
from bench.conftest import Peer

FLOATS_IN_8_GIB = 2**30
LINEAR = 1 / 2  # a quadratic cost would give 0.1


def race_tenth(race, work, run, size, target=LINEAR, **options):
    """`run` takes a size, and gives by how much its result is wrong."""
    peer = Peer("10 x a tenth", lambda: sum(run(size // 10) for _ in range(10)), target)
    race(work, lambda: run(size), [peer], is_zero, rounds=3, **options)


def is_zero(result):
    assert result == 0


ON_TENSORS = {
    "Open": lambda path: len(tsckpt.open(path)),
    "List": lambda path: len([tensor.shape for tensor in tsckpt.open(path).values()]),
    "Load": lambda path: len(tsckpt.load(path)),
}
ON_SLICES = {
    "Load": lambda path: tsckpt.load(path)["w"][:, 0].sum(),
    "Read each row of": lambda path: sum(row[0] for row in tsckpt.open(path)["w"]),
}


@pytest.mark.parametrize("count", [100_000, 1_000_000])
@pytest.mark.parametrize("work", ON_TENSORS)
def test_tensors(race, path, work, count):
    for n in count // 10, count:
        tsckpt.save(f"{path}{n}", ((f"layer_{i}/kernel", np.ones(4)) for i in range(n)))
    race_tenth(
        race, f"{work} {count:,} tensors", lambda n: ON_TENSORS[work](f"{path}{n}") - n, count
    )


def save_slices(path, n):
    pieces = (tsckpt.Piece(np.ones((1, 8)), shape=(n, 8), start=(i, 0)) for i in range(n))
    tsckpt.save(f"{path}{n}", (("w", piece) for piece in pieces), durable=False)
    return tsckpt.open(f"{path}{n}")["w"].shape[0] - n


def test_saving_slices(race, path):
    race_tenth(race, "Save 10,000 slices", lambda n: save_slices(path, n), 10_000)


@pytest.mark.parametrize("work", ON_SLICES)
def test_reading_slices(race, path, work):
    save_slices(path, 1000), save_slices(path, 10_000)
    race_tenth(race, f"{work} 10,000 slices", lambda n: ON_SLICES[work](f"{path}{n}") - n, 10_000)


def test_row_by_row_without_chunk_checksums(race, path):
    for n in 1000, 10_000:
        tsckpt.ops.SaveV2(f"{path}{n}", ["w"], [""], [np.ones((n, 1024))])

    def run(n):
        return sum(row[0] for row in tsckpt.open(f"{path}{n}")["w"]) - n

    race_tenth(race, "Read each of 10,000 rows, TensorFlow's file", run, 10_000)


def test_saving_8_gib(race, path, empty_folder):
    array, numbers = np.ones(FLOATS_IN_8_GIB), itertools.count()

    def save(n):
        tsckpt.save(name := f"{path}{next(numbers)}", {"w": array[:n]}, durable=False)
        return tsckpt.open(name)["w"][n - 1] - 1

    race_tenth(
        race,
        "Save 8 GiB",
        save,
        len(array),
        1 / 1.3,
        prepare=empty_folder,
        memory=True,
        touched=12 << 30,
    )


def test_loading_8_gib(race, path):
    for n in FLOATS_IN_8_GIB // 10, FLOATS_IN_8_GIB:
        tsckpt.save(f"{path}{n}", {"w": np.broadcast_to(1.0, n)})

    def load(n):
        return tsckpt.load(f"{path}{n}")["w"][-1] - 1

    race_tenth(race, "Load 8 GiB", load, FLOATS_IN_8_GIB, 1 / 1.3, touched=8 << 30)
