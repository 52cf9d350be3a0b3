"""Chooses the step whose files an incremental save may reuse, and remembers the last saves.

That step is the *base*. A step never shares a file with its *neighbour*, the last step that is kept
before it, so that one damaged file never costs both. The base is thus normally the step before
last, and a run has two copies of what does not change.
"""

import contextlib
from collections.abc import Container
from typing import NamedTuple

from tsckpt._core.collective import Collective
from tsckpt._core.future import map_on_threads
from tsckpt._formats.tensorflow import files
from tsckpt._formats.tensorflow.v2.reuse import Base, Fingerprints, Increment
from tsckpt._formats.writer import WriteOptions
from tsckpt._storage.base import FileStat, ReadableFileSystem
from tsckpt._storage.listing import Listing
from tsckpt._storage.paths import join, name_of
from tsckpt._training.metrics import Metrics
from tsckpt._training.retention import Pruner
from tsckpt._training.run import RunDirectory, RunState

_COPIES = 2  # of a tensor that does not change; successive steps take turns to use them
# After this many saves, each copy is read and compared again, to find damage that no stat shows.
_SAVES_BETWEEN_CHECKS = 100


class BaseStep(NamedTuple):
    """Rank 0's choice of a base. It has no path, since other ranks may spell that differently."""

    step: int
    stats: dict[str, FileStat]  # as in `Base`
    excluded: frozenset[int]


class _Save(NamedTuple):
    fingerprints: Fingerprints
    stats: dict[str, FileStat]  # of its files, on rank 0


class History:
    """One rank's memory of its last incremental saves."""

    def __init__(self, run: RunDirectory, pruner: Pruner, options: WriteOptions) -> None:
        self._run, self._pruner, self._options = run, pruner, options
        self._saves: dict[int, _Save] = {}  # by step, with the latest last
        self._count = 0

    @property
    def can_reuse_files(self) -> bool:
        """Whether the storage has hard links or server-side copies."""
        abilities = self._run.fs.abilities
        return abilities.link or abilities.copy_on_server

    def choose_base(self, state: RunState, step: int, metrics: Metrics | None) -> BaseStep | None:
        """Return the base for a step, or None if it is to be written in full. For rank 0."""
        fs, damaged = self._run.fs, self._pruner.damaged
        earlier = [other for other in state.listed if other != step and other not in damaged]
        neighbour = self._pruner.last_kept_before(earlier, step, metrics)
        base = next((other for other in reversed(earlier) if other != neighbour), None)
        if base is None:
            return None
        excluded: set[int] = set()
        if fs.abilities.link:  # a copy on a store shares nothing with its original
            for other in damaged if neighbour is None else {*damaged, neighbour}:
                stats = self._stat_files(fs, other)
                if other == neighbour and not stats:
                    return None  # it was deleted by hand, so the base itself may be the neighbour
                excluded.update(stat.inode for stat in stats.values())
        # A base that is about to be pruned has the only copy, so its files must be read each time.
        known = None if base == earlier[-1] else self._saves.get(base)
        return BaseStep(base, known.stats if known else {}, frozenset(excluded))

    def begin(self, step: int, chosen: BaseStep | None, ranks: Collective) -> Increment:
        """Return what groups this rank's tensors in the save of a step."""
        saves, self._saves = self._saves, self._without([step])
        last = next((save.fingerprints for save in reversed(saves.values())), None)
        base = base_save = None
        if chosen:
            base = Base(self._run.prefix(chosen.step), chosen.stats, chosen.excluded)
            if chosen.step in saves and self._count % _SAVES_BETWEEN_CHECKS >= _COPIES:
                base_save = saves[chosen.step].fingerprints
        fs, prefix = self._run.fs, self._run.prefix(step)
        return Increment(fs, prefix, base, last, base_save, (ranks.rank, ranks.size), self._options)

    def stat_committed(
        self, listing: Listing, step: int, base: BaseStep | None
    ) -> dict[str, FileStat]:
        """Return the stats by which a step's files can later be seen to be unchanged.

        Call this under the commit lock. A linked file keeps the stat that it had in the base.
        """
        known = base.stats.items() if base and self._run.fs.abilities.link else ()
        linked = {stat.inode: stat for name, stat in known if name in listing.names}
        with contextlib.suppress(OSError):  # the files will then be read to be compared
            stats = self._stat_files(listing, step)
            return {name: linked.get(stat.inode, stat) for name, stat in stats.items()}
        return {}

    def record(self, step: int, increment: Increment, stats: dict[str, FileStat]) -> None:
        """Remember a save that has succeeded."""
        oldest = list(self._saves)[: 1 - _COPIES]
        self._saves = self._without([*oldest, step]) | {step: _Save(increment.fingerprints, stats)}
        self._count += 1

    def forget(self) -> None:
        """Trust no file until it has been read again, since one has been found damaged."""
        self._saves = {}

    def _without(self, steps: Container[int]) -> dict[int, _Save]:
        """Return a copy, since a signal handler's save may come in the middle of another."""
        return {step: save for step, save in self._saves.items() if step not in steps}

    def _stat_files(self, fs: ReadableFileSystem, step: int) -> dict[str, FileStat]:
        """Return the stats of a step's index and data files, by name."""
        prefix = self._run.prefix(step)
        starts = name_of(files.index_path(prefix)), name_of(files.data_base(prefix))
        names = fs.names_in(self._run.folder, starts)
        paths = [join(self._run.folder, name) for name in names]
        stats = map_on_threads(fs.stat, paths, fs.abilities.reads_at_once or 1)
        return {name: stat for name, stat in zip(names, stats, strict=True) if stat}
