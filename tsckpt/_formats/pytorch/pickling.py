"""Encodes a state as a pickle that `torch.load(weights_only=True)` reads, without PyTorch.

Python's pickler would have to import each function that it names, and uses opcodes that PyTorch's
restricted unpickler lacks. Each `encode_*` function returns the opcodes that push one value.
"""

import enum
import functools
import math
import pickle
import struct
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tsckpt._core.dtypes import DType
from tsckpt._core.errors import WHILE_SAVING, UnimplementedError, add_context
from tsckpt._core.slices import Shape
from tsckpt._formats.pytorch.tensors import STORAGE_CLASSES, UNTYPED_DTYPES
from tsckpt._formats.pytorch.values import TORCH_DTYPE
from tsckpt._values import leaf_types
from tsckpt._values.keys import EnumName, child_name
from tsckpt._values.tree_spec import (
    SEQUENCE_KINDS,
    SPARSE_PARTS,
    Branch,
    Constant,
    Leaf,
    TreeSpec,
    tensor_name,
)

_PROTOCOL = 2  # `torch.save`'s, and the only one that `weights_only` is made for
_MAX_INT_BYTES = 255  # for LONG1; the restricted unpickler lacks LONG4
_NO_HOOKS = pickle.GLOBAL + b"collections\nOrderedDict\n" + pickle.EMPTY_TUPLE + pickle.REDUCE


def holds_dtype(dtype: DType) -> bool:
    return dtype.name in STORAGE_CLASSES or dtype.name in UNTYPED_DTYPES


def encode_state(
    root: Branch, leaves: Mapping[str, bytes], encode_array: Callable[[Any], bytes]
) -> bytes:
    """Return the whole pickle of a state.

    `leaves` has the encoded tensors and plain values, by name. `encode_array` stores a NumPy array
    that is a constant of the tree spec, and encodes it as a tensor.
    """
    encoded = _TreeEncoder(leaves, encode_array).branch(root, None)
    return pickle.PROTO + bytes([_PROTOCOL]) + encoded + pickle.STOP


def encode_tensor(storage: str, dtype: DType, shape: Shape) -> bytes:
    """Encode a tensor that has the whole storage with that key, in C order."""
    before, after = _around_storage_key(dtype, shape)
    return before + encode_value(storage) + after


def encode_constant(constant: Constant) -> bytes:
    """Encode a constant that is no array, or raise `UnimplementedError`."""
    name = constant.value
    if constant.leaf_type == leaf_types.TORCH_DEVICE:
        return _call("torch.device", encode_value(name))
    if constant.leaf_type == leaf_types.TORCH_DTYPE and TORCH_DTYPE.fullmatch(f"torch.{name}"):
        return _global(f"torch.{name}")
    if constant.leaf_type in (leaf_types.TORCH_DTYPE, leaf_types.NUMPY_DTYPE):
        raise _refusal(f"the dtype {name!r:.60}")
    return encode_value(constant.value)


def encode_value(value: Any) -> bytes:
    """Encode a plain value, or raise `UnimplementedError`. A subclass counts as its base."""
    if isinstance(value, EnumName) and value.value is not None:
        value = value.value
    if isinstance(value, np.generic):
        value = value.item()
    match value:
        case None:
            return pickle.NONE
        case str():
            text = str.encode(value, "utf-8", "surrogatepass")
            return pickle.BINUNICODE + struct.pack("<I", len(text)) + text
        case bool():
            return pickle.NEWTRUE if value else pickle.NEWFALSE
        case int():
            return _encode_int(int(value))
        case float():
            return pickle.BINFLOAT + struct.pack(">d", value)
        case complex():
            return _call("builtins.complex", encode_value(value.real), encode_value(value.imag))
        case bytes():
            return _call("_codecs.encode", *map(encode_value, (value.decode("latin1"), "latin1")))
        case bytearray():
            return _call("builtins.bytearray", encode_value(bytes(value)))
        case tuple():
            return _tuple(map(encode_value, value))
        case list():
            return _list(map(encode_value, value))
        case set():
            return _call("builtins.set", _list(sorted(map(encode_value, value))))
        case dict():
            return pickle.EMPTY_DICT + _items((k, encode_value(v)) for k, v in value.items())
        case enum.Enum():
            return encode_value(str(EnumName.of(value)))
    raise _refusal(f"a {type(value).__name__}")


