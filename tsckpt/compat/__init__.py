"""A stand-in for TensorFlow's checkpoint API: `from tsckpt import compat as tf`.

It has TensorFlow's signatures, return types and exception names. To use it in code that you cannot
edit, see `install`.
"""

import sys
from typing import TYPE_CHECKING

from tsckpt.compat import errors, raw_ops, train
from tsckpt.compat._install import install, stub_module, stub_reader_module
from tsckpt.compat._tensors import DType, Tensor, as_dtype, cast, constant, device
from tsckpt.compat._unsupported import unsupported_getattr

__all__ = [
    "DType",
    "Tensor",
    "as_dtype",
    "bfloat16",
    "bool",
    "cast",
    "compat",
    "complex64",
    "complex128",
    "constant",
    "device",
    "double",
    "dtypes",
    "errors",
    "float16",
    "float32",
    "float64",
    "half",
    "install",
    "int8",
    "int16",
    "int32",
    "int64",
    "pywrap_tensorflow",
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
compat = stub_module("tensorflow.compat", v1=dtypes, v2=dtypes)  # both are this module
pywrap_tensorflow = stub_reader_module("tensorflow.python.pywrap_tensorflow")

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

if not TYPE_CHECKING:  # or type checkers would accept any attribute
    __getattr__ = unsupported_getattr("tensorflow")
