"""Loads a checkpoint into the caller's own state. Nothing changes until all has been checked."""

import contextlib
from typing import Any

from tsckpt._core.collective import Collective
from tsckpt._core.errors import CheckpointError, InvalidArgumentError, about, note_overwritten
from tsckpt._formats.reader import FormatReader
from tsckpt._restore.filling import Filling
from tsckpt._restore.saved import saved_state
from tsckpt._transfer.workers import Progress
from tsckpt._values.handlers import HANDLERS
from tsckpt._values.handlers.containers import ContainerHandler
from tsckpt._values.handlers.objects import Objects
from tsckpt._values.handlers.omegaconf import Configs
from tsckpt._values.mismatches import Mismatches
from tsckpt._values.reader import Later
from tsckpt._values.restoring import Restore

# An object's own code may refuse any state. Up to this size, a backup is cheap insurance.
_MAX_PRECAUTION_BYTES = 256 << 20


def read_into(
    reader: FormatReader, ranks: Collective, template: Any, progress: Progress | None
) -> Any:
    """Restore a template on every rank, and return the result."""
    filling = Filling(reader)
    with contextlib.closing(Restore(filling, HANDLERS, ranks.size > 1)) as restore:
        result = _match(reader, ranks, restore, template)
        _check(ranks, restore, filling, progress)
        try:
            ranks.each("load: read", lambda: _fill(restore, filling))
            return ranks.each("load: finish", lambda: _finish(restore, template, result))
        except BaseException as error:
            if not restore.changes.undo():
                note_overwritten(error)
            raise


def _match(
    reader: FormatReader, ranks: Collective, restore: Restore, template: Any
) -> Later | None:
    """Plan the restore, and learn which of the values left here have a place on another rank."""
    results = []

    def match() -> set[str]:
        if not isinstance(HANDLERS.for_value(template), ContainerHandler | Objects | Configs):
            raise InvalidArgumentError(
                f"expected a mapping of tensors, got {type(template).__name__}"
            )
        reader.require_whole()
        results.append(restore.match(saved_state(reader), template))
        return restore.finish_matching()

    if names := set().union(*ranks.gather("load: match", match)):
        restore.claimed.update(*ranks.gather("load: claim", lambda: names & restore.claimed))
    return results[0]


def _check(
    ranks: Collective, restore: Restore, filling: Filling, progress: Progress | None
) -> None:
    """Read all new values, raise for any mismatch, and make a backup if a load may be refused."""

    def check() -> tuple[bool, bool]:
        restore.settle_surplus()
        restore.raise_mismatches()
        for conflict in filling.conflicts():
            restore.note_conflict(*conflict)
        restore.raise_mismatches()
        filling.read_new(progress)
        restore.run_checks()
        restore.raise_mismatches()
        return bool(restore.doubts), restore.changes.may_be_refused

    has_doubts, may_be_refused = map(any, zip(*ranks.gather("load: check", check), strict=True))
    if has_doubts or may_be_refused:
        is_needed = has_doubts or filling.total_bytes() <= _MAX_PRECAUTION_BYTES
        ranks.each("load: back up", restore.changes.back_up if is_needed else lambda: None)


def _fill(restore: Restore, filling: Filling) -> None:
    restore.changes.announce_fills()
    filling.read_in_place()


def _finish(restore: Restore, template: Any, result: Later | None) -> Any:
    try:
        overwritten = restore.changes.run_loads()
    except (CheckpointError, MemoryError, OSError):
        raise
    except Exception as error:
        raise _refusal(restore, error) from error
    if overwritten:  # an object has cast an array, or has copied two values into one
        raise restore.doubts.error(restore.reader, also=Mismatches())
    if result is None or not restore.has_new_values:
        return template
    with about(restore.reader.path):
        state = result()
        if restore.changes:  # a caller that ignores the result is not to be left with half of it
            restore.update(template, state)
    return state


def _refusal(restore: Restore, error: Exception) -> CheckpointError:
    """Make the error for a `load_state_dict` that raised, with the mismatches that it was given."""
    path, cause = restore.changes.begun[-1].path, Mismatches()
    text = " ".join(str(error).split())
    cause.add(path, f"its load_state_dict raised {type(error).__name__}: {text:.1000}")
    return restore.doubts.within(path).error(restore.reader, also=cause)
