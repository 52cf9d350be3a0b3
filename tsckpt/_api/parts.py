"""One checkpoint from many writers.

A part lies in a folder of its own, `.<name>.parts/<token>/`, as up to three V2 checkpoints: its
pieces, its large whole tensors and its small ones. Ranks often have the same weights beside a
little state of their own, and then all but one rank's file of the weights can be dropped.
A group has settled beforehand who writes what, so each of its parts is one checkpoint.
"""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tsckpt._api.destination import choose_format
from tsckpt._api.draft import Draft, naming
from tsckpt._api.writing import tracker_for, walk
from tsckpt._core.collective import Collective
from tsckpt._core.errors import CheckpointNotFoundError, InvalidArgumentError
from tsckpt._core.metadata import checked_metadata
from tsckpt._core.types import Path
from tsckpt._formats.base import Format
from tsckpt._formats.tensorflow import files
from tsckpt._formats.tensorflow.v2.format import V2
from tsckpt._formats.tensorflow.v2.merge import MergeOptions, Merger
from tsckpt._formats.writer import WriteOptions
from tsckpt._save.flatten import HeldTensors, Tensors
from tsckpt._storage.base import FileSystem
from tsckpt._storage.connect import connect
from tsckpt._storage.paths import join, split
from tsckpt._storage.retry import retry_save
from tsckpt._storage.staging import new_staging
from tsckpt._storage.staging.base import Changes, Staging
from tsckpt._storage.staging.signs import HIDDEN_NAME
from tsckpt._transfer.workers import Progress
from tsckpt._values.object_graph import GRAPH_KEY, graph_of
from tsckpt._values.pieces import Piece, Tie
from tsckpt._values.tree_spec import Branch

_LARGE_BYTES = 64 << 10
_MERGE_OPTIONS = MergeOptions(
    allow_gaps=False, allow_repeats=True, replace_other_formats=True, name_inputs=False
)


@dataclass(frozen=True)
class Part:
    """The receipt for what one `save_part` wrote. It is small, and can be pickled."""

    _token: str
    _kinds: tuple[str, ...]


