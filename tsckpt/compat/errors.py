"""`tf.errors`. These are tsckpt's own classes, or Python's."""

from tsckpt.errors import (
    CheckpointError,
    DataLossError,
    InvalidArgumentError,
    NotFoundError,
    UnimplementedError,
)

__all__ = [
    "DataLossError",
    "InternalError",
    "InvalidArgumentError",
    "NotFoundError",
    "OpError",
    "OutOfRangeError",
    "PermissionDeniedError",
    "UnimplementedError",
]

OpError = CheckpointError
OutOfRangeError = DataLossError  # TensorFlow's error for a data file that is cut off
PermissionDeniedError = PermissionError


class InternalError(UnimplementedError):
    """The tensor is a variant, which TensorFlow's reader does not give. `tsckpt.load` does."""
