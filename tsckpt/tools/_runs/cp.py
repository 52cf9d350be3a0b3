"""The `cp` command, which copies a checkpoint's files byte for byte."""

import contextlib
import errno
import glob
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from tsckpt._api.checkpoint import Checkpoint, reader_of
from tsckpt._core.errors import DestinationExistsError, InvalidArgumentError, Subject
from tsckpt._core.selection import Region
from tsckpt._core.text import listing
from tsckpt._core.types import Path
from tsckpt._formats import registry
from tsckpt._formats.locate import means_folder
from tsckpt._formats.reader import FormatReader
from tsckpt._formats.shard_sets.commit import plan_single_file
from tsckpt._formats.writer import Manifest, WriteOptions
from tsckpt._save.commit import commit_manifest
from tsckpt._save.write import Destination, errors_naming
from tsckpt._storage.base import FileSystem
from tsckpt._storage.connect import connect, options_for
from tsckpt._storage.paths import folder_of, join, name_of
from tsckpt._storage.source import SourceFile
from tsckpt._storage.staging import new_staging
from tsckpt._storage.staging.base import Staging, Transaction
from tsckpt._storage.staging.operations import Put, Sync
from tsckpt._training import metrics
from tsckpt._training.retention import Pruner, Retention
from tsckpt._training.run import RunDirectory, RunState, check_name, name_and_step, require_unpinned
from tsckpt._training.saving import SaveRequest, StepSaver
from tsckpt._transfer import copying
from tsckpt._transfer.byte_range import ByteRange
from tsckpt._transfer.workers import Progress, ProgressTracker
from tsckpt.tools import _hints
from tsckpt.tools._common.reading import open_checkpoint

BLOCK_BYTES = 64 << 20  # read at a time, in several requests if the source is a store


@dataclass(frozen=True)
class Copied:
    """The result of `cp`.

    Attributes:
        source: The checkpoint that was copied.
        path: The copy's prefix, file or folder.
        format: The name of its format.
        nbytes: The size of its files.
        step: The step as which it was added to a run, or None.
        notes: Remarks on what could not be verified.
    """

    source: str
    path: str
    format: str
    nbytes: int
    step: int | None
    notes: list[str]


