"""What PyTorch's own functions would rebuild from the records in a pickle."""

from typing import Any, NamedTuple

from tsckpt._core import dtypes
from tsckpt._core.dtypes import DType
from tsckpt._core.slices import Shape, checked_shape
from tsckpt._formats.pytorch.unpickling import Inert, pairs_in

_MAX_RANK = 254  # as for listing TensorFlow's tensors
_MAX_WRAPPERS = 8
_STORAGE_DTYPES = {
    **{"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"},
    **{"Bool": "bool", "ComplexDouble": "complex128", "ComplexFloat": "complex64"},
    **{"QInt8": "qint8", "QInt32": "qint32", "QUInt8": "quint8", "Untyped": "uint8"},
    **{"_Untyped": "uint8", "QUInt4x2": "quint8", "QUInt2x4": "quint8"},
}
_UTILS = "torch._utils._rebuild_"
_PLAIN = (f"{_UTILS}tensor", f"{_UTILS}tensor_v2", f"{_UTILS}tensor_v3")
_AROUND_THE_FIRST_ARGUMENT = (
    *(f"{_UTILS}parameter", f"{_UTILS}parameter_with_state"),
    *(f"{_UTILS}device_tensor_from_cpu_tensor", "torch.nn.parameter.Parameter"),
)
_SUBCLASSES = ("_rebuild_from_type", "_rebuild_from_type_v2")
_OLD_VARIABLES = ("torch.autograd.variable.Variable", "torch.nn.parameter.Parameter")
# By function: what a listing calls it, why it cannot be read, and which argument has its shape.
_UNREADABLE: dict[str, tuple[str, str, int | None]] = {
    "qtensor": ("quantized", "it is quantized; save it dequantized", 2),
    "sparse_tensor": ("sparse", "it is sparse; save it dense", 1),
    "sparse_csr_tensor": ("sparse", "it is sparse; save it dense", 1),
    "nested_tensor": ("nested", "it is a nested tensor", None),
    "meta_tensor_no_storage": ("meta", "it was on the device meta, and so has no values", 1),
    "wrapper_subclass": ("subclass", "it is of a class of its own, such as DTensor", 2),
    "device_tensor_from_numpy": ("xla", "it was saved from an XLA device by an old PyTorch", None),
    "xla_tensor": ("xla", "it was saved from an XLA device by an old PyTorch", None),
}


class StorageId:
    """How a pickle refers to a storage. It is no tuple, which a pickle could take apart."""

    def __init__(self, key: str, dtype: DType, count: int, first: int) -> None:
        self.key, self.dtype, self.count = key, dtype, count
        self.first = first  # element that it begins with, if it is itself a view, as in early files


class View(NamedTuple):
    """A tensor. Its offset and strides are in its own elements."""

    storage: str
    dtype: DType
    offset: int
    shape: Shape
    strides: tuple[int, ...]
    is_conjugated: bool = False
    is_negated: bool = False

    @property
    def reach(self) -> int:
        """The bytes that its storage must have."""
        if 0 in self.shape:
            return 0
        last = sum((dim - 1) * step for dim, step in zip(self.shape, self.strides, strict=True))
        return (self.offset + last + 1) * self.dtype.itemsize


class Unreadable(NamedTuple):
    """A tensor that is listed, but whose values tsckpt cannot give."""

    kind: str  # in the place of a dtype
    cause: str
    shape: Shape
    storages: tuple[str, ...]


class Malformed(NamedTuple):
    """A tensor whose record cannot be right."""

    fault: str


def storage_id(stated: Any) -> StorageId | Any:
    """For a pickle's persistent id. Legacy files give the class of a module in that way too."""
    if stated[0] == "module":
        return stated[1]
    kind, storage_class, key, _device, count, *view = stated
    word = storage_class.name.rpartition(".")[2].removesuffix("Storage")
    first = view[0][1] if view and view[0] is not None else 0
    if kind != "storage" or not isinstance(key, str) or word not in _STORAGE_DTYPES:
        raise ValueError("it refers to a storage of an unknown kind")
    return StorageId(key, dtypes.BY_NAME[_STORAGE_DTYPES[word]], *_numbers((count, first)))


