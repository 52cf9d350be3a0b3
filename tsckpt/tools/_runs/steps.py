"""The commands `steps`, `pin` and `rm`, and what the other commands need to know about a run."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tsckpt._core.errors import CheckpointNotFoundError, DataLossError, InvalidArgumentError
from tsckpt._core.future import map_on_threads
from tsckpt._core.text import counted, listing
from tsckpt._core.types import Path
from tsckpt._formats.locate import means_folder
from tsckpt._storage.connect import connect, options_for
from tsckpt._storage.paths import join
from tsckpt._training import editing, metrics
from tsckpt._training.run import RunDirectory, RunState, check_name, checked_step
from tsckpt.tools import _hints


@dataclass(frozen=True)
class StepInfo:
    """One step in a `Run`.

    Attributes:
        step: Its number.
        path: Its prefix.
        time: When it was saved, in seconds since 1970, or None if that is not known.
        nbytes: The size of its files. Incremental steps share some of theirs.
        metrics: The metrics that were saved with it.
        pinned: Whether it is pinned.
        abandoned: Whether the run has since gone back to an earlier step.
    """

    step: int
    path: str
    time: float | None
    nbytes: int
    metrics: dict[str, float]
    pinned: bool
    abandoned: bool


@dataclass(frozen=True)
class Run:
    """The result of `steps`, `pin` and `rm`: a training run as it is afterwards.

    Attributes:
        path: Its folder.
        steps: Its steps, in ascending order.
        latest: The step that was saved last, or None if there is none.
        removed: The steps that `rm` has removed.
        notes: Remarks on steps that are missing, damaged or under another name.
    """

    path: str
    steps: list[StepInfo]
    latest: int | None
    removed: list[int]
    notes: list[str]


def steps(
    run: Path, *, checkpoint_name: str | None = None, storage_options: dict[str, Any] | None = None
) -> Run:
    """List the steps of a training run, without opening them.

    Args:
        run: The folder of a `CheckpointManager`, or of TensorFlow's.
        checkpoint_name: The manager's, if several share the folder.
        storage_options: Options for the fsspec file system of a path that is a URL.

    Returns:
        A `Run`.

    Raises:
        CheckpointNotFoundError: The path is not a folder with steps.

    Example:
        >>> import tsckpt
        >>> tsckpt.CheckpointManager("run").save(100, {"w": 1.0}, metrics={"loss": 0.5})
        >>> [(one.step, one.metrics) for one in tsckpt.tools.steps("run").steps]
        [(100, {'loss': 0.5})]
    """
    return _describe(*open_run(run, checkpoint_name, storage_options))


def pin(
    run: Path,
    step: int,
    *,
    undo: bool = False,
    checkpoint_name: str | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Run:
    """Keep a step from being pruned or removed. The run's job may be running.

    Args:
        run: The folder of a `CheckpointManager`.
        step: The step.
        undo: Unpin it instead.
        checkpoint_name: The manager's, which is needed if several share the folder.
        storage_options: Options for the fsspec file system of a path that is a URL.

    Returns:
        The `Run` as it is afterwards.

    Raises:
        CheckpointNotFoundError: There is no such step.

    Example:
        >>> import tsckpt
        >>> tsckpt.CheckpointManager("run").save(100, {"w": 1.0})
        >>> tsckpt.tools.pin("run", 100).steps[0].pinned
        True
    """
    directory, state = open_run(run, checkpoint_name, storage_options)
    require_one_name(directory, state)
    editing.set_pin(directory, checked_step(step), not undo)
    return _describe(directory, directory.read())


def rm(
    run: Path,
    steps: Iterable[int] | int = (),
    *,
    after: int | None = None,
    checkpoint_name: str | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Run:
    """Remove steps from a run, or none if any is pinned or missing. The run's job may be running.

    Args:
        run: The folder of a `CheckpointManager`.
        steps: The step or steps to remove.
        after: Remove all steps that are higher than this one, which must be there.
        checkpoint_name: The manager's, which is needed if several share the folder.
        storage_options: Options for the fsspec file system of a path that is a URL.

    Returns:
        The `Run` as it is afterwards.

    Raises:
        CheckpointNotFoundError: There is no such step.
        InvalidArgumentError: A step is pinned or is being saved, or not exactly one of `steps` and
            `after` is given.

    Example:
        >>> import tsckpt
        >>> for step in 100, 200, 300:
        ...     tsckpt.CheckpointManager("run").save(step, {"w": 1.0})
        >>> tsckpt.tools.rm("run", after=100).removed
        [200, 300]
    """
    given = list(map(checked_step, steps if isinstance(steps, Iterable) else [steps]))
    if bool(given) == (after is not None):
        raise InvalidArgumentError("it is unclear what to remove", hint=_hints.STEPS_OR_AFTER)
    last_kept = None if after is None else checked_step(after)
    directory, state = open_run(run, checkpoint_name, storage_options)
    require_one_name(directory, state)

    def choose(state: RunState) -> list[int]:
        if last_kept is None:
            return given
        if not state.is_committed(last_kept):  # a typo here could cost the whole run
            raise directory.no_such_step(state, last_kept)
        return [step for step in state.in_order_of_saving(with_missing=True) if step > last_kept]

    removed = editing.remove_steps(directory, choose, resume_from=last_kept)
    return _describe(directory, directory.read(), removed)


def open_run(
    path: Path, name: str | None, storage_options: dict[str, Any] | None
) -> tuple[RunDirectory, RunState]:
    """Read a run's directory, and raise unless it has or lists a step."""
    check_name(name)
    directory = RunDirectory(*connect(path, options_for(path, storage_options)), name)
    directory.close()  # it is no manager, whose name another would have to avoid
    is_folder = means_folder(directory.fs, directory.folder)
    if not is_folder or not (state := directory.read()).in_order_of_saving(with_missing=True):
        what = f"no steps named {name!r}" if name else "no steps of a CheckpointManager's run"
        reason = f"this folder has {what}" if is_folder else "this is not a folder; give the run's"
        raise CheckpointNotFoundError(reason, path=directory.folder)
    return directory, state


