"""Replaces the checkpoint at a prefix so that, at every instant, a whole one is there.

The one rule: never replace or remove a file of the live checkpoint, except in the single rename
that makes another one live. Where the new files need the live ones' names, hard links to them go
live under other names first. files.py says which checkpoint is live when several are present.
"""

import itertools
from collections.abc import Callable, Sequence

from tsckpt._core.errors import CheckpointError, InvalidArgumentError
from tsckpt._core.sniff import may_be_damaged_table
from tsckpt._formats.tensorflow import files
from tsckpt._formats.tensorflow.table import Table, is_table
from tsckpt._formats.tensorflow.v2 import index as v2_index
from tsckpt._kernels.encoding._index import Rows
from tsckpt._storage.base import FileSystem
from tsckpt._storage.source import SourceFile
from tsckpt._storage.staging.base import Changes, Place, Staging, Transaction
from tsckpt._transfer.output import Output


def publishing_v2(
    staging: Staging,
    prefix: str,
    shards: Sequence[str],
    header: v2_index.Header,
    rows: Rows,
    replace_v1: bool,
) -> Changes:
    """Takes staged shards, and the index's rows that point into them."""

    def stage_index(count: int) -> str:
        output = Output(staging.create())
        v2_index.write_index(output, header._replace(shard_count=count), rows)
        return output.finish()

    def switch(transaction: Transaction, shards: Sequence[str], index: str) -> None:
        _put_shards(transaction, shards, files.data_base(prefix))
        transaction.put(index, files.index_path(prefix))
        transaction.sync()

    def publish(transaction: Transaction) -> None:
        if _live_shard_count(transaction.fs, prefix) == len(shards):
            links = [*map(staging.duplicate, shards), staging.create_with(b"")]
            switch(transaction, links, stage_index(len(links)))
        switch(transaction, shards, index)
        if replace_v1:
            _remove_all_v1_shards(transaction, prefix)
            _remove_v1_file(transaction, prefix)
        _remove_shards(transaction, files.data_base(prefix), keep_count=len(shards))

    index = stage_index(len(shards))
    return publish


def publishing_v1(
    staging: Staging,
    prefix: str,
    tables: Sequence[str],
    stage_empty_table: Callable[[], str],
    replace_others: bool,
) -> Changes:
    """Takes one staged table, or one for each shard."""

    def publish(transaction: Transaction) -> None:
        if replace_others:
            require_no_foreign_index(transaction.fs, prefix)
        if len(tables) == 1:
            transaction.put(tables[0], prefix)
        else:
            _replace_v1_shards(staging, transaction, prefix, tables, stage_empty_table)
            _remove_v1_file(transaction, prefix)
        transaction.sync()
        if replace_others:
            _remove_v2(transaction, prefix)
            if len(tables) == 1:
                _remove_all_v1_shards(transaction, prefix)

    return publish


def publishing_file(path: str, staged: str) -> Changes:
    """For a file of another format, which TensorFlow's files with that prefix would hide."""

    def publish(transaction: Transaction) -> None:
        require_no_foreign_index(transaction.fs, path)
        transaction.put(staged, path)
        transaction.sync()
        remove_what_hides(transaction, path)

    return publish


def remove_what_hides(transaction: Transaction, path: str) -> None:
    _remove_all_v1_shards(transaction, path)
    _remove_v2(transaction, path)


def places_of_v2_shards(fs: FileSystem, prefix: str, count: int) -> list[Place]:
    """The names that publishing would give them first."""
    free_count = count + 1 if _live_shard_count(fs, prefix) == count else count
    paths = files.shard_paths(files.data_base(prefix), free_count)[:count]
    return [Place(path, files.index_path(prefix)) for path in paths]


def places_of_files(fs: FileSystem, prefix: str, count: int) -> list[Place]:
    """For one file, or V1's shards. With no index to switch, each must appear in one step."""
    if not fs.abilities.create_whole or fs.is_file(files.index_path(prefix)):
        return []
    if count == 1:
        return [Place(prefix, witness=None)]
    if files.shards_by_count(fs, prefix):
        return []
    return [Place(path, files.index_path(prefix)) for path in files.shard_paths(prefix, count)]


