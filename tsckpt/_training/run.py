"""Reads a training run's directory, and says which steps it has.

    checkpoint              TensorFlow's state file, which lists the steps in the order of saving
    ckpt-<step>.*           a checkpoint
    ckpt-<step>.metrics     its metrics, in JSON
    ckpt-<step>.pin         an empty file that keeps the step from being removed
    .ckpt-<step>.new        an intent file: the step counts only if it is listed
    .ckpt-<step>.again      an intent file with the next metrics of a step that is being replaced
    .ckpt-<step>.parts/     parts that have not been committed

Steps that a run has abandoned by going back are listed first, so that they are pruned first.

The directory is read afresh each time, so a restarted job, or another process, sees the same.
"""

import contextlib
import operator
import os
import re
import time
import warnings
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple, TypeAlias

from tsckpt._core.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    DataLossError,
    InvalidArgumentError,
)
from tsckpt._formats.tensorflow import commit, files, state
from tsckpt._formats.tensorflow.resolve import resolve_state_entry
from tsckpt._storage.base import FileSystem, ReadableFileSystem
from tsckpt._storage.listing import Listing
from tsckpt._storage.paths import URL, folder_of, join, name_of
from tsckpt._storage.staging import new_staging
from tsckpt._storage.staging.base import Staging
from tsckpt._storage.staging.locks import SAVING_STEP, digest
from tsckpt._storage.staging.operations import Operation, Remove, Write
from tsckpt._training.rewind import Rewind

NEW, AGAIN, PARTS = "new", "again", "parts"  # the suffixes of a step's hidden files
_PIN = ".pin"
_DEFAULT_NAME = "ckpt"
_MAX_STEP = 10**18 - 1
_MAX_READS = 20
_MAX_SUGGESTED = 3

_STEP = r"(?P<name>[^/\\]*?)-(?P<step>0|[1-9][0-9]{0,17})"
_IN_STATE_FILE = re.compile(rf"{_STEP}(-\?{{5}}-of-[0-9]{{5}})?")
_FIRST_FILE = re.compile(rf"{_STEP}(?P<suffix>\.index|-00000-of-[0-9]{{5}})?")
_HIDDEN = re.compile(rf"\.{_STEP}\.(?P<suffix>{NEW}|{AGAIN}|{PARTS})")

_Key: TypeAlias = tuple[str, int]  # a checkpoint name, and a step

# Those of this process's managers that have not been closed, by id.
_open_runs: "weakref.WeakValueDictionary[int, RunDirectory]" = weakref.WeakValueDictionary()


class StateFile(NamedTuple):
    """The steps that a state file lists in its own directory, under any checkpoint name."""

    saved_at: dict[_Key, float]  # in the order of saving; 0 if the time is not known
    last_preserved: float = 0
    other_current: str | None = None  # the path that it calls the latest, if that is no such step
    is_edited: bool = False  # its latest step is not last and timed, as a manager would write it
    abandoned: frozenset[_Key] = frozenset()

    @classmethod
    def parse(cls, content: bytes, path: str, listing: Listing) -> "StateFile":
        stored, saved_at = state.decode_state(content, path), dict[_Key, float]()
        own_folder = join(listing.folder, "")
        for line in [*stored.saved_at, stored.current]:
            plain = _IN_STATE_FILE.fullmatch(line.removeprefix(own_folder))
            key = (plain["name"], int(plain["step"])) if plain else _step_meant_by(line, listing)
            if key:
                saved_at.pop(key, None)
                saved_at[key] = stored.saved_at.get(line, 0)
        is_last = next(reversed(stored.saved_at), None) == stored.current
        is_edited = not (is_last and stored.saved_at[stored.current])
        abandoned = frozenset(filter(None, map(name_and_step, stored.abandoned))) - {key}
        other_current = None if key else stored.current
        return cls(saved_at, stored.last_preserved, other_current, is_edited, abandoned)

    def likely_name(self) -> str | None:
        """Return the default checkpoint name if any step has it, or else the latest step's."""
        names = [name for name, _ in self.saved_at]
        return _DEFAULT_NAME if _DEFAULT_NAME in names else next(reversed(names), None)


