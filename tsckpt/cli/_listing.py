"""Formats the result of `ls` as text."""

import json
import math
import os
import re
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Iterator

from tsckpt._core.limits import MAX_NESTING
from tsckpt._core.text import counted
from tsckpt.cli._terminal import format_size, table, terminal_width
from tsckpt.tools import Listing, TensorInfo

_Row = tuple[str, str, str, str, str]
_SIZE_COLUMN = 3
# A leading dot, as in TensorFlow's "/.ATTRIBUTES/", is a part of the scope's name.
_SCOPE = re.compile(r"\.?+[^/.]*[/.]")


def totals(listing: Listing) -> dict[str, int]:
    return {
        "total_elements": sum(math.prod(tensor.shape) for tensor in listing.tensors),
        "total_bytes": sum(tensor.nbytes for tensor in listing.tensors),
    }


def lines(listing: Listing, options: Namespace) -> Iterator[str]:
    """Yield the table of tensors, any files and metadata, and a summary line."""
    named = [(t.name if options.keys else t.short_name, t) for t in listing.tensors]
    # Sort numbers by value, so that layer 2 comes before layer 10.
    named.sort(key=lambda pair: re.sub("[0-9]+", lambda n: n[0].zfill(20), pair[0]))
    if options.tree or options.depth:
        rows = list(_tree_rows(named, 0, options))
    else:
        rows = [row for name, tensor in named for row in _tensor_rows(name, "", tensor, options)]
    if rows:
        yield from _table(rows)
        yield ""
    if options.shards:
        sizes = listing.files.items()
        yield from table([(f, "missing" if n is None else format_size(n)) for f, n in sizes], 1)
        yield ""
    if listing.metadata:
        yield "metadata"
        for key, value in listing.metadata.items():
            yield f"  {key}: {json.dumps(value, ensure_ascii=False)}"
        yield ""
    elements, size = totals(listing).values()
    amounts = counted(len(listing.tensors), "tensor"), counted(elements, "value"), format_size(size)
    yield f"{', '.join(amounts)} ({listing.format}) in {listing.path}"
    if listing.step is not None:
        count = len(listing.steps)
        others = (
            f"the latest of {count:,}; `tsckpt steps` lists them" if count > 1 else "the only one"
        )
        yield f"this is step {listing.step}, {others}"
    for file, size_of_file in listing.files.items():
        if size_of_file is None:
            yield f"{file} is missing"


def _table(rows: list[_Row]) -> Iterable[str]:
    """Format the rows under a heading.

    If the terminal has no room for a column of variable names, each follows its tensor's name.
    """
    has_variables = any(row[-1] for row in rows)
    heading = "name", "dtype", "shape", "size", "variable" if has_variables else ""
    needed = sum(max(map(len, column)) + 2 for column in zip(heading, *rows, strict=True)) - 2
    if needed <= (columns := terminal_width() or needed):
        return table([heading, *rows], _SIZE_COLUMN)
    narrow = [heading[:-1]]
    for name, dtype, shape, size, variable in rows:
        if variable and len(f"{name} = {variable}") > columns:
            narrow.append((name, "", "", ""))
            name = " "
        narrow.append((f"{name} = {variable}" if variable else name, dtype, shape, size))
    return table(narrow, _SIZE_COLUMN)


def _tensor_rows(name: str, indent: str, tensor: TensorInfo, options: Namespace) -> Iterator[_Row]:
    """Yield a tensor's row, and on request a row for each of its stored slices."""
    variable = "" if options.keys or tensor.variable == tensor.short_name else tensor.variable
    shape, size = str(list(tensor.shape)), format_size(tensor.nbytes)
    yield indent + name, tensor.dtype, shape, size, variable or ""
    for spec, file in (tensor.slices or {}).items():
        words = [f"slice {spec}"] if options.slices and spec.strip("-:") else []
        if options.shards:
            words.append(f"in {os.path.basename(file)}")
        if words:
            yield f"{indent}  {' '.join(words)}", "", "", "", ""


def _tree_rows(
    named: list[tuple[str, TensorInfo]], level: int, options: Namespace
) -> Iterator[_Row]:
    """Yield rows that group tensors by scope. The names in `named` are relative to this level."""
    scopes = defaultdict(list)
    for name, tensor in named:
        found = _SCOPE.match(name) if level < MAX_NESTING else None
        scope = found[0] if found else name
        scopes[scope, bool(found)].append((name.removeprefix(scope), tensor))
    indent = "  " * level
    for (scope, has_members), members in scopes.items():
        if not has_members:
            yield from _tensor_rows(scope, indent, members[0][1], options)
            continue
        size = format_size(sum(tensor.nbytes for _, tensor in members))
        yield indent + scope, "", counted(len(members), "tensor"), size, ""
        if level + 1 != options.depth:
            yield from _tree_rows(members, level + 1, options)
