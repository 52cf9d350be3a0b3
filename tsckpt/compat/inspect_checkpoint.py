"""`python -m tsckpt.compat.inspect_checkpoint`, with the flags and output of TensorFlow's tool."""

import argparse
import math
import re
import signal
from collections.abc import Sequence
from typing import Any

import numpy as np

from tsckpt._core.errors import CheckpointError
from tsckpt._core.text import printable
from tsckpt._core.types import Path
from tsckpt.compat._reader import CheckpointReader
from tsckpt.compat.errors import InternalError

__all__ = ["main", "print_tensors_in_checkpoint_file"]


def print_tensors_in_checkpoint_file(
    file_name: Path,
    tensor_name: str | None,
    all_tensors: bool,
    all_tensor_names: bool = False,
    count_exclude_pattern: str = "",
) -> None:
    """Print a checkpoint's tensors. As in TensorFlow, errors are printed and not raised.

    Args:
        file_name: A V2 prefix, a V1 file, or a glob pattern of V1 shards.
        tensor_name: The tensor to print. If it is empty, all are listed without their values.
        all_tensors: Whether to print every tensor with its values instead.
        all_tensor_names: Whether to print every tensor's name, dtype and shape instead.
        count_exclude_pattern: A regular expression for names to leave out of the parameter count.

    Example:
        >>> import tsckpt
        >>> from tsckpt.compat.inspect_checkpoint import print_tensors_in_checkpoint_file
        >>> tsckpt.save("model", {"w": [1, 2]})
        >>> print_tensors_in_checkpoint_file("model", "w", all_tensors=False)
        tensor: w (int64) [2]
        [1 2]
        # Total number of params: 2
    """
    try:
        reader = CheckpointReader(file_name)
        shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
        prints_all = all_tensors or all_tensor_names
        if tensor_name and not prints_all and tensor_name not in shapes:
            print(f"Tensor {printable(tensor_name)} not found in checkpoint")
            return
        if not tensor_name and not prints_all:
            lines = reader.debug_string().decode(errors="surrogateescape").split("\n")
            print(*map(printable, lines), sep="\n")
        for name in sorted(shapes) if prints_all else filter(None, [tensor_name]):
            print(f"tensor: {printable(name)} ({dtypes[name].name}) {shapes[name]}")
            if all_tensors or not prints_all:
                _print_value(reader, name)
        _print_count(shapes, count_exclude_pattern)
    except BrokenPipeError:
        raise
    except (CheckpointError, OSError, re.error) as error:
        print(error)


def _print_value(reader: CheckpointReader, name: str) -> None:
    try:
        print(reader.get_tensor(name))
    except InternalError:
        print("<not convertible to a numpy dtype>")


def _print_count(shapes: dict[str, list[int]], pattern: str) -> None:
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    excluded = [size for name, size in sizes.items() if pattern and re.search(pattern, name)]
    if pattern:
        what = f"{len(excluded)} tensors ({sum(excluded)} params)"
        print(f"# Excluding {what} that match {pattern} when counting.")
    print(f"# Total number of params: {sum(sizes.values()) - sum(excluded)}")


def _set_print_option(text: str) -> None:
    """Apply one `--printoptions` item, such as "precision=3", to NumPy."""
    name, _, value = text.partition("=")
    kind = type(dict(np.get_printoptions()).get(name))
    if kind not in (bool, int, str):
        raise argparse.ArgumentTypeError(f"{text!r} does not set one of NumPy's print options")
    setting: Any = value.lower() in ("true", "t", "1") if kind is bool else kind(value)
    np.set_printoptions(**{name: setting})


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command-line tool.

    Args:
        arguments: The command-line arguments, by default `sys.argv[1:]`.

    Returns:
        The exit status: 1 if `--file_name` is missing, and otherwise 0.

    Example:
        >>> import tsckpt.compat.inspect_checkpoint
        >>> tsckpt.save("model", {"w": [1, 2]})
        >>> status = tsckpt.compat.inspect_checkpoint.main(["--file_name=model", "--all_tensors"])
        tensor: w (int64) [2]
        [1 2]
        # Total number of params: 2
    """
    parser = argparse.ArgumentParser("inspect_checkpoint", description="Prints a checkpoint.")
    add = parser.add_argument
    add("--file_name", default="", help="the checkpoint's prefix")
    add("--tensor_name", default="", help="print this tensor")
    add("--count_exclude_pattern", default="", help="leave names that match out of the total")
    for flag, what in ("--all_tensors", "value"), ("--all_tensor_names", "name"):
        add(
            flag,
            nargs="?",
            const=True,
            default=False,
            type=lambda text: text.lower() == "true",
            help=f"print every tensor's {what}",
        )
    add("--printoptions", nargs="*", type=_set_print_option, metavar="K=V", help="for NumPy")
    options = parser.parse_args(arguments)
    if not options.file_name:
        parser.print_usage()
        return 1
    del options.printoptions
    print_tensors_in_checkpoint_file(**vars(options))
    return 0


if __name__ == "__main__":
    if hasattr(signal, "SIGPIPE"):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # ends quietly under `head`
    raise SystemExit(main())
