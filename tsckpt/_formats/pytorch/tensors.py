"""Interprets the pickle records from which PyTorch's `_rebuild_*` functions make tensors."""

import contextlib
from typing import Any, NamedTuple

from tsckpt._core import dtypes
from tsckpt._core.dtypes import DType
from tsckpt._core.slices import Shape, checked_shape
from tsckpt._formats.pytorch.unpickling import Inert, pickled_pairs
from tsckpt._values.tree_spec import SPARSE_PARTS

_MAX_RANK = 254  # as for listing TensorFlow's tensors
_MAX_WRAPPERS = 8
# The class of a storage, without its "Storage", by its dtype.
STORAGE_CLASSES = {
    **{"float64": "Double", "float32": "Float", "float16": "Half", "bfloat16": "BFloat16"},
    **{"int64": "Long", "int32": "Int", "int16": "Short", "int8": "Char", "uint8": "Byte"},
    **{"bool": "Bool", "complex128": "ComplexDouble", "complex64": "ComplexFloat"},
}
UNTYPED_DTYPES = (  # those that came too late to get a class
    *("uint16", "uint32", "uint64", "float8_e8m0fnu"),
    *("float8_e5m2", "float8_e4m3fn", "float8_e5m2fnuz", "float8_e4m3fnuz"),
)
_STORAGE_DTYPES = {
    **{storage: dtype for dtype, storage in STORAGE_CLASSES.items()},
    **{"QInt8": "qint8", "QInt32": "qint32", "QUInt8": "quint8", "Untyped": "uint8"},
    **{"_Untyped": "uint8", "QUInt4x2": "quint8", "QUInt2x4": "quint8"},
}
_UTILS = "torch._utils._rebuild_"
_PLAIN = (f"{_UTILS}tensor", f"{_UTILS}tensor_v2", f"{_UTILS}tensor_v3")
_WRAPPERS = (
    *(f"{_UTILS}parameter", f"{_UTILS}parameter_with_state"),
    *(f"{_UTILS}device_tensor_from_cpu_tensor", "torch.nn.parameter.Parameter"),
)
_SUBCLASSES = ("_rebuild_from_type", "_rebuild_from_type_v2")
_OLD_VARIABLES = ("torch.autograd.variable.Variable", "torch.nn.parameter.Parameter")
# By rebuild function: the kind that listings show, why it is unreadable, and its shape argument.
_UNREADABLE: dict[str, tuple[str, str, int | None]] = {
    "qtensor": ("quantized", "it is quantized; save it dequantized", 2),
    "sparse_tensor": ("sparse", "it is sparse; save it dense", 1),
    "sparse_csr_tensor": ("sparse", "it is sparse; save it dense", 1),
    "nested_tensor": ("nested", "it is a nested tensor", None),
    "meta_tensor_no_storage": ("meta", "it was on the device meta, and so has no values", 1),
    "wrapper_subclass": ("subclass", "it is of a class of its own", 2),
    "device_tensor_from_numpy": ("xla", "it was saved from an XLA device by an old PyTorch", None),
    "xla_tensor": ("xla", "it was saved from an XLA device by an old PyTorch", None),
}


class StorageId:
    """A pickle's reference to a storage. It is not a tuple, which a pickle could take apart."""

    def __init__(self, key: str, dtype: DType, count: int, first: int) -> None:
        self.key, self.dtype, self.count = key, dtype, count
        self.first = first  # its first element, in early files, where a storage can be a view


class TensorView(NamedTuple):
    """A tensor, as a view of a storage. Its offset and strides count elements."""

    storage: str
    dtype: DType
    offset: int
    shape: Shape
    strides: tuple[int, ...]
    is_conjugated: bool = False
    is_negated: bool = False

    @property
    def end_byte(self) -> int:
        """The offset just past its last byte, which is the least size that its storage needs."""
        if 0 in self.shape:
            return 0
        last = sum((dim - 1) * step for dim, step in zip(self.shape, self.strides, strict=True))
        return (self.offset + last + 1) * self.dtype.itemsize


class Unreadable(NamedTuple):
    """A tensor that is listed, but whose values tsckpt cannot read."""

    kind: str  # shown instead of a dtype
    cause: str
    shape: Shape
    storages: tuple[str, ...]


class Malformed(NamedTuple):
    """A tensor whose record is invalid."""

    fault: str


def storage_id(raw: Any) -> StorageId | Any:
    """Parse a pickle's persistent id. In a legacy file, it may be a module's class instead."""
    if raw[0] == "module":
        return raw[1]
    kind, storage_class, key, _device, count, *view = raw
    first = view[0][1] if view and view[0] is not None else 0
    if kind != "storage" or not isinstance(key, str):
        raise ValueError("it refers to a storage of an unknown kind")
    return StorageId(key, storage_dtype(storage_class), *parse_numbers((count, first)))


def storage_dtype(storage_class: Any) -> DType:
    """Return the dtype for the record of a class such as `torch.FloatStorage`."""
    name = getattr(storage_class, "name", "").rpartition(".")[2].removesuffix("Storage")
    if name not in _STORAGE_DTYPES:
        raise ValueError("it refers to a storage of an unknown kind")
    return dtypes.BY_NAME[_STORAGE_DTYPES[name]]


def parse_dtype(raw: Any) -> DType | str:
    """Return the dtype for a `torch.dtype` record, or just its name if tsckpt lacks it."""
    name: str = raw.name.removeprefix("torch.")
    dtype = dtypes.BY_NAME.get(name)
    return dtype if dtype and dtype.kind != "O" and not name.startswith("q") else name