class RunState:
    """The steps with one checkpoint name, according to the state file and one listing.

    A step is "listed" if the state file has it. Questions about files go to the listing, and so
    reflect what a transaction has done since. If `cannot_list`, the state file is believed.
    """

    def __init__(self, file: StateFile, listing: Listing, name: str, cannot_list: bool) -> None:
        self.file, self.listing, self.name, self._cannot_list = file, listing, name, cannot_list
        # The steps that retention may remove, with their times, in the order of saving.
        self.listed = {step: time for (own, step), time in file.saved_at.items() if own == name}
        if not self.listed:  # the state file is missing or damaged, so adopt what is there
            self.listed = dict.fromkeys(self.unlisted(), 0.0)

    def has_files(self, step: int) -> bool:
        """Return whether a step's checkpoint is there, whether or not it is listed or intact."""
        if self._cannot_list:
            return step in self.listed
        return _name_for_state_file(self.listing, self.name, step) is not None

    def is_committed(self, step: int) -> bool:
        """Return whether a step is there, and is not left from a save that ended too soon."""
        return self.has_files(step) and (step in self.listed or step not in self.with_hidden(NEW))

    def has_any_file(self, step: int) -> bool:
        """Return whether anything of a step is there, such as its metrics or a lone shard."""
        base = f"{self.name}-{step}"
        starts = f"{base}.", f"{base}-"
        return base in self.listing.names or any(map(self.listing.starting_with, starts))

    def checkpoint_files(self, step: int) -> list[str]:
        """Return the names of the files of a step's checkpoint."""
        base = f"{self.name}-{step}"
        found = (
            name
            for end in (".index", ".data-", "-")
            for name in self.listing.starting_with(base + end)
        )
        return [*found, *{base} & self.listing.names]

    def unlisted(self) -> list[int]:
        """Return the steps that TensorFlow or the user has taken off the list, to keep for good."""
        candidates = self.listing.starting_with(f"{self.name}-")
        found = _steps_by_name(self.listing, candidates, self.file.saved_at).get(self.name, set())
        return sorted(found - self.listed.keys() - self.with_hidden(NEW))

    def in_order_of_saving(self, with_missing: bool = False) -> list[int]:
        listed = (step for step in self.listed if with_missing or self.has_files(step))
        return [*self.unlisted(), *listed]

    def times(self) -> dict[int, float]:
        """Return when each step that is there was saved, or 0, in the order of saving."""
        return {step: self.listed.get(step, 0.0) for step in self.in_order_of_saving()}

    def is_pinned(self, step: int) -> bool:
        return f"{self.name}-{step}{_PIN}" in self.listing.names

    def is_abandoned(self, step: int) -> bool:
        """Return whether the run has gone back to before a step. The latest never counts."""
        is_marked = (self.name, step) in self.file.abandoned
        return is_marked and step != next(reversed(self.listed), None)

    def with_rewind(self, rewind: Rewind | None) -> "RunState":
        """Return the state with the steps that a rewind abandons marked, and listed first."""
        if rewind is None:
            return self
        name, file = self.name, self.file
        left = (step for step, time in rewind.later.items() if self.listed.get(step, 0) == time)
        abandoned = (file.abandoned | {(name, step) for step in left}) - {(name, rewind.step)}
        known = {(name, step): time for step, time in self.listed.items()} | file.saved_at
        order = [key for key in known if key not in file.saved_at] + list(file.saved_at)
        saved_at = {key: known[key] for key in sorted(order, key=lambda key: key not in abandoned)}
        file = file._replace(saved_at=saved_at, abandoned=abandoned)
        return RunState(file, self.listing, name, self._cannot_list)

    def ending_with(self, step: int) -> "RunState":
        """Return the state with a step listed last, if the state file lists any of this name."""
        saved_at, key = dict(self.file.saved_at), (self.name, step)
        if any(name == self.name for name, _ in saved_at):
            saved_at[key] = saved_at.pop(key, 0)
        file = self.file._replace(saved_at=saved_at, abandoned=self.file.abandoned - {key})
        return RunState(file, self.listing, self.name, self._cannot_list)

    def with_hidden(self, suffix: str) -> set[int]:
        """Return the steps that have a hidden file or folder with that suffix."""
        matches = filter(None, map(_HIDDEN.fullmatch, self.listing.starting_with(f".{self.name}-")))
        return {int(m["step"]) for m in matches if (m["name"], m["suffix"]) == (self.name, suffix)}

    def missing_latest(self) -> int | None:
        """Return the step that was saved last, if its files are missing."""
        latest = next(reversed(self.listed), None)
        return None if latest is None or self.has_files(latest) else latest


