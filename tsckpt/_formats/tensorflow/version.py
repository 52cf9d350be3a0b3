"""The Version message that V1 and V2 carry: 1 producer, 2 min_consumer, 3 bad_consumers*."""

from tsckpt._core import messages
from tsckpt._core.errors import InvalidArgumentError

CURRENT = b"\x08\x01"


def check(version: bytes, path: str) -> None:
    """Raise if an encoded Version message excludes readers of version 1, such as tsckpt."""
    if version not in (CURRENT, b""):  # the usual two spare us importing protobuf
        message = messages.parse("VersionDef", version)
        if message.min_consumer > 1 or 1 in message.bad_consumers:
            raise InvalidArgumentError(
                f"it was written in version {message.producer} of the format, "
                "and says that readers of version 1 must not read it",
                path=path,
            )
