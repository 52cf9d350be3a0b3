"""The formats that tsckpt knows."""

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._formats.base import Format
from tsckpt._formats.dcp.format import DcpFormat
from tsckpt._formats.npz.format import NpzFormat
from tsckpt._formats.pytorch.format import PytorchFormat
from tsckpt._formats.reader import FormatReader
from tsckpt._formats.safetensors.format import SafetensorsFormat
from tsckpt._formats.tensorflow.v1.format import V1
from tsckpt._formats.tensorflow.v2.format import V2

# Where several recognise a path, the first has it.
FORMATS: list[Format] = [V2, V1, SafetensorsFormat(), DcpFormat(), PytorchFormat(), NpzFormat()]
DEFAULT: Format = V2


def named(name: str) -> Format:
    """For a name that came from a `Location`."""
    return next(format for format in FORMATS if format.name == name)


def writable_names() -> list[str]:
    return [format.name for format in FORMATS if format.can_write]


def writable(name: str) -> Format:
    """For a name that came from the user."""
    if name not in writable_names():
        choices = ", ".join(map(repr, writable_names()))
        raise InvalidArgumentError(f"format must be one of {choices}, not {name!r}")
    return named(name)


def chosen_by_ending(path: str) -> Format | None:
    """The format that writing to this path asks for."""
    return next((one for one in FORMATS if one.can_write and one.has_ending(path)), None)


def format_of(reader: FormatReader) -> Format:
    return named(reader.location.format)
