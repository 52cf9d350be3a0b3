"""The files of a training run.

    checkpoint              TensorFlow's state file, which lists the steps in the order of saving
    ckpt-<step>.*           a checkpoint
    ckpt-<step>.metrics     its metrics, in JSON

The folder is read afresh each time, so a restart, or another process, sees the same.
"""

import contextlib
import json
import os
import re
import time
import warnings
from collections.abc import Mapping
from typing import NamedTuple

from tsckpt._formats import commit, files, state
from tsckpt._formats.state import STATE_FILE
from tsckpt._parts import remove_parts
from tsckpt._storage.connect import new_staging
from tsckpt._storage.local import FileSystem
from tsckpt._storage.paths import join
from tsckpt._storage.source import Source
from tsckpt.errors import DataLossError

_STATED = re.compile(r"(?:.*[/\\])?(?P<name>.*?)-(?P<step>0|[1-9][0-9]{0,17})(-\?{5}-of-[0-9]{5})?")
_FILE_SUFFIX = r"(\.index|-[0-9]{5}-of-[0-9]{5})?"
_DEFAULT_NAME = "ckpt"


class History(NamedTuple):
    saved_at: dict[int, float]  # the steps that retention may remove, in the order of saving
    present: set[int]  # also has those that TensorFlow's manager set aside for good
    last_preserved: float


class RunFolder:
    def __init__(self, fs: FileSystem, folder: str, name: str | None, durable: bool) -> None:
        self._fs, self.folder, self._durable = fs, folder, durable
        self._state_path = join(folder, STATE_FILE)
        stated = _STATED.fullmatch(self._read_state().current) if name is None else None
        self._name = name or (stated["name"] if stated else _DEFAULT_NAME)

    def prefix(self, step: int) -> str:
        return join(self.folder, f"{self._name}-{step}")

    def history(self) -> History:
        stated = self._read_state()
        saved_at: dict[int, float] = {}
        for path in [*stated.saved_at, stated.current]:
            if (match := _STATED.fullmatch(path)) and match["name"] == self._name:
                saved_at.pop(step := int(match["step"]), None)
                saved_at[step] = stated.saved_at.get(path) or time.time()
        # A step beyond all that are listed was committed just before a crash.
        present, last_listed = self._present(), max(saved_at, default=-1)
        saved_at |= {step: time.time() for step in sorted(present) if step > last_listed}
        return History(saved_at, present, stated.last_preserved)

    def write_state(self, saved_at: Mapping[int, float], last_preserved: float) -> None:
        paths, times = list(map(self._stated_path, saved_at)), list(saved_at.values())
        last_preserved = last_preserved or min(times) - 1  # TensorFlow ignores all before
        self._write(self._state_path, state.encode_state(paths, times, last_preserved))

    def metrics(self, step: int) -> dict[str, float]:
        source = Source(self._fs, self._metrics_path(step))
        if not source.exists:
            return {}
        try:
            stored = json.loads(source.read(0, source.size, "metrics"))
            return {name: float(value) for name, value in stored.items()}
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise DataLossError(f"{source.path}: these metrics are damaged: {error}") from None

    def write_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        if metrics:
            self._write(self._metrics_path(step), json.dumps(metrics).encode())
        else:
            self._fs.remove(self._metrics_path(step))

    def remove(self, step: int) -> None:
        with contextlib.closing(new_staging(self._fs, self.folder, self._durable)) as staging:
            self._fs.remove(self._metrics_path(step))
            commit.remove(staging, self.prefix(step))
        remove_parts(self._fs, self.prefix(step), lambda _: True)

    def _present(self) -> set[int]:
        pattern = re.compile(rf"{re.escape(self._name)}-(0|[1-9][0-9]{{0,17}}){_FILE_SUFFIX}")
        matches = filter(None, map(pattern.fullmatch, self._fs.names_in(self.folder)))
        has_index = {int(match[1]): match[2] == ".index" for match in matches}
        return {
            step for step in has_index if has_index[step] or files.find(self._fs, self.prefix(step))
        }

    def _stated_path(self, step: int) -> str:
        """Relative, so that the folder can be moved."""
        found = files.find(self._fs, prefix := self.prefix(step))
        return os.path.basename(state.stated_path(found[0]) if found else prefix)

    def _read_state(self) -> state.State:
        try:
            if self._fs.is_file(self._state_path):
                return state.read_state(self._fs, self._state_path)
        except DataLossError as error:
            warnings.warn(f"{error}; going by the folder's files", RuntimeWarning, stacklevel=2)
        return state.State("", {}, 0)

    def _write(self, path: str, content: bytes) -> None:
        with contextlib.closing(new_staging(self._fs, self.folder, self._durable)) as staging:
            commit.publish_file(staging, path, content)

    def _metrics_path(self, step: int) -> str:
        return f"{self.prefix(step)}.metrics"