def cp(
    source: Path,
    destination: Path,
    *,
    checkpoint_name: str | None = None,
    force: bool = False,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Copied:
    """Verify a checkpoint and copy its files as they are, so that it appears whole or not at all.

    A step that is copied to a folder is added to the run there, with its metrics. That prunes
    nothing, and a run that has higher steps still resumes from those.

    Args:
        source: The checkpoint, given by any path that `tsckpt.open` accepts.
        destination: A prefix, a file, or a folder, which must exist or end with a slash. A DCP
            folder or a set of shards always goes into a folder, under its files' own names.
        checkpoint_name: The name for a step in the folder. The default is the name that it has.
        force: Replace a checkpoint at the destination, unless it is a pinned step.
        progress: A function that is called with `(done_bytes, total_bytes)` as the work advances.
        storage_options: Options for the fsspec file system of a path that is a URL.

    Returns:
        A `Copied`.

    Raises:
        CheckpointNotFoundError: The source, or one of its files, is missing.
        DataLossError: The source is damaged.
        FileExistsError: The destination exists, and `force` is not set.
        InvalidArgumentError: The destination cannot be replaced, or does not suit the format.

    Example:
        >>> import tsckpt
        >>> tsckpt.CheckpointManager("run").save(100, {"w": 1.0}, metrics={"loss": 0.5})
        >>> tsckpt.tools.cp("run/ckpt-100", "backup/").step
        100
        >>> tsckpt.CheckpointManager("backup").metrics(100)
        {'loss': 0.5}
    """
    check_name(checkpoint_name)
    fs, path = connect(destination, options_for(destination, storage_options))
    is_folder = os.fsdecode(destination).endswith(("/", os.sep)) or means_folder(fs, path)
    with open_checkpoint(source, storage_options) as checkpoint:
        copier = _Copier(checkpoint, fs, force, progress)
        reader, step = copier.reader, None
        has_prefix = (format := registry.named(checkpoint.format)).has_prefix
        found = _step_at(fs, path) if not is_folder else None
        if is_folder and has_prefix:
            found = _step_within(reader, fs, path, checkpoint_name)
        if found and not has_prefix:
            reason = f"a run's step is V1 or V2, not {checkpoint.format}; convert it first"
            raise InvalidArgumentError(reason, path=path)
        if found:
            run, step = found
            path = copier.add_step(run, step)
        elif has_prefix or (len(reader.sources) == 1 and not format.is_folder):
            own_name = name_of(reader.prefix if has_prefix else reader.sources[0].path)
            copier.replace(path := join(path, own_name) if is_folder else path)
        else:
            path = copier.fill_folder(path)
        notes = (
            [] if reader.has_checksums else ["it has no checksums, so its values are not verified"]
        )
        return Copied(
            checkpoint.path, fs.address(path), checkpoint.format, copier.nbytes, step, notes
        )


def _step_at(fs: FileSystem, prefix: str) -> tuple[RunDirectory, int] | None:
    """Return the run and the step for a prefix such as "run/ckpt-500", if such a run is there."""
    if (
        not (found := name_and_step(prefix))
        or RunDirectory.latest_name(fs, folder_of(prefix)) is None
    ):
        return None
    run = RunDirectory(fs, folder_of(prefix), found[0])
    return (
        (run, found[1]) if any(name == found[0] for name, _ in run.read().file.saved_at) else None
    )


def _step_within(
    reader: FormatReader, fs: FileSystem, path: str, name: str | None
) -> tuple[RunDirectory, int] | None:
    """Return the run in a folder, and the step that a checkpoint becomes there, if it is a step."""
    if not (found := name_and_step(reader.prefix)):
        return None
    run = RunDirectory(fs, path, name or found[0])
    state = run.read()
    if name is None and not state.in_order_of_saving() and (others := run.other_names(state)):
        reason = f"the step is named {found[0]!r}, but those here {listing(others)}"
        raise InvalidArgumentError(reason, path=path, hint=_hints.GIVE_A_NAME)
    return run, found[1]


class _Copier:
    """Copies the files of one open checkpoint to a file system, in one of three ways."""

    def __init__(
        self, checkpoint: Checkpoint, fs: FileSystem, force: bool, progress: Progress | None
    ) -> None:
        self._checkpoint, self.reader = checkpoint, reader_of(checkpoint)
        self._fs, self._force, self._progress = fs, force, progress
        self._format = registry.format_of(self.reader)
        self.nbytes = sum(source.size for source in self.reader.sources)

    def add_step(self, run: RunDirectory, step: int) -> str:
        """Commit the copy as a step of a run, and return its prefix."""
        prefix = run.prefix(step)

        def require_free(state: RunState) -> None:
            require_unpinned(state.listing, prefix)
            self._require_free(prefix, state.is_committed(step))

        with contextlib.closing(run):
            require_free(run.read())
            request = SaveRequest(step, self._destination(prefix), self._metrics(), number=0)
            pruner = Pruner(run, Retention(None, None, None, "min"), threads=None)
            saver = StepSaver(run, pruner, durable=True, history=None)
            saver.add_copy(request, self._stage_manifest, require_free)
        return prefix

    def replace(self, path: str) -> None:
        """Commit the copy at a prefix, or as one file."""
        format, destination = self._format, self._destination(path)
        by_suffix = registry.choose_format(self._fs, path, None)
        if by_suffix.suffix and by_suffix is not format:
            reason = f"this ending does not suit {format.name}; to change the format, use convert"
            raise InvalidArgumentError(reason, path=path)
        require_unpinned(self._fs, path)
        self._require_free(path, registry.is_occupied(self._fs, path, format))
        with errors_naming(path), destination.staging() as staging:
            staging.inherit_permissions(lambda listed: format.paths_at(listed, path))
            manifest = self._stage_manifest(staging)
            if format.has_prefix:
                commit_manifest(staging, destination, manifest)
            else:
                (file,) = manifest.files
                staging.transact(lambda t: t.apply(plan_single_file(t.listing, path, file)))

    def fill_folder(self, folder: str) -> str:
        """Copy files that name each other into a folder, and return the checkpoint's path there.

        The files that a reader looks for come last. A set cannot be switched in one step, so a
        whole one is never replaced.
        """
        reader, entry_points = self.reader, self.reader.location.files
        if len({folder_of(source.path) for source in reader.sources}) > 1:
            reason = "its files lie in several folders; use convert, or copy them all by hand"
            raise InvalidArgumentError(reason, path=reader.prefix)
        paths = {source.path: join(folder, name_of(source.path)) for source in reader.sources}

        def require_free() -> None:
            if all(self._fs.is_file(paths[path]) for path in entry_points):
                reason = "it exists, and a set of files cannot be replaced in one step; remove it"
                raise InvalidArgumentError(reason, path=paths[entry_points[0]])
            # A save by another number of ranks has other files, and neither set would open.
            own = set(paths.values())
            there = {join(folder, name) for name in self._fs.names_in(folder)}
            for found in self._format.find_sharded(self._fs, sorted(there | own)):
                if not own.isdisjoint(found.files) and (foreign := set(found.files) - own):
                    reason = "it is of a set of files that this would mix with; remove that"
                    raise InvalidArgumentError(reason, path=min(foreign))

        def publish(transaction: Transaction) -> None:
            require_free()
            for is_entry_point in False, True:
                own = [path for path in paths if (path in entry_points) == is_entry_point]
                transaction.apply([*(Put(staged[path], paths[path]) for path in own), Sync()])

        require_free()
        for path in paths.values():  # of a copy that was cut short, or of another checkpoint
            self._require_free(path, self._fs.is_file(path))
        with (
            errors_naming(folder),
            contextlib.closing(new_staging(self._fs, join(folder, ""))) as staging,
        ):
            staged = self._stage_files(staging)
            staging.transact(publish)
        if self._format.is_folder:
            return folder
        is_pattern = reader.prefix not in paths and glob.has_magic(name_of(reader.prefix))
        return join(folder, name_of(reader.prefix)) if is_pattern else paths[entry_points[0]]

    def _stage_manifest(self, staging: Staging) -> Manifest:
        return self._format.manifest_of_copy(self.reader, self._stage_files(staging))

    def _stage_files(self, staging: Staging) -> dict[str, str]:
        """Verify the checkpoint, stage its files, and return their staged paths by their own."""
        reader = self.reader
        checked = reader.array_bytes(reader.entries) if self._progress else 0
        tracker = ProgressTracker(self._progress, checked + self.nbytes)
        for problem in self._checkpoint.verify(progress=tracker.as_part()):
            raise problem
        staged = {one.path: self._stage_file(staging, one, tracker) for one in reader.sources}
        tracker.finish()
        return staged

    def _stage_file(self, staging: Staging, source: SourceFile, tracker: ProgressTracker) -> str:
        source.require(0, source.size, subject := Subject("data to be copied"))
        file, buffer = staging.create(), np.empty(min(source.size, BLOCK_BYTES), np.uint8)
        for start in range(0, source.size, BLOCK_BYTES):
            block = buffer[: source.size - start]
            stored = ByteRange(source, start, len(block), None, subject)
            copying.run([stored.copy_to(Region.whole(block))], False, self.reader.threads)
            file.write_at(start, block.data)
            tracker.advance(len(block))
        file.finish()
        return file.path

    def _metrics(self) -> metrics.Metrics:
        """Return the source's metrics, if it is a step."""
        if not (found := name_and_step(self.reader.prefix)):
            return {}
        fs: Any = self.reader.fs
        with contextlib.closing(RunDirectory(fs, folder_of(self.reader.prefix), found[0])) as run:
            return metrics.read(run, fs, found[1])

    def _destination(self, prefix: str) -> Destination:
        return Destination(self._fs, prefix, self._format, WriteOptions())

    def _require_free(self, path: str, is_occupied: bool) -> None:
        if is_occupied and not self._force:
            raise DestinationExistsError(errno.EEXIST, f"It exists already; {_hints.REPLACE}", path)
