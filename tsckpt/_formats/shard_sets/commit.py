"""Plans the operations that replace a set of shards, or switch between a set and a single file.

The shard index is the switch, as V2's index is. Where the new shards' names are taken, hard links
to them go live under spare names first. A single file at the base path hides a set.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence

from tsckpt._formats.export import then_unshadow
from tsckpt._formats.shard_sets.names import index_paths, paths_in, shard_paths, shard_pattern
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.paths import folder_of, name_of
from tsckpt._storage.staging.operations import Link, Operation, Put, Remove, Sync, Write


def plan_set(
    fs: ReadableFileSystem,
    base: str,
    shards: Sequence[str],
    encode_index: Callable[[list[str]], bytes],
) -> list[Operation]:
    """Plan the commit of staged shards. `encode_index` is given the file names that they get."""
    index, *other_indexes = index_paths(base)

    def switch(puts: Sequence[Put | Link]) -> list[Operation]:
        content = encode_index([name_of(put.path) for put in puts])
        return [*puts, Sync(), Write(content, index), Sync(), *_remove(other_indexes)]

    old, paths = _shards_at(fs, base), shard_paths(base, len(shards))
    operations: list[Operation] = []
    if in_the_way := old.intersection(paths):
        spares = (shard_paths(base, n)[: len(shards)] for n in itertools.count(len(shards)))
        spare = next(filter(old.isdisjoint, spares))
        operations += switch(list(map(Link, shards, spare)))
        operations += _remove(in_the_way)  # or old and new shards could pass for one set
        old.update(spare)
    operations += [*switch(list(map(Put, shards, paths))), *_remove({base, *old} - set(paths))]
    return then_unshadow(fs, base, operations)


def plan_single_file(fs: ReadableFileSystem, base: str, staged: str) -> list[Operation]:
    """Plan the commit of one staged file, and the removal of a set that it replaces."""
    operations = then_unshadow(fs, base, [Put(staged, base), Sync()])
    if indexes := list(filter(fs.is_file, index_paths(base))):
        operations += [*_remove(indexes), *_remove(_shards_at(fs, base))]
    return operations


def _shards_at(fs: ReadableFileSystem, base: str) -> set[str]:
    """Return the shards, of any count, that have the names that tsckpt would give them."""
    own = shard_pattern(shard_paths(base, 1)[0])
    sets = {path: shard_pattern(path) for path in paths_in(fs, folder_of(base))}
    return {path for path, one in sets.items() if one and one._replace(count_text="00001") == own}


def _remove(paths: Iterable[str]) -> list[Operation]:
    return [*map(Remove, sorted(paths)), Sync()]
