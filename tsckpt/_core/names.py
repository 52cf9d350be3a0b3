"""Tensor names: conversion to and from stored bytes, and suggestions for misspelt ones."""

import bisect
import difflib
import itertools
from collections.abc import Iterator

from tsckpt._core.errors import REASON_ONLY, InvalidArgumentError, TensorNotFoundError
from tsckpt._core.limits import MAX_NAME_BYTES

_NEIGHBOURS_COMPARED = 500
_CHARS_COMPARED = 200


def decode_name(key: bytes) -> str:
    """Decode a stored name. Bytes that are not UTF-8 become lone surrogates, as in file names."""
    return key.decode("utf-8", "surrogateescape")


def decode_names(keys: list[bytes]) -> Iterator[str]:
    """Apply `decode_name` to many names, without a Python call for each."""
    return map(bytes.decode, keys, itertools.repeat("utf-8"), itertools.repeat("surrogateescape"))


def encode_name(name: str) -> bytes:
    """Encode a name for storage, and raise if it is invalid or too long."""
    try:
        key = name.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        raise InvalidArgumentError("its name is not valid Unicode") from None
    if len(key) > MAX_NAME_BYTES:
        raise InvalidArgumentError(f"its name is over the limit of {MAX_NAME_BYTES} bytes")
    return key


def tensor_not_found(path: str, name: str, names: list[str], hint: str = "") -> TensorNotFoundError:
    """Return the error for a name that is not among the sorted `names`.

    Without a `hint` for the end of its message, it suggests similar ones.
    """
    if not hint and (near := similar_names(str(name), names)):
        hint = f"; did you mean {' or '.join(map(repr, near))}?"
    reason = f"there is no tensor {name!r}{hint}"
    return TensorNotFoundError(reason, path=path, tensor=str(name), wording=REASON_ONLY)


def similar_names(wanted: str, names: list[str]) -> list[str]:
    """Return up to three of the sorted `names` that resemble `wanted`, for "did you mean".

    Only its neighbours in sort order get a fuzzy comparison, so that a failed lookup stays cheap.
    """
    folded = wanted.removesuffix(":0").casefold()
    containing = sorted((name for name in names if folded in name.casefold()), key=len)
    at = bisect.bisect(names, wanted)
    neighbours = names[max(at - _NEIGHBOURS_COMPARED, 0) : at + _NEIGHBOURS_COMPARED]
    by_suffix = {name[-_CHARS_COMPARED:]: name for name in neighbours}
    similar = difflib.get_close_matches(wanted[-_CHARS_COMPARED:], by_suffix)
    return list(dict.fromkeys([*containing[:2], *map(by_suffix.__getitem__, similar)]))[:3]
