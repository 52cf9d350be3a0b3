"""Counts the signals that ask for a save. The handler does nothing else."""

import os
import signal
import threading
import weakref
from collections.abc import Iterable
from typing import Any

from tsckpt._core.errors import InvalidArgumentError

# A process has one handler for each signal, which all of its managers share.
_counters: dict[int, weakref.WeakSet["SignalCounter"]] = {}
_old_handlers: dict[int, Any] = {}


class SignalCounter:
    """Counts some signals, between `start` and `stop`."""

    def __init__(self, signals: int | Iterable[int] | None) -> None:
        given: Any = () if signals is None else signals
        self.numbers = tuple(given) if isinstance(given, Iterable) else (given,)
        catchable = signal.valid_signals() - {getattr(signal, n, 0) for n in ("SIGKILL", "SIGSTOP")}
        if not all(isinstance(n, int) and n is not True and n in catchable for n in self.numbers):
            raise InvalidArgumentError(
                f"save_on_signal is a signal that can be caught, such as signal.SIGTERM, or a list "
                f"of them, not {signals!r:.100}"
            )
        self.count = 0

    def start(self) -> None:
        for number in self.numbers:
            if signal.getsignal(number) is not _handle:
                if not _is_main_thread():
                    raise InvalidArgumentError(
                        "only the main thread can set a signal handler, as save_on_signal does"
                    )
                _old_handlers[number] = signal.signal(number, _handle)
            _counters.setdefault(number, weakref.WeakSet()).add(self)

    def stop(self) -> None:
        for number in self.numbers:
            (counters := _counters.get(number, weakref.WeakSet())).discard(self)
            if not counters and _is_main_thread():
                _restore_handler(number)


def _handle(number: int, _frame: object) -> None:
    counters = list(_counters.get(number, ()))
    for counter in counters:
        counter.count += 1
    if not counters:  # their managers were dropped, or closed by another thread
        _restore_handler(number)
        signal.raise_signal(number)


def _restore_handler(number: int) -> None:
    """Put the old handler back, unless the program has set another since."""
    if signal.getsignal(number) is _handle:
        old = _old_handlers.pop(number, None)
        signal.signal(number, signal.SIG_DFL if old is None else old)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


if hasattr(os, "register_at_fork"):  # `multiprocessing` ends its workers with SIGTERM
    os.register_at_fork(after_in_child=lambda: _restore_handler(signal.SIGTERM))
