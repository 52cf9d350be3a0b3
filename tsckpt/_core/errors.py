"""The errors, which carry their facts as fields and make their text from them.

Code that knows only the cause raises just that. A caller that knows the file and the tensor adds
them with `about` or `add_context`.
"""

import contextlib
import copy
import sys
import warnings
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from tsckpt._core.text import printable

# A wording says how the text joins the tensor and the reason.
_USUAL_WORDING = "{subject}: {reason}"
AS_SENTENCE = "{subject} {reason}"
REASON_ONLY = "{reason}"  # for a reason that names the tensor itself
WHILE_SAVING = "cannot save {subject}: {reason}"

OUT_OF_RANGE = 11  # the error code for a file that is cut off

_MAX_QUOTED_LETTERS = 1000
_OVERWRITTEN = "the target was partly overwritten"


class CheckpointError(Exception):
    """The base of all of tsckpt's errors.

    `path` is the file or checkpoint at fault and `tensor` the tensor's name, each None where there
    is none. `reason` is the cause, in words. `error_code` is TensorFlow's number for the kind.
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
        wording: str = _USUAL_WORDING,
        hint: str = "",
    ) -> None:
        self.path, self.tensor, self.reason = path, tensor, " ".join(map(str, reason))
        self._wording, self._hint = wording, hint
        # TensorFlow's errors take several arguments, and code written for them passes those.
        super().__init__(*(reason if len(reason) != 1 else [text_of(self, hint)]))

    def __str__(self) -> str:
        # Messages quote paths that came from files, which must not be able to drive a terminal.
        return printable(" ".join(map(str, self.args)))

    @property
    def message(self) -> str:
        """The text, under the name that TensorFlow's errors have for it."""
        return str(self)


class NotFoundError(CheckpointError):
    """A checkpoint, one of its files or a tensor is not there."""

    error_code = 5


class CheckpointNotFoundError(NotFoundError, FileNotFoundError):
    """A checkpoint or one of its files is not there."""


class TensorNotFoundError(NotFoundError, KeyError):
    """The checkpoint has no tensor of that name."""


class InvalidArgumentError(CheckpointError, ValueError):
    """The request is malformed or ambiguous, or does not match what is stored."""

    error_code = 3


class DataLossError(CheckpointError, ValueError):
    """A file is damaged, or is not a checkpoint."""

    error_code = 15


class UnimplementedError(CheckpointError, NotImplementedError):
    """The request is sound, but the format or tsckpt cannot serve it."""

    error_code = 12


class MissingFileError(CheckpointNotFoundError):
    """The checkpoint is there, but one of its files is not."""


class ReplacedFileError(CheckpointNotFoundError):
    """A file of an open checkpoint has gone, or is another by now. That is no sign of damage."""


class NotACheckpointError(DataLossError, InvalidArgumentError):
    """A file is of some other kind. That is a mix-up, for all that TensorFlow calls it damage."""


class DestinationExistsError(FileExistsError):
    """Nothing is wrong but that a checkpoint would be replaced."""


_Error = TypeVar("_Error", bound=CheckpointError)


class Subject(NamedTuple):
    """What some bytes of a file hold: a tensor, one of its slices, or such as "the index"."""

    detail: str = ""  # which slice of the tensor, or without a tensor, all that there is to say
    tensor: str | None = None

    def error(
        self, kind: type[_Error], path: str, reason: str, wording: str = AS_SENTENCE
    ) -> _Error:
        if self.tensor is None:
            return kind(wording.format(subject=self.detail, reason=reason), path=path)
        if self.detail:
            wording = wording.replace("{subject}", f"{{subject}} ({self.detail})")
        return kind(reason, path=path, tensor=self.tensor, wording=wording)


def was_replaced(path: str, why_not_held: str = "") -> ReplacedFileError:
    return ReplacedFileError(
        f"this file was replaced or removed after the checkpoint was opened{why_not_held}; "
        "open the checkpoint again",
        path=path,
    )


def text_of(error: CheckpointError, hint: str) -> str:
    """The error's text, ending in that hint of a way out."""
    text = error.reason
    if error.tensor is not None:
        subject = f"tensor {error.tensor[:_MAX_QUOTED_LETTERS]!r}"
        text = error._wording.format(subject=subject, reason=text)
    if error.path is not None:
        text = f"{error.path}: {text}"
    return f"{text}; {hint}" if hint else text


def hint_of(error: CheckpointError) -> str:
    return error._hint


def warn(message: str) -> None:
    """Points at the user's own line, however deep in the package this is."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("tsckpt.", "functools")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)


def without_frames(error: _Error) -> _Error:
    """A copy to keep in a list, where the original's frames would keep their buffers alive."""
    return copy.copy(error)


def add_context(
    error: CheckpointError,
    path: str | None,
    tensor: str | None = None,
    wording: str = _USUAL_WORDING,
) -> None:
    """Leaves alone an error that has a path, since that is about some other file."""
    if error.path is None:
        error.path = path
        if error.tensor is None:
            error.tensor, error._wording = tensor, wording
        error.args = (text_of(error, error._hint),)


def note_overwritten(error: BaseException) -> None:
    """Makes any error say that it came after `into` had begun to change."""
    if has_overwritten(error):
        return
    vars(error)["_has_overwritten"] = True
    if isinstance(error, CheckpointError):
        error._hint = f"{error._hint}; {_OVERWRITTEN}" if error._hint else _OVERWRITTEN
        error.args = (text_of(error, error._hint),)
    elif isinstance(error, OSError) and error.strerror:
        error.strerror = f"{error.strerror}, and {_OVERWRITTEN}"
    else:
        error.add_note(f"tsckpt: {_OVERWRITTEN}")


def has_overwritten(error: BaseException) -> bool:
    return hasattr(error, "_has_overwritten")


@contextlib.contextmanager
def about(path: str, tensor: str | None = None, wording: str = _USUAL_WORDING) -> Iterator[None]:
    """Adds that context to the errors that are raised within."""
    try:
        yield
    except CheckpointError as error:
        add_context(error, path, tensor, wording)
        raise
