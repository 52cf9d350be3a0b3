"""Parts: finished data files that wait for a commit, which another process may make.

A staged file is removed with its writer. So a writer that does not commit moves its files to a
folder of its own, `.<name>.parts/<part_id>/`, and passes on its `WriteResult`s. Only V2 has parts.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tsckpt._core.errors import CheckpointNotFoundError, InvalidArgumentError
from tsckpt._formats.base import Format
from tsckpt._formats.tensorflow import files
from tsckpt._formats.tensorflow.v2.merge import tensor_names
from tsckpt._formats.writer import WriteResult
from tsckpt._save.flatten import FlatState
from tsckpt._save.write import CheckpointWriter, Destination, errors_naming, tracker_for
from tsckpt._storage.base import FileSystem
from tsckpt._storage.paths import join, name_of, split
from tsckpt._storage.staging import new_staging
from tsckpt._storage.staging.base import Staging
from tsckpt._storage.staging.locks import HIDDEN_NAME
from tsckpt._storage.staging.operations import Operation, Put, Sync
from tsckpt._transfer.workers import Progress
from tsckpt._values.object_graph import GRAPH_KEY, graph_of
from tsckpt._values.pieces import Piece, Tie

_LARGE_BYTES = 64 << 10


def require_mergeable(format: Format, prefix: str) -> None:
    if not format.can_merge:
        raise InvalidArgumentError(
            f"only V2 can be saved in parts or by a group, and not {format.name}; save in that, "
            "and use tsckpt.tools.convert",
            path=prefix,
        )


def new_tag() -> str:
    """Return a prefix for the ids of one save's parts, by which they can all be removed."""
    return f"{os.urandom(8).hex()}-"


def file_by_size(value: Any) -> str:
    """Choose a tensor's data file so that the commit can drop the files of mere replicas.

    Ranks that save with no common plan often hold the same weights, beside their own pieces and a
    little state of their own.
    """
    value = value.value if isinstance(value, Tie) else value
    if isinstance(value, Piece):
        return "pieces"
    return "large" if getattr(value, "nbytes", 0) >= _LARGE_BYTES else "small"


def write_part(
    destination: Destination,
    state: FlatState,
    progress: Progress | None = None,
    tag: str = "",
    file_of: Callable[[Any], str] = lambda _: "all",
) -> list[WriteResult]:
    """Write tensors to a new part, and return a result for each name that `file_of` gave.

    The part's id begins with `tag`. A part with nothing in it has one result, with no files.
    """
    destination, part_id = destination.for_one_of_many_writers(), tag + os.urandom(12).hex()
    tracker = tracker_for(state, destination.options, progress)
    writers: dict[str, tuple[Staging, CheckpointWriter]] = {}

    def writer_of(name: str) -> CheckpointWriter:
        prefix = join(_parts_folder(destination.prefix), part_id, name)
        if prefix not in writers:
            staging = new_staging(destination.fs, prefix, destination.options.durable)
            stack.callback(staging.close)
            writer = CheckpointWriter(staging, destination, tracker, state.is_in_memory, prefix)
            stack.callback(writer.close)
            writers[prefix] = staging, writer
        return writers[prefix][1]

    try:
        with errors_naming(destination.prefix), contextlib.ExitStack() as stack:
            for name, value in state:
                writer_of(file_of(value)).write([(name, value)])
                del value  # so that a generator's next tensor need not fit beside this one
            tree_spec = state.tree_spec if state.tree_spec and state.tree_spec.children else None
            if tree_spec and not writers:
                writer_of("small")
            results: list[WriteResult] = []
            for prefix, (staging, writer) in writers.items():
                result = writer.finish(None if results else tree_spec)
                results.append(_keep(staging, prefix, result)._replace(part=part_id))
    except BaseException:
        remove_parts(destination.fs, destination.prefix, part_id.__eq__)
        raise
    tracker.finish()
    return results or [WriteResult((), part=part_id)]


