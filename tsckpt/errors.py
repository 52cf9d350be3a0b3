"""What tsckpt raises. Failures of the operating system stay plain `OSError`."""

from tsckpt._core.text import printable as _printable

__all__ = [
    "CheckpointError",
    "CheckpointNotFoundError",
    "DataLossError",
    "InvalidArgumentError",
    "NotFoundError",
    "TensorNotFoundError",
    "UnimplementedError",
]


class CheckpointError(Exception):
    """The base of all of tsckpt's errors."""

    def __str__(self) -> str:
        # Messages quote paths that came from files, which must not be able to drive a terminal.
        return _printable(" ".join(map(str, self.args)))

    @property
    def message(self) -> str:
        """The text, under the name that TensorFlow's errors have for it."""
        return str(self)


class NotFoundError(CheckpointError):
    """A checkpoint, one of its files or a tensor is not there."""


class CheckpointNotFoundError(NotFoundError, FileNotFoundError):
    """A checkpoint or one of its files is not there."""


class TensorNotFoundError(NotFoundError, KeyError):
    """The checkpoint has no tensor of that name."""


class InvalidArgumentError(CheckpointError, ValueError):
    """The request is malformed or ambiguous, or does not match what is stored."""


class DataLossError(CheckpointError, ValueError):
    """A file is damaged, or is not a checkpoint."""


class UnimplementedError(CheckpointError, NotImplementedError):
    """The request is sound, but the format or tsckpt cannot serve it."""
