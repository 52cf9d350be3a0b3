"""`should_save`: by steps, by time and on a signal, alone and in a group."""

import gc
import multiprocessing
import pickle
import random
import signal
import threading
import time

import pytest

import tsckpt
from tests.states import ThreadRank, on_all
from tests.support import in_child
from tsckpt import CheckpointManager, errors
from tsckpt._core import polling
from tsckpt._training import policy

pytestmark = pytest.mark.posix


@pytest.fixture
def old_handler():
    """Sets a handler for SIGUSR1, and gives the list of its calls."""
    calls = []
    previous = signal.signal(signal.SIGUSR1, lambda *_: calls.append(1))
    yield calls
    signal.signal(signal.SIGUSR1, previous)


@pytest.fixture
def quick_polls(monkeypatch):
    monkeypatch.setattr(polling, "_MIN_INTERVAL_SECONDS", 0.002)


def test_by_steps(tmp_path):
    manager = CheckpointManager(tmp_path, save_every=3)
    assert list(filter(manager.should_save, range(1, 10))) == [3, 6, 9]
    assert not CheckpointManager(tmp_path).should_save(0) and not manager.preempted


def test_by_time_since_the_last_save(tmp_path, monkeypatch):
    clock = type("Clock", (), {"now": 0, "monotonic": lambda self: self.now})()
    monkeypatch.setattr(policy, "time", clock)
    manager, saved = CheckpointManager(tmp_path, save_every=8, save_every_seconds=50), []
    for step in range(1, 20):
        clock.now += 10
        if manager.should_save(step) and step != 5:  # it is still due at 6
            manager.save(step, {"w": 1})
            saved.append(step)
    assert saved == [6, 8, 13, 16]


def test_a_signal_is_due_until_the_next_save(tmp_path, old_handler):
    with CheckpointManager(tmp_path, save_on_signal=signal.SIGUSR1) as manager:
        assert not manager.should_save(1)
        signal.raise_signal(signal.SIGUSR1)
        assert not manager.preempted and not manager.steps()
        assert manager.should_save(2) and manager.preempted and manager.should_save(3)
        manager.save(3, {"w": 1}, progress=lambda *_: signal.raise_signal(signal.SIGUSR1))
        assert manager.should_save(4)
        manager.save(4, {"w": 1})
        assert not manager.should_save(5) and manager.preempted and not old_handler
    signal.raise_signal(signal.SIGUSR1)
    assert old_handler == [1]
    with manager:
        signal.raise_signal(signal.SIGUSR1)
        assert manager.should_save(6) and old_handler == [1]
    assert pickle.loads(pickle.dumps(manager)).steps() == [3, 4]


def test_managers_share_a_handler_and_close_in_any_order(tmp_path, old_handler):
    first, second = (CheckpointManager(tmp_path, save_on_signal=[signal.SIGUSR1]) for _ in "ab")
    signal.raise_signal(signal.SIGUSR1)
    assert first.should_save(1) and second.should_save(1)
    first.close()
    signal.raise_signal(signal.SIGUSR1)
    assert not old_handler
    second.close()
    signal.raise_signal(signal.SIGUSR1)
    assert old_handler == [1]


def test_a_dropped_manager_swallows_no_signal(tmp_path, old_handler):
    CheckpointManager(tmp_path, save_on_signal=signal.SIGUSR1)
    gc.collect()
    signal.raise_signal(signal.SIGUSR1)
    assert old_handler == [1]


def test_a_forked_worker_can_still_be_terminated(tmp_path):
    with CheckpointManager(tmp_path, save_on_signal=signal.SIGTERM):
        assert in_child(lambda: signal.raise_signal(signal.SIGTERM)) == -signal.SIGTERM


@pytest.mark.parametrize(
    "options",
    [
        {"save_every": 0},
        {"save_every": 1.5},
        {"save_every_seconds": float("nan")},
        {"save_every_seconds": "60"},
        {"save_on_signal": True},
        {"save_on_signal": "SIGTERM"},
        {"save_on_signal": 9},
    ],
)
def test_wrong_options(tmp_path, options):
    with pytest.raises(errors.InvalidArgumentError, match=next(iter(options))):
        CheckpointManager(tmp_path, **options)


def test_only_the_main_thread_can_ask_for_a_signal(tmp_path):
    with pytest.raises(errors.InvalidArgumentError, match="main thread"):
        on_all(1, lambda _: CheckpointManager(tmp_path, save_on_signal=signal.SIGUSR1))


