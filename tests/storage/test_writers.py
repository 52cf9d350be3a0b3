"""Leases and the commit lock, on one host and across hosts."""

import contextlib
import errno
import os
import signal
import socket
import sys
import threading
import time

import pytest

import tsckpt
from tests.support import die, in_child, listing, on_rename, save_steps
from tsckpt._storage.staging import locks

pytestmark = pytest.mark.posix
MODEL = ["model.data-00000-of-00001", "model.index"]


def move_to_another_host(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "another")
    monkeypatch.setattr(locks, "_boot_and_namespace", lambda: ("its boot", ""))
    monkeypatch.setattr("fcntl.flock", lambda *_: None)  # it sees none of our locks


def kill_a_commit(path, monkeypatch, prepare=lambda _: None):
    def killed():
        prepare(monkeypatch)
        on_rename(monkeypatch, MODEL[0], die)
        tsckpt.save(path, {"a": 0})

    assert in_child(killed) == -signal.SIGKILL
    assert len(listing(path)) > 2


def age(path, seconds):
    for name in listing(path):
        os.utime(os.path.join(os.path.dirname(path), name), (time.time() - seconds,) * 2)


def test_a_live_writer_on_another_host_is_spared_however_slow(path, monkeypatch):
    monkeypatch.setattr(locks, "HEARTBEAT_SECONDS", 0.001)

    def save_there():
        move_to_another_host(monkeypatch)
        monkeypatch.setattr(time, "time_ns", lambda: 2**62)  # and its clock is far ahead
        tsckpt.save(f"{path}2", {"b": 1})

    with tsckpt.Writer(path) as writer:
        writer.add("a", [1])
        age(path, 3600)
        (alive,) = (name for name in listing(path) if name.endswith(".lock"))
        while os.path.getmtime(os.path.join(os.path.dirname(path), alive)) < time.time() - 60:
            time.sleep(0.01)
        assert in_child(save_there) == 0
    assert tsckpt.load(path)["a"] == [1]


def test_a_dead_writer_on_another_host_is_swept_once_its_lease_has_expired(path, monkeypatch):
    kill_a_commit(path, monkeypatch, move_to_another_host)
    monkeypatch.setattr(locks, "COMMIT_EXPIRY_SECONDS", 0.2)
    tsckpt.save(path, {"a": 1})
    assert not any(".turn" in name for name in listing(path)) and len(listing(path)) > 2
    age(path, locks.EXPIRY_SECONDS + 10)
    tsckpt.save(path, {"a": 2})
    assert listing(path) == MODEL


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_restarted_container_sweeps_the_old_ones_files_at_once(path, monkeypatch):
    def enter_a_container(patch):
        boot, _ = locks._boot_and_namespace()
        patch.setattr(locks, "_boot_and_namespace", lambda: (boot, "another namespace"))

    kill_a_commit(path, monkeypatch, enter_a_container)
    tsckpt.save(path, {"a": 1})
    assert listing(path) == MODEL


@pytest.mark.parametrize("name", ["ema-1.index", "checkpoint"])
@pytest.mark.parametrize("is_overtaken", [True, False])
def test_a_writer_that_stalled_in_its_commit_undoes_no_ones_step(
    tmp_path, monkeypatch, name, is_overtaken
):
    def save_there():
        move_to_another_host(monkeypatch)
        save_steps(tmp_path, [2], checkpoint_name="ckpt")

    def stall():
        assert in_child(save_there if is_overtaken else lambda: time.sleep(0.3)) == 0

    save_steps(tmp_path, [1])
    monkeypatch.setattr(locks, "HEARTBEAT_SECONDS", 1000)
    monkeypatch.setattr(locks, "COMMIT_EXPIRY_SECONDS", 0.3)
    on_rename(monkeypatch, name, stall)
    ema = tsckpt.CheckpointManager(tmp_path, checkpoint_name="ema")
    ema.save(1, {"step": 1} if is_overtaken else iter({"step": 1}.items()))
    latest = tsckpt.CheckpointManager(tmp_path, checkpoint_name="ckpt").latest_step()
    assert (latest, ema.restore()) == (2 if is_overtaken else 1, {"step": 1})
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EACCES, errno.EAGAIN, errno.EIO, 524])
def test_without_locks_a_dead_writer_on_this_host_is_swept_at_once(path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, "No locks")

    monkeypatch.setattr("fcntl.flock", refuse)
    kill_a_commit(path, monkeypatch)
    tsckpt.save(path, {"a": 1})
    assert listing(path) == MODEL


@contextlib.contextmanager
def commit_under_way(path, monkeypatch):
    entered, go_on = threading.Event(), threading.Event()
    on_rename(monkeypatch, MODEL[1], lambda: (entered.set(), go_on.wait(30)))
    (thread := threading.Thread(target=tsckpt.save, args=(path, {"a": 1}))).start()
    try:
        assert entered.wait(30)
        yield
    finally:
        go_on.set()
        thread.join()


def test_a_commit_that_never_ends_holds_up_only_its_prefix_and_not_for_ever(path, monkeypatch):
    monkeypatch.setattr(locks, "MAX_WAIT_SECONDS", 0.1)
    with commit_under_way(path, monkeypatch):
        tsckpt.save(f"{path}2", {"a": 2})
        with pytest.raises(OSError, match="has not finished its commit"):
            tsckpt.save(path, {"a": 3})
    assert tsckpt.load(path) == {"a": 1}


def test_ctrl_c_ends_the_wait_for_the_lock(path, monkeypatch):
    main = threading.main_thread().ident
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    signals = [signal.SIGUSR1]
    monkeypatch.setattr(
        locks, "sleep_with_jitter", lambda _: signals and signal.pthread_kill(main, signals.pop())
    )
    try:
        with commit_under_way(path, monkeypatch), pytest.raises(KeyboardInterrupt):
            tsckpt.save(path, {"a": 2})
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert (tsckpt.load(path), listing(path)) == ({"a": 1}, MODEL)


def test_a_second_ctrl_c_leaves_a_stuck_commit_to_end_by_itself(path, monkeypatch):
    main, interrupts, go_on = threading.main_thread().ident, [], threading.Event()

    def handler(*_):
        if len(interrupts) < 2:
            interrupts.append(True)
            raise KeyboardInterrupt

    def hang():
        while not go_on.wait(0.05):
            if len(interrupts) < 2:
                signal.pthread_kill(main, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, handler)
    on_rename(monkeypatch, MODEL[1], hang)
    try:
        with pytest.raises(KeyboardInterrupt):
            tsckpt.save(path, {"a": 1})
    finally:
        go_on.set()
        signal.signal(signal.SIGUSR1, previous)
    while any(name.startswith(".") for name in listing(path)):
        time.sleep(0.01)
    assert tsckpt.load(path) == {"a": 1}
