"""Implements `load(into=...)`, which changes the caller's state only after all checks pass."""

import contextlib
import functools
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from tsckpt._core.collective import Collective
from tsckpt._core.errors import (
    CheckpointError,
    InvalidArgumentError,
    MismatchError,
    add_hint,
    error_context,
    has_overwritten,
    note_overwritten,
    warn,
)
from tsckpt._core.text import varied_listing
from tsckpt._formats.reader import FormatReader
from tsckpt._restore.advice import advise
from tsckpt._restore.optax import find_mirrors
from tsckpt._restore.reads import BatchedReads, saved_state
from tsckpt._storage.staging.locks import machine_id
from tsckpt._transfer.workers import Progress
from tsckpt._values.adaptation import Adaptation, MatchRules
from tsckpt._values.handlers import HANDLERS
from tsckpt._values.handlers.containers import ContainerHandler
from tsckpt._values.handlers.objects import Objects
from tsckpt._values.handlers.omegaconf import Configs
from tsckpt._values.handlers.pytorch.meta import require_device
from tsckpt._values.mismatches import Diagnosis, Mismatch, Mismatches
from tsckpt._values.patterns import apply_renames, no_match_error
from tsckpt._values.read_queue import Thunk
from tsckpt._values.restoring import Restore
from tsckpt._values.saved import Cursor

# A custom `load_state_dict` may raise for any state. Up to this size, back up just in case.
_MAX_BACKUP_BYTES = 256 << 20


def read_into(
    reader: FormatReader,
    ranks: Collective,
    template: Any,
    options: Adaptation,
    progress: Progress | None,
) -> Any:
    """Restore a checkpoint into a template, on all ranks together, and return the result.

    With `strict=False`, a try that finds mismatches is followed by one that leaves them out. All
    ranks get the same error from a try, and so make the same next one.
    """
    loader, skipped = _Loader(reader, ranks, template), list[Mismatch]()
    while True:
        try:
            return loader.restore(options, skipped, progress)
        except MismatchError as error:
            if has_overwritten(error):
                raise
            known = {one.path for one in skipped} | {None}  # the root cannot be left out
            new = [one for one in Diagnosis.of(error).causes if one.path not in known]
            if options.strict or not new:
                if hint := advise(error, options, loader.tensor_names, loader.dry_run):
                    add_hint(error, hint)
                raise
            skipped += new


