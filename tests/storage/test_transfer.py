import itertools
import threading

import numpy as np
import pytest

import tsckpt
from tests.support import assert_same, flip_byte, random_tensor
from tsckpt import errors
from tsckpt._storage import workers
from tsckpt._storage.local import File


def test_short_reads_and_writes_are_survived(path, format, monkeypatch):
    read, write, sizes = File.read_some, File.write_some, itertools.cycle([1, 7, 4096, 100_001])
    monkeypatch.setattr(File, "read_some", lambda f, at, to: read(f, at, to[: next(sizes)]))
    monkeypatch.setattr(File, "write_some", lambda f, at, data: write(f, at, data[: next(sizes)]))
    shapes = {"float32": (700_000,), "int16": (700_000,), "string": (9000,), "int8": (3,)}
    tensors = {dtype: random_tensor(dtype, shape) for dtype, shape in shapes.items()}
    tsckpt.save(path, tensors, format=format)
    assert_same(tsckpt.load(path), tensors)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_damage_is_found_by_default_and_spares_other_tensors(path, format, dtype):
    tensors = {name: np.arange(500_000, dtype=dtype) for name in "ab"}
    tsckpt.save(path, tensors, format=format)
    damaged = tsckpt.open(path).files[-1]
    flip_byte(damaged, 1_000_000)
    with pytest.raises(errors.DataLossError, match=rf"{damaged}: tensor 'a' fails .* \(bytes \d+-"):
        tsckpt.load(path)
    assert_same(tsckpt.load(path, "b")["b"], tensors["b"])
    assert (tsckpt.load(path, verify=False)["a"].view("u4") != tensors["a"].view("u4")).sum() == 1
    assert len(tsckpt.open(path).verify()) == 1


def test_tasks_really_run_side_by_side():
    barrier, seen = threading.Barrier(3, timeout=30), []

    def task(_):
        seen.append(barrier.wait())
        return 0

    workers.run([lambda _: 0, lambda _: 0, *[task] * 3], threads=3)
    assert sorted(seen) == [0, 1, 2]


def test_first_failure_stops_the_work():
    done = []
    tasks = (lambda _, i=i: done.append(i) or 1 // (i - 20) for i in itertools.count())
    with pytest.raises(ZeroDivisionError):
        workers.run(tasks, threads=3)
    assert 20 in done
