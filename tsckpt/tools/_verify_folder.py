"""Finds all damage in a folder: in each of its checkpoints, and in what a run lists."""

from collections.abc import Iterator
from dataclasses import replace

from tsckpt._api.checkpoint import Checkpoint, reader_of
from tsckpt._core.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    DataLossError,
    NotACheckpointError,
)
from tsckpt._core.sniff import is_zip
from tsckpt._formats.opening import open_reader
from tsckpt._formats.reader import Location
from tsckpt._formats.survey import Survey
from tsckpt._storage.base import FileSystem
from tsckpt._storage.paths import split
from tsckpt._storage.source import SourceFile
from tsckpt._training import metrics
from tsckpt._training.run import RunDirectory, step_in
from tsckpt._transfer.workers import Progress, ProgressTracker
from tsckpt.tools._choice import Choice
from tsckpt.tools._verdict import Verdict, check


def check_folder(
    fs: FileSystem, folder: str, choice: Choice, finite: bool, progress: Progress | None
) -> Verdict | None:
    """Check all checkpoints under a folder. Return None if it has no trace of any."""
    survey, tracker = Survey(fs, folder), ProgressTracker(progress)
    verdicts: dict[Location, Verdict] = {}
    pending, notes = list(survey.locations), list(survey.notes)
    for location in pending:  # which may grow
        own_progress = progress if len(pending) == 1 or not progress else _part_of(tracker)
        try:
            with _open(fs, location) as source:
                verdicts[location] = check(source, choice, finite, own_progress)
                others = reader_of(source).other_checkpoints
        except (DataLossError, CheckpointNotFoundError) as error:
            if _is_other_archive(fs, error):
                notes.append(str(error))
            else:
                verdicts[location] = Verdict(fs.address(location.prefix), None, 0, [str(error)], [])
        else:
            pending += [Location(location.format, path, (path,)) for path in others]
    if len(pending) > 1:
        tracker.finish()
    problems = list(map(str, survey.problems))
    if problems or not all(verdict.ok for verdict in verdicts.values()):
        # A run may have been pruning steps meanwhile, so only what is still wrong counts.
        again = Survey(fs, folder)
        problems = list(filter(set(map(str, again.problems)).__contains__, problems))
        for location in set(survey.steps) - set(again.locations):
            verdicts.pop(location, None)
    problems += _problems_of_metrics(fs, survey.steps)
    if not verdicts and not problems:
        return None
    return _combined(fs.address(folder), list(verdicts.values()), problems, notes)


def _open(fs: FileSystem, location: Location) -> Checkpoint:
    return Checkpoint(open_reader(fs, location.prefix, True, None, lambda *_: location))


def _is_other_archive(fs: FileSystem, error: CheckpointError) -> bool:
    """Return whether the error is about a sound archive of another kind, such as TorchScript."""
    if not isinstance(error, NotACheckpointError) or error.path is None:
        return False
    return is_zip(SourceFile(fs, error.path).head())


def _part_of(tracker: ProgressTracker) -> Progress:
    """Return a callback that adds one checkpoint's progress to that of the folder."""
    reported = 0

    def advance(done: int, _total: int | None) -> None:
        nonlocal reported
        tracker.advance(done - reported)
        reported = done

    return advance


def _problems_of_metrics(fs: FileSystem, steps: list[Location]) -> Iterator[str]:
    for location in steps:
        if (step := step_in(location.prefix)) is not None:
            folder, name = split(location.prefix)
            try:
                metrics.read(RunDirectory(fs, folder, name.removesuffix(f"-{step}")), fs, step)
            except DataLossError as error:
                yield str(error)


def _combined(path: str, verdicts: list[Verdict], problems: list[str], notes: list[str]) -> Verdict:
    """Sum up the checkpoints' verdicts, and the folder's own problems and notes."""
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
    )
