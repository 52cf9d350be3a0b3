"""A step's metrics, which lie beside its checkpoint and yet change in the same instant.

Before a step is replaced, a mark is written with the new metrics and the old checkpoint's
fingerprint. While the mark is there, its metrics count if the checkpoint has another fingerprint.
"""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from tsckpt._api.handle import Handle
from tsckpt._core.errors import CheckpointNotFoundError, DataLossError, ReplacedFileError
from tsckpt._core.limits import MAX_JSON_BYTES
from tsckpt._storage.base import FileSystem
from tsckpt._storage.staging.base import Staging, Transaction
from tsckpt._training.run_folder import RunFolder

Metrics: TypeAlias = dict[str, float]
MetricsOf: TypeAlias = Callable[[int], Mapping[str, float]]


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


def write_ahead(
    run: RunFolder, staging: Staging, transaction: Transaction, step: int, metrics: Metrics
) -> None:
    """For a step that is about to be replaced. `write` must follow, and then the mark can go."""
    settle(run, staging, transaction, step)
    if metrics or transaction.fs.is_file(file_of(run, step)):
        mark = {"replaces": _fingerprint(transaction.fs, run.prefix(step)), "metrics": metrics}
        transaction.put(staging.create_with(json.dumps(mark).encode()), run.mark(step, "again"))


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
        with contextlib.closing(Handle(fs, prefix, verify=True, threads=1)) as handle:
            return handle.fingerprint()
    except ReplacedFileError:
        raise
    except (CheckpointNotFoundError, DataLossError):
        return None
