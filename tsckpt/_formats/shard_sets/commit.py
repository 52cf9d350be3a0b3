"""Replaces a set, or one file with a set or the reverse, so that a whole one is always there.

The list is the switch, as V2's index is. Where the new shards' names are taken, hard links to them
go live under other names first. A single file at the base hides the set from that path.
"""

import itertools
from collections.abc import Callable, Sequence

from tsckpt._formats.shard_sets.names import list_paths, paths_in, set_of, shard_paths
from tsckpt._formats.tensorflow import commit
from tsckpt._storage.base import FileSystem
from tsckpt._storage.paths import folder_of, name_of
from tsckpt._storage.staging.base import Changes, Staging, Transaction


def publishing_set(
    staging: Staging, base: str, shards: Sequence[str], encode_list: Callable[[list[str]], bytes]
) -> Changes:
    """Takes staged shards, and what gives the list if they have certain names."""

    def switch(transaction: Transaction, staged: Sequence[str], paths: list[str]) -> None:
        for source, path in zip(staged, paths, strict=True):
            transaction.put(source, path)
        transaction.sync()
        content = encode_list(list(map(name_of, paths)))
        current, *others = list_paths(base)
        transaction.put(staging.create_with(content), current)
        transaction.sync()
        _remove_lists(transaction, others)

    def publish(transaction: Transaction) -> None:
        commit.require_no_foreign_index(transaction.fs, base)
        old, paths = _shards_at(transaction.fs, base), shard_paths(base, len(shards))
        if in_the_way := old.intersection(paths):
            spares = (shard_paths(base, n)[: len(shards)] for n in itertools.count(len(shards)))
            spare = next(filter(old.isdisjoint, spares))
            switch(transaction, list(map(staging.duplicate, shards)), spare)
            _remove(transaction, in_the_way)  # or old and new ones could look like a set
            old.update(spare)
        switch(transaction, shards, paths)
        _remove(transaction, {base, *old.difference(paths)})
        commit.remove_what_hides(transaction, base)

    return publish


def publishing_one_file(base: str, staged: str) -> Changes:
    publish_file = commit.publishing_file(base, staged)

    def publish(transaction: Transaction) -> None:
        publish_file(transaction)
        if _remove_lists(transaction, list_paths(base)):
            _remove(transaction, _shards_at(transaction.fs, base))

    return publish


def _shards_at(fs: FileSystem, base: str) -> set[str]:
    """Of any count, with the names that tsckpt would give them."""
    own = set_of(shard_paths(base, 1)[0])
    sets = {path: set_of(path) for path in paths_in(fs, folder_of(base))}
    return {path for path, one in sets.items() if one and one._replace(count_text="00001") == own}


def _remove_lists(transaction: Transaction, paths: list[str]) -> bool:
    """Remove those that are there, and return whether any was."""
    if present := set(filter(transaction.fs.is_file, paths)):
        _remove(transaction, present)
    return bool(present)


def _remove(transaction: Transaction, paths: set[str]) -> None:
    for path in sorted(paths):
        transaction.remove(path)
    transaction.sync()
