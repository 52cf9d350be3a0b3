"""The `verify` command, which finds all damage in a checkpoint or in a folder of them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from tsckpt._api.checkpoint import Checkpoint, reader_of
from tsckpt._core.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    DataLossError,
    NotACheckpointError,
    UnimplementedError,
)
from tsckpt._core.sniff import is_zip
from tsckpt._core.text import listing
from tsckpt._core.types import Path
from tsckpt._formats import folder_checksums
from tsckpt._formats.locate import locate_by_content, means_folder
from tsckpt._formats.opening import open_reader
from tsckpt._formats.reader import Location
from tsckpt._formats.scan import FolderScan
from tsckpt._storage.base import FileSystem
from tsckpt._storage.connect import connect, options_for
from tsckpt._storage.paths import folder_of, join
from tsckpt._storage.source import SourceFile
from tsckpt._training import metrics
from tsckpt._training.run import RunDirectory, name_and_step
from tsckpt._transfer.workers import Progress, ProgressTracker
from tsckpt._values.patterns import Patterns
from tsckpt.tools._common.names import Aliases, NameFilter
from tsckpt.tools._common.reading import open_checkpoint
from tsckpt.tools._verify.damage import find_damage, find_damage_and_non_finite

_NO_CHECKSUMS = "it has no checksums, so altered values cannot be found"


@dataclass(frozen=True)
class Verdict:
    """The result of `verify`. For a folder, it sums up all the checkpoints in it.

    Attributes:
        path: The checkpoint or folder that was verified.
        format: The checkpoint's format, or that of a folder's first checkpoint. None if damage
            kept every checkpoint from opening.
        tensor_count: The number of tensors that were checked, including the damaged ones.
        problems: A message for each problem, with the file, the tensor and the cause.
        damaged: The names of the tensors that have a problem.
        notes: Remarks on what could not be checked or read.
        checkpoints: For a folder, the verdict of each checkpoint in it.
        with_nan: The tensors that have a NaN, if `finite` was given.
        first_nan_step: For a training run, the lowest step that has one, or None.
    """

    path: str
    format: str | None
    tensor_count: int
    problems: list[str]
    damaged: list[str]
    notes: list[str] = field(default_factory=list)
    checkpoints: list["Verdict"] = field(default_factory=list)
    with_nan: list[str] = field(default_factory=list)
    first_nan_step: int | None = None

    @property
    def ok(self) -> bool:
        """Whether no problem was found."""
        return not self.problems


def verify(
    path: Path,
    *,
    include: Patterns = (),
    exclude: Patterns = (),
    finite: bool = False,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Verdict:
    """Verify every checksum of a checkpoint, or of all checkpoints in a folder and below it.

    This also checks that slices cover their tensors, and that a training run has every step that it
    lists, with readable metrics. The index, any data that belongs to no listed tensor, and the
    checksums in a Trainer's folders are checked whatever `include` and `exclude` say. Damage is
    returned, not raised.

    Args:
        path: A checkpoint, given by any path that `tsckpt.open` accepts, or a folder.
        include: A glob, or several. If given, only tensors that match are checked. A glob must
            match the whole of any name that `ls` shows, and `*` also matches "/".
        exclude: A glob, or several, for tensors to leave out.
        finite: Also report NaN and Inf as problems, and name the first step of a run with a NaN.
        progress: A function that is called with `(done_bytes, total_bytes)` as the work advances.
        storage_options: Options for the fsspec file system of a path that is a URL.

    Returns:
        A `Verdict`, whose `ok` says whether everything is intact.

    Raises:
        CheckpointNotFoundError: There is no checkpoint at the path.
        InvalidArgumentError: A glob matches no tensor, or the file is not a checkpoint.

    Example:
        >>> import tsckpt
        >>> tsckpt.save("model", {"b": [0.5], "w": [1.0, float("nan")]})
        >>> tsckpt.tools.verify("model").ok
        True
        >>> tsckpt.tools.verify("model", finite=True).damaged
        ['w']
    """
    fs, own_path = connect(path, options_for(path, storage_options))
    name_filter = NameFilter(include, exclude)
    is_folder = means_folder(fs, own_path)
    verdict = _verify_folder(fs, own_path, name_filter, finite, progress) if is_folder else None
    if verdict is None:  # if it is a folder with no checkpoint, opening it raises a helpful error
        try:
            source = open_checkpoint(path, storage_options)
        except NotACheckpointError:
            raise
        except DataLossError as error:
            return Verdict(str(path), None, 0, [str(error)], [])
        with source:
            verdict = _verify_checkpoint(source, name_filter, finite, progress)
    # A pattern that matched nothing may be meant for a checkpoint that could not be opened.
    if all(one.format for one in (verdict, *verdict.checkpoints)):
        name_filter.require_all_matched(verdict.path)
    return verdict


def _verify_checkpoint(
    source: Checkpoint, name_filter: NameFilter, finite: bool, progress: Progress | None
) -> Verdict:
    """Verify the selected tensors of an open checkpoint, and everything else in its files."""
    reader, aliases = reader_of(source), Aliases(source)
    names, missing = name_filter.select(aliases), name_filter.missing_errors(aliases)
    damage = (find_damage_and_non_finite if finite else find_damage)(source, names, progress)
    damage.add([*missing, *reader.index_problems()])
    notes = reader.listing_notes()
    if finite and reader.rank_view.differing:
        notes.append("where ranks differed, only the lowest rank's values were searched for NaN")
    if unreadable := [n for n in names if not reader.entries[n].dtype and n not in damage.tensors]:
        notes.append(f"tsckpt cannot give the values of {listing(unreadable)}")
    if not reader.has_checksums:
        notes.append(_NO_CHECKSUMS)
    count = len({*names, *damage.tensors})
    found = damage.problems, list(damage.tensors), notes
    return Verdict(source.path, source.format, count, *found, with_nan=damage.with_nan)


def _verify_folder(
    fs: FileSystem, folder: str, name_filter: NameFilter, finite: bool, progress: Progress | None
) -> Verdict | None:
    """Verify all checkpoints under a folder. Return None if it has no trace of any."""
    scan, tracker = FolderScan(fs, folder), ProgressTracker(progress)
    verdicts: dict[Location, Verdict] = {}
    pending, notes = list(scan.locations), list(scan.notes)
    for location in pending:  # grows if supposed shards turn out to be separate checkpoints
        own_progress = progress if len(pending) == 1 else tracker.as_part()
        try:
            with _open(fs, location) as source:
                verdicts[location] = _verify_checkpoint(source, name_filter, finite, own_progress)
                others = reader_of(source).other_checkpoints
        except UnimplementedError as error:  # it cannot be joined, but its files can be verified
            notes.append(str(error))
            singles = (locate_by_content(fs, path) for path in location.files)
            pending += [one for one in singles if one and one.format != location.format]
        except (DataLossError, CheckpointNotFoundError) as error:
            if _is_other_archive(fs, error):
                notes.append(str(error))
            else:
                verdicts[location] = Verdict(fs.address(location.prefix), None, 0, [str(error)], [])
        else:
            pending += [Location(location.format, path, (path,)) for path in others]
    if len(pending) > 1:
        tracker.finish()
    problems = list(map(str, scan.problems))
    if problems or not all(verdict.ok for verdict in verdicts.values()):
        # A training run may have pruned steps meanwhile, so report only what is still wrong.
        again = FolderScan(fs, folder)
        problems = list(filter(set(map(str, again.problems)).__contains__, problems))
        for location in set(scan.steps) - set(again.locations):
            verdicts.pop(location, None)
    problems += _metrics_problems(fs, scan.steps)
    for covered in scan.checksummed:
        found = folder_checksums.problems_in(fs, covered)
        if found is None or not fs.is_folder(covered):  # it may have been rotated away meanwhile
            continue
        problems += map(str, found)
        for location, one in verdicts.items():
            if _NO_CHECKSUMS in one.notes and fs.is_within(location.files[0], covered):
                one.notes.remove(_NO_CHECKSUMS)
    if not verdicts and not problems:
        return None
    verdict = _combine(fs.address(folder), list(verdicts.values()), problems, notes)
    return _with_first_nan(verdict, fs, folder, verdicts)


def _with_first_nan(
    verdict: Verdict, fs: FileSystem, folder: str, verdicts: dict[Location, Verdict]
) -> Verdict:
    """Add to a folder's verdict the first of its own steps that has a NaN, if any has.

    Abandoned steps count only if no other has one, since the run has left them behind.
    """
    own_folder = folder_of(join(folder, "_"))
    found = {
        key: one
        for at, one in verdicts.items()
        if folder_of(at.prefix) == own_folder and (key := name_and_step(at.prefix))
    }
    if not (bad := [key for key, one in found.items() if one.with_nan]):
        return verdict
    with contextlib.closing(RunDirectory(fs, folder, None)) as run:
        abandoned = run.read().file.abandoned
    name, step = first = min(bad, key=lambda key: (key in abandoned, key[1]))
    note = f"step {step} is the first with a NaN, in {listing(found[first].with_nan)}"
    if first in abandoned:
        note += "; it is abandoned"
    elif sound := [
        n
        for (own, n), one in found.items()
        if own == name and n < step and one.ok and (own, n) not in abandoned
    ]:
        note += f"; the last sound step before it is {max(sound)}"
    return replace(verdict, notes=[*verdict.notes, note], first_nan_step=step)


def _is_other_archive(fs: FileSystem, error: CheckpointError) -> bool:
    """Return whether the error is about an intact zip of another kind, such as TorchScript."""
    if not isinstance(error, NotACheckpointError) or error.path is None:
        return False
    return is_zip(SourceFile(fs, error.path).head())


def _metrics_problems(fs: FileSystem, steps: list[Location]) -> Iterator[str]:
    """Yield a message for each step of a training run whose metrics file is damaged."""
    for location in steps:
        if found := name_and_step(location.prefix):
            try:
                metrics.read(RunDirectory(fs, folder_of(location.prefix), found[0]), fs, found[1])
            except DataLossError as error:
                yield str(error)


def _combine(path: str, verdicts: list[Verdict], problems: list[str], notes: list[str]) -> Verdict:
    """Merge the checkpoints' verdicts with the folder's own problems and notes."""
    if len(verdicts) == 1 and not problems:
        return replace(verdicts[0], notes=verdicts[0].notes + notes, checkpoints=verdicts)
    return Verdict(
        path,
        next((one.format for one in verdicts if one.format), None),
        sum(one.tensor_count for one in verdicts),
        [*problems, *(problem for one in verdicts for problem in one.problems)],
        list(dict.fromkeys(name for one in verdicts for name in one.damaged)),
        [*notes, *(f"{one.path}: {note}" for one in verdicts for note in one.notes)],
        verdicts,
        list(dict.fromkeys(name for one in verdicts for name in one.with_nan)),
    )


def _open(fs: FileSystem, location: Location) -> Checkpoint:
    return Checkpoint(open_reader(fs, location.prefix, locate=lambda *_: location))