def _keep(staging: Staging, prefix: str, result: WriteResult) -> WriteResult:
    """Move a result's files out of their staging.

    The new result has only their names, since the committer may reach the folder by another path.
    """
    paths = files.shard_paths(files.data_base(prefix), len(result.files))
    operations: list[Operation] = [*map(Put, result.files, paths), Sync()]
    staging.transact(lambda transaction: transaction.apply(operations))
    return result._replace(files=tuple(map(name_of, paths)))


@contextlib.contextmanager
def consuming_parts(
    destination: Destination, results: Sequence[WriteResult]
) -> Iterator[Sequence[WriteResult]]:
    """Prepare the results of parts for a commit, and remove the parts if the block succeeds.

    The block gets each result once, with full paths, and one more for the object graph if that is
    wanted. Older parts are removed too, as those of an earlier attempt. Newer ones stay, since they
    may be for the next commit.
    """
    fs, prefix, _, options = destination
    _require_present(destination, results)
    part_ids = {str(result.part) for result in results}
    results = list({(one.part, one.files): one for one in results if one.files}.values())
    if options.object_graph:  # it describes all tensors, so no single writer could make it
        graph = graph_of(sorted(tensor_names(results)))
        results += write_part(destination, FlatState([GRAPH_KEY], [graph]))
        part_ids.add(str(results[-1].part))
    changes = (_last_change(fs, join(_parts_folder(prefix), part_id)) for part_id in part_ids)
    began = min(filter(None, changes), default=0)
    yield [result._replace(files=_full_paths(prefix, result)) for result in results]
    remove_parts(fs, prefix, part_ids.__contains__)
    remove_abandoned_parts(fs, prefix, before=began)


def _require_present(destination: Destination, results: Sequence[WriteResult]) -> None:
    """Raise if all files of some part are missing. The merge names any single one that is."""
    by_part: dict[str | None, list[WriteResult]] = {}
    for result in results:
        by_part.setdefault(result.part, []).append(result)
    # A part's first result stands for it, as often as the caller gave its receipt.
    in_order = [one.part for one in results if one.files == by_part[one.part][0].files]
    for part, own in by_part.items():
        paths = [path for result in own for path in _full_paths(destination.prefix, result)]
        if paths and not any(map(destination.fs.is_file, paths)):
            raise CheckpointNotFoundError(
                f"part {in_order.index(part)} is not there; it was saved for another path, on a "
                "disk that is not shared, or has been committed already",
                path=destination.prefix,
            )


def _full_paths(prefix: str, result: WriteResult) -> tuple[str, ...]:
    return tuple(join(_parts_folder(prefix), str(result.part), name) for name in result.files)


def remove_abandoned_parts(fs: FileSystem, prefix: str, before: int) -> None:
    """Remove the unfinished parts of dead writers, and finished ones that are older than `before`.

    That is a time in nanoseconds, by the storage's clock. With 0, all finished parts stay.
    """

    def is_abandoned(part_id: str) -> bool:
        names = fs.names_in(folder := join(_parts_folder(prefix), part_id))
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


def remove_parts(fs: FileSystem, prefix: str, is_unwanted: Callable[[str], bool]) -> None:
    """Remove the parts whose ids are unwanted, leaving whatever cannot be removed."""
    root = _parts_folder(prefix)
    with contextlib.suppress(OSError):
        for part_id in fs.names_in(root):
            with contextlib.suppress(OSError):
                if is_unwanted(part_id):
                    for name in fs.names_in(folder := join(root, part_id)):
                        fs.remove(join(folder, name))
                    fs.remove_folder(folder)
        fs.remove_folder(root)


def _parts_folder(prefix: str) -> str:
    folder, name = split(prefix)
    return join(folder, f".{name}.parts")


def _last_change(fs: FileSystem, folder: str) -> int:
    stats = (fs.stat(join(folder, name)) for name in fs.names_in(folder))
    return max((stat.modified for stat in stats if stat), default=0)
