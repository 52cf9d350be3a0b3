"""Collects the differences between a template and a checkpoint, and words them as one message."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from tsckpt._core.errors import (
    REASON_ONLY,
    InvalidArgumentError,
    InvalidArgumentMismatchError,
    MismatchError,
    MismatchWarning,
    TensorNotFoundError,
    TensorNotFoundMismatchError,
)
from tsckpt._core.text import printable
from tsckpt._values.read_queue import ReadQueue

LEFT_OVER = "it is left over, as into has no place for it"
NO_CONTAINER = "it is one value, but into has a container there"
_MAX_LISTED = 10


class Mismatch(NamedTuple):
    """One difference. Its reason is None if the checkpoint lacks the path."""

    path: str | None
    reason: str | None
    options: tuple[str, ...] = ()  # the arguments of `load` that would make it fit, together


class UnfitTensorError(InvalidArgumentError):
    """A tensor does not fit as it is, but would with those `options` of `load`."""

    def __init__(self, reason: str, options: tuple[str, ...] = ()) -> None:
        super().__init__(reason)
        self.options = options


class Mismatches:
    """The differences between a template and a checkpoint, collected so one error can list them."""

    def __init__(self, found: Iterable[Mismatch] = ()) -> None:
        self.found = list(found)

    def __bool__(self) -> bool:
        return bool(self.found)

    def add(self, path: str | None, reason: str, options: tuple[str, ...] = ()) -> None:
        self.found.append(Mismatch(path, reason, options))

    def add_missing(self, path: str | None) -> None:
        self.found.append(Mismatch(path, None))

    def within(self, path: str | None) -> list[Mismatch]:
        """Return the mismatches at or under a path."""
        starts = ("",) if path is None else (f"{path}/", f"{path}.")
        return [one for one in self.found if one.path == path or str(one.path).startswith(starts)]

    def error(self, reads: ReadQueue, causes: list[Mismatch], unused: list[str]) -> MismatchError:
        """Return one error that lists these mismatches. `Diagnosis` describes the arguments."""
        first = self.found[0]
        kind = (
            TensorNotFoundMismatchError
            if _is_missing(reads, first)
            else InvalidArgumentMismatchError
        )
        reason = f"into does not match: {self._describe(reads)}"
        error = kind(reason, path=reads.path, tensor=first.path, wording=REASON_ONLY)
        vars(error).update(self._names(reads), _diagnosis=Diagnosis(causes, unused))
        return error

    def warning(self, reads: ReadQueue, remark: str) -> MismatchWarning:
        """Return the warning that a load has left out these mismatches."""
        message = f"{reads.path}: not all was loaded: {self._describe(reads)}{remark}"
        vars(warning := MismatchWarning(printable(message))).update(self._names(reads))
        return warning

    def _describe(self, reads: ReadQueue) -> str:
        texts = [_describe(reads, one) for one in self.found[:_MAX_LISTED]]
        if more := len(self.found) - len(texts):
            texts.append(f"and {more:,} more")
        return " | ".join(texts)

    def _names(self, reads: ReadQueue) -> dict[str, list[str]]:
        names: dict[str, dict[str, None]] = {"missing": {}, "unexpected": {}, "mismatched": {}}
        for one in self.found:
            kind = "unexpected" if one.reason == LEFT_OVER else "mismatched"
            names["missing" if _is_missing(reads, one) else kind][one.path or ""] = None
        return {kind: list(some) for kind, some in names.items()}


class Diagnosis(NamedTuple):
    """What a `MismatchError` carries for another try. It reaches all ranks with the error."""

    causes: list[Mismatch]  # those that failed the restore; an object might accept the others
    unused: list[str]  # the stored tensors that the template has no place for

    @staticmethod
    def of(error: MismatchError) -> Diagnosis:
        diagnosis: Diagnosis = vars(error)["_diagnosis"]
        return diagnosis


def _is_missing(reads: ReadQueue, mismatch: Mismatch) -> bool:
    return mismatch.reason is None and not reads.has(mismatch.path or "")


def _describe(reads: ReadQueue, mismatch: Mismatch) -> str:
    path, reason, _ = mismatch
    if reason is None:
        try:
            reads.describe(path or "")
        except TensorNotFoundError as error:  # it suggests names that are near
            return error.reason
        reason = "it is stored as one tensor, but into has an object there"
    return reason if path is None else f"tensor {path!r}: {reason}"