class _Loader:
    """Runs the stages of a restore, each on all ranks. It can be tried with several options."""

    def __init__(self, reader: FormatReader, ranks: Collective, template: Any) -> None:
        self._reader, self._ranks, self._template = reader, ranks, template

    def restore(
        self, options: Adaptation, skipped: list[Mismatch], progress: Progress | None
    ) -> Any:
        """Restore all but what is `skipped`, and warn of that.

        If a stage fails, roll back what can be. Otherwise the error says that data was overwritten.
        """
        reader, ranks = self._reader, self._ranks
        with self._matched(options, skipped) as (restore, reads, result):
            if skipped:
                _require_any_fit(ranks, restore, skipped)
            _plan_sharing(reader, ranks, reads)
            _check(reader, ranks, restore, reads, progress)
            try:
                ranks.each("load: read", lambda: _fill(restore, reads))
                state = ranks.each("load: finish", lambda: _finish(restore, self._template, result))
            except BaseException as error:
                if not restore.changes.undo():
                    note_overwritten(error)
                raise
            if left_out := Mismatches([*skipped, *restore.tolerated.found]):
                remark = "; what is left out stays on the device meta" * restore.leaves_meta
                warn(left_out.warning(reads, remark))
            return state

    def dry_run(self, options: Adaptation) -> set[str]:
        """Return the stored tensors that the options exclude, and change nothing.

        Raises for a mismatch that is seen up front, and if no more than scalars would be loaded.
        """
        with self._matched(options, []) as (restore, reads, _):
            if options.strict:
                self._ranks.each("load: dry run", lambda: _raise_mismatches(restore, reads))
            excluded = set(filter(reads.has, restore.rules.excluded))

            def loads_an_array() -> bool:
                loaded = filter(reads.has, restore.consumed - excluded)
                return any(reads.describe(name)[0] for name in loaded)

            if not self._ranks.reduce("load: fit", loads_an_array, any):
                raise InvalidArgumentError("no array would be loaded")
            return excluded

    def tensor_names(self, options: Adaptation) -> Collection[str]:
        return self._new_names(options).values()

    @functools.cached_property
    def _stored(self) -> Cursor:
        return saved_state(self._reader)

    def _new_names(self, options: Adaptation) -> dict[str, str]:
        names = {name: name for name in self._reader.entries}
        return apply_renames(self._reader.prefix, names, options.rename)

    @contextlib.contextmanager
    def _matched(
        self, options: Adaptation, skipped: list[Mismatch]
    ) -> Iterator[tuple[Restore, BatchedReads, Thunk | None]]:
        """Plan the restore, and learn which of this rank's leftover values other ranks use."""
        plans: list[tuple[Restore, BatchedReads, Thunk | None]] = []
        with contextlib.ExitStack() as stack:

            def match() -> tuple[set[str], set[str]]:
                restore, reads = self._new_restore(options, skipped)
                stack.callback(restore.close)
                plans.append((restore, reads, restore.match(restore.root, self._template)))
                return restore.finish_matching(), restore.rules.unmatched_globs()

            def combine(found: list[tuple[set[str], set[str]]]) -> set[str]:
                left_over, unmatched = zip(*found, strict=True)
                # A later try may not reach a name, since it leaves out the container.
                if not skipped and (globs := set.intersection(*unmatched)):
                    raise no_match_error(self._reader.prefix, min(globs))
                return _union(list(left_over))

            if names := self._ranks.reduce("load: match", match, combine):
                consumed = plans[0][0].consumed
                consumed.update(self._ranks.reduce("load: claim", lambda: names & consumed, _union))
            yield plans[0]

    def _new_restore(
        self, options: Adaptation, skipped: list[Mismatch]
    ) -> tuple[Restore, BatchedReads]:
        reader, template = self._reader, self._template
        if not isinstance(HANDLERS.for_value(template), ContainerHandler | Objects | Configs):
            raise InvalidArgumentError(
                f"expected a mapping of tensors, got {type(template).__name__}"
            )
        if options.device is not None:
            require_device(options.device)
        reader.require_none_missing()
        saved, stored_names = self._stored, None
        if options.rename:
            new_names = self._new_names(options)
            saved = Cursor(saved.tree.renamed(new_names))
            stored_names = {new: old for old, new in new_names.items()}
        has_globs = options.exclude or options.resize or skipped
        mirrors = find_mirrors(saved, template) if has_globs else {}
        rules = MatchRules(options, (one.path or "" for one in skipped), mirrors)
        rules.select(saved)
        reads = BatchedReads(reader, stored_names, options.cast)
        return Restore(reads, HANDLERS, saved, rules, self._ranks.size > 1), reads


def _require_any_fit(ranks: Collective, restore: Restore, skipped: list[Mismatch]) -> None:
    """Raise unless some rank loads some value."""
    if not ranks.reduce("load: fit", lambda: bool(restore.consumed - restore.rules.excluded), any):
        unused = list(restore.root.tree.tensors)
        error = Mismatches(skipped).error(restore.reads, skipped, unused)
        add_hint(error, "nothing fits")
        raise error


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
        _raise_mismatches(restore, reads)
        reads.read_new(progress)
        if restore.changes.filled:
            reads.require_casts_in_range()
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


def _raise_mismatches(restore: Restore, reads: BatchedReads) -> None:
    """Raise for the mismatches that show before any value is read."""
    restore.resolve_leftovers()
    restore.raise_mismatches()
    for conflict in reads.conflicts():
        restore.record_conflict(*conflict)
    restore.raise_mismatches()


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
        soft = restore.soft_mismatches.found
        raise restore.error_for(soft, [one for one in soft if one.path in overwritten])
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
    path, text = restore.changes.started[-1].path, " ".join(str(error).split())
    cause = Mismatch(path, f"its load_state_dict raised {type(error).__name__}: {text:.1000}")
    soft = restore.soft_mismatches.within(path)
    # Hooks may have accepted some. PyTorch's error quotes the keys of the others.
    quoted = [one for one in soft if (one.path or "").rpartition("/")[2] in text]
    return restore.error_for([*soft, cause], quoted or soft or [cause])
