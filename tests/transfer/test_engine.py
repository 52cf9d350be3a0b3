"""The native engine: what it promises beyond moving the right bytes."""

import ctypes
import errno
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import tsckpt
from tests.forge import chunk_crcs
from tests.support import assert_same, flip_byte, listing, random_tensor, through_python
from tsckpt import errors
from tsckpt._api.checkpoint import reader_of
from tsckpt._kernels.encoding import _crc32c
from tsckpt._storage.local.filesystem import LocalFile, LocalFileSystem, calls
from tsckpt._storage.staging import new_staging
from tsckpt._transfer import copying
from tsckpt._transfer.output import Checksums, Output, Stream
from tsckpt._transfer.workers import Threads

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
MIB = 1 << 20


@pytest.fixture(scope="module")
def model():
    """Large and small tensors that end anywhere within pages and segments."""
    sizes = [5 * MIB + 1, 3, 200_001, 9 * MIB - 7, 70_000, 0, 4 * MIB, 131_072, 3 * MIB + 4095]
    return {f"t{i}": random_tensor("uint8", (size,), i) for i, size in enumerate(sizes)}


@pytest.fixture
def moves(monkeypatch):
    """Of each read and write: its method's name, its size, and whether it was direct."""
    through_python(monkeypatch)
    made = []
    for method in LocalFile.read_some, LocalFile.write_some:

        def noted(file, offset, memory, method=method):
            made.append((method.__name__, len(memory), file._buffered is not None))
            return method(file, offset, memory)

        monkeypatch.setattr(LocalFile, method.__name__, noted)
    return made


def direct_share(moves):
    return sum(size for _, size, direct in moves if direct) / sum(size for _, size, _ in moves)


def contents(path):
    return [Path(file).read_bytes() for file in tsckpt.open(path).files]


@pytest.fixture
def has_direct_io(tmp_path):
    try:
        os.close(os.open(tmp_path / "probe", os.O_RDWR | os.O_CREAT | os.O_DIRECT))
    except OSError:
        pytest.skip("the temporary folder's file system has no direct I/O")
    os.remove(tmp_path / "probe")


def test_streams_of_every_kind_are_checksummed_across_segments(tmp_path):
    data = random_tensor("uint8", (6, 700_001))
    flat = data.tobytes()

    def fill(start, out, _):
        out[:] = flat[start : start + len(out)]

    streams = [
        Stream(data.nbytes, data),
        Stream(0, b""),
        Stream(data.nbytes, np.asfortranarray(data)),
        Stream(data.nbytes, fill),
        Stream.in_parts([700_001] * 6, lambda number, _: data[number].tobytes(), 0),
    ]
    staging = new_staging(LocalFileSystem("/"), str(tmp_path / "out"), durable=False)
    output = Output(staging.create(), Threads(3, 3))
    sums = [Checksums(stream.size) for stream in streams]
    for stream, checksums in zip(streams, sums, strict=True):
        output.write(b"odd")
        output.queue(stream, checksums)
    expected = [flat[: stream.size] for stream in streams]
    assert Path(output.finish()).read_bytes() == b"".join(b"odd" + one for one in expected)
    assert [one.chunks.packed for one in sums] == [chunk_crcs(one, 65_536) for one in expected]


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize("ending", ["", ".npz"])
@pytest.mark.parametrize("size", [1000, 5 * MIB])
def test_what_is_written_matches_its_checksum_while_the_array_changes(path, size, ending, durable):
    weights, done = np.zeros(size, np.int32), threading.Event()

    def train():
        while not done.is_set():
            np.add(weights, 1, out=weights)

    (trainer := threading.Thread(target=train)).start()
    try:
        for _ in range(4):
            tsckpt.save(path + ending, {"w": weights}, durable=durable)
            tsckpt.save(f"{path}-v1", {"w": weights.view(np.float32)}, format="v1", durable=False)
            assert tsckpt.open(path + ending).verify() == tsckpt.open(f"{path}-v1").verify() == []
    finally:
        done.set()
        trainer.join()


