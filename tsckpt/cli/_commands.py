"""One function for each command, which calls its tool, prints the result and returns the status.

Their docstrings are the descriptions in `--help`.
"""

import dataclasses
import re
import sys
from argparse import Namespace
from collections.abc import Iterable
from typing import Any

from tsckpt import tools
from tsckpt._core.errors import InvalidArgumentError, TensorNotFoundError
from tsckpt.cli import _listing, _reports
from tsckpt.cli._reports import with_flags
from tsckpt.cli._terminal import print_json, print_lines, progress_bar

_NAME_AND_PART = re.compile(r"(.+)(\[[^\[\]]*\])", re.DOTALL)


def ls(options: Namespace) -> int:
    """Lists each tensor's name, dtype, shape and size, without reading its values."""
    listing = tools.ls(options.path, slices=options.slices or options.shards, **_globs(options))
    if options.json:
        print_json(listing, **_listing.totals(listing))
    else:
        print_lines(_listing.lines(listing, options))
        _print_notes(listing.notes)
    return 0


def show(options: Namespace) -> int:
    """Shows a tensor's values, or a part of them, with their statistics and a histogram."""

    def summarise(name: str, part: str | None) -> tools.Summary:
        with progress_bar() as progress:
            index = _parse_index(part or "...")
            return tools.show(
                options.path, name, index, max_values=options.max_values, progress=progress
            )

    try:
        summary = summarise(options.name, options.part)
    except TensorNotFoundError:  # the name may have the part attached, as in "w[:2]"
        if options.part or not (joined := _NAME_AND_PART.fullmatch(options.name)):
            raise
        summary = summarise(joined[1], joined[2])
    if options.json:
        print_json(summary)
    else:
        print_lines(_reports.summary_lines(summary))
    return 0


def verify(options: Namespace) -> int:
    """Checks every checksum of a checkpoint, or of all in a folder, and lists all damage."""
    with progress_bar() as progress:
        verdict = tools.verify(
            options.path, finite=options.finite, progress=progress, **_globs(options)
        )
    if options.json:
        print_json(verdict, ok=verdict.ok)
    else:
        print_lines(_reports.verdict_lines(verdict, options.finite))
    return 0 if verdict.ok else 1


def diff(options: Namespace) -> int:
    """Lists the values that B adds (+), removes (-) and changes (~), whatever the formats."""
    with progress_bar() as progress:
        difference = tools.diff(
            options.a,
            options.b,
            rename=options.rename,
            transpose=options.transpose,
            rtol=options.rtol,
            atol=options.atol,
            progress=progress,
            **_globs(options),
        )
    if options.json:
        print_json(difference, same=difference.same)
    else:
        print_lines(_reports.difference_lines(difference))
        _print_notes(difference.notes)
    return 0 if difference.same else 1


def convert(options: Namespace) -> int:
    """Copies any checkpoint to V1, V2, .safetensors, .pt or .npz, changing it on the way."""
    with progress_bar() as progress:
        conversion = tools.convert(
            options.source,
            options.destination,
            plain_names=options.plain_names,
            rename=options.rename,
            transpose=options.transpose,
            cast=options.cast,
            strip_optimizer=options.strip_optimizer,
            salvage=options.salvage,
            dry_run=options.dry_run,
            progress=progress,
            **_globs(options),
            **_output_options(options),
        )
    return _report_conversion(conversion, options.json, options.dry_run)


def average(options: Namespace) -> int:
    """Writes the mean of the float weights. All else comes from the last checkpoint."""
    with progress_bar() as progress:
        conversion = tools.average(
            options.sources,
            options.out,
            last=options.last,
            progress=progress,
            **_output_options(options),
        )
    return _report_conversion(conversion, options.json, dry_run=False)


def steps(options: Namespace) -> int:
    """Lists a training run's steps, with their times, sizes, metrics and pins."""
    run = tools.steps(options.run_path, checkpoint_name=options.checkpoint_name)
    return _report_run(run, options.json, _reports.run_lines(run))


def pin(options: Namespace) -> int:
    """Keeps a step from being pruned or removed. The run's job may be running."""
    name, step = options.checkpoint_name, options.step
    run = tools.pin(options.run_path, step, undo=options.undo, checkpoint_name=name)
    line = f"{'unpinned' if options.undo else 'pinned'} step {step} of {run.path}"
    return _report_run(run, options.json, [line])


def rm(options: Namespace) -> int:
    """Removes steps from a run, or none if any is pinned. The run's job may be running."""
    name = options.checkpoint_name
    run = tools.rm(options.run_path, options.steps, after=options.after, checkpoint_name=name)
    return _report_run(run, options.json, [_reports.removal_line(run)])


def cp(options: Namespace) -> int:
    """Verifies a checkpoint and copies its files as they are, atomically, between any storages.

    A step that is copied to a folder is added to the run there, with its metrics.
    """
    with progress_bar() as progress:
        copied = tools.cp(
            options.source,
            options.destination,
            checkpoint_name=options.checkpoint_name,
            force=options.force,
            progress=progress,
        )
    if options.json:
        print_json(copied)
    else:
        print_lines([_reports.copy_line(copied)])
        _print_notes(copied.notes)
    return 0


def _report_run(run: tools.Run, as_json: bool, lines: Iterable[str]) -> int:
    run = dataclasses.replace(run, notes=list(map(with_flags, run.notes)))
    if as_json:
        print_json(run)
    else:
        print_lines(lines)
        _print_notes(run.notes)
    return 0


def _print_notes(notes: list[str]) -> None:
    """Print notes to standard error, after what has been printed to standard output."""
    sys.stdout.flush()
    print_lines((f"tsckpt: {note}" for note in notes), sys.stderr)


def _globs(options: Namespace) -> dict[str, Any]:
    return {"include": options.include, "exclude": options.exclude}


def _output_options(options: Namespace) -> dict[str, Any]:
    return {
        "format": options.format,
        "keep_text": options.keep_text,
        "max_shard_bytes": options.max_shard_size,
        "force": options.force,
    }


def _report_conversion(conversion: tools.Conversion, as_json: bool, dry_run: bool) -> int:
    conversion = dataclasses.replace(conversion, notes=list(map(with_flags, conversion.notes)))
    _print_notes(conversion.problems + conversion.notes)
    if as_json:
        print_json(conversion)
    else:
        print_lines(_reports.conversion_lines(conversion, dry_run))
    return 1 if conversion.problems else 0


def _parse_index(text: str) -> tuple[Any, ...]:
    """Parse text such as "[0, 2:8, ::-1]" into a NumPy index."""

    def item(word: str) -> Any:
        if word in ("...", "None"):
            return ... if word == "..." else None
        if ":" not in word:
            return int(word)
        return slice(*(int(number) if number.strip() else None for number in word.split(":")))

    inner = text.strip().removeprefix("[").removesuffix("]").strip().removesuffix(",")
    try:
        return tuple(item(word.strip()) for word in inner.split(","))
    except (ValueError, TypeError):
        raise InvalidArgumentError(f"{text!r} is not a part such as '[0, 2:8, ::-1]'") from None
