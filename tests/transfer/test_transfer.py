import itertools
import threading

import numpy as np
import pytest

import tsckpt
from tests import forge
from tests.support import assert_same, flip_byte, random_tensor, through_python
from tsckpt import errors, ops
from tsckpt._formats.tensorflow.v2.index import encode_chunk_crcs
from tsckpt._storage.local.filesystem import LocalFile
from tsckpt._transfer import workers
from tsckpt._transfer.byte_range import ChunkCrcs


def test_tasks_run_in_parallel():
    barrier, seen = threading.Barrier(3, timeout=30), []

    def task(_):
        seen.append(barrier.wait())
        return 0

    workers.run([task] * 3, threads=3)
    assert sorted(seen) == [0, 1, 2]


def test_first_failure_stops_the_work():
    done = []
    tasks = (lambda _, i=i: done.append(i) or 1 // (i - 20) for i in itertools.count())
    with pytest.raises(ZeroDivisionError):
        workers.run(tasks, threads=3)
    assert 20 in done


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("save", ["save", "ops"])
def test_file_that_is_not_cached_is_read_in_long_segments(path, monkeypatch, save, verify):
    array = random_tensor("float64", (4300, 1001))
    tsckpt.save(path, {"w": array}) if save == "save" else ops.SaveV2(path, ["w"], [""], [array])
    monkeypatch.setattr(LocalFile, "is_cached", lambda *_: False)
    monkeypatch.setattr(LocalFile, "direct", lambda _: None)
    reads = record_reads(monkeypatch)
    for index in np.s_[..., 5:, ::2]:
        assert_same(tsckpt.open(path, verify=verify)["w"][index], array[index])
    assert max(reads) == 16 << 20


def test_a_small_file_in_a_store_is_read_in_one_request(monkeypatch):
    pytest.importorskip("fsspec")
    from tsckpt._storage.remote.download import Download

    array = random_tensor("uint8", (1_900_000,))
    tsckpt.save(url := "memory://transfer/model", {"w": array})
    checkpoint, read, sizes = tsckpt.open(url), Download.read_some, []
    monkeypatch.setattr(Download, "read_some", lambda *call: sizes.append(n := read(*call)) or n)
    assert_same(checkpoint["w"].read(), array)
    assert sizes == [array.size]


def record_reads(monkeypatch):
    through_python(monkeypatch)
    read, sizes = LocalFile.read_some, []
    monkeypatch.setattr(
        LocalFile, "read_some", lambda f, at, to: sizes.append(len(to)) or read(f, at, to)
    )
    return sizes


def test_part_is_verified_without_reading_the_rest(path, monkeypatch):
    array = random_tensor("float32", (1000, 4000))
    tsckpt.save(path, {"w": array})
    flip_byte(f"{path}.data-00000-of-00001", 500 * 16_000)
    stored, reads = tsckpt.open(path)["w"], record_reads(monkeypatch)
    assert_same(stored[100:110], array[100:110])
    assert sum(reads) < array[100:110].nbytes + 2 * 65_536
    with pytest.raises(errors.DataLossError, match="checksum"):
        stored[500, -1]


def test_without_chunk_checksums_only_the_first_part_costs_a_pass(path, monkeypatch):
    array = random_tensor("float32", (1000, 4000))
    ops.SaveV2(path, ["w"], [""], [array])
    stored, reads = tsckpt.open(path)["w"], record_reads(monkeypatch)
    assert_same([stored[1], stored[900]], array[[1, 900]])
    assert array.nbytes < sum(reads) <= array.nbytes + 2 * 65_536


def test_chunk_checksums_that_do_not_match_the_entry_are_ignored(path):
    right, wrong = bytes(200_000), b"\1" + bytes(199_999)
    listed = encode_chunk_crcs(ChunkCrcs(65_536, forge.chunk_crcs(wrong, 65_536)))
    entries = {b"w": forge.entry(4, (200_000,), right, other_fields=listed)}
    forge.v2(path, entries, right)
    assert tsckpt.open(path)["w"][0] == 0
    forge.v2(path, entries, wrong)
    with pytest.raises(errors.DataLossError, match="checksum"):
        tsckpt.open(path)["w"][0]


def test_long_transposed_rows_go_in_longer_segments_and_keep_chunk_checksums(path, monkeypatch):
    array = random_tensor("float32", (40_001, 1, 50)).T
    through_python(monkeypatch)
    write, sizes = LocalFile.write_some, []
    monkeypatch.setattr(
        LocalFile, "write_some", lambda f, at, b: sizes.append(len(b)) or write(f, at, b)
    )
    tsckpt.save(path, {"w": array})
    stored, reads = tsckpt.open(path)["w"], record_reads(monkeypatch)
    assert_same(stored[30], array[30])
    assert sum(reads) < 2 * array[30].nbytes
    assert max(sizes) >= 16 * array[30].nbytes
    assert_same(stored[...], array)


def test_iterating_reads_each_byte_about_once(path, monkeypatch):
    array = random_tensor("float32", (9000, 60))
    tsckpt.save(path, {"w": array})
    stored, reads = tsckpt.open(path)["w"], record_reads(monkeypatch)
    assert_same(np.stack(list(stored)), array)
    assert sum(reads) < 1.5 * array.nbytes
