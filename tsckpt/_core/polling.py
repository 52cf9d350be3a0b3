"""Lets all ranks learn of an event at the same step, with no collective in the training loop.

A thread on each rank exchanges that rank's events a few times a second. Once there is one, the
threads all-reduce how many steps each rank has begun, while no rank may begin another. The event is
delivered at the step after the highest, which is thus still ahead of every rank.

Polling ends with that agreement, or when any rank needs the group for something else. Each rank
starts it again only after it has come to that same point in its program.
"""

import atexit
import functools
import os
import threading
import time
from collections.abc import Callable
from typing import TypeAlias

from tsckpt._core.collective import GRACE_SECONDS, Alone, Collective
from tsckpt._core.future import Future

_MIN_INTERVAL_SECONDS = 0.1
_MAX_INTERVAL_SECONDS = 0.5
_SECONDS_PER_RANK = 0.001  # rank 0 handles a message from each, and must have time to train too

Events: TypeAlias = frozenset[str]

_NONE: Events = frozenset()
_running: set["_GroupPoller"] = set()


class Poller:
    """Delivers the events of a lone process. `take_events` returns those that are new."""

    def __init__(self, take_events: Callable[[], Events]) -> None:
        self._take_events = take_events

    def step(self) -> Events:
        """Count a step, and return the events that all ranks get at it."""
        return self._take_events()

    def discard(self, event: str) -> None:
        """Forget an event that is yet to be delivered. Call it right after a call on the group."""

    def stop(self, is_urgent: bool = False) -> None:
        """Stop polling until the next step. If it is urgent, wait only briefly for other ranks."""


def new_poller(ranks: Collective, take_events: Callable[[], Events]) -> Poller:
    return Poller(take_events) if isinstance(ranks, Alone) else _GroupPoller(ranks, take_events)


class _GroupPoller(Poller):
    def __init__(self, ranks: Collective, take_events: Callable[[], Events]) -> None:
        super().__init__(take_events)
        self._ranks, self._process = ranks, os.getpid()
        self._channel: Collective | None = None
        self._lock = threading.Lock()  # held while the ranks agree on a step
        self._steps = 0
        self._due_at, self._events = 0, _NONE  # the last agreement
        self._polling: Future | None = None
        self._is_stopping = threading.Event()

    def step(self) -> Events:
        with self._lock:
            self._steps += 1
            is_due = self._steps == self._due_at
        if is_due:
            self.stop()  # which waits for nothing, since the agreement has ended the polling
            return self._events
        if self._polling is not None:
            self._polling.raise_failure()
        elif self._due_at < self._steps:
            self._start()
        return _NONE

    def discard(self, event: str) -> None:
        self._events -= {event}

    def stop(self, is_urgent: bool = False) -> None:
        if self._polling is None or self._channel is None or os.getpid() != self._process:
            return
        self._is_stopping.set()
        self._polling.wait(time.monotonic() + GRACE_SECONDS if is_urgent else None)
        if not self._polling.is_done:
            self._channel.disconnect()
            self._polling.wait(time.monotonic() + GRACE_SECONDS)
        self._polling = None
        _running.discard(self)

    def _start(self) -> None:
        self._channel = channel = self._channel or self._ranks.for_polling()
        wait_for_channel = self._ranks.lend_to_poller(channel, self.stop)
        self._is_stopping.clear()
        self._polling = Future(functools.partial(self._poll, channel, wait_for_channel))
        _running.add(self)
        _stop_all_at_exit()
        threading.Thread(target=self._polling.run, name="tsckpt poll", daemon=True).start()

    def _poll(self, channel: Collective, wait_for_channel: Callable[[], None]) -> None:
        def report() -> tuple[Events, bool]:
            return self._take_events(), self._is_stopping.is_set()

        def combine(reports: list[tuple[Events, bool]]) -> tuple[Events, bool]:
            events, stops = zip(*reports, strict=True)
            return _NONE.union(*events), any(stops)

        wait_for_channel()
        interval = max(channel.size * _SECONDS_PER_RANK, _MIN_INTERVAL_SECONDS)
        events, is_stopping = _NONE, False
        while not (events or is_stopping):
            self._is_stopping.wait(min(interval, _MAX_INTERVAL_SECONDS))
            events, is_stopping = channel.reduce("poll", report, combine)
        if events:
            with self._lock:
                highest = channel.reduce(
                    "poll: agree", lambda: self._steps, lambda steps: max(steps)
                )
                self._due_at, self._events = highest + 1, events


@functools.cache
def _stop_all_at_exit() -> None:
    """A thread that is still in an exchange while Python exits can abort the process."""

    @atexit.register
    def stop_all() -> None:
        for poller in list(_running):
            poller.stop(is_urgent=True)
