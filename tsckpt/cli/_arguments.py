"""Defines the command line's arguments and help text."""

import argparse
import re
import textwrap
from collections.abc import Callable
from typing import Any

from tsckpt import __version__
from tsckpt._core import dtypes
from tsckpt._formats import registry
from tsckpt.cli import _commands

_OVERVIEW = """\
Look inside, check, compare and rewrite tensor checkpoints, and manage the
steps of a training run.

A checkpoint is given by its prefix, any of its files or its folder. It may be
TensorFlow's V1 or V2, a SavedModel, a file of torch.save, a folder of
torch.distributed.checkpoint, DeepSpeed, Orbax, safetensors or .npz.
No framework is needed.
"""
_EXAMPLES = """\
examples:
  tsckpt ls run/
  tsckpt steps run/
  tsckpt convert run/model model.safetensors --strip-optimizer
  tsckpt convert --help

exit status:
  0 for success, 1 for damage or a difference, 2 if the command could not run
"""
_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)
_APPEND: dict[str, Any] = {"action": "append", "default": []}
_FLOAT_TYPES = [dtype.name for dtype in dtypes.TENSORFLOW_DTYPES if dtype.is_float]


def parser() -> argparse.ArgumentParser:
    """Return the argument parser. It sets `run` to the function of the chosen command."""
    main = argparse.ArgumentParser(
        "tsckpt",
        description=_OVERVIEW,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    main.add_argument("--version", action="version", version=f"tsckpt {__version__}")
    commands = main.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(run: Callable[[Any], int], summary: str, *examples: str) -> Callable[..., object]:
        """Add the subcommand that `run` implements, and return its `add_argument`."""
        name = run.__name__
        subparser = commands.add_parser(
            name,
            help=summary,
            description=textwrap.fill(" ".join((run.__doc__ or "").split()), 78),
            epilog="\n  ".join(["examples:", *(f"tsckpt {name} {line}" for line in examples)]),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        subparser.set_defaults(run=run)
        subparser.add_argument("--json", action="store_true", help="print the result as JSON")
        return subparser.add_argument

    add = command(
        _commands.ls, "list the tensors", "run/", "run/model --tree --depth 2", "model.safetensors"
    )
    add("path", metavar="PATH")
    _add_filter_options(add)
    add("--tree", action="store_true", help="group by scope, with each scope's size")
    add("--depth", type=_parse_count, metavar="N", help="show only N levels of the tree")
    add("--keys", action="store_true", help="show TensorFlow 2's keys in full")
    add("--slices", action="store_true", help="show the slices that tensors are stored in")
    add("--shards", action="store_true", help="show the files, and which holds what")

    add = command(
        _commands.show,
        "show one tensor's values and statistics",
        "run/ enc/w",
        "run/ enc/w '[:2, -4:]'",
    )
    add("path", metavar="PATH")
    add("name", metavar="NAME", help="any name that ls shows for the tensor")
    add("part", metavar="PART", nargs="?", help="a NumPy-style index, such as '[0, 2:8]'")
    add(
        "--max-values",
        type=_parse_count,
        default=1000,
        metavar="N",
        help="abridge a part with more values (default: 1000)",
    )

    add = command(_commands.verify, "check every checksum", "run/", "run/model --finite")
    add("path", metavar="PATH")
    _add_filter_options(add)
    add("--finite", action="store_true", help="also find NaN and Inf")

    add = command(
        _commands.diff,
        "compare two checkpoints",
        "run/ckpt-1 run/ckpt-2",
        "run/ model.npz --atol 1e-6",
        "tf/model port.pt --rename /kernel .weight --transpose '*/kernel'",
    )
    add("a", metavar="A")
    add("b", metavar="B")
    _add_filter_options(add)
    _add_rename_and_transpose(add, "A")
    add("--rtol", type=float, default=0.0, help="the tolerance relative to B (default: 0)")
    add("--atol", type=float, default=0.0, help="the absolute tolerance (default: 0)")

    add = command(
        _commands.convert,
        "change the format, names or dtypes, or drop tensors",
        "run/ model.safetensors --strip-optimizer --plain-names",
        "pytorch_model.bin out/model.safetensors --max-shard-size 5GB",
        "run/ small/model --cast bfloat16",
        "run/model new/model --exclude 'head/*' --rename '^enc/' body/",
        "damaged/model rescued/model --salvage",
    )
    add("source", metavar="SRC")
    add("destination", metavar="DST", help="a prefix, or a .safetensors, .pt or .npz file")
    _add_filter_options(add)
    add(
        "--plain-names", action="store_true", help="use TensorFlow 2's variable names, not its keys"
    )
    _add_rename_and_transpose(add, "SRC")
    add(
        "--cast",
        choices=_FLOAT_TYPES,
        metavar="DTYPE",
        help="store float weights as this type, such as bfloat16; overflow is refused",
    )
    add("--strip-optimizer", action="store_true", help="leave out the optimizer's state, and text")
    add("--salvage", action="store_true", help="keep what is intact, and list the rest")
    add("--dry-run", action="store_true", help="show what would happen, and write nothing")
    _add_output_options(add)

    add = command(
        _commands.average,
        "average checkpoints",
        "run/ckpt-8 run/ckpt-9 --out mean/model",
        "run/ --last 3 --out mean/model",
    )
    add("sources", metavar="SRC", nargs="+")
    add("--out", metavar="DST", required=True, help="a prefix, or a .safetensors, .pt or .npz file")
    add("--last", type=_parse_count, metavar="N", help="take the last N steps of the run SRC")
    _add_output_options(add)

    add = command(_commands.steps, "list a run's steps", "run/", "s3://bucket/run --json")
    _add_run(add)

    add = command(_commands.pin, "keep a step from being pruned", "run/ 500", "run/ 500 --undo")
    _add_run(add)
    add("step", type=_parse_step, metavar="STEP")
    add("--undo", action="store_true", help="unpin it")

    add = command(_commands.rm, "remove steps from a run", "run/ 100 200", "run/ --after 500")
    _add_run(add)
    add("steps", type=_parse_step, metavar="STEP", nargs="*")
    add(
        "--after",
        type=_parse_step,
        metavar="STEP",
        help="remove all higher steps, so that the run resumes from this one",
    )

    add = command(
        _commands.cp,
        "copy a checkpoint as it is",
        "run/ckpt-500 s3://bucket/backup/",
        "run/ best/model",
        "s3://bucket/model.safetensors .",
    )
    add("source", metavar="SRC")
    add("destination", metavar="DST", help="a prefix, a file, or a folder that exists or ends in /")
    add("--checkpoint-name", metavar="NAME", help="the step's name in DST (default: its own)")
    add("--force", action="store_true", help="replace DST if it exists")
    return main


def _add_run(add: Callable[..., object]) -> None:
    add("run_path", metavar="RUN", help="the run's folder")
    add("--checkpoint-name", metavar="NAME", help="which steps, if several managers share RUN")


def _add_filter_options(add: Callable[..., object]) -> None:
    add("--include", metavar="GLOB", help="take only tensors that match (repeatable)", **_APPEND)
    add("--exclude", metavar="GLOB", help="leave out tensors that match (repeatable)", **_APPEND)


def _add_rename_and_transpose(add: Callable[..., object], source: str) -> None:
    add(
        "--rename",
        nargs=2,
        metavar=("PATTERN", "REPLACEMENT"),
        help=f"substitute a regular expression in the names of {source} (repeatable)",
        **_APPEND,
    )
    add(
        "--transpose",
        metavar="GLOB",
        help=f"reverse the axes of the tensors of {source} that match (repeatable)",
        **_APPEND,
    )


def _add_output_options(add: Callable[..., object]) -> None:
    add(
        "--format",
        choices=sorted(registry.writable_names()),
        help="the default is what DST's ending says, or else v2",
    )
    add(
        "--keep-text",
        action="store_true",
        help="keep a state's strings, bytes and paths, which may hold secrets",
    )
    add(
        "--max-shard-size",
        type=_parse_size,
        metavar="SIZE",
        help="split the data into files of this size, such as 500MB or 2GiB",
    )
    add("--force", action="store_true", help="replace DST if it exists")


def _parse_count(text: str) -> int:
    if not re.fullmatch("[0-9]{1,18}", text) or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def _parse_step(text: str) -> int:
    if not re.fullmatch("[0-9]{1,18}", text):
        raise argparse.ArgumentTypeError(f"expected a step's number, not {text!r}")
    return int(text)


def _parse_size(text: str) -> int:
    """Return the bytes in a size such as "500MB" or "2GiB"."""
    if match := _SIZE.fullmatch(text):
        power = " kmgt".index((match[2] or " ").lower())
        whole, _, fraction = match[1].partition(".")
        unit: int = (1024 if match[3] else 1000) ** power
        if size := int(int(whole + fraction) * unit // 10 ** len(fraction)):
            return size
    raise argparse.ArgumentTypeError(f"expected a size such as 500MB or 2GiB, not {text!r}")