def find_run(
    path: Path, storage_options: dict[str, Any] | None
) -> tuple[RunDirectory, RunState] | None:
    """Read the run whose latest step a path stands for, or return None if it stands for none."""
    fs, folder = connect(path, options_for(path, storage_options))
    with contextlib.suppress(PermissionError, CheckpointNotFoundError):
        if means_folder(fs, folder) and (name := RunDirectory.latest_name(fs, folder)) is not None:
            return open_run(path, name, storage_options)
    return None


def last_steps(path: Path, count: int, storage_options: dict[str, Any] | None) -> list[str]:
    """Return the prefixes of a run's last steps, without abandoned ones, with the latest last."""
    if not hasattr(count, "__index__") or count < 1:
        raise InvalidArgumentError(f"last must be from 1 up, not {count!r}")
    directory, state = open_run(path, None, storage_options)
    if names := directory.other_names(state):
        reason = f"its steps have several names, {listing([state.name, *names])}; give each path"
        raise InvalidArgumentError(reason, path=directory.folder)
    found = [step for step in state.in_order_of_saving() if not state.is_abandoned(step)]
    if len(found) < count:
        reason = f"the last {count} steps are wanted, but the run has {counted(len(found), 'step')}"
        raise InvalidArgumentError(reason, path=directory.folder)
    return [directory.fs.address(directory.prefix(step)) for step in found[-count:]]


def require_one_name(directory: RunDirectory, state: RunState) -> None:
    """Raise if it is unclear whose steps a change is meant for."""
    if directory.given_name is None and (others := directory.other_names(state)):
        reason = f"its steps have several names: {listing(sorted([state.name, *others]))}"
        raise InvalidArgumentError(reason, path=directory.folder, hint=_hints.GIVE_A_NAME)


def _describe(directory: RunDirectory, state: RunState, removed: Iterable[int] = ()) -> Run:
    fs, folder, times = directory.fs, directory.folder, state.times()
    notes = [
        f"step {n} is listed, but its files are missing" for n in state.listed if n not in times
    ]
    if directory.given_name is None and (others := directory.other_names(state)):
        notes.append(f"steps named {listing(others)} are not shown; {_hints.GIVE_A_NAME}")

    def describe(step: int) -> StepInfo:
        try:
            scores = metrics.read(directory, state.listing, step)
        except DataLossError as error:
            scores = {}
            notes.append(str(error))
        found = (fs.stat(join(folder, name)) for name in state.checkpoint_files(step))
        stats = list(filter(None, found))
        time = times[step] or max((stat.modified for stat in stats), default=0) / 1e9
        path, size = fs.address(directory.prefix(step)), sum(stat.size for stat in stats)
        flags = state.is_pinned(step), state.is_abandoned(step)
        return StepInfo(step, path, time or None, size, scores, *flags)

    described = map_on_threads(describe, sorted(times), fs.abilities.reads_at_once or 1)
    return Run(fs.address(folder), described, next(reversed(times), None), list(removed), notes)
