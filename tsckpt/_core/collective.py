"""Runs the stages of a save or a load on all ranks of a job, so that all succeed or all raise.

Each stage is one exchange: rank 0 gathers every rank's result or error, and scatters the replies. A
rank that has failed still takes part, so no other waits for ever. A call ends with one more
exchange, and a rank that leaves the call early repeats that one until all have joined it. So the
ranks are in step again for the next call, wherever an error or Ctrl-C struck.
"""

import contextlib
import pickle
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.future import Future, start_off_main_thread

TIMEOUT_SECONDS = 3600  # that an exchange waits for a rank that is alive but does not take part
GRACE_SECONDS = 5  # that an interrupted rank waits for the others, before it breaks the group

# The number of ranks that make the current call, for the handlers of values that are spread out.
rank_count: ContextVar[int] = ContextVar("rank_count", default=1)
call_rank: ContextVar[int] = ContextVar("call_rank", default=0)  # this one's number among them

_END = "the end of the call"

_T = TypeVar("_T")
_R = TypeVar("_R")


class Group(Protocol):
    """What `group=` takes: an mpi4py communicator, or anything with these three members.

    If it also has mpi4py's `gather` and `scatter`, with rank 0 as the default root, those are used
    in place of `allgather`. If it has `disconnect()`, that must fail its exchanges on all ranks.
    If it has `side_channel()` or mpi4py's `Dup()`, that must return a group of the same ranks whose
    exchanges may overlap with its own.
    """

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def allgather(self, message: Any, /) -> list[Any]:
        """Return every rank's message, in rank order."""


class BrokenGroupError(RuntimeError):
    """An exchange was cut short, so the ranks' later messages could not be matched up."""


class _Message(NamedTuple):
    """What a rank sends to rank 0, or gets back. It is pickled, and never comes from a file."""

    stage: str
    result: Any = None
    failure: tuple[int, bytes] | None = None  # a rank, and its pickled error


@dataclass
class _GroupState:
    """What all calls on one group share, in this process."""

    is_broken: bool = False
    is_in_call: bool = False
    # Messages are matched up only by their order, so a call must wait for any background save.
    wait_for_background: Callable[[], None] | None = None
    stop_pollers: dict[Callable[[bool], None], None] = field(default_factory=dict)  # an ordered set
    cache: dict[str, Any] = field(default_factory=dict)
    group: Group | None = None  # held if it takes no weak reference, so that its id is not reused


_states: dict[int, _GroupState] = {}  # by the id of a group, which need not be hashable


def _state_of(group: Group) -> _GroupState:
    if id(group) not in _states:
        _states[id(group)] = state = _GroupState()
        try:
            weakref.finalize(group, _states.pop, id(group))
        except TypeError:
            state.group = group
    return _states[id(group)]


