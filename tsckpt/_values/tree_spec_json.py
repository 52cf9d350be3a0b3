"""Encodes a tree spec as JSON, and decodes it.

Decoding can only create the few classes that are named here. "form" is the stored name for a leaf
type.

    node     = form                                         a tensor, named by its path
             | {"tensor": name, "form": form}               a tensor with some other name
             | {"value": constant}                          it may have a "form" too
             | {"kind": kind, "keys": [constant], "children": [node]}
    form     = string | ["list" or "tuple", form...]
    constant = null | true | false | string | number | [tag, argument...]

A sequence has no "keys", and a mapping of only NumPy arrays has no "children". Many children
of one scalar type are written as "each": string and "length": number. A deque may have a "maxlen".
A branch may also have these annotations, which `Branch` explains:

    "versions": {module: object}    "fields": [string]    "attributes": [string]
    "parameters": [[string]]        "group_counts": [number]    "is_state_dict": true
"""

import base64
import enum
import json
import operator
import re
import struct
from collections.abc import Callable, Collection, Sequence
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np

from tsckpt._core import dtypes
from tsckpt._core.casts import checked_unicode
from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.limits import MAX_ARRAY_RANK, MAX_KEY_EXPANSION, MAX_NESTING
from tsckpt._core.metadata import checked_metadata
from tsckpt._core.types import Array
from tsckpt._values import leaf_types
from tsckpt._values.keys import EnumName, check_hash_collisions, child_names, name_of_key
from tsckpt._values.leaf_types import LeafType
from tsckpt._values.tree_spec import (
    ARRAY,
    KINDS,
    NAMESPACE_KINDS,
    NONE,
    SEQUENCE_KINDS,
    SIMPLE_LEAF_SET,
    Branch,
    Constant,
    Leaf,
    TreeSpec,
    distinct_leaves,
)

_ANNOTATIONS = ("versions", "fields", "attributes", "parameters", "group_counts", "is_state_dict")
_TYPES_OF_CONSTANTS: dict[str, type] = {  # by leaf type
    **dict.fromkeys((leaf_types.ARRAY, leaf_types.TORCH), object),
    **dict.fromkeys((leaf_types.TORCH_DTYPE, leaf_types.TORCH_DEVICE, leaf_types.NUMPY_DTYPE), str),
    **dict.fromkeys((leaf_types.FUNCTION, leaf_types.UNKNOWN), type(None)),
}
_MIN_REPEATS = 1000  # children of one scalar type, from which "each" is used
_LEAF_TYPE = operator.attrgetter("leaf_type")
_DOUBLE = struct.Struct(">d")
_MIN_PATH_CHARS = 256 << 20  # the total length of paths that even a small tree spec may have
_MAX_DEPTH = 2 * MAX_NESTING + 4  # `convert` can move the deepest container to the deepest path


def encode(root: Branch) -> bytes:
    text = json.dumps(_encode_node(root), ensure_ascii=False, separators=(",", ":"))
    return text.encode("utf-8", "surrogatepass")


def _encode_node(node: TreeSpec) -> Any:
    if isinstance(node, Leaf):
        if node.tensor is None:
            return node.leaf_type
        return {"tensor": node.tensor, "form": node.leaf_type}
    if node is NONE:
        return {"value": None}
    if isinstance(node, Constant):
        value = {"value": encode_constant(node.value)}
        if isinstance(node.value, np.generic):
            value = {"value": ["element", encode_constant(np.asarray(node.value))]}
        return value if node.leaf_type == leaf_types.ARRAY else value | {"form": node.leaf_type}
    fields: dict[str, Any] = {"kind": node.kind}
    keys, children = list(node.children), list(node.children.values())
    if node.kind not in SEQUENCE_KINDS:
        fields["keys"] = keys if _need_no_tags(keys) else list(map(encode_constant, keys))
    leaves = distinct_leaves(children)
    if node.kind in SEQUENCE_KINDS or (children and leaves != {ARRAY}):
        if len(children) >= _MIN_REPEATS and len(leaves) == 1 and leaves <= SIMPLE_LEAF_SET:
            fields |= {"each": leaves.pop().leaf_type, "length": len(children)}
        elif leaves and all(leaf.tensor is None for leaf in leaves):
            fields["children"] = list(map(_LEAF_TYPE, children))
        else:
            fields["children"] = list(map(_encode_node, children))
    if node.maxlen is not None:
        fields["maxlen"] = node.maxlen
    return fields | {name: value for name in _ANNOTATIONS if (value := getattr(node, name))}


