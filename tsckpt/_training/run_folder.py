"""The files of a training run.

    checkpoint              TensorFlow's state file, which lists the steps in the order of saving
    ckpt-<step>.*           a checkpoint
    ckpt-<step>.metrics     its metrics, in JSON
    .ckpt-<step>.new        there from before a new step is written until it is listed

The folder is read afresh each time, so a restart, or another process, sees the same.
"""

import contextlib
import json
import os
import re
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tsckpt._core.errors import DataLossError, Subject
from tsckpt._formats.tensorflow import commit, files, state
from tsckpt._formats.tensorflow.state import STATE_FILE
from tsckpt._storage.base import FileSystem
from tsckpt._storage.paths import join
from tsckpt._storage.source import Source
from tsckpt._storage.staging import new_staging, replace_file
from tsckpt._training.parts import remove_abandoned_parts

_STEP = r"(?P<name>.*?)-(?P<step>0|[1-9][0-9]{0,17})"
_STATED = re.compile(rf"(?:.*[/\\])?{_STEP}(-\?{{5}}-of-[0-9]{{5}})?")
_FILE = re.compile(rf"{_STEP}(?P<suffix>\.index|-00000-of-[0-9]{{5}})?")
_HIDDEN = re.compile(rf"\.{_STEP}\.(?P<kind>new|parts)")
_DEFAULT_NAME = "ckpt"


class History(NamedTuple):
    """The steps of a run, as its state file lists them and as its folder has them."""

    saved_at: dict[int, float]  # the steps that retention may remove, in the order of saving
    # With what the state file calls each. It also has those that TensorFlow set aside for good.
    present: dict[int, str]
    last_preserved: float

    def in_order_of_saving(self, with_lost: bool = False) -> list[int]:
        steps = [*sorted(self.present.keys() - self.saved_at.keys()), *self.saved_at]
        return [step for step in steps if with_lost or step in self.present]


class RunFolder:
    """Reads and changes a run's files. What to keep is decided elsewhere."""

    def __init__(self, fs: FileSystem, folder: str, name: str | None, durable: bool) -> None:
        self._fs, self.folder, self._durable = fs, folder, durable
        self._state_path = join(folder, STATE_FILE)
        self._name, self._is_name_given = name, name is not None

    def prefix(self, step: int) -> str:
        self._name = self._known_name() or _DEFAULT_NAME
        return join(self.folder, f"{self._name}-{step}")

    def history(self, newest: int | None = None) -> History:
        """`newest` is a step that has just been saved."""
        stated, name = self._read_state(), self._known_name()
        saved_at: dict[int, float] = {}
        for path in [*stated.saved_at, stated.current]:
            if (match := _STATED.fullmatch(path)) and match["name"] == name:
                saved_at.pop(step := int(match["step"]), None)
                saved_at[step] = stated.saved_at.get(path) or time.time()
        present = self._steps_by_name().get(name or "", {})
        for step in self._marked("new") - {*saved_at, newest}:  # its save never finished
            present.pop(step, None)
        saved_at = saved_at or dict.fromkeys(sorted(present), time.time())
        if newest is not None:
            saved_at.pop(newest, None)
            saved_at[newest] = time.time()
        return History(saved_at, present, stated.last_preserved)

    def surprises(self, history: History) -> Iterator[str]:
        """Why the steps may not be those that the user expects."""
        if (last := next(reversed(history.saved_at), None)) not in (None, *history.present):
            yield f"{self.folder}: step {last} was saved last, but its files are missing"
        if not self._is_name_given and (others := self._steps_by_name().keys() - {self._name}):
            yield f"{self.folder}: steps named {min(others)!r} are ignored; give checkpoint_name"

    @contextlib.contextmanager
    def writing(self, step: int) -> Iterator[None]:
        """Marks a step that is not there yet, so that if it is never listed, it is removed."""
        if not files.find(self._fs, prefix := self.prefix(step)):
            self._write(self._mark_path(step), b"")
        try:
            yield
        except BaseException:
            with contextlib.suppress(OSError):
                if not files.find(self._fs, prefix):
                    self._fs.remove(self._mark_path(step))
            raise

    def tidy(self, listed: Sequence[int]) -> None:
        """Clears up after saves that never finished."""
        for step in self._marked("new"):
            if step not in listed:
                self.remove(step)
            self._fs.remove(self._mark_path(step))
        for step in self._marked("parts"):
            if step < min(listed[-2:]):  # ranks may be ahead of the commits, but not far behind
                remove_abandoned_parts(self._fs, self.prefix(step))

    def write_state(self, history: History) -> None:
        """Its paths are relative, so that the folder can be moved."""
        saved_at, present, last_preserved = history
        paths = [present.get(step, f"{self._name}-{step}") for step in saved_at]
        times = list(saved_at.values())
        last_preserved = last_preserved or min(times) - 1  # TensorFlow ignores all before
        self._write(self._state_path, state.encode_state(paths, times, last_preserved))

    def metrics(self, step: int) -> dict[str, float]:
        source = Source(self._fs, self._metrics_path(step))
        if not source.exists:
            return {}
        try:
            stored = json.loads(source.read(0, source.size, Subject("the metrics")))
            return {name: float(value) for name, value in stored.items()}
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise DataLossError(f"these metrics are damaged: {error}", path=source.path) from None

    def write_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        if metrics:
            self._write(self._metrics_path(step), json.dumps(metrics).encode())
        else:
            self._fs.remove(self._metrics_path(step))

    def remove(self, step: int) -> None:
        with contextlib.closing(new_staging(self._fs, self.folder, self._durable)) as staging:
            self._fs.remove(self._metrics_path(step))
            commit.remove(staging, self.prefix(step))
        remove_abandoned_parts(self._fs, self.prefix(step))

    def _known_name(self) -> str | None:
        """Once the state file or the folder's files have told it, it stays."""
        if self._name is None:
            stated = _STATED.fullmatch(self._read_state().current)
            names = [stated["name"]] if stated else list(self._steps_by_name())
            if names:
                self._name = names[0] if len(names) == 1 else _DEFAULT_NAME
        return self._name

    def _steps_by_name(self) -> dict[str, dict[int, str]]:
        found: dict[str, dict[int, str]] = defaultdict(dict)
        for match in filter(None, map(_FILE.fullmatch, self._fs.names_in(self.folder))):
            stated = f"{match['name']}-{match['step']}"
            if match["suffix"] != ".index":
                locations = files.find(self._fs, join(self.folder, stated))
                stated = os.path.basename(state.stated_path(locations[0])) if locations else ""
            if stated and not stated.startswith("._"):  # macOS's companion of another file
                found[match["name"]][int(match["step"])] = stated
        return found

    def _marked(self, kind: str) -> set[int]:
        matches = filter(None, map(_HIDDEN.fullmatch, self._fs.names_in(self.folder)))
        return {int(m["step"]) for m in matches if (m["name"], m["kind"]) == (self._name, kind)}

    def _read_state(self) -> state.State:
        try:
            if self._fs.is_file(self._state_path):
                return state.read_state(self._fs, self._state_path)
        except DataLossError as error:
            warnings.warn(f"{error}; going by the folder's files", RuntimeWarning, stacklevel=2)
        return state.State("", {}, 0)

    def _write(self, path: str, content: bytes) -> None:
        replace_file(self._fs, path, content, self._durable)

    def _metrics_path(self, step: int) -> str:
        return f"{self.prefix(step)}.metrics"

    def _mark_path(self, step: int) -> str:
        return join(self.folder, f".{self._name}-{step}.new")
