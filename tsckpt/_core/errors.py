"""The error classes, and helpers that add context to an error as it propagates.

An error keeps its path, tensor and reason as fields, and builds its message from them. Low-level
code raises with just the reason. A caller that knows the file and the tensor adds them with
`error_context` or `add_context`.
"""

import contextlib
import copy
import sys
import warnings
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from tsckpt._core.text import printable

# Templates for `wording=`, which say how a message joins the tensor (the subject) and the reason.
_DEFAULT_WORDING = "{subject}: {reason}"
AS_SENTENCE = "{subject} {reason}"
REASON_ONLY = "{reason}"  # for a reason that names the tensor itself
WHILE_SAVING = "cannot save {subject}: {reason}"

OUT_OF_RANGE = 11  # TensorFlow's status code for a truncated file

_MAX_QUOTED_CHARS = 1000
_OVERWRITTEN = "the target was partly overwritten"


class CheckpointError(Exception):
    """The base class of all of tsckpt's errors. Operating system failures stay plain `OSError`.

    Attributes:
        path: The file or checkpoint at fault, or None.
        tensor: The name of the tensor at fault, or None.
        reason: The cause in words. The message is built from these three fields.
        error_code: TensorFlow's status code for this kind of error.

    Example:
        >>> import tsckpt
        >>> tsckpt.save("model", {"w": 1.0})
        >>> try:
        ...     tsckpt.load("model", "bias")
        ... except tsckpt.errors.CheckpointError as error:
        ...     print(error.path, error.tensor, error.error_code)
        model bias 5
    """

    path: str | None
    tensor: str | None
    reason: str
    error_code = 2

    def __init__(
        self,
        *reason: object,
        path: str | None = None,
        tensor: str | None = None,
        wording: str = _DEFAULT_WORDING,
        hint: str = "",
    ) -> None:
        self.path, self.tensor, self.reason = path, tensor, " ".join(map(str, reason))
        self._wording, self._hint = wording, hint
        # TensorFlow's errors take several arguments, and code written for them passes those.
        super().__init__(*(reason if len(reason) != 1 else [format_message(self, hint)]))

    def __str__(self) -> str:
        # Messages quote paths from untrusted files, which could hold terminal escape sequences.
        return printable(" ".join(map(str, self.args)))

    @property
    def message(self) -> str:
        """The same as `str(error)`. TensorFlow's errors have this attribute."""
        return str(self)


class NotFoundError(CheckpointError):
    """The base class of `CheckpointNotFoundError` and `TensorNotFoundError`. `error_code` is 5."""

    error_code = 5


class CheckpointNotFoundError(NotFoundError, FileNotFoundError):
    """Raised when a checkpoint, or one of its files, does not exist.

    It is also raised when an open checkpoint needs a file that has since been replaced. `path` is
    what was looked for. It is a `FileNotFoundError`, and its `error_code` is 5.
    """


class TensorNotFoundError(NotFoundError, KeyError):
    """Raised when a checkpoint has no tensor of the requested name.

    `tensor` is that name, and the message suggests similar ones. It is a `KeyError`, and its
    `error_code` is 5.
    """


class InvalidArgumentError(CheckpointError, ValueError):
    """Raised when a request is malformed or ambiguous, or does not match what is stored.

    Examples are a value that cannot be saved, a template of the wrong shape or dtype, and a folder
    with several checkpoints. It is a `ValueError`, for a bad index also an `IndexError`, and its
    `error_code` is 3.
    """

    error_code = 3


class DataLossError(CheckpointError, ValueError):
    """Raised when a file is damaged, or is not a checkpoint.

    `path` is the file, and `tensor` the tensor that was affected, if any. It is a `ValueError`. Its
    `error_code` is 15, or 11 if data lies beyond the end of a truncated file.
    """

    error_code = 15


class UnimplementedError(CheckpointError, NotImplementedError):
    """Raised when a request is valid, but the format or tsckpt does not support it.

    Examples are a dtype that the format lacks, and memory-mapping a tensor of strings. It is a
    `NotImplementedError`, and its `error_code` is 12.
    """

    error_code = 12


class MismatchError(CheckpointError):
    """Raised when the state in `into=` does not fit the checkpoint.

    If there are arguments that would load it, the message ends with them. The error is also a
    `TensorNotFoundError` if the first mismatch is a missing tensor, and otherwise an
    `InvalidArgumentError`. `tsckpt.transformers.Trainer` raises it for a model that has changed.

    Attributes:
        missing: The names that `into` has, and the checkpoint lacks.
        unexpected: The names that the checkpoint has, and `into` has no place for.
        mismatched: The names whose shape, dtype or kind of value does not fit.
    """

    missing: list[str]
    unexpected: list[str]
    mismatched: list[str]