@linux
@pytest.mark.parametrize("options", [{}, {"max_shard_bytes": 6 * MIB}, {"format": "safetensors"}])
def test_durable_saves_are_direct_and_make_the_same_files(
    path, has_direct_io, model, options, request
):
    path += ".safetensors" if "format" in options else ""
    tsckpt.save(path, model, durable=False, **options)
    buffered = contents(path)
    tsckpt.save(path, model, **options)
    assert contents(path) == buffered
    moves = request.getfixturevalue("moves")
    tsckpt.save(path, model, **options)
    assert direct_share(moves) > 0.95
    assert contents(path) == buffered
    moves.clear()
    tsckpt.save(path, model, durable=False, **options)
    assert direct_share(moves) == 0


@linux
@pytest.mark.parametrize("is_cached", [False, True])
def test_only_a_file_that_is_not_cached_is_read_directly(
    path, has_direct_io, model, monkeypatch, is_cached, request
):
    tsckpt.save(path, model)
    monkeypatch.setattr(LocalFile, "is_cached", lambda *_: is_cached)
    assert_same(tsckpt.load(path), model)
    moves = request.getfixturevalue("moves")
    assert_same(tsckpt.load(path), model)
    assert direct_share(moves) == (0 if is_cached else pytest.approx(1, abs=0.01))


