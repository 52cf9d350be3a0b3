"""Updates a TensorFlow 2 object graph after tensors have been dropped or renamed."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import TypeAlias

from tsckpt._core.limits import MAX_NESTING
from tsckpt._core.names import decode_name, encode_name
from tsckpt._values.object_graph import Graph, edge_names, split_key
from tsckpt.tools._common.names import tensors_by_attribute

_Path: TypeAlias = tuple[bytes, ...]
_SLOT = "/.OPTIMIZER_SLOT/"


def update_graph(graph: Graph, names: Collection[str], new_names: Mapping[str, str]) -> None:
    """Update the graph in place. `new_names` maps old names to new, and omits dropped tensors.

    `names` are all the old names. Raises `ValueError` for a new name that no graph can have.
    """
    had_values = _nodes_with_values(graph)
    new_keys = {
        key: _new_key(key, tensors, new_names)
        for (_, key), tensors in tensors_by_attribute(graph, names).items()
        if all(name in new_names for name in tensors)
    }
    for node in graph.nodes:
        for i, attribute in reversed(list(enumerate(node.attributes))):
            if (key := decode_name(attribute.key)) in new_keys:
                attribute.key = encode_name(new_keys[key])
            else:
                del node.attributes[i]
    for node in graph.nodes:
        slots = [
            s
            for s in node.slots
            if graph.nodes[s.node].attributes and graph.nodes[s.original].attributes
        ]
        del node.slots[:]
        node.slots.extend(slots)
    # Remove the edges to dropped variables, so that TensorFlow reports them as not restored.
    emptied = had_values - _nodes_with_values(graph)
    graph.edges = [{n: to for n, to in edges.items() if to not in emptied} for edges in graph.edges]
    paths = [(split_key(old)[0], split_key(new)[0]) for old, new in new_keys.items()]
    _move_edges(graph, {edge_names(old): edge_names(new) for old, new in paths if _SLOT not in old})


def _new_key(key: str, tensors: list[str], new_names: Mapping[str, str]) -> str:
    """Return an attribute's new key. Its tensors must share one path and keep their suffixes."""
    paths = {split_key(new_names[name])[0] for name in tensors}
    for name in tensors:
        if len(paths) > 1 or split_key(new_names[name])[1] != split_key(name)[1]:
            raise ValueError(f"TensorFlow could not restore {name!r} as {new_names[name]!r}")
    return paths.pop() + split_key(key)[1] if paths else key


def _nodes_with_values(graph: Graph) -> set[int]:
    """Return the nodes that have attributes, slots or a registered saver, and their ancestors."""
    parents = defaultdict(list)
    for number, edges in enumerate(graph.edges):
        for child in edges.values():
            parents[child].append(number)
    pending = [
        number
        for number, node in enumerate(graph.nodes)
        if node.attributes or node.slots or node.registered_saver
    ]
    found = set(pending)
    while pending:
        new = set(parents[pending.pop()]) - found
        found |= new
        pending += new
    return found


def _move_edges(graph: Graph, paths: dict[_Path, _Path]) -> None:
    """Add edges so that objects restore under their new paths.

    They also still restore under their old paths, unless something else has moved there.
    """
    moves = []
    for old, new in _largest_moves(paths):
        parent, node = graph.find(old[:-1]), graph.find(old)
        if parent is not None and node is not None:
            moves.append((parent, old[-1], node, new))
    for parent, name, _, _ in moves:
        graph.edges[parent].pop(name, None)
    for _, _, node, new in moves:
        graph.edges[graph.make_path(new[:-1])][new[-1]] = node
    for parent, name, node, _ in moves:
        graph.edges[parent].setdefault(name, node)


def _largest_moves(paths: dict[_Path, _Path]) -> list[tuple[_Path, _Path]]:
    """Return moves of whole objects that account for the renamed variables, shortest target first.

    If all variables of an object moved in the same way, the object itself moves, and so keeps its
    slots and aliases.
    """
    old_counts = Counter(prefix for path in paths for prefix in _prefixes(path))
    new_counts = Counter(prefix for path in paths.values() for prefix in _prefixes(path))
    candidates = [list(_candidate_moves(old, new)) for old, new in paths.items() if old != new]
    counts = Counter(move for moves in candidates for move in moves)
    largest: dict[tuple[_Path, _Path], None] = {}
    for moves in candidates:
        whole = [(a, b) for a, b in moves if counts[a, b] == old_counts[a] == new_counts[b]]
        largest[whole[-1] if whole else moves[0]] = None
    return sorted(largest, key=lambda move: len(move[1]))


def _prefixes(path: _Path) -> Iterator[_Path]:
    return (path[:length] for length in range(1, min(len(path), MAX_NESTING) + 1))


def _candidate_moves(old: _Path, new: _Path) -> Iterator[tuple[_Path, _Path]]:
    """Yield each move that would turn one path into the other, from the variable upwards."""
    yield old, new
    while 1 < min(len(old), len(new)) <= MAX_NESTING and old[-1] == new[-1]:
        old, new = old[:-1], new[:-1]
        yield old, new
