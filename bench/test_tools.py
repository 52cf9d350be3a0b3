"""The commands, against a plain load, and for those that write, a plain save, of the same bytes."""

import os
import shutil

import numpy as np
import pytest

import tsckpt
from bench.inputs import GPT2, SMALL, random_arrays
from bench.peers import data_file, holds
from bench.race import Peer, race, warm
from tsckpt import tools

INPUTS = {"GPT-2": GPT2, "50,000 of 1 KiB": SMALL}


class Pair:
    """Two checkpoints in which nearly every element differs, and a place for a third."""

    def __init__(self, folder, name):
        self.name, self.shapes, self.folder = name, INPUTS[name], folder / "out"
        self.a, self.b, self.out = (str(folder / name) for name in ("a", "b", "out/c"))
        for seed, path in enumerate([self.a, self.b]):
            tsckpt.save(path, random_arrays(self.shapes, seed), durable=False)

    def prepare(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        os.sync()
        warm(data_file(self.a), data_file(self.b))

    def race(self, command, ours, plain, check, name="load"):
        """`check` sees only the command's result, since the plain calls are checked elsewhere."""
        peers = [Peer(name, lambda: (None, plain()))]

        def check_ours(result):
            assert isinstance(result, tuple) or check(result)

        touched = 1100 << 20 if self.shapes is GPT2 else 256 << 20
        work = f"`{command}`, {self.name}"
        race(work, ours, peers, check_ours, self.prepare, rounds=3, touched=touched, memory=True)

    def last_rows(self):
        return [tsckpt.open(path)[max(self.shapes)][-1] for path in (self.a, self.b, self.out)]


@pytest.fixture(scope="module", params=INPUTS)
def pair(request, tmp_path_factory):
    yield Pair(folder := tmp_path_factory.mktemp("tools"), request.param)
    shutil.rmtree(folder)


def test_verify(pair):
    pair.race(
        "verify --finite",
        lambda: tools.verify(pair.a, finite=True),
        lambda: tsckpt.load(pair.a),
        lambda verdict: verdict.ok and verdict.tensor_count == len(pair.shapes),
    )


def test_diff(pair):
    pair.race(
        "diff",
        lambda: tools.diff(pair.a, pair.b),
        lambda: [tsckpt.load(pair.a), tsckpt.load(pair.b)],
        lambda difference: len(difference.changed) == len(pair.shapes),
    )


def test_convert(pair):
    pair.race(
        "convert",
        lambda: tools.convert(pair.a, pair.out),
        lambda: tsckpt.save(pair.out, arrays := tsckpt.load(pair.a)) or arrays,
        lambda _: tools.diff(pair.a, pair.out).same,
        "load and save",
    )


def test_convert_columns(folder):
    array, (source, out) = np.ones((8192, 4096), np.float32), (folder / name for name in "ab")
    columns = [
        ("w", tsckpt.Piece(array[:, at : at + 128], shape=array.shape, start=(0, at)))
        for at in range(0, 4096, 128)
    ]
    tsckpt.save(source, columns, durable=False)
    race(
        "`convert`, 128 MiB in 32 column slices",
        lambda: tools.convert(source, out, force=True),
        [Peer("load and save", lambda: tsckpt.save(out, tsckpt.load(source)))],
        lambda _: holds({"w": array})(str(out)),
        rounds=3,
        touched=256 << 20,
        memory=True,
    )


def test_average(pair):
    def plain():
        loaded = [tsckpt.load(pair.a), tsckpt.load(pair.b)]
        tsckpt.save(pair.out, loaded[0])
        return loaded

    def check(_):
        a, b, mean = pair.last_rows()
        return np.allclose((a + b) / 2, mean)

    pair.race(
        "average", lambda: tools.average([pair.a, pair.b], pair.out), plain, check, "load and save"
    )
