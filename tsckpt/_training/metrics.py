"""A step's metrics, which lie beside its checkpoint and yet change in the same instant.

Before a step is replaced, a mark is written with the new metrics and the old checkpoint's
fingerprint. While the mark is there, its metrics count if the checkpoint has another fingerprint.
"""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from tsckpt._core.errors import (
    CheckpointNotFoundError,
    DataLossError,
    InvalidArgumentError,
    ReplacedFileError,
)
from tsckpt._core.limits import MAX_JSON_BYTES
from tsckpt._formats.opening import open_reader
from tsckpt._storage.base import FileSystem
from tsckpt._storage.staging.base import Staging, Transaction
from tsckpt._training.run_folder import RunFolder

Metrics: TypeAlias = dict[str, float]
MetricsOf: TypeAlias = Callable[[int], Mapping[str, float]]


def to_floats(given: Any, path: str) -> Metrics:
    """Converts a caller's metrics, each of which may be any framework's tensor of one element."""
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


def read(run: RunFolder, fs: FileSystem, step: int) -> Metrics:
    """`fs` may be a listing's, which saves asking for what is not there."""
    if (content := fs.read_start(path := run.mark(step, "again"), MAX_JSON_BYTES)) is not None:
        with _as_damage(path):
            mark = json.loads(content)
            metrics, replaced = _checked(mark["metrics"]), mark["replaces"]
        if _fingerprint(fs, run.prefix(step)) != replaced:
            return metrics
    if (content := fs.read_start(path := file_of(run, step), MAX_JSON_BYTES)) is None:
        return {}
    with _as_damage(path):
        return _checked(json.loads(content))


def write(
    run: RunFolder, staging: Staging, transaction: Transaction, step: int, metrics: Metrics
) -> None:
    if metrics:
        transaction.put(staging.create_with(json.dumps(metrics).encode()), file_of(run, step))
    else:
        transaction.remove(file_of(run, step))


@contextlib.contextmanager
def replacing(
    run: RunFolder, staging: Staging, transaction: Transaction, step: int, metrics: Metrics | None
) -> Iterator[None]:
    """Changes a step's metrics along with its checkpoint, which the block replaces.

    With None, the step keeps its metrics if its checkpoint stays the same, and otherwise has none.
    """
    settle(run, staging, transaction, step)
    fs, prefix, replaced = transaction.fs, run.prefix(step), None
    if metrics or fs.is_file(file_of(run, step)):
        mark = {"replaces": (replaced := _fingerprint(fs, prefix)), "metrics": metrics or {}}
        transaction.put(staging.create_with(json.dumps(mark).encode()), run.mark(step, "again"))
    yield
    if metrics is not None or replaced is None or _fingerprint(fs, prefix) != replaced:
        write(run, staging, transaction, step, metrics or {})


def settle(run: RunFolder, staging: Staging, transaction: Transaction, step: int) -> None:
    """Completes the change of metrics that a save left unfinished, if any, or gives it up."""
    if transaction.fs.is_file(mark := run.mark(step, "again")):
        with contextlib.suppress(DataLossError):
            write(run, staging, transaction, step, read(run, transaction.fs, step))
        transaction.sync()
        transaction.remove(mark)


def file_of(run: RunFolder, step: int) -> str:
    return f"{run.prefix(step)}.metrics"


def _checked(stored: Any) -> Metrics:
    return {name: float(value) for name, value in stored.items()}


@contextlib.contextmanager
def _as_damage(path: str) -> Iterator[None]:
    try:
        yield
    except (
        ValueError,
        TypeError,
        AttributeError,
        KeyError,
        OverflowError,
        RecursionError,
    ) as error:
        raise DataLossError(f"these metrics are damaged: {error}", path=path) from None


def _fingerprint(fs: FileSystem, prefix: str) -> list[int] | None:
    try:
        with contextlib.closing(open_reader(fs, prefix, verify=True, threads=1)) as reader:
            return reader.fingerprint()
    except ReplacedFileError:
        raise
    except (CheckpointNotFoundError, DataLossError):
        return None