class RunDirectory:
    """One manager's view of a run's directory: the paths of its steps, and its state file."""

    def __init__(self, fs: FileSystem, folder: str, name: str | None) -> None:
        self.fs, self.folder = fs, folder
        self.state_path = join(folder, state.STATE_FILE)
        self.given_name = self._name = name
        self._has_seen_it_empty, self._is_name_settled = False, name is not None
        self._cached = b"", StateFile({})  # the last state file, which is long in a long run
        address = fs.address(folder)
        self._identity = address.rstrip("/") if URL.match(address) else os.path.realpath(address)
        self._names_of_others: set[str | None] = set()  # given to managers that were open with it
        _open_runs[id(self)] = self
        for reference in _open_runs.valuerefs():  # a copy, as other threads may be making managers
            other = reference()
            if other and other is not self and other._identity == self._identity:
                self._names_of_others.add(other.given_name)
                other._names_of_others.add(name)

    @staticmethod
    def latest_name(fs: FileSystem, folder: str) -> str | None:
        """Return the checkpoint name of the step that a folder's state file names, if any."""
        with contextlib.suppress(CheckpointError):
            if fs.is_file(path := join(folder, state.STATE_FILE)):
                found = name_and_step(state.read_state(fs, path).current.replace("\\", "/"))
                return found[0] if found else None
        return None

    def close(self) -> None:
        """Let managers that are made from now on adopt this one's checkpoint name."""
        _open_runs.pop(id(self), None)

    @property
    def name(self) -> str:
        """The checkpoint name: the one given, or else that of the steps that were first found."""
        if self._name is None:
            self._name = self.read().name
        return self._name

    def settle_name_for_saving(self) -> None:
        """Fall back to the default name if the steps in the directory are another manager's.

        They are if they came after this found none, or if an open manager was given their name.
        """
        if self._has_seen_it_empty or (
            not self._is_name_settled and self.name in self._names_of_others
        ):
            self._name = _DEFAULT_NAME
        self._is_name_settled = True

    def prefix(self, step: int) -> str:
        return join(self.folder, f"{self.name}-{step}")

    def intent_path(self, step: int, suffix: str) -> str:
        return join(self.folder, f".{self.name}-{step}.{suffix}")

    def pin_path(self, step: int) -> str:
        return self.prefix(step) + _PIN

    def new_staging(self, durable: bool = True) -> Staging:
        """Return a staging whose commit lock covers the whole directory."""
        return new_staging(self.fs, join(self.folder, ""), durable)

    def lease_label(self, step: int) -> str:
        """Return the label of the lease that protects a step from removal while it is saved."""
        return f"{SAVING_STEP}-{digest(self.name)}-{step}"

    def leased_steps(self, staging: Staging) -> set[int]:
        """Return the steps that other live writers are saving."""
        start = self.lease_label(0).removesuffix("0")
        numbers = (lease.label.removeprefix(start) for lease in staging.live_peers(start))
        return {int(number) for number in numbers if number.isdigit()}

    def no_such_step(self, run_state: RunState, step: int) -> CheckpointNotFoundError:
        steps = sorted(run_state.in_order_of_saving())
        near = sorted(sorted(steps, key=lambda other: abs(other - step))[:_MAX_SUGGESTED])
        hint = f"; the nearest are {', '.join(map(str, near))}" if near else ""
        return CheckpointNotFoundError(f"there is no step {step}{hint}", path=self.folder)

    def read(self) -> RunState:
        """Read the run's state without the commit lock.

        The latest step may be pruned between reading the state file and listing. Then there is a
        newer state file, so this tries again.
        """
        last_content = None
        for _ in range(_MAX_READS):
            content = self.fs.read_start(self.state_path, state.READ_BYTES)
            run_state = self.state_from(content, Listing(self.fs, self.folder))
            if run_state.missing_latest() is None or content == last_content:
                break
            last_content = content
        return run_state

    def read_with(self, listing: Listing) -> RunState:
        """Read the run's state, given a listing that is at hand."""
        return self.state_from(listing.read_start(self.state_path, state.READ_BYTES), listing)

    def state_from(self, content: bytes | None, listing: Listing) -> RunState:
        """Return the run's state, given the content of its state file, or None if it has none."""
        if content is None and listing.refusal:
            raise listing.refusal
        file = StateFile({}) if content is None else self._parse(content, listing)
        self._name = self._name or file.likely_name() or _name_in(listing)
        self._has_seen_it_empty |= self._name is None
        cannot_list = content is not None and not listing.names
        return RunState(file, listing, self._name or _DEFAULT_NAME, cannot_list)

    def warnings_about(self, run_state: RunState) -> Iterator[str]:
        """Yield the reasons why the steps may not be those that the user expects."""
        if (missing := run_state.missing_latest()) is not None:
            yield f"{self.folder}: step {missing} was saved last, but its files are missing"
        if other := run_state.file.other_current:
            yield f"{self.state_path}: it names {other!r}, which is no step of this folder"
        if self.given_name is None and (others := self.other_names(run_state)):
            yield f"{self.folder}: steps named {others[0]!r} are ignored; give checkpoint_name"

    def other_names(self, run_state: RunState) -> list[str]:
        """Return the checkpoint names of the other steps in the directory, sorted."""
        listing, own = run_state.listing, run_state.name
        rest = [name for name in listing.names if not name.startswith(f"{own}-")]
        return sorted(_steps_by_name(listing, rest).keys() - {own})

    def require_usable_prefix(self, listing: Listing, step: int) -> None:
        """Raise if a folder has the name of a step that is to be saved."""
        files.require_usable_prefix(listing, self.prefix(step))

    def plan_removal(self, listing: Listing, step: int) -> list[Operation]:
        """Plan the removal of a step's checkpoint."""
        return commit.plan_removal(listing, self.prefix(step))

    def plan_stale_removal(self, listing: Listing, step: int) -> list[Operation]:
        """Plan the removal of a step's data files that are not part of its checkpoint."""
        return commit.plan_stale_removal(listing, self.prefix(step))

    def encode_with(self, run_state: RunState, step: int, later: Collection[int]) -> bytes:
        """Return a state file that lists the step last, followed only by those in `later`."""
        name, known, now = run_state.name, run_state.file.saved_at, time.time()
        adopted = [(name, old) for old in run_state.listed if (name, old) not in known]
        saved_at = dict.fromkeys(adopted, now) | known
        saved_at.pop((name, step), None)
        saved_at[name, step] = now
        for moved in (old for old in run_state.listed if old in later):
            saved_at[name, moved] = saved_at.pop((name, moved))
        return self._encode(saved_at, run_state, run_state.file.abandoned - {(name, step)})

    def encode_with_steps_among(self, run_state: RunState, file_names: set[str]) -> bytes | None:
        """Return a state file that also lists the committed steps, of any name, among those files.

        Returns None if all of them are listed already.
        """
        listing, known = run_state.listing, run_state.file.saved_at
        found = _steps_by_name(listing, list(file_names), known)
        keys = sorted((step, name) for name, steps in found.items() for step in steps)
        added = {(name, n): 0.0 for n, name in keys if f".{name}-{n}.{NEW}" not in listing.names}
        return self._encode(known | added, run_state, run_state.file.abandoned) if added else None

    def plan_unlisting(self, run_state: RunState, steps: Collection[int]) -> Write | Remove:
        """Plan to take steps off the state file, or to remove that if it would list none."""
        keys, file = {(run_state.name, step) for step in steps}, run_state.file
        if not (saved_at := {key: time for key, time in file.saved_at.items() if key not in keys}):
            return Remove(self.state_path)
        return Write(self._encode(saved_at, run_state, file.abandoned - keys), self.state_path)

    def _encode(
        self, saved_at: dict[_Key, float], run_state: RunState, abandoned: frozenset[_Key]
    ) -> bytes:
        listing, now = run_state.listing, time.time()
        # The paths are relative, so that the directory can be moved.
        paths = [_name_for_state_file(listing, name, n) or f"{name}-{n}" for name, n in saved_at]
        times = [known or now for known in saved_at.values()]
        # TensorFlow ignores all steps from before this time.
        last_preserved = run_state.file.last_preserved or min(times) - 1
        abandoned -= {next(reversed(saved_at))}
        names = [f"{name}-{step}" for name, step in sorted(abandoned)]
        content = state.encode_state(paths, times, last_preserved, names)
        saved_at = dict(zip(saved_at, times, strict=True))
        self._cached = content, StateFile(saved_at, last_preserved, abandoned=abandoned)
        return content

    def _parse(self, content: bytes, listing: Listing) -> StateFile:
        cached_content, file = self._cached
        if content and content == cached_content:
            return file
        try:
            file = StateFile.parse(content, self.state_path, listing)
        except DataLossError as error:
            warnings.warn(f"{error}; going by the folder's files", RuntimeWarning, stacklevel=2)
            return StateFile({})
        if not file.other_current:  # which depends on the listing too
            self._cached = content, file
        return file


