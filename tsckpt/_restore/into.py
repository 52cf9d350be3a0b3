"""Implements `load(into=...)`, which changes the caller's state only after all checks pass."""

import contextlib
import zlib
from collections import Counter
from collections.abc import Collection
from typing import Any

from tsckpt._core.collective import Collective
from tsckpt._core.errors import (
    CheckpointError,
    InvalidArgumentError,
    error_context,
    note_overwritten,
    warn,
)
from tsckpt._core.text import varied_listing
from tsckpt._formats.reader import FormatReader
from tsckpt._restore.reads import BatchedReads, saved_state
from tsckpt._storage.staging.locks import machine_id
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
        _plan_sharing(reader, ranks, reads)
        _check(reader, ranks, restore, reads, progress)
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

    if names := ranks.reduce("load: match", match, _union):
        restore.consumed.update(
            ranks.reduce("load: claim", lambda: names & restore.consumed, _union)
        )
    return results[0]


def _union(sets: list[set[str]]) -> set[str]:
    return set().union(*sets)


def _plan_sharing(reader: FormatReader, ranks: Collective, reads: BatchedReads) -> None:
    """Allow direct I/O again, which is faster, if no rank on this machine reads the same slices."""

    def describe_reads() -> tuple[str, int | None]:
        boxes = reads.private_boxes()
        return machine_id(), zlib.crc32(repr(boxes).encode()) if boxes else None

    def find_shared(described: list[tuple[str, int | None]]) -> list[bool]:
        counts, machines = Counter(described), Counter(machine for machine, _ in described)
        return [
            machines[machine] > 1 and (slices is None or counts[machine, slices] > 1)
            for machine, slices in described
        ]

    if ranks.size > 1:
        reader.use_page_cache(always=ranks.scatter("load: share", describe_reads, find_shared))


def _check(
    reader: FormatReader,
    ranks: Collective,
    restore: Restore,
    reads: BatchedReads,
    progress: Progress | None,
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
        if (view := reader.rank_view).differing or view.joined:
            # A mapping's saved keys are this rank's own, unless the layers have moved.
            is_joined = not view.is_own or restore.has_moved_layers
            joined = view.joined & restore.took_saved_keys if is_joined else frozenset()
            warn_of_differences(reader, ranks, view.foreign & restore.used_paths() | joined)
        return bool(restore.soft_mismatches), restore.changes.may_raise

    def on_any_rank(flags: list[tuple[bool, bool]]) -> list[bool]:
        return list(map(any, zip(*flags, strict=True)))

    has_soft_mismatches, may_raise = ranks.reduce("load: check", check, on_any_rank)
    if has_soft_mismatches or may_raise:
        is_needed = has_soft_mismatches or reads.total_bytes() <= _MAX_BACKUP_BYTES
        ranks.each("load: back up", restore.changes.back_up if is_needed else lambda: None)


def warn_of_differences(reader: FormatReader, ranks: Collective, paths: Collection[str]) -> None:
    """Warn once that this rank may not get the right rank's values at those paths, if any."""
    if not paths:
        return
    view = reader.rank_view
    outcome = "this gets those of rank 0, or of the lowest rank that had them"
    if view.is_own:
        outcome = "this rank now has other parts of the state than it saved, they may be another's"
    elif ranks.size == 1:
        outcome = f"the number of ranks has changed to one, or group= is missing, {outcome}"
    else:
        outcome = f"the number of ranks has changed, {outcome}"
    warn(
        f"{reader.prefix}: its {view.saved_by} ranks saved different values for "
        f"{varied_listing(paths)}, and since {outcome}"
    )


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
