"""Checks and writes the destination of `convert` and `average`."""

import errno
import re
from collections.abc import Mapping
from typing import Any

from tsckpt._core.errors import (
    REASON_ONLY,
    DestinationExistsError,
    InvalidArgumentError,
    UnimplementedError,
)
from tsckpt._core.metadata import Metadata
from tsckpt._core.types import Path
from tsckpt._formats.registry import choose_format, is_occupied, usual_format_of
from tsckpt._formats.writer import WriteOptions
from tsckpt._save.commit import commit
from tsckpt._save.flatten import FlatState
from tsckpt._save.write import CheckpointWriter, Destination, write
from tsckpt._storage.connect import connect, options_for
from tsckpt._storage.paths import folder_of, join, name_of, split
from tsckpt._training.run import require_unpinned
from tsckpt._transfer.workers import Progress, ProgressTracker
from tsckpt._values.tree_spec import Branch
from tsckpt.tools import _hints
from tsckpt.tools._rewrite.tensors import Rewrite

_MAX_NAMED = 20
_OTHER_FORMATS = re.compile(r"\.(h5|hdf5|keras|onnx|pb|tflite|npy|gguf|pkl|safetensor)\Z")


class CheckedDestination:
    """The path and the format to write. They are checked before the command does any work."""

    def __init__(
        self,
        path: Path,
        format: str | None,
        max_shard_bytes: int | None,
        force: bool,
        storage_options: dict[str, Any] | None,
    ) -> None:
        self._fs, self.path = connect(path, options_for(path, storage_options))
        self.format = choose_format(self._fs, self.path, format or usual_format_of(self.path))
        self._max_shard_bytes = max_shard_bytes
        self.metadata: Metadata = {}
        self.tree_spec: Branch | None = None
        if format is None and (suffix := _OTHER_FORMATS.search(self.path.lower())):
            raise InvalidArgumentError(
                f"tsckpt cannot write {suffix[0]} files, only .safetensors, .pt and .npz",
                path=self.path,
                hint=_hints.USE_AS_PREFIX,
            )
        self._destination().check_options()
        require_unpinned(self._fs, self.path)
        if not force and is_occupied(self._fs, self.path, self.format):
            raise DestinationExistsError(
                errno.EEXIST, f"It exists already; {_hints.REPLACE}", self.path
            )

    def require_no_saved_model(self) -> None:
        """Raise if this would replace a SavedModel's variables, as its graph is not rewritten."""
        folder, name = split(self.path)
        graph = join(folder_of(folder), "saved_model.pb")
        if name == name_of(folder) == "variables" and self._fs.is_file(graph):
            raise InvalidArgumentError(
                "this graph is not rewritten, so it would no longer load; write elsewhere",
                path=graph,
            )

    def cannot_hold(self, rewrite: Rewrite) -> dict[str, str]:
        """Return the reason for each tensor that the format cannot store. Write nothing."""
        with self._destination().staging() as staging:
            writer = CheckpointWriter(staging, self._destination(), ProgressTracker())
            return {str(error.tensor): error.reason for error in writer.refusals(rewrite.outline())}

    def unsupported_error(self, causes: Mapping[str, str], hint: str) -> UnimplementedError:
        """Return the error for the result of `cannot_hold`, with `hint` as its hint."""
        return UnimplementedError(
            f"cannot save {format_causes(causes)}",
            path=self.path,
            tensor=next(iter(causes)),
            wording=REASON_ONLY,
            hint=hint,
        )

    def write(self, rewrite: Rewrite, progress: Progress | None) -> None:
        tracker = ProgressTracker(progress, rewrite.array_bytes)
        destination = self._destination(rewrite.opaque_labels)
        tree_spec = self.tree_spec if self.format.holds_tree_spec else None
        state = FlatState([], [], tree_spec, stream=rewrite.tensors())
        with destination.staging() as staging:
            commit(staging, destination, [write(staging, destination, state, tracker)])

    def _destination(self, labels: Mapping[str, Any] | None = None) -> Destination:
        options = WriteOptions(
            max_shard_bytes=self._max_shard_bytes, metadata=self.metadata, opaque_labels=labels
        )
        return Destination(self._fs, self.path, self.format, options)


def format_causes(causes: Mapping[str, str]) -> str:
    """Format tensor names with their causes for a message, abridging a long list."""
    named = [f"{name!r} ({cause})" for name, cause in list(causes.items())[:_MAX_NAMED]]
    more = f" and {len(causes) - len(named)} more" if len(causes) > len(named) else ""
    return ", ".join(named) + more
