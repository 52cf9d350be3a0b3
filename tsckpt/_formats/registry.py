"""The formats that tsckpt knows, and the choice of the one to write at a path."""

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._formats.base import Format
from tsckpt._formats.dcp.format import DcpFormat
from tsckpt._formats.deepspeed.format import DeepSpeedFormat
from tsckpt._formats.npz.format import NpzFormat
from tsckpt._formats.orbax.format import OrbaxFormat
from tsckpt._formats.pytorch.format import PytorchFormat
from tsckpt._formats.reader import FormatReader
from tsckpt._formats.safetensors.format import SafetensorsFormat
from tsckpt._formats.tensorflow import files
from tsckpt._formats.tensorflow.v1.format import V1
from tsckpt._formats.tensorflow.v2.format import V2
from tsckpt._storage.base import ReadableFileSystem

# Where several recognise a path, the first wins.
FORMATS: list[Format] = [
    *(V2, V1, SafetensorsFormat(), DcpFormat(), PytorchFormat(), NpzFormat()),
    *(DeepSpeedFormat(), OrbaxFormat()),
]


def named(name: str) -> Format:
    return next(format for format in FORMATS if format.name == name)


def writable_names() -> list[str]:
    return [format.name for format in FORMATS if format.can_write]


def choose_format(fs: ReadableFileSystem, path: str, name: str | None) -> Format:
    """Return the format to write at a path: the one named, or else the one of its suffix, or V2."""
    files.require_usable_prefix(fs, path)
    by_suffix = next((one for one in FORMATS if one.can_write and one.has_suffix(path)), None)
    if name is None:
        return by_suffix or V2
    if name not in writable_names():
        choices = ", ".join(map(repr, writable_names()))
        raise InvalidArgumentError(f"format must be one of {choices}, not {name!r}")
    format = named(name)
    if by_suffix is not (format if format.suffix else None):
        hint = f"end the name with {format.suffix}" if format.suffix else "choose another prefix"
        raise InvalidArgumentError(f"this ending does not suit {name}; {hint}", path=path)
    return format


def usual_format_of(path: str) -> str | None:
    """Return the name of the format that files with this ending usually have, if there is one."""
    return next((one.name for one in FORMATS if path.lower().endswith(one.usual_suffixes)), None)


def is_occupied(fs: ReadableFileSystem, prefix: str, format: Format) -> bool:
    """Return whether a save in that format would replace a checkpoint or a file."""
    return any(map(fs.is_file, format.paths_at(fs, prefix))) or bool(files.find(fs, prefix))


def format_of(reader: FormatReader) -> Format:
    return named(reader.location.format)