def dtype_named(stated: Any) -> DType | str:
    """For a `torch.dtype`. Of one that tsckpt lacks, it gives the name."""
    word: str = stated.name.removeprefix("torch.")
    dtype = dtypes.BY_NAME.get(word)
    return dtype if dtype and dtype.kind != "O" and not word.startswith("q") else word


def shape_in(stated: Any) -> Shape:
    """For a tuple or a `torch.Size`."""
    if isinstance(stated, Inert) and stated.name == "torch.Size" and stated.arguments:
        stated = stated.arguments[0]
    return checked_shape(_numbers(stated))


def as_tensor(record: Inert) -> View | Unreadable | None:
    """None if it is no tensor. Raises ValueError if it is a malformed one."""
    try:
        for _ in range(_MAX_WRAPPERS):
            if (inner := _unwrapped(record)) is None:
                return _rebuilt(record)
            record = inner
        raise ValueError("it is wrapped in itself")
    except (TypeError, LookupError, AttributeError):
        raise ValueError(f"{record.name} is given the wrong arguments") from None


def _unwrapped(record: Inert) -> Inert | None:
    """The tensor in a parameter, or in an instance of a subclass that only adds attributes."""
    name, arguments = record.name, record.arguments
    inner: Any = None
    if arguments and name in _AROUND_THE_FIRST_ARGUMENT:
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


def _rebuilt(record: Inert) -> View | Unreadable | None:
    if (arguments := record.arguments) is None or not record.name.startswith(_UTILS):
        return None
    if record.name in _PLAIN:
        return _view(record.name, *arguments[:8])
    function = record.name.removeprefix(_UTILS)
    kind, cause, place = _UNREADABLE.get(function, ("unknown", f"it needs {record.name}", None))
    parts = [*arguments[:8], *arguments[1][:8]] if kind == "sparse" else list(arguments[:8])
    sizes = [part for part in parts if isinstance(part, Inert) and part.name == "torch.Size"]
    shape = shape_in(sizes[0] if kind == "sparse" else arguments[place]) if place else ()
    return Unreadable(kind, cause, shape, tuple(_storages_among(parts)))


def _view(
    function: str, storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any
) -> View | Unreadable:
    if not isinstance(storage, StorageId):
        raise TypeError
    shape, strides, (offset,) = shape_in(shape), _numbers(strides), _numbers((offset,))
    if len(strides) != len(shape):
        raise ValueError("its shape and its strides differ in length")
    dtype, flags = storage.dtype, rest[2:]  # after requires_grad and the hooks
    if function.endswith("v3"):
        if isinstance(named := dtype_named(rest[2]), str):
            return Unreadable(named, f"tsckpt has no dtype for {named}", shape, (storage.key,))
        dtype, flags = named, rest[3:]
    pairs = pairs_in(flags[0]) if flags else []
    signs = [key for key, is_set in pairs[:8] if is_set is True]
    is_conjugated, is_negated = "conj" in signs, "neg" in signs
    if is_negated and dtype.kind == "b":
        raise ValueError("it is the negative of a bool")
    is_conjugated &= dtype.kind == "c"
    return View(
        storage.key, dtype, storage.first + offset, shape, strides, is_conjugated, is_negated
    )


def _storages_among(parts: list[Any]) -> list[str]:
    firsts = (p.arguments[0] if isinstance(p, Inert) and p.arguments else p for p in parts)
    return [first.key for first in firsts if isinstance(first, StorageId)]


def _numbers(stated: Any) -> tuple[int, ...]:
    if not isinstance(stated, tuple | list) or len(stated) > _MAX_RANK:
        raise ValueError(f"its shape or its strides are not a tuple of up to {_MAX_RANK} numbers")
    if not all(type(number) is int and 0 <= number < 2**63 for number in stated):
        raise ValueError("it has a size, a stride or an offset that is no whole number from 0 up")
    return tuple(stated)
