"""Replaces the checkpoint at a prefix so that, at every instant, a whole one is there.

The one rule: never replace or remove a file of the live checkpoint, except in the single rename
that makes another one live. Where the new files need the live ones' names, hard links to them go
live under other names first. files.py says which checkpoint is live when several are present.
"""

from collections.abc import Callable, Mapping, Sequence

from tsckpt._formats import files, v2_index
from tsckpt._formats.table import Table
from tsckpt._storage.local import FileSystem
from tsckpt._storage.output import Output
from tsckpt._storage.source import Source
from tsckpt._storage.staging import Staging, Transaction
from tsckpt.errors import CheckpointError


def publish_v2(
    staging: Staging,
    prefix: str,
    shards: Sequence[str],
    header: v2_index.Header,
    entries: Mapping[bytes, bytes],
    replace_v1: bool,
) -> None:
    """Takes staged shards, and the encoded entries that point into them."""

    def stage_index(count: int) -> str:
        output = staging.create()
        v2_index.write_index(output, header._replace(shard_count=count), entries)
        output.finish()
        return output.path

    def publish(shards: Sequence[str], index: str) -> None:
        _put_shards(transaction, shards, files.data_base(prefix))
        transaction.put(index, files.index_path(prefix))
        transaction.sync()

    index = stage_index(len(shards))
    with staging.transaction() as transaction:
        if _live_shard_count(staging.fs, prefix) == len(shards):
            links = [*map(staging.duplicate, shards), staging.create_empty()]
            publish(links, stage_index(len(links)))
        publish(shards, index)
        if replace_v1:
            _remove_all_v1_shards(transaction, prefix)
            _remove_v1_file(transaction, prefix)
        _remove_shards(transaction, files.data_base(prefix), keep_count=len(shards))


def publish_v1(
    staging: Staging,
    prefix: str,
    tables: Sequence[str],
    stage_empty_table: Callable[[], str],
    replace_others: bool,
) -> None:
    """Takes one staged table, or one for each shard."""

    def publish(shards: Sequence[str]) -> None:
        _put_shards(transaction, shards, prefix)
        _remove_v1_shards(transaction, prefix, keep_count=len(shards))

    with staging.transaction() as transaction:
        if len(tables) == 1:
            transaction.put(tables[0], prefix)
        else:
            live_count = len(next(iter(files.complete_sets(staging.fs, prefix)), ()))
            _remove_v1_shards(transaction, prefix, keep_count=live_count)
            if live_count:
                transaction.put(staging.create_empty(), files.replacing_mark(prefix))
                transaction.sync()
            if live_count == len(tables):
                publish([*map(staging.duplicate, tables), stage_empty_table()])
            publish(tables)
            transaction.remove(files.replacing_mark(prefix))
            _remove_v1_file(transaction, prefix)
        transaction.sync()
        if replace_others:
            _remove_v2(transaction, prefix)
            if len(tables) == 1:
                _remove_all_v1_shards(transaction, prefix)


def publish_file(staging: Staging, path: str, content: bytes) -> None:
    output = staging.create()
    output.write(content)
    publish_output(staging, path, output)


def publish_output(staging: Staging, path: str, output: Output) -> None:
    output.finish()
    with staging.transaction() as transaction:
        transaction.put(output.path, path)
        transaction.sync()


def remove(
    staging: Staging, prefix: str, formats: Sequence[str] = ("v1", "v2"), graph_suffix: str = "meta"
) -> None:
    """Removes a checkpoint, with the graph that TensorFlow 1 saves beside it."""
    with staging.transaction() as transaction:
        if "v1" in formats:
            _remove_all_v1_shards(transaction, prefix)
            _remove_v1_file(transaction, prefix)
        if "v2" in formats:
            _remove_v2(transaction, prefix)
        transaction.remove(f"{prefix}.{graph_suffix}")
        transaction.sync()


def _live_shard_count(fs: FileSystem, prefix: str) -> int | None:
    try:
        return v2_index.read_header(Table(Source(fs, files.index_path(prefix)))).shard_count
    except CheckpointError:  # there is no index, or none that a reader could use
        return None


def _put_shards(transaction: Transaction, staged: Sequence[str], base: str) -> None:
    for source, path in zip(staged, files.shard_paths(base, len(staged)), strict=True):
        transaction.put(source, path)
    transaction.sync()


def _remove_shards(transaction: Transaction, base: str, keep_count: int = 0) -> None:
    for count, paths in files.shards_by_count(transaction.fs, base).items():
        if count != keep_count:
            for path in paths:
                transaction.remove(path)


def _remove_v2(transaction: Transaction, prefix: str) -> None:
    transaction.remove(files.index_path(prefix))  # damaged or not, it would hide the V1 files
    transaction.sync()
    _remove_shards(transaction, files.data_base(prefix))


def _remove_v1_file(transaction: Transaction, prefix: str) -> None:
    if files.is_v1_file(transaction.fs, prefix):
        transaction.remove(prefix)


def _remove_v1_shards(transaction: Transaction, prefix: str, keep_count: int) -> None:
    for count, paths in files.shards_by_count(transaction.fs, prefix).items():
        for path in paths if count != keep_count else ():
            if files.holds_table(transaction.fs, path):  # TFRecord files are named alike
                transaction.remove(path)
    transaction.sync()


def _remove_all_v1_shards(transaction: Transaction, prefix: str) -> None:
    _remove_v1_shards(transaction, prefix, keep_count=0)
    transaction.remove(files.replacing_mark(prefix))
