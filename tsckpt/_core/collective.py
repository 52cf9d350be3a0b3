"""The ranks of a job, going through one call side by side.

They meet after each stage of it. A rank that has failed still comes to the meeting, so that all
raise and none waits for ever.
"""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

from tsckpt._core.errors import InvalidArgumentError

TIMEOUT_SECONDS = 3600  # that a rank waits for one that is alive, but does not come

_T = TypeVar("_T")


class Group(Protocol):
    """What `group=` takes."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def allgather(self, message: Any, /) -> list[Any]:
        """Gives every rank's message, in the order of the ranks."""


class Alone:
    """The group of a process that is no part of a distributed job."""

    rank, size = 0, 1

    def allgather(self, message: Any, /) -> list[Any]:
        return [message]

    def __repr__(self) -> str:
        return "<group: rank 0 of 1>"


class _Message(NamedTuple):
    stage: str
    result: Any = None
    failure: bytes | None = None  # a pickled error, from this job's own rank and never from a file


# By a group's id, what waits for the thread that is using it. Messages have no address but their
# order, so nothing else may be sent meanwhile.
_in_background: dict[int, Callable[[], None]] = {}


class Collective:
    """Every rank must call the same methods, with the same stages, in the same order."""

    def __init__(self, group: Group | None) -> None:
        self._group = group = Alone() if group is None else group
        try:
            self.rank, self.size = int(group.rank), int(group.size)
            is_sound = callable(group.allgather) and 0 <= self.rank < self.size
        except (AttributeError, TypeError):
            is_sound = False
        if not is_sound:
            raise InvalidArgumentError(
                f"a group needs a rank, a size and allgather(), which a {type(group).__name__} "
                "lacks; use tsckpt.torch.group(), tsckpt.jax.group() or an mpi4py communicator"
            )
        self._background: Collective | None = None

    def gather(self, stage: str, work: Callable[[], _T]) -> list[_T]:
        """Gives what the work gave on each rank."""
        if self.size == 1:
            return [work()]
        try:
            message = _Message(stage, work())
        except BaseException as error:
            first = self._first_failure(self._meet(_Message(stage, None, _pickled(error))))
            if first is None or first[0] == self.rank or not isinstance(error, Exception):
                raise
            raise first[1] from error
        messages = self._meet(message)
        if first := self._first_failure(messages):
            raise first[1]
        if len(stages := {one.stage for one in messages}) > 1:
            raise InvalidArgumentError(
                f"every rank must make the same call, but they came to {sorted(stages)}"
            )
        return [one.result for one in messages]

    def each(self, stage: str, work: Callable[[], _T]) -> _T:
        """Gives what the work gave on this rank, once it has succeeded on all."""
        results: list[_T] = []
        self.gather(stage, lambda: results.append(work()))
        return results[0]

    def first(self, stage: str, work: Callable[[], _T]) -> _T:
        """Only rank 0 does the work, and all get its result."""
        results: list[Any] = self.gather(stage, lambda: None if self.rank else work())
        result: _T = results[0]
        return result

    def for_background(self, wait: Callable[[], None]) -> "Collective":
        """The same ranks, for another thread. Their next meeting in this one first calls `wait`."""
        if self._background is None:
            group: Any = self._group
            # An MPI communicator also carries the job's own messages.
            self._background = _BackgroundCollective(
                group.Dup() if hasattr(group, "Dup") else group
            )
        if self.size > 1:
            _in_background[id(self._group)] = wait
        return self._background

    def _meet(self, message: _Message) -> list[_Message]:
        self._await_background()
        return [_Message(*fields) for fields in self._group.allgather(tuple(message))]

    def _await_background(self) -> None:
        if wait := _in_background.get(id(self._group)):
            wait()
            _in_background.pop(id(self._group), None)

    def _first_failure(self, messages: list[_Message]) -> tuple[int, BaseException] | None:
        for rank, message in enumerate(messages):
            if message.failure is not None:
                error = pickle.loads(message.failure)
                error.add_note(f"tsckpt: this happened on rank {rank} of {self.size}")
                return rank, error
        return None


class _BackgroundCollective(Collective):
    def _await_background(self) -> None:
        """It would wait for itself."""


def _pickled(error: BaseException) -> bytes:
    """The other ranks are to see a failure, also where this one is exiting or was interrupted."""
    try:
        if isinstance(error, Exception):
            pickle.loads(pickled := pickle.dumps(error))
            return pickled
    except Exception:  # any class can fail in any way to be pickled
        pass
    return pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
