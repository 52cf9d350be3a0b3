"""Loads a state as it was saved, with no template."""

from collections.abc import Callable
from typing import Any

from tsckpt._formats.reader import FormatReader
from tsckpt._restore.filling import Filling
from tsckpt._restore.saved import saved_state
from tsckpt._restore.scopes import tensors_named
from tsckpt._transfer.workers import Progress
from tsckpt._values import leaf_types
from tsckpt._values.building import Builder
from tsckpt._values.handlers import HANDLERS
from tsckpt._values.tree_spec import selected


def read_nested(
    reader: FormatReader,
    paths: list[str] | None,
    progress: Progress | None,
    array_leaf_type: Callable[[str], str] = lambda leaf_type: leaf_types.ARRAY,
) -> Any:
    """Read the state, or with `paths` only what lies under those, in the containers around it.

    `array_leaf_type` maps the form that an array was saved with to the one that is wanted.
    """
    saved, filling = saved_state(reader), Filling(reader)
    if paths is None or not reader.entries.keys() >= set(paths):
        reader.require_whole()
    if paths is not None:
        finder = saved.tree.finder
        others = [path for path in paths if finder.find(path) is None]
        saved = saved.holding(selected(finder.root, paths, set(tensors_named(reader, others))))
    state = Builder(filling, HANDLERS, array_leaf_type).new(saved)
    filling.read_new(progress)
    filling.read_in_place()
    return state()
