"""The files of a training run.

    checkpoint              TensorFlow's state file, which lists the steps in the order of saving
    ckpt-<step>.*           a checkpoint
    ckpt-<step>.metrics     its metrics, in JSON
    .ckpt-<step>.new        there from before a new step shows until it is listed
    .ckpt-<step>.again      the next metrics of a step that is being replaced

The folder is read afresh each time, so a restart, or another process, sees the same.
"""

import time
import warnings
from collections.abc import Collection, Iterator

from tsckpt._core.errors import DataLossError
from tsckpt._formats.tensorflow import state
from tsckpt._formats.tensorflow.state import STATE_FILE
from tsckpt._storage.base import FileSystem
from tsckpt._storage.listing import Listing
from tsckpt._storage.paths import join
from tsckpt._training.history import DEFAULT_NAME, History, Roll, stated_name, steps_by_name
from tsckpt._training.open_managers import OpenManager

_MAX_LOOKS = 20


class RunFolder:
    """Reads a run's folder, and knows the names of its files."""

    def __init__(self, fs: FileSystem, folder: str, name: str | None) -> None:
        self.fs, self.folder = fs, folder
        self.state_path = join(folder, STATE_FILE)
        self._name, self.is_name_given = name, name is not None
        self._has_seen_it_empty, self._is_name_settled = False, self.is_name_given
        self.manager = OpenManager(fs, folder, name)
        self._last_read = b"", Roll({})  # of the state file, which is long in a long run

    @property
    def name(self) -> str:
        """Once the state file or the folder's files have told it, or it has been used, it stays."""
        if self._name is None:
            self._name = self.look().name
        return self._name

    def settle_name_for_saving(self) -> None:
        """Falls back to the default name if the steps in the folder are another manager's.

        They are if they came after this found none, or if an open manager was given their name.
        """
        if self._has_seen_it_empty or (
            not self._is_name_settled and self.name in self.manager.other_names
        ):
            self._name = DEFAULT_NAME
        self._is_name_settled = True

    def prefix(self, step: int) -> str:
        return join(self.folder, f"{self.name}-{step}")

    def mark(self, step: int, kind: str) -> str:
        return join(self.folder, f".{self.name}-{step}.{kind}")

    def look(self) -> History:
        """For a reader. The latest step may be pruned meanwhile, but then there is a newer one."""
        missed = None
        for _ in range(_MAX_LOOKS):
            content = self.fs.read_start(self.state_path, state.READ_BYTES)
            history = self.history_of(content, Listing(self.fs, self.folder))
            if history.lost_latest() is None or content == missed:
                break
            missed = content
        return history

    def history(self, listing: Listing) -> History:
        return self.history_of(listing.read_start(self.state_path, state.READ_BYTES), listing)

    def history_of(self, content: bytes | None, listing: Listing) -> History:
        """With that for the state file."""
        if content is None and listing.refusal:
            raise listing.refusal
        roll = Roll({}) if content is None else self._roll(content, listing)
        self._name = self._name or roll.likely_name() or _name_in(listing)
        self._has_seen_it_empty |= self._name is None
        is_blind = content is not None and not listing.names
        return History(roll, listing, self._name or DEFAULT_NAME, is_blind)

    def surprises(self, history: History) -> Iterator[str]:
        """Why the steps may not be those that the user expects."""
        if (lost := history.lost_latest()) is not None:
            yield f"{self.folder}: step {lost} was saved last, but its files are missing"
        if other := history.roll.other_current:
            yield f"{self.state_path}: it names {other!r}, which is no step of this folder"
        if not self.is_name_given:
            own = f"{history.name}-"
            rest = [name for name in history.listing.names if not name.startswith(own)]
            if others := steps_by_name(history.listing, rest, Roll({})).keys() - {history.name}:
                ignored = f"steps named {min(others)!r} are ignored"
                yield f"{self.folder}: {ignored}; give checkpoint_name"

    def state_with(self, history: History, step: int, later: Collection[int]) -> bytes:
        """A state file that lists the step as the latest, but for those that are `later`."""
        name, now = history.name, time.time()
        adopted = [
            (name, old) for old in history.listed if (name, old) not in history.roll.saved_at
        ]
        saved_at = dict.fromkeys(adopted, now) | history.roll.saved_at
        for moved in step, *(old for old in history.listed if old in later):
            saved_at.pop((name, moved), None)
            saved_at[name, moved] = now
        return self._encode(saved_at, history)

    def state_with_steps_among(self, history: History, file_names: set[str]) -> bytes | None:
        """Lists the whole steps, of any name, that those files belong to. None if all are."""
        found = steps_by_name(history.listing, list(file_names), history.roll)
        keys = sorted((step, name) for name, steps in found.items() for step in steps)
        marks = history.listing.names
        added = {(name, step): 0.0 for step, name in keys if f".{name}-{step}.new" not in marks}
        return self._encode(history.roll.saved_at | added, history) if added else None

    def state_without(self, history: History, steps: Collection[int]) -> bytes:
        saved_at = dict(history.roll.saved_at)
        for step in steps:
            del saved_at[history.name, step]
        return self._encode(saved_at, history)

    def _encode(self, saved_at: dict[tuple[str, int], float], history: History) -> bytes:
        """Its paths are relative, so that the folder can be moved."""
        listing, now = history.listing, time.time()
        paths = [stated_name(listing, name, step) or f"{name}-{step}" for name, step in saved_at]
        times = [known or now for known in saved_at.values()]
        # TensorFlow ignores all steps from before this time.
        last_preserved = history.roll.last_preserved or min(times) - 1
        content = state.encode_state(paths, times, last_preserved)
        self._last_read = content, Roll(dict(zip(saved_at, times, strict=True)), last_preserved)
        return content

    def _roll(self, content: bytes, listing: Listing) -> Roll:
        last_content, roll = self._last_read
        if content and content == last_content:
            return roll
        try:
            roll = Roll.of(state.decode_state(content, self.state_path), listing)
        except DataLossError as error:
            warnings.warn(f"{error}; going by the folder's files", RuntimeWarning, stacklevel=2)
            return Roll({})
        if not roll.other_current:  # which depends on the folder too
            self._last_read = content, roll
        return roll


def _name_in(listing: Listing) -> str | None:
    names = list(steps_by_name(listing, list(listing.names), Roll({})))
    return names[0] if len(names) == 1 else DEFAULT_NAME if names else None
