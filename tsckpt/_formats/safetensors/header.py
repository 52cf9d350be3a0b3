"""The header of a safetensors file.

file = header size (8 bytes), header, payloads
header = JSON: {name: {"dtype", "shape", "data_offsets": [start, stop]}, "__metadata__": {...}}
"""

import json
import math
from typing import Any, NamedTuple

from tsckpt._core import dtypes
from tsckpt._core.errors import Subject
from tsckpt._core.limits import MAX_JSON_BYTES
from tsckpt._core.slices import Shape
from tsckpt._storage.source import SourceFile

METADATA_KEY = "__metadata__"
OWN_KEY = "tsckpt"  # within the metadata
SIZE_BYTES = 8
SPELLINGS = {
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
BY_SPELLING = {spelling: dtypes.BY_NAME[name] for name, spelling in SPELLINGS.items()}
FLOAT4 = BY_SPELLING["F4"]
_BITS = {word: 8 * dtype.itemsize for word, dtype in BY_SPELLING.items()}
_BITS |= {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}


class Label(NamedTuple):
    """What a header says that some bytes are."""

    dtype: str
    shape: Shape


def fits(dtype: str, shape: Shape, size: int) -> bool:
    """Any size fits a dtype that is newer than tsckpt."""
    return dtype not in _BITS or 8 * size == math.prod(shape) * _BITS[dtype]


def read_text(source: SourceFile) -> bytes:
    """Raises ValueError if it is too long."""
    subject = Subject("the header")
    size = int.from_bytes(source.read(0, SIZE_BYTES, subject), "little")
    if size > MAX_JSON_BYTES:
        raise ValueError(f"its header would be over the limit of {MAX_JSON_BYTES} bytes")
    return bytes(source.read(SIZE_BYTES, size, subject))


def parse(text: bytes) -> dict[str, Any]:
    """Raises ValueError unless it is an object."""
    try:
        parsed: dict[str, Any] = json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ValueError("its header nests too deeply") from None
    if not isinstance(parsed, dict):
        raise ValueError("its header is not a JSON object")
    return parsed


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(unique := dict(pairs)) < len(pairs):
        raise ValueError("its header has a name twice")
    return unique
