"""One checkpoint from many writers.

A part lies in a folder of its own, `.<name>.parts/<token>/`, as up to three V2 checkpoints: its
pieces, its large whole tensors and its small ones. Ranks often have the same weights beside a
little state of their own, and then all but one rank's file of the weights can be dropped.
"""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tsckpt._api.destination import choose_format
from tsckpt._api.draft import Draft, naming
from tsckpt._core.errors import CheckpointNotFoundError, InvalidArgumentError
from tsckpt._core.types import Path
from tsckpt._formats.sink import WriteOptions
from tsckpt._formats.tensorflow import files
from tsckpt._formats.tensorflow.v2.format import V2
from tsckpt._formats.tensorflow.v2.merge import MergeOptions, Merger
from tsckpt._storage.base import FileSystem
from tsckpt._storage.connect import connect
from tsckpt._storage.paths import join, split
from tsckpt._storage.staging import new_staging
from tsckpt._storage.staging.base import Changes, Staging
from tsckpt._storage.staging.signs import HIDDEN_NAME
from tsckpt._transfer.workers import Meter, Progress
from tsckpt._values.arrays import Piece
from tsckpt._values.tensors import Tensors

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
    tensors: Mapping[Any, Any] | Iterable[tuple[Any, Any]],
    *,
    durable: bool = True,
    threads: int | None = None,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Part:
    """Writes one rank's tensors and `Piece`s of the V2 checkpoint `path`, hidden until the commit.

    The options are those of `save`. Send the receipt to the rank that calls `commit_parts`.
    """
    fs, prefix = connect(path, storage_options)
    options = WriteOptions(durable, threads)
    return save_tagged_part(fs, checked_prefix(fs, prefix), "", tensors, options, progress)


def save_tagged_part(
    fs: FileSystem,
    prefix: str,
    tag: str,
    tensors: Any,
    options: WriteOptions,
    progress: Progress | None = None,
) -> Part:
    """The part's token begins with `tag`, so that all parts of one save can be found."""
    given = Tensors(tensors)
    # The other parts are to fill the gaps.
    options = options._replace(allow_gaps=True, borrow_arrays=given.in_memory is not None)
    meter = Meter(progress)
    token, drafts = tag + os.urandom(12).hex(), {}
    folder = join(_parts_folder(prefix), token)
    try:
        for name, value in given:
            if (kind := _kind_of(value)) not in drafts:
                own_prefix = join(folder, kind)
                drafts[kind] = Draft.at(fs, own_prefix, V2, options, meter, shown_as=prefix)
            drafts[kind].add([(name, value)])
            del value
        for draft in drafts.values():
            draft.commit()
    except BaseException:
        for draft in drafts.values():
            draft.close()
        remove_parts(fs, prefix, lambda other: other == token)
        raise
    meter.finish()
    return Part(token, tuple(drafts))


def checked_prefix(fs: FileSystem, prefix: str) -> str:
    if not (format := choose_format(fs, prefix, None)).can_merge:
        raise InvalidArgumentError(
            f"{format.name} cannot be saved in parts; save under a prefix without this ending, "
            "and use tsckpt.tools.convert",
            path=prefix,
        )
    return prefix


def _kind_of(value: Any) -> str:
    if isinstance(value, Piece):
        return "pieces"
    return "large" if getattr(value, "nbytes", 0) >= _LARGE_BYTES else "small"


def commit_parts(
    path: Path,
    parts: Iterable[Part],
    *,
    durable: bool = True,
    storage_options: dict[str, Any] | None = None,
) -> None:
    """Makes these parts, and no others, the checkpoint `path`, replacing any there in one step.

    What several parts hold identically is kept once. Gaps, overlaps and conflicts are refused, and
    then both the old checkpoint and the parts stay.
    """
    fs, prefix = connect(path, storage_options)
    shares = Parts(fs, checked_prefix(fs, prefix), parts)
    with naming(prefix), contextlib.closing(new_staging(fs, prefix, durable)) as staging:
        staging.commit(shares.stage(staging))
    shares.remove()


class Parts:
    """The parts that are to become one checkpoint, with their indexes read."""

    def __init__(self, fs: FileSystem, prefix: str, parts: Iterable[Part]) -> None:
        self._fs, self._prefix = fs, prefix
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
        self._tokens = {part._token for part in receipts}
        changes = (_last_change(fs, join(root, token)) for token in self._tokens)
        self._began = min(filter(None, changes), default=0)

    def stage(self, staging: Staging) -> Changes:
        return self._merger.stage(staging)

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
    stamps = (fs.stamp(join(folder, name)) for name in fs.names_in(folder))
    return max((stamp.modified for stamp in stamps if stamp), default=0)
