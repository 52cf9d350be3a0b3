"""Finds all damage in a checkpoint or a folder."""

from typing import Any

from tsckpt._core.errors import DataLossError, NotACheckpointError
from tsckpt._core.types import Path
from tsckpt._formats.locate import means_folder
from tsckpt._storage.connect import connect, options_for
from tsckpt._transfer.workers import Progress
from tsckpt.tools._choice import Choice, Patterns
from tsckpt.tools._reading import open_checkpoint
from tsckpt.tools._verdict import Verdict, check
from tsckpt.tools._verify_folder import check_folder


def verify(
    path: Path,
    *,
    include: Patterns = (),
    exclude: Patterns = (),
    finite: bool = False,
    progress: Progress | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Verdict:
    """Checks every checksum of a checkpoint, or of all checkpoints in a folder and below it.

    It also checks that slices cover their tensors, and that a run has every step that it lists,
    with readable metrics. `finite` finds NaN and Inf. `include` and `exclude` are globs that choose
    the tensors. The index, and whatever belongs to no listed tensor, is checked in any case.
    """
    fs, own_path = connect(path, options_for(path, storage_options))
    choice = Choice(include, exclude)
    verdict = (
        check_folder(fs, own_path, choice, finite, progress) if means_folder(fs, own_path) else None
    )
    if verdict is None:  # for a folder with no checkpoint, opening says what is there instead
        try:
            source = open_checkpoint(path, storage_options)
        except NotACheckpointError:
            raise
        except DataLossError as error:
            return Verdict(str(path), None, 0, [str(error)], [])
        with source:
            verdict = check(source, choice, finite, progress)
    if all(one.format for one in (verdict, *verdict.checkpoints)):  # or the names are not all known
        choice.require_used(verdict.path)
    return verdict
