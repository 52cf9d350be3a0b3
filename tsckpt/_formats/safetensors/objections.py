"""What the safetensors library refuses in a file that tsckpt can read all the same."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from tsckpt._formats.safetensors.header import METADATA_KEY, SIZE_BYTES, fits

_DTYPE_WORD = re.compile("[A-Z][A-Z0-9_]*")
_MAX_DEPTH = 127  # of the library's JSON parser


def objections(text: bytes, file_size: int) -> Iterator[str]:
    """For a header that the catalog has accepted."""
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
        elif not _DTYPE_WORD.fullmatch(fields["dtype"]):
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
    return _finite(text) if text == "-0" or len(text) > 20 else int(text)


def _are_whole_numbers(items: Any) -> bool:
    return isinstance(items, list) and set(map(type, items)) <= {int}


def _depth(root: Any) -> int:
    depth, level = 0, [root]
    while containers := [value for value in level if isinstance(value, dict | list)]:
        level = [v for one in containers for v in (one.values() if isinstance(one, dict) else one)]
        depth += 1
    return depth
