"""A format is a class and a line in the registry. This toy one has a line of text per tensor."""

import math

import numpy as np
import pytest

import tsckpt
from tests.support import assert_same
from tsckpt import cli, tools
from tsckpt._core import dtypes
from tsckpt._core.errors import Subject
from tsckpt._formats import registry
from tsckpt._formats.base import Format
from tsckpt._formats.flat import FlatReader
from tsckpt._kernels.encoding._index import Entry

TENSORS = {"bias": np.float32([1, 2]), "kernel": np.arange(6, dtype=np.int16).reshape(2, 3)}


class ToyReader(FlatReader):
    """Each tensor is a line such as "kernel int16 2 3", and then its bytes."""

    def _read_entries(self, source, shard):
        entries, offset = {}, 0
        while offset < source.size:
            head = source.read(offset, min(100, source.size - offset), Subject("a heading"))
            line = head[: head.index(b"\n") + 1]
            name, dtype_name, *dims = line.decode().split()
            dtype, shape = dtypes.BY_NAME[dtype_name], tuple(map(int, dims))
            size = math.prod(shape) * dtype.itemsize
            entries[name] = Entry(dtype.code, shape, shard, offset + len(line), size)
            offset += len(line) + size
        return entries


class ToyFormat(Format):
    name = "toy"
    suffix = ".toy"

    def open(self, fs, location, options):
        return ToyReader(fs, location, options)


@pytest.fixture
def toy(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "FORMATS", [*registry.FORMATS, ToyFormat()])
    with open(path := str(tmp_path / "model.toy"), "wb") as file:
        for name, array in TENSORS.items():
            heading = " ".join(map(str, [name, array.dtype, *array.shape]))
            file.write(f"{heading}\n".encode() + array.tobytes())
    return path


def test_open_and_load(toy, tmp_path):
    with tsckpt.open(tmp_path) as checkpoint:
        assert (checkpoint.format, checkpoint.path, checkpoint.verify()) == ("toy", toy, [])
        assert_same(checkpoint["kernel"][:, 1], TENSORS["kernel"][:, 1])
    assert_same(tsckpt.load(toy), TENSORS)


def test_ls(toy, capsys):
    assert cli.main(["ls", toy]) == 0
    assert f"2 tensors, 8 values, 20 B (toy) in {toy}" in capsys.readouterr().out


def test_convert_and_diff(toy, path):
    tools.convert(toy, path)
    assert_same(tsckpt.load(path), TENSORS)
    assert tools.diff(toy, path).same
    tsckpt.save(path, TENSORS | {"bias": np.float32([1, 3])})
    assert [change.name for change in tools.diff(toy, path).changed] == ["bias"]


def test_it_cannot_be_written(toy):
    with pytest.raises(tsckpt.errors.InvalidArgumentError, match="not 'toy'"):
        tsckpt.save(toy, TENSORS, format="toy")
