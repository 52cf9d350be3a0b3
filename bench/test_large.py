"""One tensor of 1 GiB."""

import os

import numpy as np
import pytest
import safetensors.numpy

import tsckpt
from bench.conftest import Peer
from bench.peers import holds, safetensors_saver, tensorflow_loader, tensorflow_saver, tsckpt_saver

SIDE = 16384


@pytest.fixture(scope="module")
def arrays():
    return {"w": np.random.default_rng(0).random((SIDE, SIDE), np.float32)}


def test_save(race, tf, path, empty_folder, arrays):
    peers = [
        Peer("TensorFlow", tensorflow_saver(tf, path, arrays), 3),
        Peer("safetensors", safetensors_saver(f"{path}.safetensors", arrays), 1.2),
    ]
    race("Save 1 GiB", tsckpt_saver(path, arrays), peers, holds(arrays), empty_folder, memory=True)


def test_durable_save(race, path, empty_folder, arrays):
    def write_and_sync():
        with open(path, "wb", buffering=0) as file:
            assert file.write(arrays["w"]) == 2**30
            os.fsync(file.fileno())
        return np.memmap(path, np.float32, "r", shape=(SIDE, SIDE))

    ours = tsckpt_saver(path, arrays, durable=True)
    peers = [Peer("write, fsync", write_and_sync, 1.4)]
    race("Save 1 GiB, durable", ours, peers, holds(arrays), empty_folder, memory=True)


@pytest.mark.parametrize("rows", [SIDE, 8 * SIDE])
def test_transposed_save(race, path, empty_folder, arrays, rows):
    transposed = {"w": arrays["w"].reshape(rows, -1).T}
    peers = [Peer("NumPy copy first", lambda: tsckpt_saver(path, {"w": transposed["w"].copy()})())]
    ours = tsckpt_saver(path, transposed)
    race(
        f"Save 1 GiB of {rows:,} rows, transposed",
        ours,
        peers,
        holds(transposed),
        empty_folder,
        memory=True,
        rounds=3,
    )


def test_load(race, tf, path, arrays):
    tsckpt.save(path, arrays)
    safetensors.numpy.save_file(arrays, f"{path}.safetensors")
    np.save(f"{path}.npy", arrays["w"])
    peers = [
        Peer("TensorFlow", tensorflow_loader(tf, path, arrays), 3),
        Peer("safetensors", lambda: safetensors.numpy.load_file(f"{path}.safetensors"), 5),
        Peer("np.load", lambda: np.load(f"{path}.npy"), 1.2),
    ]
    race("Load 1 GiB", lambda: tsckpt.load(path), peers, holds(arrays), memory=True)


def test_cold_load(race, path, arrays):
    tsckpt.save(path, arrays)
    data = f"{path}.data-00000-of-00001"

    def drop_cache():
        with open(data, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    peers = [Peer("plain read", lambda: np.fromfile(data, np.float32).reshape(SIDE, SIDE), 1)]
    race(
        "Load 1 GiB, cold cache",
        lambda: tsckpt.load(path),
        peers,
        holds(arrays),
        drop_cache,
        memory=True,
    )


@pytest.fixture(params=["float32", "int32", "int64", "float16"])
def v1_case(request, arrays):
    if request.param == "float32":
        return "1 GiB float32", arrays, 20
    scale = 1 if request.param == "float16" else 2**20
    fewer = arrays["w"][:4096]  # V1 refuses a slice of over 214M integers
    return f"64M {request.param}", {"w": ((fewer - 0.5) * scale).astype(request.param)}, 5


def test_v1_save(race, tf, path, empty_folder, v1_case):
    work, arrays, target = v1_case
    ours = tsckpt_saver(path, arrays, format="v1")
    peers = [Peer("TensorFlow", tensorflow_saver(tf, path, arrays, "v1"), target)]
    race(f"V1 save, {work}", ours, peers, holds(arrays), empty_folder, memory=True, rounds=3)


def test_v1_load(race, tf, path, v1_case):
    work, arrays, target = v1_case
    tsckpt.save(path, arrays, format="v1")
    peers = [Peer("TensorFlow", tensorflow_loader(tf, path, arrays), target)]
    race(f"V1 load, {work}", lambda: tsckpt.load(path), peers, holds(arrays), memory=True, rounds=3)


@pytest.mark.parametrize(
    ("work", "index", "spec", "targets"),
    [
        ("256 of 16,384 rows", np.s_[5000:5256], "5000,256:-", (50, 1 / 1.5)),
        ("one eighth of the columns", np.s_[:, 2048:4096], "-:2048,2048", (4, None)),
    ],
)
def test_part(race, tf, path, arrays, work, index, spec, targets):
    tsckpt.save(path, arrays)
    safetensors.numpy.save_file(arrays, f"{path}.safetensors")

    def ours():
        with tsckpt.open(path) as checkpoint:
            return checkpoint["w"][index]

    def with_safetensors():
        with safetensors.safe_open(f"{path}.safetensors", "np") as file:
            return file.get_slice("w")[index]

    peers = [
        Peer(
            "TensorFlow", tensorflow_loader(tf, path, arrays, f"{SIDE} {SIDE} {spec}"), targets[0]
        ),
        Peer("safetensors", with_safetensors, targets[1]),
    ]
    race(f"Open, read {work}", ours, peers, holds({"w": arrays["w"][index]}), memory=True)


def test_join(race, tf, path, arrays):
    w, starts = arrays["w"], range(0, SIDE, SIDE // 8)
    pieces = (tsckpt.Piece(w[:, i : i + SIDE // 8], shape=w.shape, start=(0, i)) for i in starts)
    tsckpt.save(path, (("w", piece) for piece in pieces))
    peers = [Peer("TensorFlow", tensorflow_loader(tf, path, arrays), 4)]
    race(
        "Join 8 column slices into 1 GiB",
        lambda: tsckpt.load(path),
        peers,
        holds(arrays),
        memory=True,
    )
