"""Small tensors share their system calls, whichever way they come."""

import os

import pytest

import tsckpt
from tests.support import assert_same, flip_byte, random_tensor, through_python
from tsckpt import errors, ops, tools
from tsckpt._formats.tensorflow.v2.writer import V2Writer
from tsckpt._storage.local.filesystem import LocalFile

KINDS = ["float32", "bfloat16", "qint8", "bool"]
TENSORS = {f"é{i}": random_tensor(KINDS[i % 4], (i % 7, 90), i) for i in range(3000)}
TENSORS |= {"transposed": TENSORS["é4"].T, "strings": random_tensor("string", (9,))}
NAMES, WHOLE = list(TENSORS), [""] * len(TENSORS)


@pytest.fixture
def calls(monkeypatch):
    """The names of the calls that move bytes."""
    through_python(monkeypatch)
    made = []
    for method in LocalFile.read_some, LocalFile.write_some:

        def counted(*arguments, method=method):
            made.append(method.__name__)
            return method(*arguments)

        monkeypatch.setattr(LocalFile, method.__name__, counted)
    return made


@pytest.fixture
def alone(monkeypatch):
    """The tensors that were written by themselves, which a buffer could hide from `calls`."""
    names, write = [], V2Writer._write_item
    monkeypatch.setattr(V2Writer, "_write_item", lambda s, i: names.append(i.name) or write(s, i))
    return names


def add_each(path):
    with tsckpt.Writer(path) as writer:
        for name, value in TENSORS.items():
            writer.add(name, value)


WRITERS = {
    "save": lambda path: tsckpt.save(path, TENSORS),
    "shards": lambda path: tsckpt.save(path, TENSORS, max_shard_bytes=1_000_000),
    "generator": lambda path: tsckpt.save(path, iter(TENSORS.items())),
    "Writer": add_each,
    "ops": lambda path: ops.SaveV2(path, NAMES, WHOLE, TENSORS.values()),
    "parts": lambda path: tsckpt.commit_parts(path, [tsckpt.save_part(path, TENSORS)]),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_writes_are_batched(path, calls, alone, writer):
    WRITERS[writer](path)
    assert 0 < calls.count("write_some") < 15
    assert 0 < len(alone) < 15
    assert_same(tsckpt.load(path), TENSORS)


def test_batches_keep_to_the_shard_limit(path):
    WRITERS["shards"](path)
    assert 990_000 < max(map(os.path.getsize, tsckpt.open(path).files)) <= 1_000_000


def restore(path):
    types = [array.dtype for array in TENSORS.values()]
    return dict(zip(NAMES, ops.RestoreV2(path, NAMES, WHOLE, types), strict=True))


READERS = {
    "load": lambda path: assert_same(tsckpt.load(path), TENSORS),
    "like": lambda path: assert_same(tsckpt.load(path, like=TENSORS), TENSORS),
    "ops": lambda path: assert_same(restore(path), TENSORS),
    "verify": lambda path: tsckpt.open(path).verify(),
    "tools": lambda path: tools.verify(path),
}


@pytest.mark.parametrize("reader", READERS)
def test_reads_are_batched(path, calls, reader):
    WRITERS["shards"](path)
    calls.clear()
    READERS[reader](path)
    assert 0 < calls.count("read_some") < 30


@pytest.mark.parametrize(
    "options", [{"format": "v1"}, {"format": "npz"}, {"format": "safetensors"}]
)
@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_other_formats_are_batched_too(path, calls, options, is_streamed):
    path += "" if options["format"] == "v1" else f".{options['format']}"
    tensors = {
        f"é{i}": random_tensor(["float32", "int16"][i % 2], (1 + i % 7, 90), i) for i in range(3000)
    }
    tsckpt.save(path, iter(tensors.items()) if is_streamed else tensors, **options)
    assert len(calls) < 30
    assert tsckpt.open(path).verify() == []
    assert_same(tsckpt.load(path), tensors)
    assert len(calls) < 200


def test_a_writer_ends_if_a_batch_cannot_be_written(path, monkeypatch):
    writer = tsckpt.Writer(path)
    writer.add("small", TENSORS["é1"])
    monkeypatch.setattr(V2Writer, "_write_item", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        writer.add("other", 1)
    with pytest.raises(errors.InvalidArgumentError, match="failed already"):
        writer.close()


def test_damage_in_a_batch_is_pinned_on_its_tensor(path):
    tsckpt.save(path, TENSORS)
    flip_byte(tsckpt.open(path).files[1], 100)
    with pytest.raises(errors.DataLossError, match="tensor 'é1' fails its checksum"):
        tsckpt.load(path)
    assert [problem.tensor for problem in tsckpt.open(path).verify()] == ["é1"]
