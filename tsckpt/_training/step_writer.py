"""Writes the files of one step, from one process or from a group's, and has them committed."""

import functools
from collections.abc import Iterable

from tsckpt._api.destination import choose_format
from tsckpt._api.parts import Part, Parts, write_together
from tsckpt._api.writing import stage, tracker_for
from tsckpt._core.collective import Collective
from tsckpt._formats.base import Format
from tsckpt._formats.writer import WriteOptions
from tsckpt._save.flatten import Tensors
from tsckpt._storage.staging.base import Changes, Staging
from tsckpt._training.run_folder import RunFolder
from tsckpt._training.saving import Save, Saver
from tsckpt._transfer.workers import Progress


class StepWriter:
    """For one call of the manager."""

    def __init__(
        self,
        run: RunFolder,
        saver: Saver,
        save: Save,
        format: Format,
        options: WriteOptions,
        progress: Progress | None,
    ) -> None:
        self._fs, self._saver, self._save = run.fs, saver, save
        self._format, self._options, self._progress = format, options, progress
        self.step, self.prefix = save.step, run.prefix(save.step)

    def write(self, ranks: Collective, tensors: Tensors) -> None:
        """In a group, the tensors are this rank's share, and only rank 0 changes the run."""
        options = self._options
        if ranks.size > 1:
            ranks.first("save: make room", functools.partial(self._saver.make_room, self.step))
            write_together(
                ranks, self._fs, self.prefix, tensors, options, self._progress, self.commit
            )
            return
        tracker = tracker_for(tensors, options.object_graph, self._progress)

        def stage_files(staging: Staging) -> Changes:
            format = choose_format(staging.listing.fs, self.prefix, self._format.name)
            return stage(staging, self.prefix, format, tensors, options, tracker)

        self._saver.save(self._save, stage_files, can_repeat=tensors.in_memory is not None)
        tracker.finish()

    def commit(self, receipts: Iterable[Part]) -> None:
        parts = Parts(self._fs, self.prefix, receipts, self._options)
        self._saver.save(self._save, parts.stage, can_repeat=False)
        parts.remove()
