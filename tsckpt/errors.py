"""What tsckpt raises. Failures of the operating system stay plain `OSError`."""

from tsckpt._core.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    DataLossError,
    InvalidArgumentError,
    NotFoundError,
    TensorNotFoundError,
    UnimplementedError,
)

__all__ = [
    "CheckpointError",
    "CheckpointNotFoundError",
    "DataLossError",
    "InvalidArgumentError",
    "NotFoundError",
    "TensorNotFoundError",
    "UnimplementedError",
]

for _name in __all__:  # tracebacks and pickles then give the names that users can import
    globals()[_name].__module__ = __name__
