"""The changes that a restore makes to the caller's own values, and how they are undone."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from tsckpt._values.handlers.base import TensorHandler

Undo: TypeAlias = Callable[[], object]


def in_turn(*undos: Undo) -> Undo:
    """Return one function that calls all of those."""
    return lambda: [undo() for undo in undos]


class Load(NamedTuple):
    """A call that gives an object its state."""

    path: str | None
    run: Callable[[], object]
    back_up: Callable[[], Undo]  # copies what `run` will replace
    may_refuse: bool  # whether it runs code that can raise even though all has been checked


class Changes:
    """The tensors that are to be filled in place, and the loads that follow."""

    def __init__(self) -> None:
        self.filled: list[tuple[TensorHandler, Any]] = []
        self.loads: list[Load] = []
        self.begun: list[Load] = []
        # By name, arrays that no load may write to, each with a function that checksums it.
        self.guarded: dict[str, Callable[[], int]] = {}
        self._undo_fills: list[Undo] | None = None
        self._undo_loads: list[Undo] = []

    def __bool__(self) -> bool:
        return bool(self.filled or self.loads)

    @property
    def may_be_refused(self) -> bool:
        return any(load.may_refuse for load in self.loads)

    def back_up(self) -> None:
        """Copy all that is about to change, so that `undo` can work."""
        self._undo_loads = [load.back_up() for load in self.loads]
        self._undo_fills = [handler.back_up(tensor) for handler, tensor in self.filled]

    def announce_fills(self) -> None:
        for handler, tensor in self.filled:
            handler.announce_fill(tensor)

    def run_loads(self) -> set[str]:
        """Run the loads, and return the names of the guarded arrays that they have written to."""
        before = {name: checksum() for name, checksum in self.guarded.items()}
        for load in self.loads:
            self.begun.append(load)
            load.run()
        return {name for name, checksum in self.guarded.items() if checksum() != before[name]}

    def undo(self) -> bool:
        """Put back what has changed, and return whether all is as it was."""
        if self._undo_fills is None:
            return not self.filled and not self.begun
        try:
            for undo in (*self._undo_fills, *self._undo_loads[: len(self.begun)]):
                undo()
        except Exception:  # an object's own code may raise anything; the first error is reported
            return False
        return True
