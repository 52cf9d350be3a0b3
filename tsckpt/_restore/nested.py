"""Implements `load(nested=True)`, which returns the state as it was saved, with no template."""

from collections.abc import Callable
from typing import Any

from tsckpt._formats.reader import FormatReader
from tsckpt._restore.reads import BatchedReads, saved_state
from tsckpt._restore.scopes import tensors_named
from tsckpt._transfer.workers import Progress
from tsckpt._values.building import Builder, as_numpy
from tsckpt._values.handlers import HANDLERS
from tsckpt._values.tree_spec import select_paths


def read_nested(
    reader: FormatReader,
    paths: list[str] | None,
    progress: Progress | None,
    array_leaf_type: Callable[[str], str] = as_numpy,
) -> Any:
    """Read the whole state, or only the values under `paths` within their containers.

    `array_leaf_type` maps the leaf type that an array was saved with to the one that is wanted.
    """
    saved, reads = saved_state(reader), BatchedReads(reader)
    if paths is None or not reader.entries.keys() >= set(paths):
        reader.require_none_missing()
    if paths is not None:
        finder = saved.tree.finder_of_all_ranks
        others = [path for path in paths if finder.find(path) is None]
        saved = saved.with_root(
            select_paths(finder.root, paths, set(tensors_named(reader, others)))
        )
    state = Builder(reads, HANDLERS, array_leaf_type).new(saved)
    reads.read_new(progress)
    reads.read_in_place()
    return state()