def save_part(
    path: Path,
    tensors: Any,
    *,
    durable: bool = True,
    max_shard_bytes: int | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Part:
    """Writes one rank's tensors and `Piece`s of the V2 checkpoint `path`, hidden until the commit.

    The options are those of `save`. Send the receipt to the rank that calls `commit_parts`.
    """
    fs, prefix = connect(path, storage_options)
    require_mergeable(choose_format(fs, prefix, None), prefix)
    options = WriteOptions(durable, threads, max_shard_bytes)
    return write_part(fs, prefix, walk(prefix, tensors, False), options, progress)


def _kind_by_size(value: Any) -> str:
    value = value.value if isinstance(value, Tie) else value
    if isinstance(value, Piece):
        return "pieces"
    return "large" if getattr(value, "nbytes", 0) >= _LARGE_BYTES else "small"


def write_part(
    fs: FileSystem,
    prefix: str,
    tensors: Tensors,
    options: WriteOptions,
    progress: Progress | None = None,
    tag: str = "",
    kind_of: Callable[[Any], str] = _kind_by_size,
) -> Part:
    """The part's token begins with `tag`, so that all parts of one save can be found."""
    # The other parts are to fill the gaps, and the commit adds what is about the whole.
    options = options._replace(
        allow_gaps=True,
        borrow_arrays=tensors.in_memory is not None,
        metadata=None,
        object_graph=False,
    )
    tracker, token = tracker_for(tensors, False, progress), tag + os.urandom(12).hex()
    drafts: dict[str, Draft] = {}

    def draft_of(kind: str) -> Draft:
        if kind not in drafts:
            own_prefix = join(_parts_folder(prefix), token, kind)
            drafts[kind] = Draft.at(fs, own_prefix, V2, options, tracker, shown_as=prefix)
        return drafts[kind]

    try:
        for name, value in tensors:
            draft_of(kind_of(value)).add([(name, value)])
            del value
        if tensors.tree_spec.children:
            draft_of(next(iter(drafts), "small")).tree_spec = tensors.tree_spec
        for draft in drafts.values():
            draft.commit()
    except BaseException:
        for draft in drafts.values():
            draft.close()
        remove_parts(fs, prefix, token.__eq__)
        raise
    tracker.finish()
    return Part(token, tuple(drafts))


def write_together(
    ranks: Collective,
    fs: FileSystem,
    prefix: str,
    share: Tensors,
    options: WriteOptions,
    progress: Progress | None,
    commit: Callable[[list[Part]], None],
) -> None:
    """Each rank writes its share, and rank 0 commits all. After a failure, none is left."""
    tag = f"{os.urandom(8).hex()}-"

    def write() -> Part:
        return write_part(fs, prefix, share, options, progress, tag, kind_of=lambda _: "share")

    try:
        receipts = ranks.gather("save: write", lambda: retry_save(write, prefix))
        ranks.first("save: commit", lambda: commit(receipts))
    except BaseException:
        remove_parts(fs, prefix, lambda token: token.startswith(tag))
        raise


def require_mergeable(format: Format, prefix: str) -> None:
    if not format.can_merge:
        raise InvalidArgumentError(
            f"only V2 can be saved in parts or by a group, and not {format.name}; save in that, "
            "and use tsckpt.tools.convert",
            path=prefix,
        )


def commit_parts(
    path: Path,
    parts: Iterable[Part],
    *,
    durable: bool = True,
    metadata: Mapping[str, Any] | None = None,
    storage_options: dict[str, Any] | None = None,
) -> None:
    """Makes these parts, and no others, the checkpoint `path`, replacing any there in one step.

    What several parts hold identically is kept once. Gaps, overlaps and conflicts are refused, and
    then both the old checkpoint and the parts stay.
    """
    fs, prefix = connect(path, storage_options)
    require_mergeable(choose_format(fs, prefix, None), prefix)
    commit_receipts(fs, prefix, WriteOptions(durable, metadata=checked_metadata(metadata)), parts)


def commit_receipts(
    fs: FileSystem, prefix: str, options: WriteOptions, receipts: Iterable[Part]
) -> None:
    parts = Parts(fs, prefix, receipts, options)
    with naming(prefix), contextlib.closing(new_staging(fs, prefix, options.durable)) as staging:
        staging.commit(parts.stage(staging))
    parts.remove()


class Parts:
    """The parts that are to become one checkpoint, with their indexes read."""

    def __init__(
        self, fs: FileSystem, prefix: str, parts: Iterable[Part], options: WriteOptions
    ) -> None:
        self._fs, self._prefix, self._metadata = fs, prefix, options.metadata
        root, receipts = _parts_folder(prefix), list(parts)
        if not receipts or not all(isinstance(part, Part) for part in receipts):
            raise InvalidArgumentError("expected the receipts that save_part gave", path=prefix)
        self._merger = Merger(fs, prefix, _MERGE_OPTIONS)
        for part in dict.fromkeys(receipts):
            for kind in part._kinds:
                if not fs.is_file(files.index_path(own := join(root, part._token, kind))):
                    raise CheckpointNotFoundError(
                        f"part {receipts.index(part)} is not there; it was saved for another "
                        "path, on a disk that is not shared, or has been committed already",
                        path=prefix,
                    )
                self._merger.add(own)
        if options.object_graph:
            graph = [(GRAPH_KEY, graph_of(sorted(self._merger.names)))]
            receipts.append(part := write_part(fs, prefix, HeldTensors(graph, Branch()), options))
            self._merger.add(join(root, part._token, *part._kinds))
        self._tokens = {part._token for part in receipts}
        changes = (_last_change(fs, join(root, token)) for token in self._tokens)
        self._began = min(filter(None, changes), default=0)

    def stage(self, staging: Staging) -> Changes:
        return self._merger.stage(staging, self._metadata)

    def remove(self) -> None:
        """Once they are committed. Older ones go too, but newer ones may be for the next commit."""
        remove_parts(self._fs, self._prefix, self._tokens.__contains__)
        remove_abandoned_parts(self._fs, self._prefix, before=self._began)


def remove_abandoned_parts(fs: FileSystem, prefix: str, before: int) -> None:
    """Removes what dead writers left unfinished, and whole parts that are older than `before`."""

    def is_abandoned(token: str) -> bool:
        names = fs.names_in(folder := join(_parts_folder(prefix), token))
        if any(map(HIDDEN_NAME.fullmatch, names)):
            with contextlib.closing(new_staging(fs, join(folder, ""), durable=False)) as staging:
                staging.sweep()
            names = fs.names_in(folder)
        if not names:  # if its writer is just about to begin, that will make it again
            fs.remove_folder(folder)
        if not names or any(map(HIDDEN_NAME.fullmatch, names)):
            return False
        return before > 0 and 0 < _last_change(fs, folder) < before

    remove_parts(fs, prefix, is_abandoned)


def remove_parts(fs: FileSystem, prefix: str, is_doomed: Callable[[str], bool]) -> None:
    """Leaves whatever cannot be removed."""
    root = _parts_folder(prefix)
    with contextlib.suppress(OSError):
        for token in fs.names_in(root):
            with contextlib.suppress(OSError):
                if is_doomed(token):
                    for name in fs.names_in(folder := join(root, token)):
                        fs.remove(join(folder, name))
                    fs.remove_folder(folder)
        fs.remove_folder(root)


def _parts_folder(prefix: str) -> str:
    folder, name = split(prefix)
    return join(folder, f".{name}.parts")


def _last_change(fs: FileSystem, folder: str) -> int:
    stats = (fs.stat(join(folder, name)) for name in fs.names_in(folder))
    return max((stat.modified for stat in stats if stat), default=0)
