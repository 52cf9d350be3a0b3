"""TensorFlow 2's object graph, which tells `tf.train.Checkpoint` what to restore where.

It is a string tensor that holds a list of nodes, the first being the root. A node has named edges
to its children, and attributes, each with a tensor's key:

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
# A node's `has_values` is a wrapped bool. As bytes, false is empty, and so is written as unknown:
# a rewrite that gives such a node values cannot leave it wrong.
_TRUE = b"\x08\x01"


def escape(name: str) -> str:
    return name.replace(".", "..").replace("/", ".S")


def unescape(path: str) -> str:
    return re.sub(r"\.([.S])", lambda match: "." if match[1] == "." else "/", path)


def split_key(key: str) -> tuple[str, str]:
    """The path, and the rest from "/.ATTRIBUTES/" on, if there is any."""
    path, mark, attribute = key.partition(_ATTRIBUTES)
    return path, mark + attribute


def edge_names(path: str) -> tuple[bytes, ...]:
    return tuple(encode_name(unescape(name)) for name in path.split("/"))


class Graph:
    """A graph that can be changed. Edges are held in dicts, so that wide nodes stay cheap."""

    def __init__(self, encoded: bytes = b"\n\0") -> None:
        """Raises ValueError for a malformed one. The default has only a root."""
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
        """By key, what the variables were called. Those that had no name are "Variable"."""
        return {
            decode_name(attribute.key): decode_name(attribute.variable)
            for node in self.nodes
            for attribute in node.attributes
            if attribute.variable not in (b"", b"Variable")
        }

    def find(self, names: tuple[bytes, ...]) -> int | None:
        number: int | None = 0
        for name in names:
            number = None if number is None else self.edges[number].get(name)
        return number

    def make_path(self, names: tuple[bytes, ...]) -> int:
        """The node at the end of a path, on which those that are missing are added."""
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
    """The key of the variable at a path of escaped names."""
    if path == GRAPH_KEY or unescape(path).endswith(VALUE_SUFFIX):
        raise InvalidArgumentError(
            f"{unescape(path)!r} belongs to an object graph already; save it without object_graph"
        )
    return path + VALUE_SUFFIX


def graph_of(keys: list[str]) -> bytes:
    """The graph in which each key's variable lies where the key says."""
    graph = Graph()
    leaves = {}
    for key in keys:
        path = key.removesuffix(VALUE_SUFFIX)
        leaves[path] = graph.make_path(edge_names(path))
        graph.nodes[leaves[path]].attributes.add(name=b"VARIABLE_VALUE", key=encode_name(key))
    for path, leaf in leaves.items():  # elsewhere {"a/b": x} means {"a": {"b": x}}, so both work
        *parents, name = encode_name(unescape(path)).split(b"/")
        graph.edges[graph.make_path(tuple(parents))].setdefault(name, leaf)
    # `restore(...).assert_consumed()` wants a counter, and `read` none. An empty one suits both.
    graph.nodes[graph.make_path((b"save_counter",))].has_values = _TRUE
    return graph.encode()