@pytest.mark.parametrize("manager_count", [1, 2])
def test_ranks_at_their_own_pace_save_the_same_steps(tmp_path, quick_polls, manager_count):
    def train(group):
        rng, saved = random.Random(group.rank), []
        options = {"save_every": 50, "save_every_seconds": 0.02, "group": group, "durable": False}
        managers = [CheckpointManager(tmp_path / str(n), **options) for n in range(manager_count)]
        for step in range(1, 200):
            time.sleep(rng.uniform(0, 0.004))
            for number, manager in enumerate(managers):
                if manager.should_save(step):
                    manager.save(step, {"step": step}, background=step % 2 == 0)
                    saved.append((number, step))
            if step % 70 == 0:
                tsckpt.save(tmp_path / "other", {"step": step}, group=group)
        for manager in managers:
            manager.close()
        return saved

    first, *others = on_all(3, train)
    assert others == [first, first]
    assert {number for number, step in first if step % 50} == set(range(manager_count))


def test_no_step_waits_for_another_rank(tmp_path):
    ahead = threading.Event()

    def train(group):
        with CheckpointManager(tmp_path, save_every_seconds=1e6, group=group) as manager:
            assert group.rank == 0 or ahead.wait(30)
            answers = set(map(manager.should_save, range(1000)))
            ahead.set()
        return answers

    assert on_all(2, train) == [{False}, {False}]
    assert not polling._running


def test_an_error_leaves_the_block_although_another_rank_never_polls(tmp_path, monkeypatch):
    monkeypatch.setattr(polling, "GRACE_SECONDS", 0.05)
    group = ThreadRank(0, [None, None], barrier := threading.Barrier(2))
    with (
        pytest.raises(ZeroDivisionError),
        CheckpointManager(tmp_path, save_every_seconds=1, group=group) as manager,
    ):
        manager.should_save(1) / 0
    barrier.abort()
    with pytest.raises(RuntimeError, match="broken"):
        manager.save(1, {"w": 1})


class PipeRank:
    """One process of a group that has only `allgather`."""

    def __init__(self, rank, pipes):
        self.rank, self.size, self._pipes = rank, 3, pipes

    def allgather(self, message):
        if self.rank:
            self._pipes[0].send(message)
            return self._pipes[0].recv()
        gathered = [message, *(pipe.recv() for pipe in self._pipes)]
        for pipe in self._pipes:
            pipe.send(gathered)
        return gathered


def signal_trials(group, folder, count):
    """In each, one rank gets a signal at a random moment. Gives the steps at which this stopped."""
    polling._MIN_INTERVAL_SECONDS, stops = 0.002, []
    for trial in range(count):
        shared, own = random.Random(trial), random.Random(trial * 3 + group.rank)
        options = {"save_every": shared.choice([None, 1, 5]), "durable": False, "group": group}
        with CheckpointManager(
            f"{folder}/{trial}", 1, save_on_signal=signal.SIGALRM, **options
        ) as manager:
            if shared.randrange(group.size) == group.rank:
                signal.setitimer(signal.ITIMER_REAL, own.uniform(1e-4, 0.02))
            for step in range(1, 20_000):
                time.sleep(own.uniform(0, 0.002))
                if manager.should_save(step):
                    manager.save(step, {"step": step}, background=trial % 2)
                if manager.preempted:
                    break
        assert manager.preempted and manager.steps() == [step]
        stops.append(step)
    return stops


def _trials_over_pipes(rank, pipes, folder, results):
    results.put(signal_trials(PipeRank(rank, pipes), folder, 100))


@pytest.mark.exhaustive
def test_three_processes_stop_at_the_same_step_in_100_trials(tmp_path):
    context = multiprocessing.get_context("fork")
    own_ends, other_ends = zip(*(context.Pipe() for _ in range(2)), strict=True)
    results, pipes = context.Queue(), [own_ends, other_ends[:1], other_ends[1:]]
    ranks = [
        context.Process(target=_trials_over_pipes, args=(*pair, tmp_path, results))
        for pair in enumerate(pipes)
    ]
    try:
        for process in ranks:
            process.start()
        first, *others = (results.get(timeout=120) for _ in ranks)
    finally:
        for process in ranks:
            process.kill()
    assert others == [first, first] and len(first) == 100 and len(set(first)) > 5
