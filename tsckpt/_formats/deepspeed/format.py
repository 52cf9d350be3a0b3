"""DeepSpeed's ZeRO: a folder for each step, with a `torch.save` file or two from each rank."""

import os
import re
from collections import defaultdict

from tsckpt._core.errors import MissingFileError
from tsckpt._formats.base import BY_CONTENT, SHARDED, Format
from tsckpt._formats.reader import FormatReader, Location, ReadOptions
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.paths import join, name_of, split

_LATEST = "latest"  # a file in a run's folder that holds the name of a step's folder
_OWN_NAME = re.compile(r"[\w-]*(mp_rank_[0-9]+_|layer_[0-9]+[\w-]*-)(model|optim)_states\.pt")
_MAX_TAG_BYTES = 1024


class DeepSpeedFormat(Format):
    """The weights of a ZeRO checkpoint. Its prefix is the folder of a step."""

    name = "deepspeed"
    is_folder = True
    separator = "."

    def open(
        self, fs: ReadableFileSystem, location: Location, options: ReadOptions
    ) -> FormatReader:
        from tsckpt._formats.deepspeed.reader import DeepSpeedReader

        if location.prefix in location.files:  # a `latest` file that leads nowhere
            tag = _read_tag(fs, location.prefix)
            reason = f"this file names the step {tag!r:.200}, which has none of ZeRO's files"
            raise MissingFileError(reason, path=location.prefix)
        return DeepSpeedReader(fs, location, options)

    def find_sharded(self, fs: ReadableFileSystem, paths: list[str]) -> list[Location]:
        by_folder = defaultdict(list)
        for folder, name in map(split, paths):
            if _OWN_NAME.fullmatch(name):
                by_folder[folder].append(join(folder, name))
        return [
            Location(self.name, folder or ".", tuple(sorted(files)), SHARDED)
            for folder, files in by_folder.items()
            if any("zero_pp_rank_" in name_of(path) for path in files)
        ]

    def find_latest(self, fs: ReadableFileSystem, folder: str, names: list[str]) -> list[Location]:
        if _LATEST not in names or not fs.is_file(latest := join(folder, _LATEST)):
            return []
        tag = _read_tag(fs, latest)
        if re.fullmatch(r"[^/\\:\0]+", tag) and tag.strip("."):
            step = join(folder, tag)
            listed = fs.names_in(step) if fs.is_folder(step) else []
            if found := self.find_sharded(fs, [join(step, name) for name in listed]):
                return found
        # Other programs write such a file too. If it is DeepSpeed's, opening it says what is wrong.
        is_own = any(name == "zero_to_fp32.py" or name.startswith("global_step") for name in names)
        return [Location(self.name, latest, (latest,), BY_CONTENT + 1)] if is_own else []


def _read_tag(fs: ReadableFileSystem, path: str) -> str:
    """Return the name of the step that a `latest` file holds."""
    return os.fsdecode((fs.read_start(path, _MAX_TAG_BYTES) or b"")[:_MAX_TAG_BYTES]).strip()
