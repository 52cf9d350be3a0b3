"""The element types, and how each maps to NumPy and to TensorFlow's V1 and V2 formats."""

import functools
from typing import Any, NamedTuple

import numpy as np

from tsckpt._core.errors import UnimplementedError
from tsckpt._core.types import NumpyDType


class DType(NamedTuple):
    """An element type. Each type has a single instance, so `is` compares them."""

    code: int  # the value in TensorFlow's DataType enum
    name: str
    kind: str  # NumPy's kind for the bits as protobuf stores them, so narrow floats are "u"
    itemsize: int  # bytes per element in a NumPy array
    field: int  # the number of the TensorProto field for its values
    v1_max_bytes: int = 0  # the worst-case bytes per element in V1; 0 if V1 cannot save the type
    tensorflow_joins: bool = False  # whether TensorFlow can read it from several V2 slices

    def __reduce__(self) -> tuple[Any, ...]:
        return resolve, (self.code,)  # so that a copy is the same object

    @property
    def numpy(self) -> NumpyDType:
        return numpy_dtype(self.code)

    @property
    def is_from_ml_dtypes(self) -> bool:
        return self.name == "bfloat16" or self.code >= BY_NAME["float8_e5m2"].code

    @property
    def is_float(self) -> bool:
        return "float" in self.name

    @property
    def is_inexact(self) -> bool:
        return self.is_float or self.kind == "c"

    @property
    def is_raw_in_proto(self) -> bool:
        """Whether a TensorProto stores it as fixed-width floats rather than varints."""
        return self.kind in "fc"

    @property
    def swap_unit(self) -> int:
        """The number of bytes that a byte swap reverses at a time: half an element if complex."""
        return self.itemsize // 2 if self.kind == "c" else self.itemsize


TENSORFLOW_DTYPES = (
    DType(1, "float32", "f", 4, 5, 4, True),
    DType(2, "float64", "f", 8, 6, 8, True),
    DType(3, "int32", "i", 4, 7, 10, True),
    DType(4, "uint8", "u", 1, 7, 2, True),
    DType(5, "int16", "i", 2, 7, 10, True),
    DType(6, "int8", "i", 1, 7, 10, True),
    STRING := DType(7, "string", "O", 8, 8, 10),
    DType(8, "complex64", "c", 8, 9, 8, True),
    DType(9, "int64", "i", 8, 10, 10, True),
    DType(10, "bool", "b", 1, 11, 1, True),
    DType(11, "qint8", "i", 1, 7, 10, True),
    DType(12, "quint8", "u", 1, 7, 2, True),
    DType(13, "qint32", "i", 4, 7, 10, True),
    DType(14, "bfloat16", "u", 2, 13, 0, True),
    DType(15, "qint16", "i", 2, 7),
    DType(16, "quint16", "u", 2, 7),
    DType(17, "uint16", "u", 2, 7, 3),
    DType(18, "complex128", "c", 16, 12, 16, True),
    DType(19, "float16", "u", 2, 13, 3),
    VARIANT := DType(21, "variant", "O", 8, 15),
    DType(22, "uint32", "u", 4, 16),
    DType(23, "uint64", "u", 8, 17),
    DType(24, "float8_e5m2", "u", 1, 18),
    DType(25, "float8_e4m3fn", "u", 1, 18),
    DType(26, "float8_e4m3fnuz", "u", 1, 18),
    DType(27, "float8_e4m3b11fnuz", "u", 1, 18),
    DType(28, "float8_e5m2fnuz", "u", 1, 18),
    DType(29, "int4", "i", 1, 7, 0, True),
    DType(30, "uint4", "u", 1, 7, 0, True),
    DType(31, "int2", "i", 1, 7),
    DType(32, "uint2", "u", 1, 7),
    DType(33, "float4_e2m1fn", "u", 1, 18),
)
# The scale type of the microscaling (MX) formats. TensorFlow lacks it, and can never use code 100.
E8M0 = DType(100, "float8_e8m0fnu", "u", 1, 0)
ALL = (*TENSORFLOW_DTYPES, E8M0)
BY_CODE = {dtype.code: dtype for dtype in ALL}
BY_NAME = {dtype.name: dtype for dtype in ALL}
NUMBERS = {dtype.code: dtype for dtype in ALL if dtype.kind != "O"}
BYTE = BY_NAME["uint8"]


def name_of(code: int) -> str:
    """Return the name for a dtype code, even an unknown one, so that any tensor can be listed."""
    if code in BY_CODE:
        return BY_CODE[code].name
    return "resource" if code == 20 else f"unknown({code})"


def enum_name_of(code: int) -> str:
    """Return the name of a dtype code in TensorFlow's DataType enum, such as "DT_FLOAT"."""
    name = name_of(code)
    spellings = {"float32": "float", "float64": "double", "float16": "half"}
    return f"DT_{spellings.get(name, name).upper()}"


@functools.cache
def numpy_dtype(code: int) -> NumpyDType:
    dtype = BY_CODE[code]
    if dtype.kind == "O":
        return np.dtype(object)
    if dtype.name.startswith("q"):  # a struct of one named field, as in TensorFlow
        return np.dtype([(dtype.name, f"{dtype.kind}{dtype.itemsize}")])
    if dtype.is_from_ml_dtypes:
        import ml_dtypes  # slow to import, and seldom needed

        scalar_type: type[np.generic] = getattr(ml_dtypes, dtype.name)
        return np.dtype(scalar_type)
    return np.dtype(dtype.name)


@functools.lru_cache(maxsize=256)
def from_numpy(numpy_dtype: NumpyDType) -> DType | None:
    """Return the type that stores arrays of a NumPy dtype, or None. Objects count as strings."""
    if numpy_dtype.kind in "OSUT":
        return STRING
    dtype = BY_NAME.get(numpy_dtype.names[0] if numpy_dtype.names else numpy_dtype.name)
    if dtype is None:
        return None
    native = numpy_dtype if numpy_dtype.isnative else numpy_dtype.newbyteorder("=")
    return dtype if native == dtype.numpy else None


def resolve(spec: Any) -> DType:
    """Return the type for a name, an enum value, or a dtype of NumPy, TensorFlow or PyTorch."""
    spec = getattr(spec, "as_datatype_enum", spec)
    if type(spec).__module__ == "torch":
        spec = str(spec).removeprefix("torch.")
    if isinstance(spec, int):
        dtype = BY_CODE.get(spec)
    elif isinstance(spec, str) and spec in BY_NAME:
        dtype = BY_NAME[spec]
    else:
        try:
            dtype = None if spec is None else from_numpy(np.dtype(spec))
        except TypeError:
            dtype = None
    if dtype is None:
        raise UnimplementedError(f"{spec!r} is not a dtype that a checkpoint can hold")
    return dtype


# NumPy's dtypes for TensorFlow's quantized types.
qint8, quint8, qint16, quint16, qint32 = (
    BY_NAME[name].numpy for name in ("qint8", "quint8", "qint16", "quint16", "qint32")
)