def _replace_v1_shards(
    staging: Staging,
    transaction: Transaction,
    prefix: str,
    tables: Sequence[str],
    stage_empty_table: Callable[[], str],
) -> None:
    def publish(shards: Sequence[str]) -> None:
        for path in files.shard_paths(prefix, len(shards)):
            transaction.remove(path)  # or the set would look complete too soon
        transaction.sync()
        _put_shards(transaction, shards, prefix)
        _remove_v1_shards(transaction, prefix, keep_count=len(shards))

    if refusal := transaction.listing.refusal:  # only a listing shows which set is live
        raise refusal
    live_count = _live_v1_shard_count(transaction.fs, prefix)
    _remove_v1_shards(transaction, prefix, keep_count=live_count)
    if live_count:
        transaction.put(staging.create_with(b""), files.replacing_mark(prefix))
        transaction.sync()
    if live_count == len(tables):
        taken = files.shards_by_count(transaction.fs, prefix)
        spare_count = next(n for n in itertools.count(live_count) if n not in taken)
        padding = (stage_empty_table() for _ in range(spare_count - live_count))
        publish([*map(staging.duplicate, tables), *padding])
    publish(tables)
    transaction.remove(files.replacing_mark(prefix))


def remove(transaction: Transaction, prefix: str) -> None:
    """Removes a checkpoint in V1 or V2, with the graph that TensorFlow 1 saves beside it."""
    _remove_all_v1_shards(transaction, prefix)
    _remove_v1_file(transaction, prefix)
    _remove_v2(transaction, prefix)
    transaction.remove(f"{prefix}.meta")
    transaction.sync()


def _live_shard_count(fs: FileSystem, prefix: str) -> int | None:
    try:
        return v2_index.read_header(Table(SourceFile(fs, files.index_path(prefix)))).shard_count
    except CheckpointError:  # there is no index, or none that a reader could use
        return None


def _live_v1_shard_count(fs: FileSystem, prefix: str) -> int:
    sets = [at.files for at in files.find_v1_shards(fs, prefix)]
    sets = [paths for paths in sets if files.are_v1_shards(fs, paths)]
    if len(sets) > 1:
        raise InvalidArgumentError(
            f"{sets[0][0]!r} and {sets[1][0]!r} belong to different checkpoints, so it "
            "is unclear which to keep until the new one is whole; remove the stale shards",
            path=prefix,
        )
    return len(sets[0]) if sets else 0


def require_no_foreign_index(fs: FileSystem, prefix: str) -> None:
    index = SourceFile(fs, files.index_path(prefix))
    if index.exists and not is_table(index) and not may_be_damaged_table(index.head()):
        raise InvalidArgumentError(
            "this is no checkpoint's index, but it would hide the new checkpoint; "
            "move it, or choose another prefix",
            path=index.path,
        )


def _put_shards(transaction: Transaction, staged: Sequence[str], base: str) -> None:
    for source, path in zip(staged, files.shard_paths(base, len(staged)), strict=True):
        transaction.put(source, path)
    transaction.sync()


def _remove_shards(transaction: Transaction, base: str, keep_count: int = 0) -> None:
    for count, paths in files.shards_by_count(transaction.fs, base).items():
        if count != keep_count and not files.are_v1_shards(transaction.fs, paths[:1]):
            for path in paths:
                transaction.remove(path)


def _remove_v2(transaction: Transaction, prefix: str) -> None:
    transaction.remove(files.index_path(prefix))  # damaged or not, it would hide the V1 files
    transaction.sync()
    _remove_shards(transaction, files.data_base(prefix))


def _remove_v1_file(transaction: Transaction, prefix: str) -> None:
    if files.is_v1_file(transaction.fs, prefix) and not files.SHARD_NAME.fullmatch(prefix):
        transaction.remove(prefix)


def _remove_v1_shards(transaction: Transaction, prefix: str, keep_count: int) -> None:
    for count, paths in files.shards_by_count(transaction.fs, prefix).items():
        if count != keep_count and files.are_v1_shards(transaction.fs, paths):
            for path in paths:
                transaction.remove(path)
    transaction.sync()


def _remove_all_v1_shards(transaction: Transaction, prefix: str) -> None:
    _remove_v1_shards(transaction, prefix, keep_count=0)
    transaction.remove(files.replacing_mark(prefix))
