"""Network shares and buckets' mounts, modelled by the errors that they give."""

import errno
import os
import stat
import struct
import sys
import threading

import numpy as np
import pytest

import tsckpt
from tests.support import assert_same, listing, run_python, save_steps, start_python, through_python
from tsckpt import errors
from tsckpt._storage.local.filesystem import LocalFile, calls

pytestmark = [pytest.mark.posix, pytest.mark.usefixtures("no_pauses")]
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
NAMES_AND_LAYOUTS = [
    *[("m", {}), ("m", {"max_shard_bytes": 8}), ("m.safetensors", {}), ("m.npz", {})],
    *[("m", {"format": "v1"}), ("m", {"format": "v1", "max_shard_bytes": 12})],
]


def fail(monkeypatch, owner, name, code, times=10**9, after_effect=False):
    real, failures = getattr(owner, name), iter(range(times))

    def call(*arguments):
        if next(failures, None) is None:
            return real(*arguments)
        if after_effect:
            real(*arguments)
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(owner, name, call)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL, errno.EPERM, 524])
def test_locks_links_syncs_and_modes_may_be_refused(tmp_path, monkeypatch, code):
    for owner, name in (
        (calls, "try_lock"),
        (os, "link"),
        (calls, "sync"),
        (calls, "set_permissions"),
    ):
        fail(monkeypatch, owner, name, code)
    assert save_steps(tmp_path, [1, 2, 2], max_to_keep=1).restore() == {"step": 2}
    assert len(os.listdir(tmp_path)) == 3


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC, errno.EACCES])
def test_a_sync_that_fails_is_not_tried_again(path, monkeypatch, code):
    tsckpt.save(path, {"a": 1})
    fail(monkeypatch, calls, "sync", code, times=1)
    with pytest.raises(OSError, match=os.strerror(code)):
        tsckpt.save(path, {"a": 2})
    assert tsckpt.load(path) == {"a": 1}


@pytest.mark.parametrize("code", [errno.ESTALE, errno.ETIMEDOUT, errno.EHOSTDOWN, errno.EIO])
@pytest.mark.parametrize(("owner", "name"), [(calls, "read_at"), (os, "stat"), (os, "listdir")])
def test_a_fault_in_reading_passes_or_raises_but_is_no_damage(
    tmp_path, monkeypatch, owner, name, code
):
    manager = save_steps(tmp_path, [1, 2])
    through_python(monkeypatch)
    with monkeypatch.context() as patch:
        fail(patch, owner, name, code, times=3)
        assert manager.restore() == {"step": 2}
        fail(patch, owner, name, code)
        with pytest.raises(OSError, match=os.strerror(code)):
            manager.restore()


@pytest.mark.parametrize("code", [errno.ENOENT, errno.ETIMEDOUT])
def test_a_rename_whose_answer_was_lost_counts(path, monkeypatch, code):
    fail(monkeypatch, os, "replace", code, after_effect=True)
    tsckpt.save(path, {"a": 1})
    assert tsckpt.load(path) == {"a": 1}


def test_a_file_that_another_host_replaced_is_not_read_as_the_old_one(path, monkeypatch):
    tsckpt.save(path, {"a": 1})
    checkpoint = tsckpt.open(path, verify=False)
    tsckpt.save(path, {"a": 2})
    through_python(monkeypatch)
    fail(monkeypatch, calls, "read_at", errno.ESTALE, times=1)
    with pytest.raises(errors.NotFoundError, match="replaced"):
        checkpoint["a"].read()


@pytest.mark.parametrize("name", ["m", "m.safetensors"])
def test_a_mount_that_takes_only_sequential_writes(tmp_path, monkeypatch, name):
    write, threads = LocalFile.write_some, set()

    def only_append(file, offset, data):
        threads.add(threading.get_ident())
        if offset != os.fstat(file._descriptor).st_size:
            raise OSError(errno.ESPIPE, "Illegal seek")
        return write(file, offset, data)

    through_python(monkeypatch)
    monkeypatch.setattr(LocalFile, "write_some", only_append)
    tensors = {"odd": np.arange(3), "w": np.arange(5 << 20, dtype=np.float32)}
    tsckpt.save(tmp_path / name, tensors, threads=4)
    assert_same(tsckpt.load(tmp_path / name), tensors)
    assert len(threads) == 1


@linux
def test_a_leased_file_is_waited_for(path):
    holder = """
import fcntl, os, signal, sys, time
file = os.open(sys.argv[1], os.O_RDWR)
signal.signal(signal.SIGIO, lambda *_: (time.sleep(0.3), os.close(file)))
fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
print("leased", flush=True)
time.sleep(60)
"""
    tsckpt.save(path, {"a": 1})
    with start_python(holder, f"{path}.index") as process:
        assert process.stdout.readline() == "leased\n"
        assert tsckpt.load(path) == {"a": 1}


def modes_in(folder):
    return {path.name: stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}


@pytest.mark.parametrize("old", NAMES_AND_LAYOUTS)
@pytest.mark.parametrize("layout", [{}, {"max_shard_bytes": 9}, {"format": "v1"}])
def test_a_private_checkpoint_stays_private_even_while_it_is_replaced(tmp_path, old, layout):
    def tensors():
        yield from {"a": 2, "b": 2}.items()
        staged = [mode for name, mode in modes_in(tmp_path).items() if name[-1].isdigit()]
        assert set(staged) <= {0o600}

    tsckpt.save(path := tmp_path / old[0], {"a": 1, "b": 1}, **old[1])
    for file in tmp_path.iterdir():
        file.chmod(0o600)
    tsckpt.save(path, tensors(), **({} if path.suffix else layout))
    assert set(modes_in(tmp_path).values()) == {0o600}


def test_each_replaced_file_keeps_its_own_mode(tmp_path):
    (manager := tsckpt.CheckpointManager(tmp_path)).save(1, {"a": 1}, metrics={"loss": 1})
    for file, mode in zip(sorted(tmp_path.iterdir()), [0o664, 0o400, 0o640, 0o606], strict=True):
        file.chmod(mode)
    before = modes_in(tmp_path)
    manager.commit_parts(1, [manager.save_part(1, {"a": 2})], metrics={"loss": 2})
    assert modes_in(tmp_path) == before


@linux
def test_a_replaced_file_keeps_its_acl(tmp_path):
    entries = [(0x01, 6, -1), (0x02, 4, 12345), (0x04, 0, -1), (0x10, 4, -1), (0x20, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    tsckpt.save(path := tmp_path / "m.npz", {"a": 1})
    try:
        os.setxattr(path, "system.posix_acl_access", acl)
    except OSError as error:
        pytest.skip(f"this disk takes no ACLs: {error}")
    tsckpt.save(path, {"a": 2})
    assert os.getxattr(path, "system.posix_acl_access") == acl


@pytest.mark.parametrize("in_use", [0, 40])
@pytest.mark.parametrize("name", ["m", "m.safetensors"])
def test_more_checkpoints_can_be_open_than_files(path, name, in_use):
    script = """
import os, resource, sys, tsckpt
os.chdir(os.path.dirname(sys.argv[1]))
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
others, opened = [open(os.devnull) for _ in range(int(sys.argv[3]))], []
for i in range(100):
    tsckpt.save(f"{i}{sys.argv[2]}", {"a": i}, durable=False)
    opened.append(tsckpt.open(f"{i}{sys.argv[2]}"))
print(sum(checkpoint["a"][()] for checkpoint in opened))
"""
    assert run_python(script, path, name, in_use) == "4950\n"
    assert not any(name.startswith(".") for name in listing(path))