def checked_step(step: Any) -> int:
    try:
        number = operator.index(step)
    except TypeError:
        number = -1
    if not 0 <= number <= _MAX_STEP:
        raise InvalidArgumentError(f"a step is a whole number from 0 up, not {step!r:.100}")
    return number


def check_name(name: str | None) -> None:
    if name is not None and (not name or {"/", "\\"} & set(name)):
        raise InvalidArgumentError(f"checkpoint_name must be a file name, not {name!r}")


def require_unpinned(fs: ReadableFileSystem, prefix: str) -> None:
    """Raise if a prefix that is to be removed or overwritten is a pinned step's."""
    with contextlib.suppress(PermissionError):  # a store's answer to those who may not list it
        if (found := name_and_step(prefix)) and fs.is_file(prefix + _PIN):
            reason = f"step {found[1]} is pinned; unpin it first"
            raise InvalidArgumentError(reason, path=folder_of(prefix) or ".")


def name_and_step(path: str) -> _Key | None:
    """Return the checkpoint name and the step in a path such as "run/ckpt-100", if it has those."""
    match = _IN_STATE_FILE.fullmatch(name_of(path))
    return (match["name"], int(match["step"])) if match else None


def _name_for_state_file(listing: Listing, name: str, step: int) -> str | None:
    """Return what a state file calls a step, or None if no file of that name is there."""
    base = f"{name}-{step}"
    if f"{base}.index" in listing.names or base in listing.names:
        return base
    locations = files.find_v1_shards(listing, join(listing.folder, base))
    return name_of(state.state_entry_for(locations[0])) if locations else None


