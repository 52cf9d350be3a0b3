"""TensorFlow 2's object graph, which tells `tf.train.Checkpoint` what to restore where.

It is stored as a string tensor that holds a list of nodes, of which the first is the root. A node
has named edges to its children, and attributes, each with the key of a tensor:

    key = <the names on a path from the root, escaped and joined by />/.ATTRIBUTES/<attribute>
"""

import re
from typing import Any

from tsckpt._core import messages
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.names import decode_name, encode_name

GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
_ATTRIBUTES = "/.ATTRIBUTES/"
VALUE_SUFFIX = f"{_ATTRIBUTES}VARIABLE_VALUE"
# A node's `has_values` is a wrapped bool, handled here as bytes. False encodes to nothing, and so
# is written back as unknown. A rewrite that gives such a node values thus cannot leave it wrong.
_TRUE = b"\x08\x01"


def escape(name: str) -> str:
    """Escape a name for use in a key, as TensorFlow does."""
    return name.replace(".", "..").replace("/", ".S")


def unescape(path: str) -> str:
    return re.sub(r"\.([.S])", lambda match: "." if match[1] == "." else "/", path)


def split_key(key: str) -> tuple[str, str]:
    """Split a key into its path and its suffix from "/.ATTRIBUTES/" on, which may be empty."""
    path, mark, attribute = key.partition(_ATTRIBUTES)
    return path, mark + attribute


def edge_names(path: str) -> tuple[bytes, ...]:
    """Return the unescaped names of the edges on a path."""
    return tuple(encode_name(unescape(name)) for name in path.split("/"))


class Graph:
    """A mutable object graph. Edges are kept in dicts, so nodes with many children stay fast."""

    def __init__(self, encoded: bytes = b"\n\0") -> None:
        """Parse a graph, or raise ValueError if it is malformed. The default has only a root."""
        self._message = messages.parse("TrackableObjectGraph", encoded)
        self.nodes: Any = self._message.nodes
        self.edges: list[dict[bytes, int]] = [
            {edge.name: edge.node for edge in node.children} for node in self.nodes
        ]
        mentioned = [0, *(child for edges in self.edges for child in edges.values())]
        for slot in (slot for node in self.nodes for slot in node.slots):
            mentioned += slot.original, slot.node
        if not all(0 <= number < len(self.nodes) for number in mentioned):
            raise ValueError("it refers to a node that it does not have")

    def variables(self) -> dict[str, str]:
        """Return each variable's name by its tensor's key.

        Unnamed ones ("Variable") are left out.
        """
        return {
            decode_name(attribute.key): decode_name(attribute.variable)
            for node in self.nodes
            for attribute in node.attributes
            if attribute.variable not in (b"", b"Variable")
        }

    def find(self, names: tuple[bytes, ...]) -> int | None:
        """Return the number of the node at the end of a path of edges, or None."""
        number: int | None = 0
        for name in names:
            number = None if number is None else self.edges[number].get(name)
        return number

    def make_path(self, names: tuple[bytes, ...]) -> int:
        """Return the number of the node at the end of a path of edges, adding any missing nodes."""
        number = 0
        for name in names:
            if name not in self.edges[number]:
                self.edges[number][name] = len(self.nodes)
                self.nodes.add()
                self.edges.append({})
            number = self.edges[number][name]
        return number

    def encode(self) -> bytes:
        for node, edges in zip(self.nodes, self.edges, strict=True):
            node.ClearField("children")
            for name, child in edges.items():
                node.children.add(node=child, name=name)
        return bytes(self._message.SerializeToString())


def key_for(path: str) -> str:
    """Return the tensor key for the variable at a path of escaped names."""
    if path == GRAPH_KEY or unescape(path).endswith(VALUE_SUFFIX):
        raise InvalidArgumentError(
            f"{unescape(path)!r} belongs to an object graph already; save it without object_graph"
        )
    return path + VALUE_SUFFIX


def graph_of(keys: list[str]) -> bytes:
    """Return a serialised graph that has a variable at the path of each key."""
    graph = Graph()
    leaves = {}
    for key in keys:
        path = key.removesuffix(VALUE_SUFFIX)
        leaves[path] = graph.make_path(edge_names(path))
        graph.nodes[leaves[path]].attributes.add(name=b"VARIABLE_VALUE", key=encode_name(key))
    for path, leaf in leaves.items():  # let {"a/b": x} also be restored as {"a": {"b": x}}
        *parents, name = encode_name(unescape(path)).split(b"/")
        graph.edges[graph.make_path(tuple(parents))].setdefault(name, leaf)
    # `restore(...).assert_consumed()` wants a counter, and `read` none. An empty one suits both.
    graph.nodes[graph.make_path((b"save_counter",))].has_values = _TRUE
    return graph.encode()
