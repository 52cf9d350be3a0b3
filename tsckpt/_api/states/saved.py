"""Opens the state that a checkpoint holds for lookups."""

from tsckpt._api.handle import Handle
from tsckpt._core.errors import warn
from tsckpt._formats.tensorflow.object_graph import GRAPH_KEY, VALUE_SUFFIX, escape
from tsckpt._values.saved import ObjectGraph, Saved, SavedTree
from tsckpt._values.structure import Branch

_GRAPH = ObjectGraph(GRAPH_KEY, escape, VALUE_SUFFIX)


def saved_state(handle: Handle) -> Saved:
    """Return the root of the saved state."""
    catalog = handle.catalog

    def read_structure() -> Branch | None:
        structure = catalog.read_structure()
        for note in catalog.notes():
            warn(f"{catalog.prefix}: {note}")
        return structure

    graph = _GRAPH if GRAPH_KEY in catalog.entries else None
    is_flattened = handle.format.flattens_states
    return Saved(
        SavedTree(catalog.entries, read_structure, graph, is_flattened, catalog.drops_versions)
    )
