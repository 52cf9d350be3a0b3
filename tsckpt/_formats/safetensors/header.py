"""Reads, parses and validates the header of a safetensors file.

file   = header size (8 bytes), header, payloads
header = JSON: {name: {"dtype", "shape", "data_offsets": [start, stop]}, "__metadata__": {...}}
"""

import json
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tsckpt._core import dtypes
from tsckpt._core.errors import Subject
from tsckpt._core.limits import MAX_JSON_BYTES
from tsckpt._core.slices import Shape
from tsckpt._storage.source import SourceFile

METADATA_KEY = "__metadata__"
OWN_KEY = "tsckpt"  # within the metadata
SIZE_BYTES = 8
DTYPE_NAMES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float4_e2m1fn": "F4",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
BY_DTYPE_NAME = {spelling: dtypes.BY_NAME[name] for name, spelling in DTYPE_NAMES.items()}
FLOAT4 = BY_DTYPE_NAME["F4"]
_BITS = {name: 8 * dtype.itemsize for name, dtype in BY_DTYPE_NAME.items()}
_BITS |= {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
_DTYPE_NAME = re.compile("[A-Z][A-Z0-9_]*")
_MAX_DEPTH = 127  # of the library's JSON parser


class Label(NamedTuple):
    """A tensor's dtype and shape, as a header spells them."""

    dtype: str
    shape: Shape


def fits(dtype: str, shape: Shape, size: int) -> bool:
    """Return whether `size` bytes match the dtype and shape. Any size fits an unknown dtype."""
    return dtype not in _BITS or 8 * size == math.prod(shape) * _BITS[dtype]


def read_text(source: SourceFile) -> bytes:
    """Read the header's JSON text. Raise ValueError if it is too long."""
    subject = Subject("the header")
    size = int.from_bytes(source.read(0, SIZE_BYTES, subject), "little")
    if size > MAX_JSON_BYTES:
        raise ValueError(f"its header would be over the limit of {MAX_JSON_BYTES} bytes")
    return bytes(source.read(SIZE_BYTES, size, subject))


def parse(text: bytes) -> dict[str, Any]:
    """Parse the header. Raise ValueError unless it is a JSON object without duplicate keys."""
    try:
        parsed: dict[str, Any] = json.loads(text, object_pairs_hook=_unique_dict)
    except RecursionError:
        raise ValueError("its header nests too deeply") from None
    if not isinstance(parsed, dict):
        raise ValueError("its header is not a JSON object")
    return parsed


def _unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(unique := dict(pairs)) < len(pairs):
        raise ValueError("its header has a name twice")
    return unique


def library_rejections(text: bytes, file_size: int) -> Iterator[str]:
    """Yield the reasons why the safetensors library would reject a header that tsckpt accepts."""
    try:
        header = json.loads(
            text.decode(), parse_constant=_finite, parse_float=_finite, parse_int=_integer
        )
        json.dumps(header, ensure_ascii=False).encode()  # refuses half of a surrogate pair
    except ValueError as error:
        yield f"its header is not strict JSON in UTF-8: {error!s:.200}"
        return
    if _depth(header) > _MAX_DEPTH:
        yield f"its header nests more than {_MAX_DEPTH} deep"
    for key, value in (header.pop(METADATA_KEY, None) or {}).items():
        if not isinstance(value, str):
            yield f"the metadata {key!r:.200} is {value!r:.60}, and not a string"
    for name, fields in header.items():
        shape, (start, stop) = fields["shape"], fields["data_offsets"]
        if not all(map(_are_whole_numbers, (shape, fields["data_offsets"]))):
            yield f"the shape or the offsets of tensor {name!r} are not lists of whole numbers"
        elif not _DTYPE_NAME.fullmatch(fields["dtype"]):
            yield f"tensor {name!r} has the dtype {fields['dtype']!r:.60}"
        elif not fits(fields["dtype"], shape, stop - start):
            yield f"the bytes of tensor {name!r} do not fit its shape"
    end = max((fields["data_offsets"][1] for fields in header.values()), default=0)
    if (extra := file_size - SIZE_BYTES - len(text) - end) > 0:
        yield f"it has {extra:,} bytes after its last tensor"


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"it has the number {text:.30}")
    return number


def _integer(text: str) -> float:
    """Parse an integer as the library does, for which -0 and very long ones are floats."""
    return _finite(text) if text == "-0" or len(text) > 20 else int(text)


def _are_whole_numbers(items: Any) -> bool:
    return isinstance(items, list) and set(map(type, items)) <= {int}


def _depth(root: Any) -> int:
    depth, level = 0, [root]
    while containers := [value for value in level if isinstance(value, dict | list)]:
        level = [v for one in containers for v in (one.values() if isinstance(one, dict) else one)]
        depth += 1
    return depth
