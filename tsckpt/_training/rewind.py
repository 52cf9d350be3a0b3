"""Tells whether a run has gone back to an earlier step, or has only looked at one.

That shows only after the restore. The run has gone back if it saves the very objects that were
restored, or else if it comes to a step that the later ones had passed already.
"""

import contextlib
import weakref
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

_MAX_REMEMBERED = 100  # restores without a save between them


@dataclass
class Rewind:
    """A restore from which the run may go on, and the later steps that it would then abandon."""

    step: int
    later: dict[int, float]  # with the times of their saves, which tell them from later versions
    pinned: Collection[int]  # those of them that were pinned
    restored: list[weakref.ref[Any]]  # the objects and arrays that it filled or returned
    is_recorded: bool = False  # in the state file

    def is_source_of(self, state: Any) -> bool:
        restored = {id(value) for one in self.restored if (value := one()) is not None}
        return not restored.isdisjoint(map(id, _top_level_values(state)))


class RewindTracker:
    """Follows one manager's restores and steps, to tell its saves which `Rewind` applies."""

    def __init__(self) -> None:
        self._restores: deque[Rewind] = deque(maxlen=_MAX_REMEMBERED)  # the newest first
        self._position: int | None = None  # the last step that the run has come to
        self._confirmed: Rewind | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return RewindTracker, ()  # the restored objects stay with the original

    def record_restore(
        self, step: int, times: dict[int, float], pinned: Collection[int], state: Any
    ) -> None:
        """Record a restore into `state`. `times` has the run's steps, in the order of saving."""
        after = set(list(times)[list(times).index(step) + 1 :]) if step in times else set()
        later = {other: time for other, time in times.items() if other > step or other in after}
        references = []
        for value in _top_level_values(state):
            with contextlib.suppress(TypeError):
                references.append(weakref.ref(value))
        self._restores.appendleft(Rewind(step, later, later.keys() & pinned, references))
        self._confirmed = None

    def record_step(self, step: int) -> None:
        """Record that the run has come to a step."""
        if self._restores and self._confirmed is None and step != self._position:
            self._confirmed = self._by_number(step)
        self._position = step

    def for_save(self, step: int, state: Any) -> Rewind | None:
        """Return the rewind that a save is to record, or None if the run has not gone back."""
        self.record_step(step)
        source = next((one for one in self._restores if one.is_source_of(state)), self._confirmed)
        if any(one.step == step for one in ([source] if source else self._restores)):
            return None  # a restored step is saved again, so nothing is decided yet
        if source and (source.is_recorded or not source.later):
            source = None
        self._confirmed = source  # kept in case this save fails
        self._restores = deque([source] if source else [], _MAX_REMEMBERED)
        return source

    def _by_number(self, step: int) -> Rewind | None:
        """Return the newest restore that a step continues, if its later steps had got that far."""
        for one in sorted(self._restores, key=lambda one: one.step > step):
            if one.step == step:
                return None
            if step <= max(one.later, default=-1):
                return one
        return None


def _top_level_values(state: Any) -> list[Any]:
    if isinstance(state, dict):
        return list(dict.values(state))
    return list(state) if isinstance(state, list | tuple) else [state]
