"""The commit stage: makes finished data files the checkpoint at a prefix, atomically."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tsckpt._formats.writer import Manifest, WriteResult
from tsckpt._save.parts import consuming_parts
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
    are live, so they are planned under the commit lock, and then passed to `apply`. By default that
    just applies them. A manager passes `StepSaver._commit_step`, which adds the step's metrics and
    the state file to the same transaction.
    """
    _, prefix, format, options = destination
    with errors_naming(prefix), contextlib.ExitStack() as stack:
        if results[0].part:
            results = stack.enter_context(consuming_parts(destination, results))
        manifest = format.build_manifest(staging, prefix, results, options)
        commit_manifest(staging, destination, manifest, apply)


def commit_manifest(
    staging: Staging, destination: Destination, manifest: Manifest, apply: Apply = Transaction.apply
) -> None:
    """Do what `commit` does, for a checkpoint that is staged in full."""
    _, prefix, format, options = destination

    def plan_and_apply(transaction: Transaction) -> None:
        apply(transaction, format.plan_commit(staging, prefix, manifest, options))

    staging.transact(plan_and_apply)