class _TreeEncoder:
    """Encodes containers as the nearest kind that `weights_only` allows."""

    def __init__(self, leaves: Mapping[str, bytes], encode_array: Callable[[Any], bytes]) -> None:
        self._leaves, self._encode_array = leaves, encode_array

    def branch(self, branch: Branch, path: str | None) -> bytes:
        children = {
            key: self._node(child, child_name(path, key)) for key, child in branch.children.items()
        }
        if branch.kind in SPARSE_PARTS:
            layout = _call("torch.serialization._get_layout", encode_value(f"torch.{branch.kind}"))
            parts = _tuple(children[key] for key in SPARSE_PARTS[branch.kind])
            return _call("torch._utils._rebuild_sparse_tensor", layout, parts)
        if branch.fields:  # a named tuple, which is matched by its fields when it is restored
            return pickle.EMPTY_DICT + _items(zip(branch.fields, children.values(), strict=True))
        if branch.kind in SEQUENCE_KINDS:
            return (_tuple if branch.kind == "tuple" else _list)(children.values())
        try:
            items = _items(children.items())
        except UnimplementedError as error:  # for a key
            add_context(error, None, path or "", WHILE_SAVING)
            raise
        if branch.kind == "counter":
            return _call("collections.Counter", pickle.EMPTY_DICT + items)
        if branch.versions:
            attributes = encode_value({"_metadata": branch.versions})
            return _call("collections.OrderedDict") + items + attributes + pickle.BUILD
        is_ordered = branch.kind == "ordered dict"
        return (_call("collections.OrderedDict") if is_ordered else pickle.EMPTY_DICT) + items

    def _node(self, node: TreeSpec, path: str) -> bytes:
        if isinstance(node, Branch):
            return self.branch(node, path)
        if isinstance(node, Leaf):
            return self._leaves[tensor_name(node, path)]
        is_array = isinstance(node.value, np.ndarray)
        return self._encode_array(node.value) if is_array else encode_constant(node)


@functools.lru_cache(256)
def _around_storage_key(dtype: DType, shape: Shape) -> tuple[bytes, bytes]:
    """Return the opcodes of a tensor that come before its storage's key, and those after it."""
    count = math.prod(shape)
    if typed := STORAGE_CLASSES.get(dtype.name):
        function, storage, last = "_rebuild_tensor_v2", f"torch.{typed}Storage", b""
    else:
        function, storage = "_rebuild_tensor_v3", "torch.storage.UntypedStorage"
        count, last = count * dtype.itemsize, _global(f"torch.{dtype.name}")
    strides = tuple(math.prod(max(n, 1) for n in shape[i + 1 :]) for i in range(len(shape)))
    before = [_global(f"torch._utils.{function}"), 2 * pickle.MARK]
    before += encode_value("storage"), _global(storage)
    after = [*map(encode_value, ("cpu", count)), pickle.TUPLE, pickle.BINPERSID]
    offset, requires_grad = 0, False
    after += map(encode_value, (offset, shape, strides, requires_grad))
    return b"".join(before), b"".join([*after, _NO_HOOKS, last, pickle.TUPLE, pickle.REDUCE])


def _encode_int(number: int) -> bytes:
    if -(2**31) <= number < 2**31:
        return pickle.BININT + struct.pack("<i", number)
    if (size := number.bit_length() // 8 + 1) > _MAX_INT_BYTES:
        raise _refusal(f"an int of {number.bit_length():,} bits")
    return pickle.LONG1 + bytes([size]) + number.to_bytes(size, "little", signed=True)


def _global(qualified: str) -> bytes:
    module, _, name = qualified.rpartition(".")
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _call(function: str, *arguments: bytes) -> bytes:
    return _global(function) + _tuple(arguments) + pickle.REDUCE


def _tuple(items: Iterable[bytes]) -> bytes:
    return b"".join([pickle.MARK, *items, pickle.TUPLE])


def _list(items: Iterable[bytes]) -> bytes:
    return b"".join([pickle.EMPTY_LIST, pickle.MARK, *items, pickle.APPENDS])


def _items(pairs: Iterable[tuple[Any, bytes]]) -> bytes:
    """Return the opcodes that add keys and their encoded values to the mapping on the stack."""
    return b"".join([pickle.MARK, *(encode_value(k) + v for k, v in pairs), pickle.SETITEMS])


def _refusal(what: str) -> UnimplementedError:
    hint = "save it as text or numbers, or use V2"
    return UnimplementedError(f"torch.load(weights_only=True) could not read {what}; {hint}")
