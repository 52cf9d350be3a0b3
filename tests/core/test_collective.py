"""Interrupts and lost ranks. Rank 0 or 1 is the main thread here, which is where signals land."""

import contextlib
import inspect
import itertools
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tsckpt
from tests.states import ThreadRank, W, on_ranks, rows
from tests.support import assert_same, listing
from tsckpt import CheckpointManager
from tsckpt._core import collective
from tsckpt._save import pipeline

pytestmark = pytest.mark.posix


class Disconnecting(ThreadRank):
    def disconnect(self):
        self._barrier.abort()


def with_main_thread_as(rank, work, kind=ThreadRank):
    messages, barrier = [None] * 2, threading.Barrier(2, timeout=20)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(work, kind(1 - rank, messages, barrier))
        return work(kind(rank, messages, barrier)), other.result()


def is_main():
    return threading.current_thread() is threading.main_thread()


def outcome_of(call):
    try:
        call()
    except BaseException as error:
        return type(error)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("rank", [0, 1])
def test_after_ctrl_c_in_any_exchange_the_group_is_usable(tmp_path, rank, background):
    class Interrupted(ThreadRank):
        def allgather(self, message):
            is_foreground = threading.current_thread().name != "tsckpt save"
            if self.rank == rank and is_foreground and countdown and countdown.pop() == 0:
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(0.06)
            return super().allgather(message)

    def work(group):
        manager = CheckpointManager(tmp_path / str(moment), group=group)
        first = outcome_of(lambda: manager.save(1, {"w": rows(group)}, background=background))
        if group.rank == rank:
            countdown.clear()
        manager.save(2, {"w": rows(group, 2 * W)})
        assert_same(manager.restore()["w"], 2 * W)
        return first

    for moment in itertools.count():
        countdown = list(range(moment + 1))
        own, other = with_main_thread_as(rank, work, Interrupted)
        assert other in (None, RuntimeError)
        assert not [name for name in os.listdir(tmp_path / str(moment)) if name.startswith(".")]
        if own is None:
            break
        assert own is KeyboardInterrupt
    assert moment >= 8


@pytest.mark.exhaustive
@pytest.mark.parametrize("rank", [0, 1])
def test_an_interrupt_between_any_two_calls_leaves_the_ranks_in_step(path, rank):
    def trace(frame, event, _):
        is_ours = frame.f_code.co_filename.endswith(("collective.py", "plan.py", "shares.py"))
        is_within = "save" in stages and "_ending" not in [f.f_code.co_name for f in stack(frame)]
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR  # may be being finalized
        if is_ours and is_within and not is_generator and next(countdown) == 0:
            raise KeyboardInterrupt

    def stack(frame):
        return [frame, *stack(frame.f_back)] if frame else []

    class Announcing:
        def state_dict(self):
            stages.add("save" if is_main() else "other")
            return {}

        def load_state_dict(self, _): ...

    def work(group):
        state = {"w": rows(group, moment * W), "announcing": Announcing()}
        sys.settrace(trace if is_main() else None)
        try:
            first = outcome_of(lambda: tsckpt.save(path, state, group=group, durable=False))
        finally:
            sys.settrace(None)
        tsckpt.save(path, state, group=group, durable=False)
        return first

    for moment in itertools.count():
        countdown, stages = itertools.count(-moment), set()
        own, other = with_main_thread_as(rank, work)
        assert_same(tsckpt.load(path)["w"], moment * W)
        if next(countdown) <= 0:
            break
        assert (own, other) == (KeyboardInterrupt, RuntimeError)
    assert moment > 50


@pytest.mark.parametrize("rank", [0, 1])
def test_an_interrupted_rank_that_gets_no_answer_breaks_the_group_for_all(path, monkeypatch, rank):
    def work(group):
        if is_main():
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        else:
            has_given_up.wait(20)
        first = outcome_of(lambda: tsckpt.save(path, {"w": W}, group=group))
        has_given_up.set()
        with pytest.raises(RuntimeError, match="this group is broken"):
            tsckpt.load(path, group=group)
        return first

    monkeypatch.setattr(collective, "GRACE_SECONDS", 0.1)
    has_given_up = threading.Event()
    outcomes = with_main_thread_as(rank, work, Disconnecting)
    assert outcomes == (KeyboardInterrupt, threading.BrokenBarrierError)


def test_a_signal_handler_that_uses_the_group_is_refused(path):
    def work(group):
        def handle(*_):
            with pytest.raises(tsckpt.errors.InvalidArgumentError, match="set a flag"):
                tsckpt.save(f"{path}-now", {"w": W}, group=group)
            handled.append(True)

        tsckpt.save(path, {"w": rows(group)}, group=group, progress=handle)

    handled = []
    assert on_ranks(2, work) == [None] * 2 and handled


@pytest.mark.parametrize("store", [False, True])
def test_ranks_that_give_up_on_a_slow_commit_leave_their_files(path, monkeypatch, request, store):
    def slowly(*call):
        barrier.abort()  # as a time-out would
        have_left.wait(20)
        commit(*call)

    def work(group):
        nonlocal barrier
        barrier = group._barrier
        with contextlib.suppress(threading.BrokenBarrierError):
            tsckpt.save(path, {"w": rows(group)}, group=group)
        have_left.set()

    if store:
        request.getfixturevalue("mock_store")
        path = "mock://bucket/model"
    barrier, have_left, commit = None, threading.Event(), pipeline.commit
    monkeypatch.setattr(pipeline, "commit", slowly)
    assert on_ranks(2, work) == [None] * 2
    assert_same(tsckpt.load(path)["w"], W)
    assert store or len(listing(path)) == 3
