"""The errors and the warning of tsckpt. Operating system failures stay plain `OSError`.

The errors derive from `CheckpointError`, and have its attributes `path`, `tensor`, `reason` and
`error_code`. Each specific error is also the built-in exception that Python code would expect.
"""

from tsckpt._core.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    DataLossError,
    InvalidArgumentError,
    MismatchError,
    MismatchWarning,
    NotFoundError,
    TensorNotFoundError,
    UnimplementedError,
)

__all__ = [
    "CheckpointError",
    "CheckpointNotFoundError",
    "DataLossError",
    "InvalidArgumentError",
    "MismatchError",
    "MismatchWarning",
    "NotFoundError",
    "TensorNotFoundError",
    "UnimplementedError",
]

for _name in __all__:  # so that tracebacks and pickles use the names that users can import
    globals()[_name].__module__ = __name__