def encode_constant(value: Any, depth: int = 0) -> Any:
    """Return the JSON value for a constant or a key, or raise `InvalidArgumentError`."""
    if isinstance(value, np.bool | np.number):
        value = value.item()
    if isinstance(value, EnumName):
        stored = [] if value.value is None else [encode_constant(value.value)]
        return ["enum", value.qualified, *stored]
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, int):
        return int(value) if abs(value) < 2**53 else ["int", hex(value)]
    if isinstance(value, float):
        return ["float", _DOUBLE.pack(value).hex()]
    if isinstance(value, complex):
        return ["complex", encode_constant(value.real), encode_constant(value.imag)]
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, bytearray):
        return ["bytearray", value.hex()]
    if isinstance(value, np.ndarray):
        tag = value.dtype.str if value.dtype.kind in "SU" else value.dtype.name
        return ["array", tag, base64.b64encode(value.tobytes()).decode(), *value.shape]
    if isinstance(value, range):
        return ["range", *map(encode_constant, (value.start, value.stop, value.step))]
    if isinstance(value, PurePath):
        pure = "windows path" if isinstance(value, PureWindowsPath) else "posix path"
        return ["path" if isinstance(value, Path) else pure, value.as_posix()]
    if isinstance(value, enum.Enum):
        return encode_constant(EnumName.of(value))
    for kind in tuple, list, set, frozenset:
        if isinstance(value, kind) and depth < MAX_NESTING:
            items = [encode_constant(item, depth + 1) for item in value]
            return [kind.__name__, *(items if kind in (tuple, list) else sorted(items, key=repr))]
    raise InvalidArgumentError(
        f"a set or a key cannot hold a {type(value).__name__}; use strings, numbers and tuples"
    )


def decode(data: bytes, tensors: Collection[str]) -> Branch:
    """Parse a tree spec whose leaves must all be among `tensors`.

    Raises ValueError if it is malformed, or names a tensor twice or one that is not stored.
    """
    try:
        root = _Decoder(tensors, len(data)).node(json.loads(data.decode("utf-8", "surrogatepass")))
    except (TypeError, LookupError, RecursionError, OverflowError, struct.error) as error:
        raise ValueError(f"{type(error).__name__}: {error}") from None
    if not isinstance(root, Branch):
        raise ValueError("its root is not a container")
    return root


