"""Loads a checkpoint into the caller's own arrays. Nothing changes until all has been checked."""

from typing import Any

import numpy as np

from tsckpt import _copy
from tsckpt._api.handle import Handle
from tsckpt._api.like import selection_for, walk
from tsckpt._core import dtypes
from tsckpt._core.errors import (
    REASON_ONLY,
    CheckpointError,
    InvalidArgumentError,
    TensorNotFoundError,
    add_context,
    note_overwritten,
)
from tsckpt._core.types import Array
from tsckpt._formats.catalog import Catalog
from tsckpt._kernels._plan import Request
from tsckpt._transfer import reading
from tsckpt._transfer.workers import Meter, Progress
from tsckpt._values import adapters
from tsckpt._values.arrays import SCALAR_TYPES, Piece
from tsckpt._values.nests import SEQUENCES

_MAX_LISTED = 10
_REPLACED_TYPES = (*SCALAR_TYPES, *SEQUENCES)


def read_into(handle: Handle, state: Any, progress: Progress | None) -> Any:
    catalog = handle.catalog
    nest, names = walk(catalog, state, "into")
    requests = _requests(catalog, names, nest.leaves)
    rounds = _rounds(requests)
    plans = [catalog.plan(some) for some in rounds]
    meter = Meter(progress, sum(map(catalog.array_bytes, rounds)) if progress else None)
    for leaf in nest.leaves:
        if type(leaf) is not np.ndarray:
            adapters.note_change(leaf.array if isinstance(leaf, Piece) else leaf)
    try:
        for plan in plans:
            reading.fill(plan, catalog.verify, handle.threads, meter)
        meter.finish()
    except BaseException as error:
        note_overwritten(error)
        raise
    if not any(issubclass(kind, _REPLACED_TYPES) for kind in nest.leaf_types):
        return state
    return nest.rebuild(
        _as_given(leaf, request.out) if isinstance(leaf, _REPLACED_TYPES) else leaf
        for leaf, request in zip(nest.leaves, requests, strict=True)
    )


def _requests(catalog: Catalog, names: list[str], leaves: list[Any]) -> list[Request]:
    """One for each leaf. Raises one error for all that do not match."""
    requests, others = [], 0
    problems: list[CheckpointError] = []
    for name, leaf in zip(names, leaves, strict=True):
        if len(problems) >= _MAX_LISTED and name not in catalog.entries:
            others += 1  # looking for near names would take long
            continue
        try:
            requests.append(_request(catalog, name, leaf))
        except (InvalidArgumentError, TensorNotFoundError) as error:
            problems.append(error)
    if problems:
        raise _summary(catalog, problems, others)
    return requests


def _request(catalog: Catalog, name: str, leaf: Any) -> Request:
    entry = catalog.entry(name)
    if isinstance(leaf, _REPLACED_TYPES):
        selection_for(catalog, name, leaf, "into")
        return Request(name, None, np.empty(entry.shape, catalog.dtype(name).numpy))
    try:
        out = _writable_view(leaf.array if isinstance(leaf, Piece) else leaf)
    except CheckpointError as error:
        add_context(error, catalog.prefix, name)
        raise
    is_whole = out.shape == entry.shape and not isinstance(leaf, Piece)
    if is_whole and entry.dtype in dtypes.NUMBERS and out.dtype == dtypes.numpy_dtype(entry.dtype):
        return Request(name, None, out)
    # Whatever an array of objects holds now says nothing about what it can take.
    template: Any = (
        np.broadcast_to(np.array(b"", object), out.shape) if out.dtype == object else out
    )
    if isinstance(leaf, Piece):
        template = Piece(template, shape=leaf.shape, start=leaf.start)
    selection = selection_for(catalog, name, template, "into")
    if out.dtype != (stored := catalog.dtype(name).numpy):
        reason = f"an array of {out.dtype.str} cannot be filled in place; give one of {stored}"
        raise InvalidArgumentError(reason, path=catalog.prefix, tensor=name)
    return Request(name, selection, out)


def _writable_view(value: Any) -> Array:
    if isinstance(value, np.ndarray) and not hasattr(value, "mask"):
        array = np.asarray(value)
    else:
        array = adapters.writable_view(value)
    if not array.flags.writeable:
        raise InvalidArgumentError("its array is read-only; use like= for a new one")
    if not array.flags.forc and _overlaps_itself(array):
        raise InvalidArgumentError("its elements share memory, as those of an expanded tensor do")
    return array


def _overlaps_itself(array: Array) -> bool:
    """Whether some axis steps less far than the finer ones reach. No slice or transpose does."""
    reach = array.itemsize
    for step, count in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if count > 1 and step < reach:
            return True
        reach += step * (count - 1)
    return False


def _summary(catalog: Catalog, problems: list[CheckpointError], unlisted: int) -> CheckpointError:
    first = problems[0]
    texts = [
        error.reason
        if isinstance(error, TensorNotFoundError)
        else f"tensor {error.tensor!r}: {error.reason}"
        for error in problems[:_MAX_LISTED]
    ]
    if more := len(problems) - len(texts) + unlisted:
        texts.append(f"and {more:,} more")
    kind = TensorNotFoundError if isinstance(first, TensorNotFoundError) else InvalidArgumentError
    reason = f"into does not match: {' | '.join(texts)}"
    return kind(reason, path=catalog.prefix, tensor=first.tensor, wording=REASON_ONLY)


def _rounds(requests: list[Request]) -> list[list[Request]]:
    """Threads must not fill the same memory at once, so arrays that may overlap take turns.

    Of those that are one and the same, as tied weights are, only the last is read.
    """
    spans = sorted(
        (*_copy.bounds(request.out), number)
        for number, request in enumerate(requests)
        if request.out is not None and request.out.size
    )
    groups: list[list[int]] = []
    end = 0
    for low, high, number in spans:
        if low >= end:
            groups.append([])
        groups[-1].append(number)
        end = max(end, high)
    if len(groups) == len(spans):
        return [requests]
    rounds: dict[int, list[Request]] = {}
    for group in groups:
        members = [requests[number] for number in sorted(group)]
        last_of_each = {_layout(request.out): request for request in members}
        kept = (request for request in members if last_of_each[_layout(request.out)] is request)
        for turn, request in enumerate(kept):
            rounds.setdefault(turn, []).append(request)
    return list(rounds.values())


def _layout(array: Any) -> tuple[Any, ...]:
    return _copy.bounds(array), array.shape, array.strides


def _as_given(template: Any, value: Any) -> Any:
    """The stored value in the types that the template has."""
    if isinstance(template, SEQUENCES):
        return type(template)(map(_as_given, template, value))
    element: Any = value[()] if isinstance(value, np.ndarray) else value
    if isinstance(template, str):
        return element.decode("utf-8", "surrogateescape")
    if isinstance(template, bytearray):
        return bytearray(element)
    is_python = isinstance(element, np.generic) and not isinstance(template, np.generic)
    return element.item() if is_python else element
