"""The header of a safetensors file.

file = header size (8 bytes), header, payloads
header = JSON: {name: {"dtype", "shape", "data_offsets": [start, stop]}, "__metadata__": {...}}
"""

import json
from typing import Any

from tsckpt._core import dtypes
from tsckpt._core.errors import Subject
from tsckpt._core.limits import MAX_JSON_BYTES
from tsckpt._storage.source import Source

METADATA_KEY = "__metadata__"
SPELLINGS = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
BY_SPELLING = {spelling: dtypes.BY_NAME[name] for name, spelling in SPELLINGS.items()}


def read_json(source: Source, offset: int, size: int) -> dict[str, Any]:
    """Raises ValueError unless it is an object."""
    if size > MAX_JSON_BYTES:
        raise ValueError(f"its header would be over the limit of {MAX_JSON_BYTES} bytes")
    try:
        parsed: dict[str, Any] = json.loads(
            source.read(offset, size, Subject("the header")), object_pairs_hook=_without_repeats
        )
    except RecursionError:
        raise ValueError("its header nests too deeply") from None
    if not isinstance(parsed, dict):
        raise ValueError("its header is not a JSON object")
    return parsed


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(unique := dict(pairs)) < len(pairs):
        raise ValueError("its header has a name twice")
    return unique
