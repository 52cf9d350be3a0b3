"""DeepSpeed's ZeRO: a folder for each step, with a `torch.save` file or two from each rank."""

import os
import re
from collections import defaultdict

from tsckpt._core.errors import MissingFileError
from tsckpt._formats.base import BY_CONTENT, SHARDED, Format
from tsckpt._formats.reader import FormatReader, Location, ReadOptions
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.paths import is_relative, join, name_of, split

_LATEST = "latest"  # a file in a run's folder that holds the name of a step's folder
_OWN_NAME = re.compile(
    r"(bf16_|fp16_)?(zero_pp|mp|layer|expert|expp)_.*[_-](model|optim)_states\.pt"
)
_WITHOUT_ZERO = "if it was saved without ZeRO, open its mp_rank_00_model_states.pt"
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
            raise MissingFileError(reason, path=location.prefix, hint=_WITHOUT_ZERO)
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
        """Return the step that the `latest` file names, or without that file, all steps."""
        # Other programs write such a file too. If it is DeepSpeed's, opening it says what is wrong.
        is_own = any(name == "zero_to_fp32.py" or name.startswith("global_step") for name in names)
        if _LATEST not in names or not fs.is_file(latest := join(folder, _LATEST)):
            return [one for name in names if is_own for one in self._step(fs, folder, name)]
        found = self._step(fs, folder, _read_tag(fs, latest))
        return found or [Location(self.name, latest, (latest,), BY_CONTENT)] * is_own

    def _step(self, fs: ReadableFileSystem, folder: str, tag: str) -> list[Location]:
        """Return the checkpoint in a run's subfolder, unless the tag leads out of the run."""
        is_within = is_relative(tag) and ".." not in re.split(r"[/\\]", tag)
        if not tag or "\0" in tag or not is_within or not fs.is_folder(step := join(folder, tag)):
            return []
        found = self.find_sharded(fs, [join(step, name) for name in fs.names_in(step)])
        return [location._replace(precedence=BY_CONTENT) for location in found]


def _read_tag(fs: ReadableFileSystem, path: str) -> str:
    """Return the name of the step that a `latest` file holds."""
    return os.fsdecode((fs.read_start(path, _MAX_TAG_BYTES) or b"")[:_MAX_TAG_BYTES]).strip()