def _steps_by_name(
    listing: Listing, file_names: list[str], known: Collection[_Key] = ()
) -> dict[str, set[int]]:
    """Return the steps that those files belong to, by checkpoint name, without the known ones."""
    found: dict[str, set[int]] = defaultdict(set)
    for match in filter(None, map(_FIRST_FILE.fullmatch, file_names)):
        name, step = match["name"], int(match["step"])
        if (name, step) in known or name.startswith("._"):  # macOS adds those beside other files
            continue
        prefix = join(listing.folder, f"{name}-{step}")
        if match["suffix"] == ".index" or files.find(listing, prefix):
            found[name].add(step)
    return found


def _name_in(listing: Listing) -> str | None:
    """Return the checkpoint name of the steps in a listing, or the default if they have several."""
    names = list(_steps_by_name(listing, list(listing.names)))
    return names[0] if len(names) == 1 else _DEFAULT_NAME if names else None


def _step_meant_by(line: str, listing: Listing) -> _Key | None:
    """Return the step that `open` would take a state file's path for, if it lies in this folder."""
    fs, folder = listing, listing.folder
    try:
        location = resolve_state_entry(fs, folder, line)
    except InvalidArgumentError:  # it could mean several
        return None
    path = location.prefix if location else line.replace("\\", "/")
    if not (match := _IN_STATE_FILE.fullmatch(os.path.basename(path))):
        return None
    key = match["name"], int(match["step"])
    if location is None:  # a missing step, unless it would be mistaken for one that is here
        return None if _name_for_state_file(listing, *key) else key
    is_here = fs.is_within(path, folder) and fs.is_within(join(folder, "_"), folder_of(path))
    return key if is_here else None
