"""Translates the errors of storage clients into `OSError`s, whose errno says whether to retry."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from http import HTTPStatus

from tsckpt._core.errors import CheckpointError
from tsckpt._storage.retry import TRANSIENT

# aiohttp, botocore, azure-core, requests and httpx share no base class, and any may be absent.
_NETWORK_ERROR = re.compile(
    "Connect|Timeout|Payload|IncompleteRead|Transport|HTTPClientError|ResponseParserError"
    "|Service(Request|Response)Error"
)
_PERMANENT_NETWORK_ERROR = re.compile("SSL|Certificate")
_ERRNOS_BY_STATUS = {
    **dict.fromkeys((401, 403), errno.EACCES),
    **dict.fromkeys((404, 410), errno.ENOENT),
    **dict.fromkeys((408, 429, 500, 502, 503, 504), errno.EBUSY),
    416: errno.ERANGE,
    507: errno.ENOSPC,
}
_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_MAX_CAUSES = 8


@contextlib.contextmanager
def translated(path: str) -> Iterator[None]:
    """Re-raise a client library's error as an `OSError` about `path`, if it is recognised."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        if (os_error := _to_os_error(error, path)) is None:
            raise
        raise os_error from error


def _to_os_error(error: BaseException, path: str) -> OSError | None:
    """Return the `OSError` that corresponds to `error`, or None.

    This looks at the error's causes too, as fsspec reports any HTTP failure as `FileNotFoundError`.
    """
    causes = [error]
    while (cause := causes[-1].__cause__) and len(causes) < _MAX_CAUSES:
        causes.append(cause)
    for cause in causes:
        kinds = " ".join(kind.__name__ for kind in type(cause).__mro__)
        if status := _status_of(cause):
            # Only S3's message is used: an HTTP client's would reveal a token in the URL.
            response = getattr(cause, "response", None)
            detail = response["Error"].get("Message") if isinstance(response, dict) else None
            is_timeout = isinstance(error, TimeoutError)  # S3 reports these with status 400
            code = errno.ETIMEDOUT if is_timeout else _ERRNOS_BY_STATUS.get(status, errno.EIO)
            return OSError(code, f"HTTP {status}: {detail or _PHRASES.get(status)}", path)
        if isinstance(cause, OSError) and cause.errno in TRANSIENT:
            return OSError(cause.errno, cause.strerror, path)
        if _NETWORK_ERROR.search(kinds):
            code = errno.ETIMEDOUT if "Timeout" in kinds else errno.ECONNRESET
            code = errno.EIO if _PERMANENT_NETWORK_ERROR.search(kinds) else code
            return OSError(code, f"{type(cause).__name__}: {str(cause) or os.strerror(code)}", path)
    if type(error) is OSError and str(error).startswith("Forbidden"):  # gcsfs's 403
        return OSError(errno.EACCES, str(error), path)
    if isinstance(error, FileNotFoundError) and any(map(_is_from_aiohttp, causes)):
        return OSError(errno.EIO, type(causes[-1]).__name__, path)
    return None


def _status_of(error: BaseException) -> int | None:
    """Return the HTTP error status in any client library's exception, or None."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        attributes = [(error, "status"), (error, "status_code"), (response, "status_code")]
        statuses = (getattr(owner, name, None) for owner, name in [*attributes, (error, "code")])
        status = next(filter(None, statuses), None)
    return status if isinstance(status, int) and 400 <= status < 600 else None


def _is_from_aiohttp(error: BaseException) -> bool:
    return type(error).__module__.startswith("aiohttp")
