"""The `tsckpt` command. For the same in Python, see `tsckpt.tools`."""

import errno
import io
import os
import sys
from collections.abc import Sequence

from tsckpt._core.errors import (
    CheckpointError,
    DataLossError,
    DestinationExistsError,
    MissingFileError,
    NotACheckpointError,
    hint_of,
    text_of,
)
from tsckpt._core.text import printable
from tsckpt.cli._arguments import parser
from tsckpt.cli._reports import reword_with_flags
from tsckpt.tools._hints import REPLACE

__all__ = ["main"]

_DAMAGE, _COULD_NOT_RUN = 1, 2
_INTERRUPTED, _PIPE_CLOSED = 130, 141  # as a shell reports those signals
_PIPE_ERRNO = errno.EINVAL if sys.platform == "win32" else errno.EPIPE


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command. Gives 0, or 1 for damage or a difference, or 2 if it could not run.

    Wrong usage, `--help` and `--version` raise `SystemExit`, as argparse does.
    """
    sys.stdout, sys.stderr = sys.stdout or io.StringIO(), sys.stderr or io.StringIO()  # if closed
    options = parser().parse_args(arguments)
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")
    try:
        status: int = options.run(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except NotACheckpointError as error:
        return _fail(_COULD_NOT_RUN, str(error))
    except (DataLossError, MissingFileError) as error:
        can_salvage = options.command == "convert" and not options.salvage
        hint = ", and --salvage keeps the rest" if can_salvage else ""
        return _fail(_DAMAGE, str(error), f"`tsckpt verify` lists all damage{hint}.")
    except CheckpointError as error:
        return _fail(_COULD_NOT_RUN, text_of(error, reword_with_flags(hint_of(error))))
    except DestinationExistsError as error:
        return _fail(
            _COULD_NOT_RUN, f"{error.filename}: It exists already; {reword_with_flags(REPLACE)}"
        )
    except OSError as error:
        if error.errno == _PIPE_ERRNO and not error.filename:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit
            return _PIPE_CLOSED
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        return _fail(_COULD_NOT_RUN, message)
    except MemoryError:
        return _fail(_COULD_NOT_RUN, "there is not enough memory")
    return status


def _fail(status: int, *lines: str) -> int:
    print("tsckpt:", "\n".join(map(printable, lines)), file=sys.stderr)
    return status
