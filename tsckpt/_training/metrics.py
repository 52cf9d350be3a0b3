"""A step's metrics, which lie in a file beside its checkpoint and yet change atomically with it.

Before a step is replaced, an intent file is written with the new metrics and the old checkpoint's
fingerprint. While it is there, its metrics count if the checkpoint has another fingerprint.
"""

import contextlib
import json
from collections.abc import Iterator
from typing import Any, TypeAlias

from tsckpt._core.errors import (
    CheckpointNotFoundError,
    DataLossError,
    InvalidArgumentError,
    ReplacedFileError,
)
from tsckpt._core.limits import MAX_JSON_BYTES
from tsckpt._formats.opening import open_reader
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.staging.base import Transaction
from tsckpt._storage.staging.operations import Operation, Remove, Sync, Write
from tsckpt._training.run import AGAIN, RunDirectory

Metrics: TypeAlias = dict[str, float]

_MALFORMED = ValueError, TypeError, AttributeError, KeyError, OverflowError, RecursionError


def to_floats(given: Any, path: str) -> Metrics:
    """Convert a caller's metrics, each of which may be any framework's tensor of one element."""
    if not hasattr(given, "items"):
        reason = f"metrics must map names to numbers, which a {type(given).__name__} does not"
        raise InvalidArgumentError(reason, path=path)
    metrics = {}
    for name, value in given.items():
        try:
            # PyTorch warns if float() is given a tensor that requires grad.
            metrics[str(name)] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            reason = f"the metric {name!r} is not one real number: {error}"
            raise InvalidArgumentError(reason, path=path) from None
    return metrics


def read(run: RunDirectory, fs: ReadableFileSystem, step: int) -> Metrics:
    """Return a step's metrics. With a listing as `fs`, absent files cost no requests."""
    if (content := fs.read_start(path := run.intent_path(step, AGAIN), MAX_JSON_BYTES)) is not None:
        with _malformed_as_damage(path):
            intent = json.loads(content)
            metrics, replaced = _checked(intent["metrics"]), intent["replaces"]
        if _fingerprint(fs, run.prefix(step)) != replaced:
            return metrics
    if (content := fs.read_start(path := _path_of(run, step), MAX_JSON_BYTES)) is None:
        return {}
    with _malformed_as_damage(path):
        return _checked(json.loads(content))


def plan_write(run: RunDirectory, step: int, metrics: Metrics | None) -> Operation:
    """Return the operation that sets a step's metrics, or with none, removes their file."""
    path = _path_of(run, step)
    return Write(json.dumps(metrics).encode(), path) if metrics else Remove(path)


def plan_recovery(run: RunDirectory, fs: ReadableFileSystem, step: int) -> list[Operation]:
    """Plan to move the metrics that count into their own file, and to remove any intent file."""
    if not fs.is_file(intent := run.intent_path(step, AGAIN)):
        return []
    try:
        return [plan_write(run, step, read(run, fs, step)), Sync(), Remove(intent)]
    except DataLossError:
        return [Sync(), Remove(intent)]


def replace_step(
    run: RunDirectory,
    transaction: Transaction,
    step: int,
    metrics: Metrics | None,
    checkpoint: list[Operation],
) -> None:
    """Apply the operations that replace a step's checkpoint, and change its metrics with it.

    With None, the step keeps its metrics if its checkpoint stays the same, and otherwise has none.
    The intent file is left for `plan_recovery` to remove. Until then, it also shows that the step
    may have data files that its index does not use.
    """
    fs, prefix = transaction.listing, run.prefix(step)
    transaction.apply(plan_recovery(run, fs, step))
    intent = {"replaces": (replaced := _fingerprint(fs, prefix)), "metrics": metrics or {}}
    transaction.apply([Write(json.dumps(intent).encode(), run.intent_path(step, AGAIN))])
    transaction.apply([Sync(), *checkpoint])
    if metrics is not None or replaced is None or _fingerprint(fs, prefix) != replaced:
        transaction.apply([plan_write(run, step, metrics)])


def _path_of(run: RunDirectory, step: int) -> str:
    return f"{run.prefix(step)}.metrics"


def _checked(stored: Any) -> Metrics:
    return {name: float(value) for name, value in stored.items()}


@contextlib.contextmanager
def _malformed_as_damage(path: str) -> Iterator[None]:
    try:
        yield
    except _MALFORMED as error:
        raise DataLossError(f"these metrics are damaged: {error}", path=path) from None


def _fingerprint(fs: ReadableFileSystem, prefix: str) -> list[int] | None:
    """Return a checkpoint's fingerprint, or None if it is missing or damaged."""
    try:
        with contextlib.closing(open_reader(fs, prefix, threads=1)) as reader:
            return reader.fingerprint()
    except ReplacedFileError:
        raise
    except (CheckpointNotFoundError, DataLossError):
        return None
