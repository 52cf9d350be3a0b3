"""Opens the state that a checkpoint holds for lookups."""

from tsckpt._core.errors import warn
from tsckpt._formats.reader import FormatReader
from tsckpt._formats.registry import format_of
from tsckpt._values.object_graph import GRAPH_KEY, VALUE_SUFFIX, escape
from tsckpt._values.saved import ObjectGraph, Saved, SavedTree
from tsckpt._values.tree_spec import Branch

_GRAPH = ObjectGraph(GRAPH_KEY, escape, VALUE_SUFFIX)


def saved_state(reader: FormatReader) -> Saved:
    """Return the root of the saved state."""

    def read_tree_spec() -> Branch | None:
        tree_spec = reader.read_tree_spec()
        for note in reader.notes():
            warn(f"{reader.prefix}: {note}")
        return tree_spec

    graph = _GRAPH if GRAPH_KEY in reader.entries else None
    is_flattened = format_of(reader).flattens_states
    return Saved(
        SavedTree(reader.entries, read_tree_spec, graph, is_flattened, reader.drops_versions)
    )