class MismatchWarning(RuntimeWarning):
    """Issued once by a load with `strict=False`, for all that it has left out.

    Attributes:
        missing: The names that `into` has, and the checkpoint lacks.
        unexpected: The names that the checkpoint has, and `into` has no place for.
        mismatched: The names whose shape, dtype or kind of value does not fit.
    """

    missing: list[str]
    unexpected: list[str]
    mismatched: list[str]


class TensorNotFoundMismatchError(MismatchError, TensorNotFoundError):
    """A `MismatchError` that begins with a missing tensor."""


class InvalidArgumentMismatchError(MismatchError, InvalidArgumentError):
    """A `MismatchError` that begins with anything else."""


class MissingFileError(CheckpointNotFoundError):
    """The checkpoint exists, but one of its files does not."""


class ReplacedFileError(CheckpointNotFoundError):
    """A file of an open checkpoint was replaced or removed. This does not imply damage."""


class NotACheckpointError(DataLossError, InvalidArgumentError):
    """A file is of some other kind.

    That is the caller's mistake, but TensorFlow reports it as data loss, so this error is both.
    """


class DestinationExistsError(FileExistsError):
    """A tool refuses to overwrite a checkpoint without `force`."""


_Error = TypeVar("_Error", bound=CheckpointError)


class Subject(NamedTuple):
    """What an error is about: a tensor, one of its slices, or another part such as "the index"."""

    detail: str = ""  # which slice of the tensor, or with no tensor, the whole description
    tensor: str | None = None

    def error(
        self, kind: type[_Error], path: str, reason: str, wording: str = AS_SENTENCE
    ) -> _Error:
        """Return an error of class `kind` whose message names this subject."""
        if self.tensor is None:
            return kind(wording.format(subject=self.detail, reason=reason), path=path)
        if self.detail:
            wording = wording.replace("{subject}", f"{{subject}} ({self.detail})")
        return kind(reason, path=path, tensor=self.tensor, wording=wording)


def replaced_file_error(path: str, why_not_held: str = "") -> ReplacedFileError:
    """Return the error for a file that changed after opening. `why_not_held` extends its text."""
    return ReplacedFileError(
        f"this file was replaced or removed after the checkpoint was opened{why_not_held}; "
        "open the checkpoint again",
        path=path,
    )


def format_message(error: CheckpointError, hint: str) -> str:
    """Build an error's message from its fields, ending with `hint` on how to fix it."""
    text = error.reason
    if error.tensor is not None:
        subject = f"tensor {error.tensor[:_MAX_QUOTED_CHARS]!r}"
        text = error._wording.format(subject=subject, reason=text)
    if error.path is not None:
        text = f"{error.path}: {text}"
    return f"{text}; {hint}" if hint else text


def hint_of(error: CheckpointError) -> str:
    """Return the error's advice on how to fix it, or ""."""
    return error._hint


def warn(message: str | RuntimeWarning) -> None:
    """Issue a `RuntimeWarning` that points at the first caller outside tsckpt."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("tsckpt.", "functools")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)


def without_traceback(error: _Error) -> _Error:
    """Return a copy of an error without its traceback, whose frames would keep buffers alive."""
    return copy.copy(error)


def add_context(
    error: CheckpointError,
    path: str | None,
    tensor: str | None = None,
    wording: str = _DEFAULT_WORDING,
) -> None:
    """Add the path and tensor name to an error, in place.

    An error that already has a path is left alone, since it is about some other file.
    """
    if error.path is None:
        error.path = path
        if error.tensor is None:
            error.tensor, error._wording = tensor, wording
        error.args = (format_message(error, error._hint),)


def add_hint(error: CheckpointError, hint: str) -> None:
    """Add a remark to the end of an error's message, in place."""
    error._hint = f"{error._hint}; {hint}" if error._hint else hint
    error.args = (format_message(error, error._hint),)


def note_overwritten(error: BaseException) -> None:
    """Mark any exception, in its message too, as raised after `into` was partly overwritten."""
    if has_overwritten(error):
        return
    vars(error)["_has_overwritten"] = True
    if isinstance(error, CheckpointError):
        add_hint(error, _OVERWRITTEN)
    elif isinstance(error, OSError) and error.strerror:
        error.strerror = f"{error.strerror}, and {_OVERWRITTEN}"
    else:
        error.add_note(f"tsckpt: {_OVERWRITTEN}")


def has_overwritten(error: BaseException) -> bool:
    """Return whether `note_overwritten` has marked this exception."""
    return hasattr(error, "_has_overwritten")


@contextlib.contextmanager
def error_context(
    path: str, tensor: str | None = None, wording: str = _DEFAULT_WORDING
) -> Iterator[None]:
    """Apply `add_context` to any `CheckpointError` that is raised in the `with` block."""
    try:
        yield
    except CheckpointError as error:
        add_context(error, path, tensor, wording)
        raise