class _Decoder:
    """Converts parsed JSON to nodes, and validates it as untrusted input."""

    def __init__(self, tensors: Collection[str], size: int) -> None:
        self._unused = set(tensors)
        self._names: list[str] = []
        self._leaves = {leaf_types.ARRAY: ARRAY}  # one shared leaf for each leaf type
        self._path_chars_left = max(MAX_KEY_EXPANSION * size, _MIN_PATH_CHARS)

    def node(self, encoded: Any) -> TreeSpec:
        if not isinstance(encoded, dict):
            self._use("/".join(self._names))
            return Leaf(_decode_leaf_type(encoded))
        if "tensor" in encoded:
            self._use(encoded["tensor"])
            return Leaf(_decode_leaf_type(encoded["form"]), encoded["tensor"])
        if "value" in encoded:
            value = _decode_constant(encoded["value"])
            leaf_type = encoded.get("form", leaf_types.ARRAY)
            if not isinstance(value, _TYPES_OF_CONSTANTS.get(leaf_type, ())):
                raise ValueError(f"it has a value of the unknown form {leaf_type!r:.100}")
            return Constant(value, leaf_type)
        return self._branch(encoded)

    def _use(self, name: str) -> None:
        """Mark a tensor as used by a leaf. Raises ValueError if it is unknown or already used."""
        if name not in self._unused:
            raise ValueError(f"it has the tensor {name!r:.200} twice, or the index lacks that")
        self._unused.remove(name)

    def _child(self, key: Any, encoded: Any) -> TreeSpec:
        if encoded == {"value": None}:
            return NONE
        self._names.append(name_of_key(key))
        child = self.node(encoded)
        self._names.pop()
        return child

    def _use_all(self, keys: Collection[Any]) -> None:
        """Call `_use` in bulk for the tensors under these keys, of which there may be very many."""
        names, count = child_names("/".join([*self._names, ""]), keys), len(self._unused)
        self._unused.difference_update(names)
        if len(self._unused) != count - len(names):
            raise ValueError(f"a tensor beside {names[0]!r:.200} is there twice, or is not stored")

    def _leaf(self, tag: str) -> Leaf:
        if tag not in self._leaves:
            self._leaves[tag] = Leaf(_decode_leaf_type(tag))
        return self._leaves[tag]

    def _keys(self, fields: dict[str, Any]) -> Sequence[Any]:
        if fields["kind"] not in SEQUENCE_KINDS:
            keys = _require_list(fields["keys"])
            if not _need_no_tags(keys):
                keys = check_hash_collisions(list(map(_decode_constant, keys)))
            return keys
        if "each" in fields and not 0 <= fields["length"] <= len(self._unused):
            raise ValueError("a sequence is longer than the index")
        return range(
            fields["length"] if "each" in fields else len(_require_list(fields["children"]))
        )

    def _children(self, keys: Sequence[Any], fields: dict[str, Any]) -> dict[Any, TreeSpec]:
        if "children" not in fields:
            self._use_all(keys)
            return dict.fromkeys(keys, self._leaf(fields.get("each", leaf_types.ARRAY)))
        pairs = list(zip(keys, _require_list(fields["children"]), strict=True))
        self._use_all([key for key, child in pairs if type(child) is str])
        return {
            key: self._leaf(child) if type(child) is str else self._child(key, child)
            for key, child in pairs
        }

    def _branch(self, fields: dict[str, Any]) -> Branch:
        kind, maxlen = fields["kind"], fields.get("maxlen")
        if kind not in KINDS:
            raise ValueError(f"it has a container of the unknown kind {kind!r:.100}")
        if len(self._names) > _MAX_DEPTH:
            raise ValueError("its containers nest too deep")
        keys = self._keys(fields)
        if kind in NAMESPACE_KINDS and not all(isinstance(key, str) for key in keys):
            raise ValueError("a namespace has a key that is no string")
        if maxlen is not None and not (type(maxlen) is int and len(keys) <= maxlen < 2**63):
            raise ValueError("a deque has an impossible limit")
        self._path_chars_left -= sum(map(len, self._names)) * len(keys)
        if self._path_chars_left < 0:
            raise ValueError(f"its paths are over {MAX_KEY_EXPANSION} times as long as it is")
        annotations = _decode_annotations(fields, kind, len(keys))
        branch = Branch(kind, self._children(keys, fields), maxlen, **annotations)
        if len(branch.children) < len(keys):
            raise ValueError("a container has a key twice")
        return branch


