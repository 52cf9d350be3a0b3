"""The steps by which `save`, a part and a manager all write a state."""

import math
from typing import Any

from tsckpt._api.draft import Draft
from tsckpt._core.dtypes import STRING
from tsckpt._core.errors import WHILE_SAVING, CheckpointError, about
from tsckpt._formats.base import Format
from tsckpt._formats.writer import WriteOptions
from tsckpt._save.flatten import PLAIN, Naming, Tensors
from tsckpt._storage.staging.base import Changes, Staging
from tsckpt._transfer.workers import Progress, ProgressTracker
from tsckpt._values.arrays import describe
from tsckpt._values.object_graph import escape, key_for, unescape
from tsckpt._values.pieces import array_in

_BESIDE_A_GRAPH = Naming(escape, key_for, unescape)


def walk(prefix: str, state: Any, object_graph: bool) -> Tensors:
    with about(prefix, None, WHILE_SAVING):
        return Tensors(state, _BESIDE_A_GRAPH if object_graph else PLAIN)


def stage(
    staging: Staging,
    prefix: str,
    format: Format,
    tensors: Tensors,
    options: WriteOptions,
    tracker: ProgressTracker,
) -> Changes:
    """Writes the files, and gives the changes that publish them."""
    tracker.restart()
    options = options._replace(borrow_arrays=tensors.in_memory is not None)
    draft = Draft(staging, prefix, format, options, tracker)
    draft.tree_spec = tensors.tree_spec
    try:
        draft.add_state(tensors)
        return draft.finish()
    except BaseException:
        draft.close()
        raise


def tracker_for(tensors: Tensors, object_graph: bool, progress: Progress | None) -> ProgressTracker:
    """It has no total unless that can be known without making any tensor."""
    if progress is None or tensors.in_memory is None:
        return ProgressTracker(progress)
    try:
        kinds = [describe(array_in(value)) for value in tensors.in_memory]
    except CheckpointError:  # saving it will raise this again, with the tensor's name
        return ProgressTracker(progress)
    total = sum(math.prod(shape) * dtype.itemsize for shape, dtype in kinds)
    return ProgressTracker(progress, total + STRING.itemsize if object_graph else total)