class Collective:
    """A group's ranks. Within `call`, all must run the same stages in the same order."""

    def __init__(self, group: Group) -> None:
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
        self._group: Any = group
        self._state = _state_of(group)
        self._background: Collective | None = None
        self._deferred: Callable[[], object] | None = None
        self._deadline: float | None = None  # set by an interrupt
        self._unanswered: list[_Message] | None = None  # on rank 0, between gather and scatter

    @property
    def cache(self) -> dict[str, Any]:
        """A dict that lives as long as the group, for what later calls may reuse."""
        return self._state.cache

    @property
    def is_broken(self) -> bool:
        """Whether contact with the other ranks is lost, so that they may still be at work."""
        return self._state.is_broken

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """Run a block of stages. If it raises on one rank, in a stage or not, it raises on all."""
        if self._state.is_broken:
            raise _broken_group_error()
        if self._state.is_in_call:
            raise InvalidArgumentError(
                "this group is in the middle of another save or load; in a signal handler, set a "
                "flag for the training loop to check"
            )
        count_token, rank_token = rank_count.set(self.size), call_rank.set(self.rank)
        try:
            self._state.is_in_call = True
            with self._ending():
                yield
        finally:
            self._state.is_in_call = False
            rank_count.reset(count_token)
            call_rank.reset(rank_token)

    def defer(self, action: Callable[[], object]) -> None:
        """Run `action` once the call has succeeded on all ranks, even if Ctrl-C comes meanwhile."""
        self._deferred = action

    def scatter(
        self, stage: str, work: Callable[[], _T], divide: Callable[[list[_T]], Sequence[_R]]
    ) -> _R:
        """Call `work` on every rank, and return this rank's item of `divide(results)`.

        Only rank 0 calls `divide`. If anything raises, all ranks raise the lowest rank's error.
        """
        own_error: BaseException | None = None
        try:
            message = _Message(stage, work())
        except BaseException as error:
            message, own_error = _Message(stage, failure=self._failure(error)), error
        try:
            self._wait_for_background()
            reply = self._uninterrupted(lambda: self._send(message))
        except Exception:
            if own_error is not None:  # it says more than a lost connection does
                raise own_error from None
            raise
        if reply is None:  # on rank 0
            messages = self._unanswered or []
            results: Sequence[Any] = [None] * self.size
            if not (failure := self._first_failure(messages)):
                try:
                    results = divide([one.result for one in messages])
                except BaseException as error:
                    failure, own_error = self._failure(error), error
            reply = self._uninterrupted(lambda: self._answer(results, failure))
        self._raise_failure(reply, own_error)
        result: _R = reply.result
        return result

    def reduce(self, stage: str, work: Callable[[], _T], combine: Callable[[list[_T]], _R]) -> _R:
        """Call `work` on every rank, and return on all what `combine(results)` gives on rank 0."""
        return self.scatter(stage, work, lambda results: [combine(results)] * self.size)

    def each(self, stage: str, work: Callable[[], _T]) -> _T:
        """Call `work` on every rank, and return this rank's result once all have succeeded."""
        results: list[_T] = []
        self.reduce(stage, lambda: results.append(work()), lambda _: None)
        return results[0]

    def on_root(self, stage: str, work: Callable[[], _T]) -> _T:
        """Call `work` on rank 0 only, and return its result on every rank."""
        return self.reduce(stage, lambda: None, lambda _: work())

    def for_background(self, wait: Callable[[], None]) -> "Collective":
        """Return the same ranks for a background save. The next stage outside it calls `wait`."""
        if self._background is None:
            # An MPI communicator also carries the job's own messages.
            group = self._group.Dup() if hasattr(self._group, "Dup") else self._group
            self._background = _Background(group)
        self._state.wait_for_background = wait
        return self._background

    def for_polling(self) -> "Collective":
        """Return the same ranks for a poller's thread, on a channel of their own if possible."""
        group = self._group
        duplicate = getattr(group, "side_channel", None) or getattr(group, "Dup", None)
        return _Background(duplicate() if duplicate else group)

    def lend_to_poller(
        self, channel: "Collective", stop: Callable[[bool], None]
    ) -> Callable[[], None]:
        """Have the next stage call `stop`, and return what waits until the channel is free."""
        is_shared = channel._group is self._group
        if is_shared:
            self._stop_pollers()
        self._state.stop_pollers[stop] = None
        return (is_shared and self._state.wait_for_background) or (lambda: None)

    def disconnect(self) -> None:
        """Refuse all later calls, and if the group allows, fail the other ranks' exchanges."""
        was_broken, self._state.is_broken = self._state.is_broken, True
        if not was_broken and hasattr(self._group, "disconnect"):
            self._group.disconnect()

    @contextlib.contextmanager
    def _ending(self) -> Iterator[None]:
        """Run the last exchange of a call after the block, however that ends."""
        self._deferred = self._deadline = None
        try:
            yield
        except BaseException as error:
            with contextlib.suppress(Exception):  # the first error says more
                self._end(self._failure(error))
            raise
        self._raise_failure(self._end(None), None)

    def _end(self, failure: tuple[int, bytes] | None) -> _Message:
        """Wait until all ranks have left the call, and fail the stages that they are still in."""

        def until_all_have_left() -> _Message:
            if self._unanswered is not None:
                self._answer([None] * self.size, failure)
            reply = _Message("")
            while reply.stage != _END:
                reply = self._exchange_end(failure)
            if self._deferred and not reply.failure:
                self._deferred()
            return reply

        try:
            self._wait_for_background()
        except BaseException:
            self.disconnect()
            raise
        try:
            return self._uninterrupted(until_all_have_left)
        finally:
            self._deferred = None

    def _exchange_end(self, failure: tuple[int, bytes] | None) -> _Message:
        """Say that this rank has left the call. The reply's stage is `_END` once all have."""
        if reply := self._send(_Message(_END, failure=failure)):
            return reply
        return self._answer([None] * self.size, self._first_failure(self._unanswered or []))

    def _send(self, message: _Message) -> _Message | None:
        """Send a message to rank 0, and return the reply. Rank 0 must `_answer`, and gets None."""
        data, group = pickle.dumps(message), self._group
        with self._breaking_on_error():
            gathered = group.gather(data) if _can_scatter(group) else group.allgather(data)
        if self.rank:
            return self._receive(None)
        self._unanswered = list(map(pickle.loads, gathered))
        return None

    def _answer(self, results: Sequence[Any], failure: tuple[int, bytes] | None) -> _Message:
        """Send each rank its result or the failure, and return rank 0's own reply."""
        messages, self._unanswered = self._unanswered or [], None
        stage = _END if all(one.stage == _END for one in messages) else ""
        distinct = {id(result): result for result in results}
        data = {key: pickle.dumps(_Message(stage, one, failure)) for key, one in distinct.items()}
        return self._receive([data[id(result)] for result in results])

    def _receive(self, replies: list[bytes] | None) -> _Message:
        """Scatter rank 0's replies, and return this rank's."""
        group = self._group
        with self._breaking_on_error():
            own = (
                group.scatter(replies)
                if _can_scatter(group)
                else group.allgather(replies)[0][self.rank]
            )
        reply: _Message = pickle.loads(own)
        return reply

    def _uninterrupted(self, exchange: Callable[[], _T]) -> _T:
        """Run an exchange where a signal cannot cut it short, and wait for it.

        An interrupt is raised once the exchange is over. If that takes longer than the grace
        period, or a second interrupt comes, the group is broken instead.
        """
        if self._state.is_broken:
            raise _broken_group_error()
        results: list[_T] = []
        future = Future(lambda: results.append(exchange()))
        try:
            start_off_main_thread(future)
            future.wait(self._deadline)
        except BaseException:
            start_off_main_thread(future)  # the interrupt may have come before that
            if self._deadline is None:
                self._deadline = time.monotonic() + GRACE_SECONDS
                future.wait(self._deadline)
            raise
        finally:
            if not future.is_done:
                self.disconnect()
                if hasattr(self._group, "disconnect"):
                    future.wait()  # a thread that wakes while Python exits can abort the process
        future.raise_failure()
        if not results:
            raise _broken_group_error()
        return results[0]

    @contextlib.contextmanager
    def _breaking_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.disconnect()
            raise

    def _stop_pollers(self) -> None:
        for stop in list(self._state.stop_pollers):
            stop(self._deadline is not None)  # after an interrupt, it is urgent
            del self._state.stop_pollers[stop]

    def _wait_for_background(self) -> None:
        self._stop_pollers()
        if wait := self._state.wait_for_background:
            began = time.monotonic()
            wait()
            self._state.wait_for_background = None
            if self._deadline is not None:
                self._deadline += time.monotonic() - began

    def _failure(self, error: BaseException) -> tuple[int, bytes]:
        """Pack an error for the other ranks. After an interrupt, they are not awaited for long."""
        if not isinstance(error, Exception) and self._deadline is None:
            self._deadline = time.monotonic() + GRACE_SECONDS
        return self.rank, _pickled(error)

    def _first_failure(self, messages: list[_Message]) -> tuple[int, bytes] | None:
        """Return the lowest rank's failure, or make one if the ranks are in different stages."""
        failure = next((one.failure for one in messages if one.failure), None)
        if failure is None and len(stages := {one.stage for one in messages}) > 1:
            reason = f"every rank must make the same call, but they came to {sorted(stages)}"
            return self._failure(InvalidArgumentError(reason))
        return failure

    def _raise_failure(self, reply: _Message, own_error: BaseException | None) -> None:
        if reply.failure is None:
            return
        rank, pickled = reply.failure
        if own_error is not None and (rank == self.rank or not isinstance(own_error, Exception)):
            raise own_error
        error = pickle.loads(pickled)
        error.add_note(f"tsckpt: this happened on rank {rank} of {self.size}")
        raise error from own_error


class _Background(Collective):
    """The ranks as another thread uses them. Other calls wait for it, and it waits for none."""

    def call(self) -> Any:
        return self._ending()

    def _wait_for_background(self) -> None:
        pass


class Alone(Collective):
    """The group of one, for a process outside any distributed job. It sends no messages."""

    def __init__(self) -> None:
        self.rank, self.size, self._state = 0, 1, _GroupState()

    def allgather(self, message: Any, /) -> list[Any]:
        return [message]

    def call(self) -> Any:
        return contextlib.nullcontext()

    def defer(self, action: Callable[[], object]) -> None:
        action()

    def scatter(
        self, stage: str, work: Callable[[], _T], divide: Callable[[list[_T]], Sequence[_R]]
    ) -> _R:
        return divide([work()])[0]

    def for_background(self, wait: Callable[[], None]) -> Collective:
        return self

    def __repr__(self) -> str:
        return "<group: rank 0 of 1>"


def _can_scatter(group: Group) -> bool:
    return hasattr(group, "gather") and hasattr(group, "scatter")


def _broken_group_error() -> BrokenGroupError:
    return BrokenGroupError(
        "this group is broken: a rank died, or was interrupted while the others did not answer. "
        "Restart the job; no checkpoint was harmed"
    )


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
