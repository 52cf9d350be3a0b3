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
    format_message,
    hint_of,
)
from tsckpt._core.text import printable
from tsckpt.cli._arguments import parser
from tsckpt.cli._reports import with_flags
from tsckpt.tools._hints import REPLACE

__all__ = ["main"]

_DAMAGE, _COULD_NOT_RUN = 1, 2
_INTERRUPTED, _PIPE_CLOSED = 130, 141  # as a shell reports those signals
_PIPE_ERRNO = errno.EINVAL if sys.platform == "win32" else errno.EPIPE


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one `tsckpt` command, print its output and return its exit status.

    Args:
        arguments: The command line, without the program's name. The default is `sys.argv[1:]`.

    Returns:
        0 for success, 1 for damage or a difference, and 2 if the command could not run. After
        Ctrl-C it is 130, and after a closed pipe 141.

    Raises:
        SystemExit: For wrong usage, `--help` and `--version`, as argparse does.

    Example:
        >>> import tsckpt, tsckpt.cli
        >>> tsckpt.save("model", {"w": [1.0, 2.0], "step": 7})
        >>> tsckpt.cli.main(["verify", "model"])
        model: OK, 2 tensors
        0
    """
    # Python sets a stream to None if the process was started with it closed.
    sys.stdout, sys.stderr = sys.stdout or io.StringIO(), sys.stderr or io.StringIO()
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
        return _fail(_COULD_NOT_RUN, format_message(error, with_flags(hint_of(error))))
    except DestinationExistsError as error:
        return _fail(_COULD_NOT_RUN, f"{error.filename}: It exists already; {with_flags(REPLACE)}")
    except OSError as error:
        if error.errno == _PIPE_ERRNO and not error.filename:
            # Python flushes standard output at exit, which would fail again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return _PIPE_CLOSED
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        return _fail(_COULD_NOT_RUN, message)
    except MemoryError:
        return _fail(_COULD_NOT_RUN, "there is not enough memory")
    return status


def _fail(status: int, *lines: str) -> int:
    """Print an error message to standard error, and return `status`."""
    print("tsckpt:", "\n".join(map(printable, lines)), file=sys.stderr)
    return status
