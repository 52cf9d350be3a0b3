"""A name that no tensor has may stand for all that begin with it, up to a "/" or a dot."""

import bisect
import functools
from collections.abc import Iterable

from tsckpt._formats.reader import FormatReader

_SEPARATORS = "/."


def tensors_named(reader: FormatReader, names: Iterable[str] | None) -> Iterable[str]:
    """Each tensor once, or by default all. Raises unless none that could be meant is missing."""
    if names is None:
        reader.require_whole()
        return reader.entries
    in_order = functools.cache(lambda: sorted(reader.entries))
    found: dict[str, None] = {}
    for name in names:
        if name in reader.entries:
            found[name] = None
            continue
        starts = (name,) if name.endswith(tuple(_SEPARATORS)) else [name + s for s in _SEPARATORS]
        if not (within := [one for start in starts for one in _starting(in_order(), start)]):
            reader.entry(name)  # raises, with the names that are near
        reader.require_whole(tuple(starts))
        found |= dict.fromkeys(within)
    return found


def _starting(names: list[str], start: str) -> list[str]:
    first = bisect.bisect_left(names, start)
    return names[first : bisect.bisect_right(names, start, key=lambda name: name[: len(start)])]
