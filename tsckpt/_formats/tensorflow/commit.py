"""Plans the operations that replace or remove a V1 or V2 checkpoint.

At every instant a whole checkpoint is in place. The one rule: never replace or remove a file of the
live checkpoint, except in the single rename that makes another one live. Where the new files need
the live ones' names, hard links to them go live under spare names first.

files.py says which checkpoint is live when several are present, and docs/safety.md lists the rules.
"""

import itertools
from collections.abc import Iterable, Sequence

from tsckpt._core.errors import CheckpointError, InvalidArgumentError
from tsckpt._core.sniff import may_be_damaged_table
from tsckpt._formats.tensorflow import files, version
from tsckpt._formats.tensorflow.table import Table, is_table, write_table
from tsckpt._formats.tensorflow.v2 import index as v2_index
from tsckpt._formats.writer import Manifest
from tsckpt._kernels.encoding import _v1
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.source import SourceFile
from tsckpt._storage.staging.base import Staging, UploadTarget
from tsckpt._storage.staging.operations import Link, Operation, Put, Remove, Sync, Write
from tsckpt._transfer.output import Output


def plan_v2(staging: Staging, prefix: str, manifest: Manifest, replace_v1: bool) -> list[Operation]:
    """Plan the commit of a V2 checkpoint: the shards, then the index, then the old files."""
    fs, shards = staging.listing, manifest.files
    base, index = files.data_base(prefix), files.index_path(prefix)
    paths = files.shard_paths(base, len(shards))
    stale = set(_v2_shards(fs, prefix)) - set(paths)
    operations: list[Operation] = []
    if _live_shard_count(fs, prefix) == len(shards):
        # The live index uses the names that we need. So go live with one more, empty shard first.
        spare = files.shard_paths(base, len(shards) + 1)
        spare_index = v2_index.stage_index(staging, manifest.index, len(spare))
        operations += [*map(Link, shards, spare), Write(b"", spare[-1]), Sync()]
        operations += [Put(spare_index, index), Sync()]
        stale.update(spare)
    assert manifest.index_file is not None
    operations += [*map(Put, shards, paths), Sync(), Put(manifest.index_file, index), Sync()]
    if replace_v1:
        operations += [*_remove_v1_shards(fs, prefix), *_remove_v1_file(fs, prefix)]
    return [*operations, *map(Remove, sorted(stale))]


def plan_v1(
    staging: Staging, prefix: str, tables: Sequence[str], replace_others: bool
) -> list[Operation]:
    """Plan the commit of a V1 checkpoint, given one staged table for each shard."""
    fs = staging.listing
    if replace_others:
        require_no_foreign_index(fs, prefix)
    operations: list[Operation]
    if len(tables) == 1:
        operations = [Put(tables[0], prefix), Sync()]
    else:
        operations = [*_replace_v1_shards(staging, prefix, tables), *_remove_v1_file(fs, prefix)]
        operations.append(Sync())
    if replace_others:
        operations += _remove_v2(fs, prefix)
        if len(tables) == 1:
            operations += _remove_v1_shards(fs, prefix)
    return operations


def plan_removal(fs: ReadableFileSystem, prefix: str) -> list[Operation]:
    """Plan the removal of a V1 or V2 checkpoint, and of the graph that TensorFlow 1 saves too."""
    v1 = [*_remove_v1_shards(fs, prefix), *_remove_v1_file(fs, prefix)]
    return [*v1, *_remove_v2(fs, prefix), Remove(f"{prefix}.meta"), Sync()]


def plan_stale_removal(fs: ReadableFileSystem, prefix: str) -> list[Operation]:
    """Plan the removal of the V2 shards that an interrupted commit left beside the live ones."""
    if (count := _live_shard_count(fs, prefix)) is None:
        return []
    live = files.shard_paths(files.data_base(prefix), count)
    return list(map(Remove, sorted(set(_v2_shards(fs, prefix)) - set(live))))


def plan_unshadowing(fs: ReadableFileSystem, path: str) -> list[Operation]:
    """Plan the removal of the V2 and sharded V1 files that would be opened in place of `path`."""
    return [*_remove_v1_shards(fs, path), *_remove_v2(fs, path)]


def require_no_foreign_index(fs: ReadableFileSystem, prefix: str) -> None:
    """Raise if another program's `.index` file would hide a new checkpoint that is not V2."""
    index = SourceFile(fs, files.index_path(prefix))
    if index.exists and not is_table(index) and not may_be_damaged_table(index.head()):
        raise InvalidArgumentError(
            "this is no checkpoint's index, but it would hide the new checkpoint; "
            "move it, or choose another prefix",
            path=index.path,
        )


def v2_upload_targets(fs: ReadableFileSystem, prefix: str, count: int) -> list[UploadTarget]:
    """Return the names that `plan_v2` would first give to that many shards."""
    free_count = count + 1 if _live_shard_count(fs, prefix) == count else count
    paths = files.shard_paths(files.data_base(prefix), free_count)[:count]
    return [UploadTarget(path, files.index_path(prefix)) for path in paths]


