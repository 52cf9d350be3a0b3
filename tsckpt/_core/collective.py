"""Runs the stages of a save or a load on all ranks of a job, so that all succeed or all raise.

Each stage ends in an all-gather of every rank's result or error. A rank that has failed still takes
part in it, so no other rank waits for ever.
"""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

from tsckpt._core.errors import InvalidArgumentError

TIMEOUT_SECONDS = 3600  # that an all-gather waits for a rank that is alive but does not take part

_T = TypeVar("_T")


class Group(Protocol):
    """What `group=` takes: an mpi4py communicator, or anything with these three members."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def allgather(self, message: Any, /) -> list[Any]:
        """Return every rank's message, in rank order."""


class _Message(NamedTuple):
    stage: str
    result: Any = None
    failure: bytes | None = None  # a pickled error, from this job's own rank and never from a file


# For the id of each group that a background save is using, a function that waits for that save.
# Messages are matched up only by their order, so no other thread may use the group meanwhile.
_background_saves: dict[int, Callable[[], None]] = {}


class Collective:
    """A group's ranks. All must call the same methods, with the same stages, in the same order."""

    def __init__(self, group: Group, is_for_background: bool = False) -> None:
        try:
            self.rank, self.size = int(group.rank), int(group.size)
            is_valid = callable(group.allgather) and 0 <= self.rank < self.size
        except (AttributeError, TypeError):
            is_valid = False
        if not is_valid:
            raise InvalidArgumentError(
                f"a group needs a rank, a size and allgather(), which a {type(group).__name__} "
                "lacks; use tsckpt.torch.group(), tsckpt.jax.group() or an mpi4py communicator"
            )
        self._group, self._is_for_background = group, is_for_background
        self._background: Collective | None = None

    def gather(self, stage: str, work: Callable[[], _T]) -> list[_T]:
        """Call `work` on every rank, and return all results in rank order.

        If it raises on any rank, all ranks raise the error of the lowest such rank.
        """
        try:
            message = _Message(stage, work())
        except BaseException as error:
            first = self._first_failure(self._allgather(_Message(stage, None, _pickled(error))))
            if first is None or first[0] == self.rank or not isinstance(error, Exception):
                raise
            raise first[1] from error
        messages = self._allgather(message)
        if first := self._first_failure(messages):
            raise first[1]
        if len(stages := {one.stage for one in messages}) > 1:
            raise InvalidArgumentError(
                f"every rank must make the same call, but they came to {sorted(stages)}"
            )
        return [one.result for one in messages]

    def each(self, stage: str, work: Callable[[], _T]) -> _T:
        """Call `work` on every rank, and return this rank's result once all have succeeded."""
        results: list[_T] = []
        self.gather(stage, lambda: results.append(work()))
        return results[0]

    def on_root(self, stage: str, work: Callable[[], _T]) -> _T:
        """Call `work` on rank 0 only, and return its result on every rank."""
        results: list[Any] = self.gather(stage, lambda: None if self.rank else work())
        result: _T = results[0]
        return result

    def for_background(self, wait: Callable[[], None]) -> "Collective":
        """Return the same ranks for a background save. The next stage outside it calls `wait`."""
        if self._background is None:
            group: Any = self._group
            # An MPI communicator also carries the job's own messages.
            self._background = Collective(group.Dup() if hasattr(group, "Dup") else group, True)
        _background_saves[id(self._group)] = wait
        return self._background

    def _allgather(self, message: _Message) -> list[_Message]:
        if not self._is_for_background and (wait := _background_saves.get(id(self._group))):
            wait()
            _background_saves.pop(id(self._group), None)
        return [_Message(*fields) for fields in self._group.allgather(tuple(message))]

    def _first_failure(self, messages: list[_Message]) -> tuple[int, BaseException] | None:
        for rank, message in enumerate(messages):
            if message.failure is not None:
                error = pickle.loads(message.failure)
                error.add_note(f"tsckpt: this happened on rank {rank} of {self.size}")
                return rank, error
        return None


class Alone(Collective):
    """The group of one, for a process outside any distributed job. It sends no messages."""

    def __init__(self) -> None:
        self.rank, self.size = 0, 1

    def allgather(self, message: Any, /) -> list[Any]:
        return [message]

    def gather(self, stage: str, work: Callable[[], _T]) -> list[_T]:
        return [work()]

    def for_background(self, wait: Callable[[], None]) -> Collective:
        return self

    def __repr__(self) -> str:
        return "<group: rank 0 of 1>"


def _pickled(error: BaseException) -> bytes:
    """Pickle an error for the other ranks, which must fail too, whatever its class.

    An exit, an interrupt or an error that cannot be pickled reaches them as a `RuntimeError`.
    """
    try:
        if isinstance(error, Exception):
            pickle.loads(pickled := pickle.dumps(error))
            return pickled
    except Exception:  # pickling runs the class's own code, which can raise anything
        pass
    return pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
