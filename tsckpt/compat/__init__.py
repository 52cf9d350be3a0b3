"""TensorFlow's names for reading and writing checkpoints: `from tsckpt import compat as tf`."""

import sys
from types import SimpleNamespace

from tsckpt.compat import errors, raw_ops, train
from tsckpt.compat._tensors import DType, Tensor, as_dtype, constant

__all__ = [
    "DType",
    "Tensor",
    "as_dtype",
    "bfloat16",
    "bool",
    "compat",
    "complex64",
    "complex128",
    "constant",
    "double",
    "dtypes",
    "errors",
    "float16",
    "float32",
    "float64",
    "half",
    "int8",
    "int16",
    "int32",
    "int64",
    "qint8",
    "qint16",
    "qint32",
    "quint8",
    "quint16",
    "raw_ops",
    "string",
    "train",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "variant",
]

dtypes = sys.modules[__name__]
compat = SimpleNamespace(v1=dtypes, v2=dtypes)  # TensorFlow's other namespaces are all this one

float16 = half = as_dtype("float16")
bfloat16 = as_dtype("bfloat16")
float32 = as_dtype("float32")
float64 = double = as_dtype("float64")
complex64, complex128 = map(as_dtype, ["complex64", "complex128"])
int8, int16, int32, int64 = map(as_dtype, ["int8", "int16", "int32", "int64"])
uint8, uint16, uint32, uint64 = map(as_dtype, ["uint8", "uint16", "uint32", "uint64"])
qint8, qint16, qint32 = map(as_dtype, ["qint8", "qint16", "qint32"])
quint8, quint16 = map(as_dtype, ["quint8", "quint16"])
bool, string, variant = map(as_dtype, ["bool", "string", "variant"])
