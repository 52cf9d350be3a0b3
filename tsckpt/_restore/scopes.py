"""Expands the names that a caller asks for. One that is no tensor's may be a scope of several."""

import bisect
import functools
from collections.abc import Iterable

from tsckpt._formats.reader import FormatReader

_SEPARATORS = "/."


def tensors_named(reader: FormatReader, names: Iterable[str] | None) -> Iterable[str]:
    """Return the distinct tensors that `names` select, or all tensors if it is None.

    A name that no tensor has selects those that continue it with "/" or ".". Raises if a name
    selects nothing, or if a tensor that it could select is known to be missing.
    """
    if names is None:
        reader.require_none_missing()
        return reader.entries
    in_order = functools.cache(lambda: sorted(reader.entries))
    found: dict[str, None] = {}
    for name in names:
        if name in reader.entries:
            found[name] = None
            continue
        starts = (name,) if name.endswith(tuple(_SEPARATORS)) else [name + s for s in _SEPARATORS]
        if not (within := [one for start in starts for one in _starting(in_order(), start)]):
            reader.entry(name)  # raises, and suggests similar names
        reader.require_none_missing(tuple(starts))
        found |= dict.fromkeys(within)
    return found


def _starting(names: list[str], start: str) -> list[str]:
    """Return the names in a sorted list that begin with `start`."""
    first = bisect.bisect_left(names, start)
    return names[first : bisect.bisect_right(names, start, key=lambda name: name[: len(start)])]
