"""The file names of a shard set. For the base path `model.safetensors`, they are usually:

    model.safetensors.index.json             the shard index, which maps each tensor to its shard
    model-00001-of-00003.safetensors, ...    the shards

A variant, such as `model.fp16.safetensors`, has the index `model.safetensors.index.fp16.json`.
"""

import contextlib
import re
from collections.abc import Iterable
from typing import NamedTuple

from tsckpt._core.limits import MAX_SHARDS
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.paths import join, split

INDEX_NAME = re.compile(r"(.*[._-])?index(\..+)?\.json", re.DOTALL)  # perhaps with a variant
_VARIANT = re.compile(r"(?P<stem>[^.]*model)\.(?P<variant>.+)(?P<suffix>\.[^.]+)")
_VARIANT_INDEX = re.compile(
    r"(?P<stem>[^.]*model)(?P<suffix>\.[^.]+)\.index\.(?P<variant>.+)\.json"
)
INDEX_SUFFIX = ".index.json"
_NUMBERED = re.compile(r"(|.*\D)([0-9]{1,9})-of-([0-9]{1,9})(\.[^-]*)", re.DOTALL)
_USUAL_DIGITS = 5


class ShardPattern(NamedTuple):
    """The parts of a file name that all shards of a set have in common."""

    folder: str
    stem: str  # before a shard's own number
    count_text: str
    tail: str  # the extension, and any variant before it

    @property
    def base(self) -> str:
        """The path that the checkpoint would have as one file."""
        return join(self.folder, self.stem.rstrip("-_.").removesuffix(self.tail) + self.tail)

    def path(self, number: int, digits: int = _USUAL_DIGITS) -> str:
        return join(self.folder, f"{self.stem}{number:0{digits}}-of-{self.count_text}{self.tail}")

    def paths(self, present: Iterable[str]) -> tuple[str, ...]:
        """Return the paths of all shards in the set, given at least one that is present.

        Some programs number shards from 0, and may then write one more than the count says.
        """
        numbers = {
            shard[1]: path for path in present if (shard := _parse(path)) and shard[0] == self
        }
        known = {int(text): path for text, path in numbers.items()}
        first, digits = 0 if 0 in known else 1, min(map(len, numbers))
        wanted = sorted({*range(first, first + int(self.count_text)), *known})
        return tuple(known.get(number) or self.path(number, digits) for number in wanted)


def shard_pattern(path: str) -> ShardPattern | None:
    """Return the set that a path belongs to, or None if it is not named like a shard."""
    return shard[0] if (shard := _parse(path)) else None


def _parse(path: str) -> tuple[ShardPattern, str] | None:
    """Split a shard's path into its set and its own number, as text."""
    folder, name = split(path)
    if not (match := _NUMBERED.fullmatch(name)):
        return None
    stem, number, count, tail = match.groups()
    is_shard = len(number) > 3 or stem[:-1].endswith("model")  # unlike "epoch-3-of-10"
    if is_shard and int(number) <= int(count) <= MAX_SHARDS:
        return ShardPattern(folder, stem, count, tail), number
    return None


def index_paths(base: str) -> list[str]:
    """Return the paths that a set's index may have. The first is where transformers looks."""
    folder, name = split(base)
    if match := _VARIANT.fullmatch(name):
        return [
            join(folder, match.expand(r"\g<stem>\g<suffix>.index.\g<variant>.json")),
            base + INDEX_SUFFIX,
        ]
    return [base + INDEX_SUFFIX]


def base_of_index(path: str) -> str | None:
    """Return the path that an index's checkpoint would have as one file, if its name shows it."""
    folder, name = split(path)
    if match := _VARIANT_INDEX.fullmatch(name):
        return join(folder, match.expand(r"\g<stem>.\g<variant>\g<suffix>"))
    return path.removesuffix(INDEX_SUFFIX) if name.endswith(INDEX_SUFFIX) else None


def without_variant(base: str) -> str:
    """Return `model.safetensors` for `model.fp16.safetensors`."""
    folder, name = split(base)
    match = _VARIANT.fullmatch(name)
    return join(folder, match["stem"] + match["suffix"]) if match else base


def shard_paths(base: str, count: int) -> list[str]:
    """Return the paths that tsckpt gives the shards of a set that it writes."""
    folder, name = split(base)
    stem, dot, suffix = name.rpartition(".")
    numbered = ShardPattern(folder, f"{stem}-", f"{count:0{_USUAL_DIGITS}}", dot + suffix)
    return [numbered.path(number) for number in range(1, count + 1)]


def paths_in(fs: ReadableFileSystem, folder: str) -> list[str]:
    """Return a folder's visible paths, or none if listing is forbidden, as on a web server."""
    with contextlib.suppress(PermissionError):
        return [join(folder, name) for name in sorted(fs.names_in(folder)) if name[:1] != "."]
    return []
