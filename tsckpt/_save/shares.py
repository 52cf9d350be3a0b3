"""The write stage of a group's save: each rank writes its share into files that rank 0 has staged.

Rank 0 reserves the files once it knows how many each rank needs. So all of them have one owner,
and on an object store they can have their final names, which include their number.
"""

import contextlib
import itertools
from collections.abc import Callable

from tsckpt._core.collective import Collective
from tsckpt._core.errors import CheckpointNotFoundError
from tsckpt._formats.writer import RankResults, WriteResult
from tsckpt._save.flatten import FlatState
from tsckpt._save.plan import Share
from tsckpt._save.write import CheckpointWriter, Destination, errors_naming, tracker_for, write
from tsckpt._storage.listing import Listing
from tsckpt._storage.paths import join
from tsckpt._storage.retry import retry_save
from tsckpt._storage.staging.base import Reservation, Staging
from tsckpt._storage.staging.reserved import ReservedStaging
from tsckpt._transfer.workers import Progress, ProgressTracker
from tsckpt._values import rank_trees, tree_spec_json
from tsckpt._values.object_graph import GRAPH_KEY, graph_of
from tsckpt._values.tree_spec import Branch


def write_shares(
    ranks: Collective,
    staging: Staging,
    destination: Destination,
    share: Share,
    progress: Progress | None,
    commit: Callable[[WriteResult], None],
) -> None:
    """Write every rank's share, and on rank 0, pass the joined result to `commit`."""
    tensors = FlatState(share.state.names, share.state.values)
    reservations: list[Reservation] = []  # on rank 0: each rank's, and then the object graph's

    def reserve(counts: list[int]) -> list[Reservation]:
        graph_files = 1 if destination.options.object_graph else 0
        reservations.extend(_reserve(staging, destination, [*counts, graph_files]))
        return reservations[:-1]

    def write_own() -> tuple[WriteResult | None, bytes]:
        result = _write(destination, reservation, tensors, progress)
        return result, tree_spec_json.encode(share.state.tree_spec or Branch())

    def join_and_commit(by_rank: list[tuple[WriteResult | None, bytes]]) -> None:
        trees = rank_trees.merge([tree_spec for _, tree_spec in by_rank], share.names)
        results = [result for result, _ in by_rank]
        if destination.options.object_graph:
            graph = FlatState([GRAPH_KEY], [graph_of(sorted(trees.tensors))])
            plain = destination._replace(options=destination.options._replace(group_items=None))
            results.append(_write(plain, reservations[-1], graph, None))
        _require_visible(staging, destination.prefix, reservations)
        staged = [  # with the paths by which rank 0 reaches the files
            (rank, result._replace(files=tuple(join(staging.folder, name) for name in own.names)))
            for rank, (result, own) in enumerate(zip(results, reservations, strict=False))
            if result
        ]
        written = RankResults(ranks.size, staged, trees, share.versions)
        with errors_naming(destination.prefix):
            commit(destination.format.join_ranks(written, destination.options))

    reservation = ranks.scatter(
        "save: reserve", lambda: _count_files(destination, tensors), reserve
    )
    ranks.reduce("save: write", write_own, join_and_commit)


def _reserve(staging: Staging, destination: Destination, counts: list[int]) -> list[Reservation]:
    """Reserve files in rank 0's staging, and return a reservation for each of the counts."""
    if not any(counts):  # an empty checkpoint has an empty file
        counts = [1, *counts[1:]]
    ends = list(itertools.accumulate(counts, initial=0))
    with errors_naming(destination.prefix):
        whole = destination.format.reserve_files(staging, destination.prefix, ends[-1])
    return [whole._replace(names=whole.names[start:end]) for start, end in itertools.pairwise(ends)]


def _count_files(destination: Destination, tensors: FlatState) -> int:
    if not tensors.names:
        return 0
    destination = destination.for_one_of_many_writers()
    staging = _staging_for(destination, Reservation([]))
    writer = CheckpointWriter(staging, destination, ProgressTracker(), borrow_arrays=True)
    with contextlib.closing(writer):
        return writer.count_files(tensors)


def _write(
    destination: Destination,
    reservation: Reservation,
    tensors: FlatState,
    progress: Progress | None,
) -> WriteResult | None:
    """Write tensors to the reserved files, if there are any. Start over after a transient error."""
    destination = destination.for_one_of_many_writers()

    def attempt() -> WriteResult | None:
        tracker = tracker_for(tensors, destination.options, progress)
        if not reservation.names:
            tracker.finish()
            return None
        staging = _staging_for(destination, reservation)
        with errors_naming(destination.prefix), contextlib.closing(staging):
            result = write(staging, destination, tensors, tracker)
            staging.create_rest()
        return result

    return retry_save(attempt, destination.prefix)


def _staging_for(destination: Destination, reservation: Reservation) -> ReservedStaging:
    fs, prefix, _, options = destination
    return ReservedStaging(fs, prefix, options.durable, reservation)


def _require_visible(staging: Staging, prefix: str, reservations: list[Reservation]) -> None:
    """Raise unless rank 0 can see the files of every rank. On a store, this takes one request."""
    start = next(name for one in reservations for name in one.names).rpartition(".")[0]
    listed = Listing(staging.fs, staging.folder, (start,)).names
    for rank, reservation in enumerate(reservations):
        for name in reservation.names:
            if name not in listed and not staging.fs.is_file(join(staging.folder, name)):
                reason = f"the file of rank {rank} is not there; all ranks must share this folder"
                raise CheckpointNotFoundError(reason, path=prefix)
