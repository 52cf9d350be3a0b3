"""Collects the differences between a template and a checkpoint, so that one error lists them."""

from tsckpt._core.errors import (
    REASON_ONLY,
    CheckpointError,
    InvalidArgumentError,
    TensorNotFoundError,
)
from tsckpt._values.reader import Reader

LEFT_OVER = "it is left over, as into has no place for it"
NO_CONTAINER = "it is one value, but into has a container there"
_MAX_LISTED = 10


class Mismatches:
    """A list of paths, each with a reason, or with None if the checkpoint lacks it."""

    def __init__(self) -> None:
        self.found: list[tuple[str | None, str | None]] = []

    def __bool__(self) -> bool:
        return bool(self.found)

    def add(self, path: str | None, reason: str) -> None:
        self.found.append((path, reason))

    def add_missing(self, path: str | None) -> None:
        self.found.append((path, None))

    def within(self, path: str | None) -> "Mismatches":
        """Return those that concern the container at a path."""
        starts = ("",) if path is None else (f"{path}/", f"{path}.")
        inner = Mismatches()
        inner.found = [
            one for one in self.found if one[0] == path or str(one[0]).startswith(starts)
        ]
        return inner

    def error(self, reader: Reader, also: "Mismatches") -> CheckpointError:
        """Make the error that lists these, and then the others."""
        found = self.found + also.found
        errors = [_error(reader, path, reason) for path, reason in found[:_MAX_LISTED]]
        texts = [
            error.reason
            if isinstance(error, TensorNotFoundError) or error.tensor is None
            else f"tensor {error.tensor!r}: {error.reason}"
            for error in errors
        ]
        if more := len(found) - len(errors):
            texts.append(f"and {more:,} more")
        reason = f"into does not match: {' | '.join(texts)}"
        return type(errors[0])(
            reason, path=reader.path, tensor=errors[0].tensor, wording=REASON_ONLY
        )


def _error(reader: Reader, path: str | None, reason: str | None) -> CheckpointError:
    if reason is None:
        try:
            reader.describe(path or "")
        except TensorNotFoundError as error:  # it suggests names that are near
            return TensorNotFoundError(error.reason, tensor=path)
        reason = "it is stored as one tensor, but into has an object there"
    return InvalidArgumentError(reason, tensor=path)
