"""One large tensor, against other libraries: 256 MiB, or in the races of --large, 1 GiB.

Plain saves and loads run only with --large, since test_against_c.py has them too.
"""

import functools
import os

import numpy as np
import pytest
import safetensors.numpy

import tsckpt
from bench.peers import (
    data_file,
    holds,
    safetensors_saver,
    tensorflow_loader,
    tensorflow_saver,
    tsckpt_saver,
)
from bench.race import Peer, evict, race, warm

COLUMNS = 16384


@pytest.fixture
def arrays(request):
    rows = COLUMNS if request.node.get_closest_marker("large") else COLUMNS // 4
    return {"w": np.random.default_rng(0).random((rows, COLUMNS), np.float32)}


@pytest.fixture
def large_race(arrays):
    size = arrays["w"].nbytes

    def large_race(work, *arguments, **options):
        race(f"{size >> 20:,} MiB, {work}", *arguments, touched=3 * size, memory=True, **options)

    return large_race


@pytest.mark.large
def test_save(large_race, tf, path, empty_folder, arrays):
    peers = [
        Peer("TensorFlow", tensorflow_saver(tf, path, arrays)),
        Peer("safetensors", safetensors_saver(f"{path}.safetensors", arrays)),
    ]
    large_race("unsynced save", tsckpt_saver(path, arrays), peers, holds(arrays), empty_folder)


@pytest.mark.large
def test_durable_save(large_race, path, empty_folder, arrays):
    def write_and_sync():
        with open(path, "wb", buffering=0) as file:
            assert file.write(arrays["w"]) == arrays["w"].nbytes
            os.fsync(file.fileno())
        return np.memmap(path, np.float32, "r", shape=arrays["w"].shape)

    ours, peers = tsckpt_saver(path, arrays, True), [Peer("write, fsync", write_and_sync)]
    large_race("durable save", ours, peers, holds(arrays), empty_folder)


@pytest.mark.parametrize("columns", [COLUMNS, COLUMNS // 8])
def test_transposed_save(large_race, path, empty_folder, arrays, columns):
    transposed = {"w": arrays["w"].reshape(-1, columns).T}
    peers = [Peer("NumPy copy first", lambda: tsckpt_saver(path, {"w": transposed["w"].copy()})())]
    work, ours = f"save {columns:,} columns transposed", tsckpt_saver(path, transposed)
    large_race(work, ours, peers, holds(transposed), empty_folder, rounds=3)


@pytest.mark.large
def test_load(large_race, tf, path, arrays):
    tsckpt_saver(path, arrays)()
    other = safetensors_saver(f"{path}.safetensors", arrays)()
    np.save(f"{path}.npy", arrays["w"])
    peers = [
        Peer("TensorFlow", tensorflow_loader(tf, path, arrays)),
        Peer("safetensors", lambda: safetensors.numpy.load_file(other)),
        Peer("np.load", lambda: np.load(f"{path}.npy")),
    ]
    prepare = functools.partial(warm, data_file(path))
    large_race("warm load", lambda: tsckpt.load(path), peers, holds(arrays), prepare)


@pytest.mark.large
def test_cold_load(large_race, path, arrays):
    tsckpt.save(path, arrays)
    data = data_file(path)
    peers = [Peer("plain read", lambda: np.fromfile(data, np.float32).reshape(-1, COLUMNS))]
    large_race("cold load", lambda: tsckpt.load(path), peers, holds(arrays), lambda: evict(data))


@pytest.fixture(params=["float32", "int32", "int64", "float16"])
def v1_case(request, arrays):
    if request.param == "float32":
        return "float32", arrays
    scale = 1 if request.param == "float16" else 2**20
    fewer = arrays["w"][: len(arrays["w"]) // 4]  # V1 refuses a slice of over 214M integers
    work = f"a quarter of it as {request.param}"
    return work, {"w": ((fewer - 0.5) * scale).astype(request.param)}


def test_v1_save(large_race, tf, path, empty_folder, v1_case):
    work, arrays = v1_case
    ours = tsckpt_saver(path, arrays, format="v1")
    peers = [Peer("TensorFlow", tensorflow_saver(tf, path, arrays, "v1"))]
    large_race(f"V1 save, {work}", ours, peers, holds(arrays), empty_folder, rounds=3)


def test_v1_load(large_race, tf, path, v1_case):
    work, arrays = v1_case
    tsckpt_saver(path, arrays, format="v1")()
    peers = [Peer("TensorFlow", tensorflow_loader(tf, path, arrays))]
    large_race(f"V1 load, {work}", lambda: tsckpt.load(path), peers, holds(arrays), rounds=3)


@pytest.mark.parametrize("part", ["rows", "columns"])
def test_part(large_race, tf, path, arrays, part):
    tsckpt_saver(path, arrays)()
    other, rows = safetensors_saver(f"{path}.safetensors", arrays)(), len(arrays["w"])
    work, index, spec = {
        "rows": ("1/64 of the rows", np.s_[1000 : 1000 + rows // 64], f"1000,{rows // 64}:-"),
        "columns": ("1/8 of the columns", np.s_[:, 2048:4096], "-:2048,2048"),
    }[part]

    def ours():
        with tsckpt.open(path) as checkpoint:
            return checkpoint["w"][index]

    def with_safetensors():
        with safetensors.safe_open(other, "np") as file:
            return file.get_slice("w")[index]

    with_tensorflow = tensorflow_loader(tf, path, arrays, f"{rows} {COLUMNS} {spec}")
    peers = [
        Peer("TensorFlow", with_tensorflow),
        Peer("safetensors", with_safetensors),
    ]
    large_race(f"open and read {work}", ours, peers, holds({"w": arrays["w"][index]}))


def test_join(large_race, tf, path, arrays):
    w, width = arrays["w"], COLUMNS // 8
    starts = range(0, COLUMNS, width)
    pieces = (tsckpt.Piece(w[:, i : i + width], shape=w.shape, start=(0, i)) for i in starts)
    tsckpt.save(path, (("w", piece) for piece in pieces), durable=False)
    peers = [Peer("TensorFlow", tensorflow_loader(tf, path, arrays))]
    large_race("join 8 column slices", lambda: tsckpt.load(path), peers, holds(arrays))
