"""A job of many ranks on one machine. Rank 1 is a process, and every other rank a thread."""

import multiprocessing
import queue
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

import tsckpt
from bench.race import growth_of

TENSORS = 300
OPTIONS = {"durable": False, "threads": 1}


def state_of(rank, size, value):
    """A slice of each tensor. No two tensors have the same shape."""
    return {
        f"layer{n}": tsckpt.Piece(
            np.full((2, 16 + n), value, np.float32), shape=(2 * size, 16 + n), start=(2 * rank, 0)
        )
        for n in range(TENSORS)
    }


class Mailbox:
    """One end of a connection between two threads, like a `multiprocessing.Pipe`'s."""

    def __init__(self, outgoing, incoming):
        self.send, self.recv = outgoing.put, incoming.get


class Rank:
    """A group whose rank 0 has a connection to each of the others."""

    def __init__(self, rank, size, connections):
        self.rank, self.size, self._connections = rank, size, connections
        self.longest_stage = self._gathered_at = 0
        self.threads = queue.SimpleQueue()  # the one that made each exchange

    def allgather(self, message):
        return self.scatter([self.gather(message)] * self.size)

    def gather(self, message):
        self.threads.put(threading.current_thread())
        if self.rank:
            return self._connections[0].send(message)
        messages = [message, *(one.recv() for one in self._connections)]
        self._gathered_at = time.perf_counter()
        return messages

    def scatter(self, messages):
        if self.rank:
            return self._connections[0].recv()
        self.longest_stage = max(self.longest_stage, time.perf_counter() - self._gathered_at)
        for connection, message in zip(self._connections, messages[1:], strict=True):
            connection.send(message)
        return messages[0]


class Mirror:
    """Rank 0 of a job whose other ranks all say what it does. That is enough for a restore."""

    def __init__(self, size):
        self.rank, self.size = 0, size

    def allgather(self, message):
        return [message] * self.size


class Costs(NamedTuple):
    """One rank's, in seconds of CPU time for which a background save blocks it."""

    first: float
    repeated: float
    commit: float  # the time for which rank 0 keeps the others' background threads waiting
    growth: int | None  # in bytes, over all its saves


def _save_steps(group, folder, steps):
    state, blocked, commits = state_of(group.rank, group.size, group.rank + 1), [], []
    seen = {threading.current_thread()}
    with tsckpt.CheckpointManager(folder, 1, group=group, **OPTIONS) as manager:
        for step in range(steps):
            start = time.thread_time()
            manager.save(step, state, background=True)
            blocked.append(time.thread_time() - start)
            group.longest_stage = 0
            while (thread := group.threads.get()) in seen:
                pass
            seen.add(thread)
            thread.join()  # a thousand threads in `wait`, which polls for signals, would crawl
            manager.wait()
            commits.append(group.longest_stage)
    return Costs(blocked[0], statistics.median(blocked[1:]), statistics.median(commits), None)


def _run_rank_1(connection, size, folder, steps):
    """Saves off the main thread, where all of its exchanges count as that thread's time."""
    found, group = [], Rank(1, size, [connection])
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit
        growth = growth_of(lambda: found.append(run(_save_steps, group, folder, steps).result()))
    connection.send(found[0]._replace(growth=growth))


def save(folder, size, steps):
    """Gives the costs of ranks 0 and 1."""
    own_end, other_end = multiprocessing.Pipe()
    queues = [(queue.SimpleQueue(), queue.SimpleQueue()) for _ in range(2, size)]
    groups = [Rank(0, size, [own_end, *(Mailbox(down, up) for down, up in queues)])]
    groups += (Rank(n, size, [Mailbox(up, down)]) for n, (down, up) in enumerate(queues, 2))
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=_run_rank_1, args=(other_end, size, folder, steps))
    process.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(60)  # or all would wake every 5 ms to ask for the GIL
    try:
        with ThreadPoolExecutor(size) as pool:
            root, *_ = pool.map(lambda group: _save_steps(group, folder, steps), groups)
    finally:
        sys.setswitchinterval(interval)
    costs = own_end.recv()
    process.join()
    return root, costs


def restore(folder, size):
    """Gives the CPU time in which one rank restores its slices."""
    state, manager = state_of(0, size, 0), tsckpt.CheckpointManager(folder, group=Mirror(size))
    start = time.process_time()
    manager.restore(into=state)
    seconds = time.process_time() - start
    assert all((piece.array == 1).all() for piece in state.values())
    return seconds
