"""Implements `load(into=...)`, which changes the caller's state only after all checks pass."""

import contextlib
from typing import Any

from tsckpt._core.collective import Collective
from tsckpt._core.errors import (
    CheckpointError,
    InvalidArgumentError,
    error_context,
    note_overwritten,
)
from tsckpt._formats.reader import FormatReader
from tsckpt._restore.reads import BatchedReads, saved_state
from tsckpt._transfer.workers import Progress
from tsckpt._values.handlers import HANDLERS
from tsckpt._values.handlers.containers import ContainerHandler
from tsckpt._values.handlers.objects import Objects
from tsckpt._values.handlers.omegaconf import Configs
from tsckpt._values.read_queue import Thunk
from tsckpt._values.restoring import Mismatches, Restore

# A custom `load_state_dict` may raise for any state. Up to this size, back up just in case.
_MAX_BACKUP_BYTES = 256 << 20


def read_into(
    reader: FormatReader, ranks: Collective, template: Any, progress: Progress | None
) -> Any:
    """Restore a checkpoint into a template, on all ranks together, and return the result.

    If a stage fails, roll back what can be. Otherwise the error says that data was overwritten.
    """
    reads = BatchedReads(reader)
    with contextlib.closing(Restore(reads, HANDLERS, ranks.size > 1)) as restore:
        result = _match(reader, ranks, restore, template)
        _check(ranks, restore, reads, progress)
        try:
            ranks.each("load: read", lambda: _fill(restore, reads))
            return ranks.each("load: finish", lambda: _finish(restore, template, result))
        except BaseException as error:
            if not restore.changes.undo():
                note_overwritten(error)
            raise


def _match(
    reader: FormatReader, ranks: Collective, restore: Restore, template: Any
) -> Thunk | None:
    """Plan the restore, and learn which of this rank's leftover values other ranks use."""
    results = []

    def match() -> set[str]:
        if not isinstance(HANDLERS.for_value(template), ContainerHandler | Objects | Configs):
            raise InvalidArgumentError(
                f"expected a mapping of tensors, got {type(template).__name__}"
            )
        reader.require_none_missing()
        results.append(restore.match(saved_state(reader), template))
        return restore.finish_matching()

    if names := set().union(*ranks.gather("load: match", match)):
        restore.consumed.update(*ranks.gather("load: claim", lambda: names & restore.consumed))
    return results[0]


def _check(
    ranks: Collective, restore: Restore, reads: BatchedReads, progress: Progress | None
) -> None:
    """Read all new values, raise for any mismatch, and make a backup if a load may fail."""

    def check() -> tuple[bool, bool]:
        restore.resolve_leftovers()
        restore.raise_mismatches()
        for conflict in reads.conflicts():
            restore.record_conflict(*conflict)
        restore.raise_mismatches()
        reads.read_new(progress)
        restore.run_checks()
        restore.raise_mismatches()
        return bool(restore.soft_mismatches), restore.changes.may_raise

    has_soft_mismatches, may_raise = map(any, zip(*ranks.gather("load: check", check), strict=True))
    if has_soft_mismatches or may_raise:
        is_needed = has_soft_mismatches or reads.total_bytes() <= _MAX_BACKUP_BYTES
        ranks.each("load: back up", restore.changes.back_up if is_needed else lambda: None)


def _fill(restore: Restore, reads: BatchedReads) -> None:
    restore.changes.announce_fills()
    reads.read_in_place()


def _finish(restore: Restore, template: Any, result: Thunk | None) -> Any:
    """Run the objects' loads, then assemble the result and write it into the template."""
    try:
        overwritten = restore.changes.run_loads()
    except (CheckpointError, MemoryError, OSError):
        raise
    except Exception as error:
        raise _load_error(restore, error) from error
    if overwritten:  # an object has cast an array, or has copied two values into one
        raise restore.soft_mismatches.error(restore.reads, also=Mismatches())
    if result is None or not restore.has_new_values:
        return template
    with error_context(restore.reads.path):
        state = result()
        if restore.changes:  # else a caller that ignores the result has a half-restored state
            restore.update(template, state)
    return state


def _load_error(restore: Restore, error: Exception) -> CheckpointError:
    """Return the error for a `load_state_dict` that raised.

    It also lists the differences between the object's state and the saved one, which were passed on
    in case the object could accept them.
    """
    path, cause = restore.changes.started[-1].path, Mismatches()
    text = " ".join(str(error).split())
    cause.add(path, f"its load_state_dict raised {type(error).__name__}: {text:.1000}")
    return restore.soft_mismatches.within(path).error(restore.reads, also=cause)
