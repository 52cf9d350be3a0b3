"""Tensor names as the bytes that files hold."""

import itertools
from collections.abc import Iterator

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.limits import MAX_NAME_BYTES


def decode_name(key: bytes) -> str:
    """Bytes that are not UTF-8 survive as lone surrogates, as in Python's file names."""
    return key.decode("utf-8", "surrogateescape")


def decode_names(keys: list[bytes]) -> Iterator[str]:
    return map(bytes.decode, keys, itertools.repeat("utf-8"), itertools.repeat("surrogateescape"))


def encode_name(name: str) -> bytes:
    try:
        key = name.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        raise InvalidArgumentError("its name is not valid Unicode") from None
    if len(key) > MAX_NAME_BYTES:
        raise InvalidArgumentError(f"its name is over the limit of {MAX_NAME_BYTES} bytes")
    return key
