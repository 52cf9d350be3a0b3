"""Signals, forks, missing threads and the end of the program neither hang nor lose a save."""

import _thread
import contextlib
import itertools
import os
import signal
import sys
import threading
import uuid

import pytest

import tsckpt
from tests.storage.servers import s3_server
from tests.support import die, in_child, on_rename, run_python, save_steps
from tsckpt import CheckpointManager, errors

pytestmark = pytest.mark.posix


@pytest.fixture
def handle():
    """Sets the handler of SIGUSR1."""
    previous = signal.getsignal(signal.SIGUSR1)
    yield lambda handler: signal.signal(signal.SIGUSR1, lambda *_: handler())
    signal.signal(signal.SIGUSR1, previous)


def send():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)


def interrupt():
    raise KeyboardInterrupt


def no_thread(*_):
    raise RuntimeError("can't start new thread")


def test_a_wait_that_was_interrupted_can_be_taken_up(tmp_path, monkeypatch, handle):
    manager, waiting, go_on = CheckpointManager(tmp_path, 1), threading.Event(), threading.Event()
    handle(interrupt)
    on_rename(monkeypatch, "ckpt-1.index", lambda: waiting.wait(30) and (send(), go_on.wait(30)))
    manager.save(1, {"step": 1}, background=True)
    with pytest.raises(KeyboardInterrupt):
        waiting.set()
        manager.wait()
    threading.Timer(0.1, go_on.set).start()
    manager.wait()
    assert manager.steps() == [1]


@pytest.mark.parametrize("name", [".ckpt-2.new", "ckpt-2.index", "checkpoint"])
def test_a_handler_saves_in_the_middle_of_a_commit(tmp_path, monkeypatch, handle, name):
    manager, entered = save_steps(tmp_path, [1]), threading.Event()
    handle(lambda: (entered.set(), manager.save(3, {"step": 3})))
    on_rename(monkeypatch, name, lambda: (send(), entered.wait(30)))
    manager.save(2, {"step": 2})
    assert (manager.steps(), manager.restore()) == ([1, 2, 3], {"step": 3})


def test_a_handler_saves_in_the_middle_of_a_plain_save(path, monkeypatch, handle):
    entered = threading.Event()
    handle(lambda: (entered.set(), tsckpt.save(path, {"by": 2})))
    on_rename(monkeypatch, "model.index", lambda: (send(), entered.wait(30)))
    tsckpt.save(path, {"by": 1})
    assert tsckpt.load(path) == {"by": 2}


@contextlib.contextmanager
def at_line(number, action):
    """Acts as a signal's handler would, before that line of those which this thread runs."""
    lines, struck = itertools.count(), []

    def trace(frame, event, _):
        if event == "line" and next(lines) == number:
            struck.append(True)
            action()
        return trace if os.sep + "tsckpt" + os.sep in frame.f_code.co_filename else None

    sys.settrace(trace)
    try:
        yield struck
    finally:
        sys.settrace(None)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("action", ["save", "interrupt"])
@pytest.mark.exhaustive
def test_a_signal_at_any_line(tmp_path, background, action):
    for number in itertools.count(0, 1 if background else 7):
        manager = CheckpointManager(tmp_path / str(number), durable=False)
        act = interrupt if action == "interrupt" else lambda m=manager: m.save(2, {"step": 2})
        is_saved = False
        with contextlib.suppress(KeyboardInterrupt), at_line(number, act) as struck:
            manager.save(1, {"step": 1}, background=background)
            is_saved = True
            manager.wait()
        if not struck:
            break
        manager.wait()
        expected = {1} if is_saved else set()
        assert set(manager.steps()) >= (expected | {2} if action == "save" else expected)
        manager.save(3, {"step": 3}, background=True)
        assert manager.restore() == {"step": 3}
    assert number > 100


@pytest.mark.parametrize("step", [1, 2])
def test_the_save_that_began_last_is_the_latest(tmp_path, step):
    def tensors():
        manager.save(step, {"by": "handler"})
        yield "by", "loop"

    manager = CheckpointManager(tmp_path, 1)
    manager.save(1, tensors())
    assert (manager.steps(), manager.restore()["by"]) == ([step], b"handler")


def test_without_threads_a_background_save_is_done_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(threading.Thread, "start", no_thread)
    monkeypatch.setattr(_thread, "start_new_thread", no_thread)
    (manager := CheckpointManager(tmp_path)).save(1, {"step": 1}, background=True)
    assert manager.steps() == [1]

    def handler():
        with pytest.raises(errors.InvalidArgumentError, match="in the middle of another"):
            manager.save(3, {"step": 3})

    on_rename(monkeypatch, "ckpt-2.index", handler)
    manager.save(2, {"step": 2}, background=True)
    assert manager.steps() == [1, 2]


def test_a_forked_worker_keeps_no_lock_and_no_staged_file(tmp_path, monkeypatch):
    reading, writing = os.pipe()

    def tensors():
        yield "a", 1
        if not os.fork():
            os.close(writing)
            held = [os.path.realpath(f"/dev/fd/{number}") for number in os.listdir("/dev/fd")]
            os.write(report, b"held" if any(str(tmp_path) in path for path in held) else b"free")
            os.read(reading, 1)
            os._exit(0)
        die()

    reported, report = os.pipe()
    assert in_child(lambda: CheckpointManager(tmp_path).save(1, tensors())) == -signal.SIGKILL
    try:
        assert os.read(reported, 4) == b"free"
        save_steps(tmp_path, [2])
        assert len(os.listdir(tmp_path)) == 3
    finally:
        for descriptor in reading, writing, reported, report:
            os.close(descriptor)


def test_a_forked_child_does_not_wait_for_its_parents_save(tmp_path, monkeypatch):
    go_on = threading.Event()
    on_rename(monkeypatch, "checkpoint", lambda: go_on.wait(30))
    with CheckpointManager(tmp_path) as manager:
        manager.save(1, {"step": 1}, background=True)
        assert in_child(manager.close, seconds=10) == 0
        go_on.set()
    assert manager.steps() == [1]


@pytest.mark.parametrize(
    "start",
    [
        "atexit.register(save)",
        "threading.Thread(target=lambda: (threading.main_thread().join(), save())).start()",
    ],
)
def test_a_background_save_that_begins_after_the_main_thread_has_returned(tmp_path, start):
    script = f"""
import atexit, sys, threading, tsckpt
manager = tsckpt.CheckpointManager(sys.argv[1])
save = lambda: manager.save(1, {{"step": 1}}, background=True)
{start}
"""
    run_python(script, tmp_path)
    assert CheckpointManager(tmp_path).steps() == [1]


@pytest.mark.parametrize(
    "start", ["save()", "threading.Thread(target=lambda: (main.join(), save())).start()"]
)
def test_a_background_save_reaches_a_store_by_name_after_the_main_thread_has_returned(start):
    script = f"""
import sys, threading, tsckpt
from tsckpt._storage.remote.filesystem import RemoteFileSystem
options = dict(endpoint_url=sys.argv[1], key="test", secret="test")
touch, main = RemoteFileSystem.touch, threading.main_thread()
RemoteFileSystem.touch = lambda *call: (main.join(), touch(*call))
def save():
    manager = tsckpt.CheckpointManager(sys.argv[2], storage_options=options)
    manager.save(1, dict(step=1), background=True)
{start}
"""
    with s3_server("moto") as options:
        url = f"s3://tests/{uuid.uuid4().hex}"
        run_python(script, options["endpoint_url"].replace("127.0.0.1", "localhost"), url)
        assert CheckpointManager(url, storage_options=options).steps() == [1]
