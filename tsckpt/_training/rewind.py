"""Tells whether a run has gone back to an earlier step, or has only looked at one."""

import contextlib
import weakref
from typing import Any


class Rewind:
    """A restore of a step that had later ones. They are abandoned if the run goes on from it.

    It does if it next comes to a step that it had reached before, or saves the very objects that
    were restored. Loading an old step into another model, to evaluate it, does neither.
    """

    def __init__(self, step: int, later: dict[int, float], restored: Any) -> None:
        self.step = step
        self.later = later  # with the times of their saves, which tell them from later versions
        self.is_confirmed = False
        self.is_recorded = False  # in the state file
        self._restored: list[weakref.ref[Any]] = []
        for value in _top_level_values(restored):
            with contextlib.suppress(TypeError):
                self._restored.append(weakref.ref(value))

    def observe(self, step: int, saved: Any = None) -> None:
        """Take note of a step that the run has come to, and of the state that it saves there."""
        if step != self.step and not self.is_confirmed:
            restored = {id(value) for one in self._restored if (value := one()) is not None}
            is_same_state = not restored.isdisjoint(map(id, _top_level_values(saved)))
            self.is_confirmed = is_same_state or step <= max(self.later)


def later_steps(times: dict[int, float], step: int, without: set[int]) -> dict[int, float]:
    """Return the steps that are higher than one, or come after it in the order of saving."""
    after = set(list(times)[list(times).index(step) + 1 :]) if step in times else set()
    after.update(other for other in times if other > step)
    return {other: times[other] for other in after - without}


def _top_level_values(state: Any) -> list[Any]:
    if isinstance(state, dict):
        return list(dict.values(state))
    return list(state) if isinstance(state, list | tuple) else [state]