def parse_shape(raw: Any) -> Shape:
    """Return the shape that a tuple or a `torch.Size` record holds."""
    if isinstance(raw, Inert) and raw.name == "torch.Size" and raw.arguments:
        raw = raw.arguments[0]
    return checked_shape(parse_numbers(raw))


def as_tensor(record: Inert) -> TensorView | Unreadable | None:
    """Interpret a record as a tensor, or return None. Raise ValueError for a malformed one."""
    try:
        for _ in range(_MAX_WRAPPERS):
            if (inner := _unwrap(record)) is None:
                return _rebuild(record)
            record = inner
        raise ValueError("it is wrapped in itself")
    except (TypeError, LookupError, AttributeError):
        raise ValueError(f"{record.name} is given the wrong arguments") from None


def as_sparse(record: Inert) -> tuple[str, dict[str, Any]] | None:
    """Return the kind of a sparse tensor and the records of its parts, or None for any other."""
    with contextlib.suppress(TypeError, LookupError, AttributeError, ValueError):
        tensor: Any = _unwrap(record) or record
        if tensor.name == f"{_UTILS}sparse_tensor":
            layout, parts = tensor.arguments
            kind = layout.arguments[0].removeprefix("torch.")
            if kind == "sparse_coo":  # older files do not say whether it is coalesced
                parts = *parts[:3], parts[3:] == (True,)
            return kind, dict(zip(SPARSE_PARTS[kind], parts, strict=True))
    return None


def unwrap_parameter(record: Inert) -> Inert:
    """Return the tensor inside a parameter, or else the record itself."""
    inner = record.arguments[0] if record.arguments and record.name in _WRAPPERS else None
    return inner if isinstance(inner, Inert) else record


def _unwrap(record: Inert) -> Inert | None:
    """Return the tensor inside a parameter, or inside a subclass that only adds attributes."""
    name, arguments = record.name, record.arguments
    inner: Any = None
    if arguments and name in _WRAPPERS:
        inner = arguments[0]
    elif arguments and name.startswith("torch.") and name.endswith(_SUBCLASSES):
        if not isinstance(arguments[2], tuple):
            raise TypeError
        inner = Inert(arguments[0].name, arguments[2])
    elif name in _OLD_VARIABLES and isinstance(record.state, tuple):
        inner = record.state[0]
    if not isinstance(inner, Inert | None):
        raise TypeError
    return inner


def _rebuild(record: Inert) -> TensorView | Unreadable | None:
    """Interpret a call of a `_rebuild_*` function. Return None for any other record."""
    if (arguments := record.arguments) is None or not record.name.startswith(_UTILS):
        return None
    if record.name in _PLAIN:
        return _parse_view(record.name, *arguments[:8])
    function = record.name.removeprefix(_UTILS)
    kind, cause, shape_at = _UNREADABLE.get(function, ("unknown", f"it needs {record.name}", None))
    parts = [*arguments[:8], *arguments[1][:8]] if kind == "sparse" else list(arguments[:8])
    sizes = [part for part in parts if isinstance(part, Inert) and part.name == "torch.Size"]
    shape = parse_shape(sizes[0] if kind == "sparse" else arguments[shape_at]) if shape_at else ()
    return Unreadable(kind, cause, shape, tuple(_storages_among(parts)))


def _parse_view(
    function: str, storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any
) -> TensorView | Unreadable:
    """Interpret the arguments of `_rebuild_tensor`, or of its v2 or v3."""
    if not isinstance(storage, StorageId):
        raise TypeError
    shape, strides, (offset,) = parse_shape(shape), parse_numbers(strides), parse_numbers((offset,))
    if len(strides) != len(shape):
        raise ValueError("its shape and its strides differ in length")
    dtype, flags = storage.dtype, rest[2:]  # after requires_grad and the hooks
    if function.endswith("v3"):
        if isinstance(named := parse_dtype(rest[2]), str):
            return Unreadable(named, f"tsckpt has no dtype for {named}", shape, (storage.key,))
        dtype, flags = named, rest[3:]
    pairs = pickled_pairs(flags[0]) if flags else []
    signs = [key for key, is_set in pairs[:8] if is_set is True]
    is_conjugated, is_negated = "conj" in signs, "neg" in signs
    if is_negated and dtype.kind == "b":
        raise ValueError("it is the negative of a bool")
    is_conjugated &= dtype.kind == "c"
    return TensorView(
        storage.key, dtype, storage.first + offset, shape, strides, is_conjugated, is_negated
    )


def _storages_among(parts: list[Any]) -> list[str]:
    """Return the keys of the storages that those arguments are, or are tensors of."""
    firsts = (p.arguments[0] if isinstance(p, Inert) and p.arguments else p for p in parts)
    return [first.key for first in firsts if isinstance(first, StorageId)]


def parse_numbers(raw: Any) -> tuple[int, ...]:
    """Return a tuple of sizes, strides or offsets. Raise ValueError if any is invalid."""
    if not isinstance(raw, tuple | list) or len(raw) > _MAX_RANK:
        raise ValueError(f"its shape or its strides are not a tuple of up to {_MAX_RANK} numbers")
    if not all(type(number) is int and 0 <= number < 2**63 for number in raw):
        raise ValueError("it has a size, a stride or an offset that is no whole number from 0 up")
    return tuple(raw)
