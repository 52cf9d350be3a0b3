"""The commit stage: makes finished data files the checkpoint at a prefix, atomically."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tsckpt._formats.writer import WriteResult
from tsckpt._save.parts import collected
from tsckpt._save.write import Destination, errors_naming
from tsckpt._storage.staging.base import Staging, Transaction
from tsckpt._storage.staging.operations import Operation

Apply: TypeAlias = Callable[[Transaction, list[Operation]], None]


def commit(
    staging: Staging,
    destination: Destination,
    results: Sequence[WriteResult],
    apply: Apply = Transaction.apply,
) -> None:
    """Replace the checkpoint at the destination with the one that the results make up.

    The manifest is built first, since that may take long. The operations depend on the files that
    are live, so they are planned under the commit lock, and then passed to `apply`. A manager gives
    its own `apply`, which puts a step's metrics and the state file into the same transaction.
    """
    _, prefix, format, options = destination
    with errors_naming(prefix), collected(destination, results) as results:
        manifest = format.build_manifest(staging, prefix, results, options)
        staging.transact(
            lambda transaction: apply(
                transaction, format.plan_commit(staging, prefix, manifest, options)
            )
        )
