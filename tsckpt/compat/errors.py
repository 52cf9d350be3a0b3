"""`tf.errors`: TensorFlow's names for tsckpt's error classes, and for `PermissionError`."""

from typing import TYPE_CHECKING

from tsckpt._core.errors import OUT_OF_RANGE
from tsckpt.compat._unsupported import unsupported_getattr
from tsckpt.errors import (
    CheckpointError,
    DataLossError,
    InvalidArgumentError,
    NotFoundError,
    UnimplementedError,
)

__all__ = [
    "DATA_LOSS",
    "INTERNAL",
    "INVALID_ARGUMENT",
    "NOT_FOUND",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "UNKNOWN",
    "DataLossError",
    "InternalError",
    "InvalidArgumentError",
    "NotFoundError",
    "OpError",
    "OutOfRangeError",
    "PermissionDeniedError",
    "UnimplementedError",
]

UNKNOWN, INVALID_ARGUMENT = CheckpointError.error_code, InvalidArgumentError.error_code
NOT_FOUND, DATA_LOSS = NotFoundError.error_code, DataLossError.error_code
UNIMPLEMENTED, INTERNAL = UnimplementedError.error_code, 13

OpError = CheckpointError
OutOfRangeError = DataLossError  # TensorFlow's error for a truncated data file
PermissionDeniedError = PermissionError


class InternalError(UnimplementedError):
    """Raised by `get_tensor` for a variant, as in TensorFlow. `tsckpt.load` can read variants.

    Its `error_code` is 13.
    """

    error_code = INTERNAL


if not TYPE_CHECKING:  # or type checkers would accept any attribute
    __getattr__ = unsupported_getattr("tensorflow.errors")