def file_upload_targets(fs: ReadableFileSystem, prefix: str, count: int) -> list[UploadTarget]:
    """Return the final names of one file or of V1 shards, if uploading to them is safe.

    There is no index to switch, so each upload must appear atomically.
    """
    if not fs.abilities.create_whole or fs.is_file(index := files.index_path(prefix)):
        return []
    if count == 1:
        return [UploadTarget(prefix, index_path=None)]
    if files.shards_by_count(fs, prefix):
        return []
    return [UploadTarget(path, index) for path in files.shard_paths(prefix, count)]


def _replace_v1_shards(staging: Staging, prefix: str, tables: Sequence[str]) -> list[Operation]:
    """Plan the switch between sets of V1 shards, of which any complete one counts as live."""
    if refusal := staging.listing.refusal:  # only a listing shows which set is live
        raise refusal
    fs, intent = staging.listing, files.intent_path(prefix)
    live, sets = _live_v1_shards(fs, prefix), _v1_shard_sets(fs, prefix)
    incomplete = (path for count in sets if count != len(live) for path in sets[count])
    operations: list[Operation] = [*map(Remove, incomplete), Sync()]
    if live:
        operations += [Write(b"", intent), Sync()]
    if len(live) == len(tables):
        # The live set has the names that we need. So go live with more, empty shards first.
        taken = (files.shards_by_count(fs, prefix).keys() - sets.keys()) | {len(live)}
        spare_count = next(n for n in itertools.count(len(live)) if n not in taken)
        spare = files.shard_paths(prefix, spare_count)
        padded = itertools.chain(tables, itertools.repeat(_stage_empty_table(staging)))
        operations += _switch_v1_shards(list(map(Link, padded, spare)), live)
        live = spare
    paths = files.shard_paths(prefix, len(tables))
    return [*operations, *_switch_v1_shards(list(map(Put, tables, paths)), live), Remove(intent)]


def _switch_v1_shards(puts: Sequence[Put | Link], old: Iterable[str]) -> list[Operation]:
    # Leftovers under the new names go first, or the set would look complete too soon.
    return [*(Remove(put.path) for put in puts), Sync(), *puts, Sync(), *map(Remove, old), Sync()]


def _stage_empty_table(staging: Staging) -> str:
    output = Output(staging.create())
    write_table(output, iter([(b"", _v1.tensor_list([], version.CURRENT))]))
    return output.finish()


def _live_shard_count(fs: ReadableFileSystem, prefix: str) -> int | None:
    try:
        return v2_index.read_header(Table(SourceFile(fs, files.index_path(prefix)))).shard_count
    except CheckpointError:  # there is no index, or none that a reader could use
        return None


def _live_v1_shards(fs: ReadableFileSystem, prefix: str) -> Sequence[str]:
    sets = [location.files for location in files.find_v1_shards(fs, prefix)]
    sets = [paths for paths in sets if files.are_v1_shards(fs, paths)]
    if len(sets) > 1:
        raise InvalidArgumentError(
            f"{sets[0][0]!r} and {sets[1][0]!r} belong to different checkpoints, so it "
            "is unclear which to keep until the new one is whole; remove the stale shards",
            path=prefix,
        )
    return sets[0] if sets else ()


def _v1_shard_sets(fs: ReadableFileSystem, prefix: str) -> dict[int, list[str]]:
    """Return the V1 shards at a prefix by their count, without other programs' look-alikes."""
    by_count = files.shards_by_count(fs, prefix).items()
    return {count: paths for count, paths in by_count if files.are_v1_shards(fs, paths)}


def _v2_shards(fs: ReadableFileSystem, prefix: str) -> list[str]:
    """Return the V2 data files at a prefix. V1 shards of `<prefix>.data` have the same names."""
    sets = files.shards_by_count(fs, files.data_base(prefix)).values()
    return [path for paths in sets if not files.are_v1_shards(fs, paths[:1]) for path in paths]


def _remove_v2(fs: ReadableFileSystem, prefix: str) -> list[Operation]:
    # The index goes even if it is damaged, since it would hide a checkpoint of any other format.
    return [Remove(files.index_path(prefix)), Sync(), *map(Remove, _v2_shards(fs, prefix))]


def _remove_v1_file(fs: ReadableFileSystem, prefix: str) -> list[Operation]:
    is_own = files.is_v1_file(fs, prefix) and not files.SHARD_NAME.fullmatch(prefix)
    return [Remove(prefix)] if is_own else []


def _remove_v1_shards(fs: ReadableFileSystem, prefix: str) -> list[Operation]:
    shards = itertools.chain.from_iterable(_v1_shard_sets(fs, prefix).values())
    return [*map(Remove, shards), Sync(), Remove(files.intent_path(prefix))]
