"""Validation and encoding of `metadata=`, the JSON object that a user saves with a checkpoint."""

import json
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.limits import MAX_JSON_BYTES, MAX_NESTING

Metadata: TypeAlias = dict[str, Any]


def checked_metadata(given: Any) -> Metadata:
    """Validate a user's metadata, and return a copy that has only JSON types."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise InvalidArgumentError(f"metadata must be a mapping, not a {type(given).__name__}")
    metadata: Metadata = _as_json(given, ())
    if len(encode_metadata(metadata)) > MAX_JSON_BYTES:
        raise InvalidArgumentError(f"metadata is limited to {MAX_JSON_BYTES:,} bytes of JSON")
    return metadata


def encode_metadata(metadata: Mapping[str, Any] | None) -> bytes:
    """Return metadata as compact JSON, or b"" if it is empty."""
    return json.dumps(metadata, separators=(",", ":")).encode() if metadata else b""


def decode_metadata(data: bytes) -> Metadata:
    """Parse stored metadata. Raise `ValueError` unless `encode_metadata` could have written it."""
    try:
        return checked_metadata(json.loads(data or b"{}"))
    except RecursionError:
        raise ValueError("it nests too deep") from None


def _as_json(value: Any, keys: tuple[Any, ...]) -> Any:
    """Return a copy of a value in JSON types. `keys` is its path in the metadata, for errors.

    The `json` module would silently turn keys into strings, and its errors do not say where.
    """
    if isinstance(value, np.bool | np.integer | np.floating):
        value = value.item()
    if len(keys) > MAX_NESTING:
        fault = f"nests more than {MAX_NESTING} deep"
    elif isinstance(value, int) and value.bit_length() > 2048:
        fault = "is too long a number"
    elif value is None or isinstance(value, str | int | float):
        return value
    elif isinstance(value, list | tuple):
        return [_as_json(item, (*keys, i)) for i, item in enumerate(value)]
    elif not isinstance(value, Mapping):
        fault = f"is a {type(value).__name__}, which JSON lacks; convert it, or put it in the state"
    elif bad_keys := [key for key in value if not isinstance(key, str)]:
        fault = f"has the key {bad_keys[0]!r:.100}, but JSON's keys are strings"
    else:
        return {key: _as_json(item, (*keys, key)) for key, item in value.items()}
    where = "".join(f"[{key!r:.100}]" for key in keys[:10])
    raise InvalidArgumentError(f"metadata{where} {fault}")
