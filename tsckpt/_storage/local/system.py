"""This operating system's calls, and the errors by which it says "not there" and "cannot"."""

import contextlib
import errno
import sys
from collections.abc import Iterator

__all__ = ["ABSENT", "UNSUPPORTED", "calls", "ignoring"]

ABSENT = [errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG]
_KERNELS_ENOTSUPP = 524  # which NFS and Lustre let slip
UNSUPPORTED = [
    *(errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, _KERNELS_ENOTSUPP),
    *(errno.ENOTTY, errno.ESPIPE, errno.EPERM),
]

if sys.platform == "win32":
    from tsckpt._storage.local import windows as calls

    ABSENT.append(errno.EINVAL)  # no name there can have the "?" or "*" of a pattern
else:
    from tsckpt._storage.local import posix as calls


@contextlib.contextmanager
def ignoring(*codes: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in codes:
            raise
