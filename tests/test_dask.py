import os
import signal

import numpy as np
import pytest

import tsckpt
from tests.support import assert_same, listing, random_tensor
from tsckpt import errors

da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")


def cluster(**options):
    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    return distributed.Client(n_workers=2, **local, **options)


def test_any_chunks_in_and_out(path):
    shapes = {"float16": (7, 9), "string": (5, 2), "int8": (), "bfloat16": (6,), "bool": (0, 2)}
    arrays = {dtype: random_tensor(dtype, shape) for dtype, shape in shapes.items()}
    lazy = {
        name: da.from_array(array, chunks=2 if array.ndim else ()) for name, array in arrays.items()
    }
    tsckpt.dask.save(path, {"all": lazy, "step": 3})
    expected = {"step": 3, **{f"all/{name}": array for name, array in arrays.items()}}
    for chunks in "auto", 3, {"all/float16": (7, 1)}:
        loaded = tsckpt.dask.load(path, chunks=chunks)
        assert_same({name: array.compute() for name, array in loaded.items()}, expected)
    assert_same(loaded["all/float16"][[5, 1], ::-2].compute(), arrays["float16"][[5, 1], ::-2])
    assert not any(name.startswith(".") for name in listing(path))


def test_loading_is_lazy_and_a_checkpoint_can_replace_its_own_source(path):
    tsckpt.save(path, {"w": np.arange(6)})
    tsckpt.dask.save(path, {"w": tsckpt.dask.load(path, chunks=2)["w"] * 2})
    assert tsckpt.dask.load(path, "w")["w"].sum().compute() == 30
    os.unlink(tsckpt.open(path).files[-1])
    w = tsckpt.dask.load(path, chunks=2)["w"]
    assert w[:2].sum().compute() == 2
    with pytest.raises(errors.NotFoundError):
        w.compute()


def test_failed_save_leaves_the_old_checkpoint_and_no_debris(path):
    tsckpt.save(path, {"old": 1})
    before, x = listing(path), da.arange(6, chunks=2)
    with pytest.raises(ZeroDivisionError), pytest.importorskip("dask").config.set(scheduler="sync"):
        tsckpt.dask.save(path, {"w": x.map_blocks(lambda b: b + 1 // int(b[0] - 2), meta=x._meta)})
    with pytest.raises(errors.InvalidArgumentError, match="compute_chunk_sizes"):
        tsckpt.dask.save(path, {"w": x[x > 2]})
    assert (listing(path), tsckpt.load(path)) == (before, {"old": 1})


def test_save_survives_a_killed_worker(tmp_path):
    fuse, root = tmp_path / "fuse", tmp_path / "run/.model.parts"
    fuse.touch()

    def die_once(block):
        if root.exists() and len(os.listdir(root)) >= 4:  # some of its receipts die with it
            try:
                fuse.unlink()
                os.kill(os.getpid(), signal.SIGKILL)
            except FileNotFoundError:
                pass
        return block

    x = da.arange(40_000, chunks=1000)
    with cluster():
        tsckpt.dask.save(tmp_path / "run/model", {"x": x.map_blocks(die_once, meta=x._meta)})
        loaded = tsckpt.dask.load(tmp_path / "run", chunks=7000)["x"].compute()
    assert not fuse.exists() and not root.exists()
    assert_same(loaded, np.arange(40_000))


@pytest.mark.large
def test_array_four_times_the_workers_memory(path):
    side = 23_200  # 4 GiB of float64, against two workers of 512 MiB
    rows, columns = da.arange(side, chunks=145, dtype="f8"), da.arange(side, chunks=-1, dtype="f8")
    with cluster(memory_limit="512MiB"):
        tsckpt.dask.save(path, {"w": rows[:, None] * side + columns})
        w = tsckpt.dask.load(path, chunks=(1450, 2320))["w"]
        expected = rows.rechunk(1450)[:, None] * side + columns.rechunk(2320)
        assert (w == expected).all().compute()


def test_task_that_arrays_share_runs_once(path):
    draw = da.from_delayed(pytest.importorskip("dask").delayed(np.random.rand)(4), (4,), float)
    tsckpt.dask.save(path, {"a": draw + 0, "b": draw * 1})
    assert_same(*tsckpt.load(path).values())