@linux
@pytest.mark.parametrize("ending", ["", ".safetensors"])
def test_a_first_load_is_direct_and_a_second_fills_the_cache(
    path, has_direct_io, model, moves, ending
):
    tsckpt.save(path := path + ending, model)
    data, shares = tsckpt.open(path).files[-1], []
    if subprocess.check_output(["stat", "-fc%T", data], text=True).strip() == "tmpfs":
        pytest.skip("tmpfs is always cached")
    for _ in range(2):  # dropping the cache makes it a first load again
        with open(data, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        for _ in range(2):
            moves.clear()
            assert_same(tsckpt.load(path), model)
            shares.append(round(direct_share(moves), 1))
        offsets = range(0, os.path.getsize(data), MIB)
        assert all(map(LocalFileSystem("/").open(data).is_cached, offsets))
    assert shares == [1, 0, 1, 0]


@pytest.fixture(params=list(_crc32c.crc32c_by_routine(b"")))
def streamed(request, monkeypatch):
    """Has any read from the cache count as large, with each CRC routine of this CPU."""
    monkeypatch.setattr(copying, "_MIN_STREAMED_BYTES", 0)
    _crc32c.use_routine(request.param)
    yield
    _crc32c.use_routine(list(_crc32c.crc32c_by_routine(b""))[-1])


@pytest.mark.parametrize("skew", [0, 1, 16, 63])
def test_a_streamed_read_fills_exactly_its_array(path, streamed, skew):
    sizes = [(2 << 20) + extra for extra in (0, 1, 63, 127, 128, 255, 256, 321, 65_535)]
    saved = {str(size): random_tensor("uint8", (size,), size) for size in sizes}
    tsckpt.save(path, saved, durable=False)
    padded = {name: np.zeros(int(name) + 128, np.uint8) for name in saved}
    tsckpt.load(path, into={name: one[skew : skew - 128] for name, one in padded.items()})
    for name, one in padded.items():
        assert_same(one, np.pad(saved[name], (skew, 128 - skew)))


@pytest.mark.parametrize("at", [0, 70, MIB + 5, 4 * MIB - 1])
def test_a_streamed_read_finds_a_flipped_bit_and_a_truncation(path, streamed, at):
    tsckpt.save(path, {"w": np.ones(4 * MIB, np.uint8)}, durable=False)
    checkpoint = tsckpt.open(path)
    flip_byte(data := checkpoint.files[1], at)
    with pytest.raises(tsckpt.errors.DataLossError, match="fails its checksum"):
        checkpoint["w"].read()
    os.truncate(data, at)
    with pytest.raises(tsckpt.errors.DataLossError, match="cut off"):
        checkpoint["w"].read()


@linux
def test_columns_are_read_through_the_cache_as_the_others_may_come_next(
    path, has_direct_io, moves, monkeypatch
):
    tsckpt.save(path, {"w": np.ones((4096, 8192), np.uint8)})
    monkeypatch.setattr(LocalFile, "is_cached", lambda *_: False)
    for index, share in (np.s_[:, :4096], 0), (np.s_[5:3000], 1):
        moves.clear()
        assert tsckpt.open(path)["w"][index].all()
        assert direct_share(moves) == pytest.approx(share, abs=0.01)


@linux
def test_it_is_known_whether_a_file_is_cached(path, has_direct_io):
    with open(path, "wb", buffering=0) as file:
        file.write(bytes(MIB))
        assert LocalFileSystem("/").open(path).is_cached(MIB - 1)
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    kind = subprocess.check_output(["stat", "-fc%T", path], text=True).strip()
    assert LocalFileSystem("/").open(path).is_cached(MIB - 1) == (kind == "tmpfs")


@linux
def test_direct_reads_find_damage_and_outlast_a_replacement(path, model, monkeypatch):
    monkeypatch.setattr(LocalFile, "is_cached", lambda *_: False)
    tsckpt.save(path, model)
    held = tsckpt.open(path)
    tsckpt.save(path, {name: ~array for name, array in model.items()})
    assert held.verify() == []
    opened = tsckpt.open(path)
    os.truncate(opened.files[1], os.path.getsize(opened.files[1]) - 5)
    assert [(one.tensor, "cut off" in str(one)) for one in opened.verify()] == [("t8", True)]


@linux
@pytest.mark.parametrize("refused", ["opening", "moving"])
def test_a_file_system_that_refuses_direct_io_gets_the_usual_kind(
    path, model, monkeypatch, refused
):
    import fcntl

    def refuse(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    def unless_direct(call):
        def checked(descriptor, *rest):
            is_direct = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT
            return (refuse if is_direct else call)(descriptor, *rest)

        return checked

    through_python(monkeypatch)
    monkeypatch.setattr(LocalFile, "is_cached", lambda *_: False)
    if refused == "opening":
        monkeypatch.setattr(calls, "direct_open_args", refuse)
    for name in "read_at", "write_at":
        monkeypatch.setattr(calls, name, unless_direct(getattr(calls, name)))
    tsckpt.save(path, model)
    assert_same(tsckpt.load(path), model)


@linux
def test_a_failure_of_any_write_of_a_large_save_leaves_the_old_checkpoint(path, model, monkeypatch):
    through_python(monkeypatch)
    write, calls_left = LocalFile.write_some, [0]

    def failing(*arguments):
        calls_left.append(calls_left[-1] - 1)
        if calls_left[-1] < 0:
            raise OSError(errno.EIO, "Input/output error")
        return write(*arguments)

    tsckpt.save(path, {"old": 1})
    before, descriptors = listing(path), len(os.listdir("/proc/self/fd"))
    monkeypatch.setattr(LocalFile, "write_some", failing)
    for allowed in range(7):
        calls_left.append(allowed)
        with pytest.raises(OSError, match="Input/output"):
            tsckpt.save(path, model)
        assert (tsckpt.load(path), listing(path)) == ({"old": 1}, before)
    assert len(os.listdir("/proc/self/fd")) <= descriptors


@linux
def test_no_write_escapes_the_tests_that_watch_them(path, model, moves):
    def system_calls():
        return int(re.search(r"syscw: (\d+)", Path("/proc/self/io").read_text())[1])

    tsckpt.save(path, model)  # which may write Python's own caches
    moves.clear()
    before = system_calls()
    tsckpt.save(path, model)
    assert system_calls() - before == sum(name == "write_some" for name, _, _ in moves) > 5


@linux
def test_a_failed_native_read_names_its_file(path, model, monkeypatch):
    tsckpt.save(path, model, durable=False)
    checkpoint, folder = tsckpt.open(path), os.open("/", os.O_RDONLY)
    os.dup2(folder, reader_of(checkpoint).shards[0].file().descriptor())
    with pytest.raises(IsADirectoryError, match=r"model\.data"):
        checkpoint["t3"].read()
    os.close(folder)


@linux
def test_helpers_finish_a_plan_while_another_thread_holds_the_gil(path):
    ones = {f"t{i}": np.ones(100_000 if i % 2 else 3 * MIB, np.uint8) for i in range(60)}
    tsckpt.save(path, ones, durable=False)
    targets = {name: np.zeros_like(array) for name, array in ones.items()}
    probe = ctypes.c_uint8.from_buffer(targets["t58"], 3 * MIB - 1)
    sleep_with_the_gil, seen = ctypes.PyDLL(None).usleep, []

    def hog(done, _):
        if not seen:
            deadline = time.monotonic() + 30
            while not targets["t4"][0] and time.monotonic() < deadline:
                time.sleep(0)
            interval = sys.getswitchinterval()
            sys.setswitchinterval(100)
            try:
                deadline = time.monotonic() + 30
                while not probe.value and time.monotonic() < deadline:
                    sleep_with_the_gil(1000)
                seen.append(probe.value)
            finally:
                sys.setswitchinterval(interval)

    tsckpt.load(path, into=targets, threads=2, progress=hog)
    assert seen == [1]


@pytest.mark.posix
def test_a_signal_stops_a_save_that_has_no_callback(path, monkeypatch):
    def interrupt(*_):
        if any(file.stat().st_size for file in Path(path).parent.iterdir()):
            signal.setitimer(signal.ITIMER_REAL, 0)
            sizes.extend(file.stat().st_size for file in Path(path).parent.iterdir())
            raise KeyboardInterrupt

    monkeypatch.setattr(LocalFile, "reserve", lambda *_: None)  # so that sizes show the progress
    previous, sizes = signal.signal(signal.SIGALRM, interrupt), []
    endless = {str(i): np.broadcast_to(np.uint8(1), 64 * MIB) for i in range(64)}
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
        with pytest.raises(KeyboardInterrupt):
            tsckpt.save(path, endless, threads=2)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert sum(sizes) < 64 * 64 * MIB
    assert listing(path) == []


def test_progress_comes_in_short_steps_in_the_calling_thread(path, model):
    total = sum(array.nbytes for array in model.values())
    for call in (
        lambda note: tsckpt.save(path, model, durable=False, threads=1, progress=note),
        lambda note: tsckpt.load(path, threads=1, progress=note),
    ):
        seen = []
        call(lambda done, of, seen=seen: seen.append((done, of)))
        assert seen[-1] == (total, total)
        assert max(np.diff([0, *(done for done, _ in seen)])) <= 4 * MIB
    threads = set()
    tsckpt.load(path, threads=4, progress=lambda *_: threads.add(threading.get_ident()))
    assert threads == {threading.get_ident()}


@pytest.mark.parametrize("start", [0, 1, 16, 31, 32, 4095])
def test_an_array_may_start_anywhere_in_its_page(path, model, start):
    tsckpt.save(path, {"w": model["t0"]}, durable=False)
    memory = np.zeros(model["t0"].size + 8192, np.uint8)
    first = -memory.ctypes.data % 4096 + start
    out = memory[first : first + model["t0"].size]
    assert_same(tsckpt.open(path)["w"].read(out=out), model["t0"])
    assert not memory[:first].any() and not memory[first + out.size :].any()


def test_an_error_names_the_damaged_chunk(path, model):
    tsckpt.save(path, model, durable=False)
    with open(tsckpt.open(path).files[1], "r+b") as file:
        file.seek(3 * 65_536 + 5)
        file.write(b"damage")
    with pytest.raises(
        errors.DataLossError, match=r"'t0' fails its checksum \(bytes 196608-262144"
    ):
        tsckpt.load(path)
