"""Decides when a training loop should save: by steps, by time, and on a signal."""

import numbers
import time
from collections.abc import Iterable

from tsckpt._core.collective import Collective
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.polling import Events, new_poller
from tsckpt._training.signals import SignalCounter

_TIME, _SIGNAL = "time", "signal"


class SavePolicy:
    """The manager's options on when to save. Its answers are the same on all ranks."""

    def __init__(
        self,
        ranks: Collective,
        every: int | None,
        seconds: float | None,
        signals: int | Iterable[int] | None,
    ) -> None:
        if every is not None and (not hasattr(every, "__index__") or every < 1):
            raise InvalidArgumentError(f"save_every must be None or from 1 up, not {every!r}")
        if seconds is not None and not (isinstance(seconds, numbers.Real) and seconds > 0):
            raise InvalidArgumentError(
                f"save_every_seconds must be None or over 0, not {seconds!r}"
            )
        self.every, self.seconds, self.signals = every, seconds, SignalCounter(signals)
        self.is_preempted = False
        self._is_due = False  # until the next save
        self._saved_at, self._signals_taken = time.monotonic(), 0
        needs_polling = seconds is not None or self.signals.numbers
        self._poller = new_poller(ranks, self._take_events) if needs_polling else None

    def should_save(self, step: int) -> bool:
        if self._poller and (events := self._poller.step()):
            self._is_due = True
            self.is_preempted |= _SIGNAL in events
        return self._is_due or (self.every is not None and bool(step % self.every == 0))

    def record_save(self) -> None:
        self._is_due, self._saved_at = False, time.monotonic()
        if self._poller:
            self._poller.discard(_TIME)

    def close(self, is_urgent: bool) -> None:
        """Stop polling, and put the old signal handlers back."""
        try:
            if self._poller:
                self._poller.stop(is_urgent)
        finally:
            self.signals.stop()

    def _take_events(self) -> Events:
        """Return this rank's new reasons to save. In a group, another thread calls this."""
        taken, self._signals_taken = self._signals_taken, self.signals.count
        is_late = self.seconds is not None and time.monotonic() - self._saved_at >= self.seconds
        return frozenset([_SIGNAL] * (self._signals_taken > taken) + [_TIME] * is_late)
