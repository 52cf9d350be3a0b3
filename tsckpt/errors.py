"""What tsckpt raises. Failures of the operating system stay plain `OSError`."""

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
        message = " ".join(map(str, self.args))
        return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in message)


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