def _decode_annotations(encoded: dict[str, Any], kind: str, length: int) -> dict[str, Any]:
    annotations: dict[str, Any] = {"is_state_dict": encoded.get("is_state_dict") is True}
    if "versions" in encoded:
        annotations["versions"] = versions = checked_metadata(encoded["versions"])
        if not all(isinstance(one, dict) for one in versions.values()):
            raise ValueError("a module's version is no JSON object")
    if "fields" in encoded:
        annotations["fields"] = fields = _strings(encoded["fields"])
        if kind != "tuple" or not len(set(fields)) == len(fields) == length:
            raise ValueError("a named tuple's fields do not fit its items")
    if "attributes" in encoded:
        annotations["attributes"] = _strings(encoded["attributes"])
    if "parameters" in encoded:
        annotations["parameters"] = tuple(map(_strings, _require_list(encoded["parameters"])))
    if "group_counts" in encoded:
        annotations["group_counts"] = counts = tuple(_require_list(encoded["group_counts"]))
        if not all(type(count) is int and count > 0 for count in counts):
            raise ValueError("an optimizer has an impossible number of groups")
    return annotations


def _strings(encoded: Any) -> tuple[str, ...]:
    if _require_list(encoded) and not _are_strings(encoded):
        raise ValueError(f"it has {encoded!r:.100} in the place of names")
    return tuple(encoded)


def _decode_leaf_type(encoded: Any, depth: int = 0) -> LeafType:
    if isinstance(encoded, str):
        if leaf_types.is_scalar_leaf_type(encoded) if depth else leaf_types.is_known(encoded):
            return encoded
    elif _require_list(encoded)[0] in ("list", "tuple") and depth < MAX_ARRAY_RANK:
        return encoded[0], *(_decode_leaf_type(inner, depth + 1) for inner in encoded[1:])
    raise ValueError(f"it has a leaf of the unknown form {encoded!r:.100}")


def _decode_constant(encoded: Any, depth: int = 0) -> Any:
    if encoded is None or isinstance(encoded, str | int):
        return encoded
    tag, *arguments = _require_list(encoded)
    if tag not in _CONSTANTS or depth > MAX_NESTING:
        raise ValueError(f"it has a value of the unknown kind {tag!r:.100}, or one nested too deep")
    return _CONSTANTS[tag](*(_decode_constant(argument, depth + 1) for argument in arguments))


def _are_strings(keys: list[Any]) -> bool:
    return set(map(type, keys)) == {str}


def _need_no_tags(keys: list[Any]) -> bool:
    """Return whether JSON can hold the keys as they are.

    Such keys cannot be crafted to share a hash, so they need no check for that.
    """
    kinds = set(map(type, keys))
    return kinds == {str} or (kinds == {int} and max(map(abs, keys)) < 2**53)


def _require_list(encoded: Any) -> list[Any]:
    if not isinstance(encoded, list):
        raise ValueError(f"it has {encoded!r:.100} in the place of a list")
    return encoded


def _array(tag: str, elements: str, *shape: int) -> Array:
    is_text = re.fullmatch(r"(\|S|<U)[0-9]{1,9}", tag)
    dtype = np.dtype(tag) if is_text else dtypes.BY_NAME[tag].numpy
    return checked_unicode(np.frombuffer(base64.b64decode(elements), dtype)).reshape(shape).copy()


_CONSTANTS: dict[str, Callable[..., Any]] = {
    "int": lambda digits: int(digits, 16),
    "float": lambda bits: _DOUBLE.unpack(bytes.fromhex(bits))[0],
    "complex": lambda real, imag: complex(real, imag),
    "bytes": bytes.fromhex,
    "bytearray": bytearray.fromhex,
    "array": _array,
    "element": lambda array: np.ndarray.reshape(array, ())[()],
    "enum": lambda qualified, value=None: EnumName.parse(str(qualified), value),
    "list": lambda *items: list(items),
    "range": range,
    "path": lambda text: Path(text),
    "posix path": lambda text: PurePosixPath(text),
    "windows path": lambda text: PureWindowsPath(text),
    "tuple": lambda *items: items,
    "set": lambda *items: set(check_hash_collisions(items)),
    "frozenset": lambda *items: frozenset(check_hash_collisions(items)),
}
