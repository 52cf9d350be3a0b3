"""`torch.save`: one file under any name, shards as transformers wrote them, or a file per rank."""

import numpy as np

from tsckpt._core import dtypes
from tsckpt._core.errors import UnimplementedError
from tsckpt._core.sniff import (
    is_gzip,
    is_legacy_pytorch,
    is_plain_pickle,
    is_tar,
    is_zip,
    other_kind,
)
from tsckpt._formats.base import BY_CONTENT, NAMED_MODEL, ONE_FILE, SHARDED
from tsckpt._formats.pytorch.rank_names import find_rank_files
from tsckpt._formats.reader import FormatReader, Location, ReadOptions
from tsckpt._formats.shard_sets.commit import plan_single_file
from tsckpt._formats.shard_sets.format import ShardSetFormat
from tsckpt._formats.writer import FormatWriter, Manifest, WriteOptions
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.paths import name_of
from tsckpt._storage.source import SourceFile
from tsckpt._storage.staging.base import Staging
from tsckpt._storage.staging.operations import Operation
from tsckpt._transfer.workers import ProgressTracker
from tsckpt._values.tree_spec import Constant


class PytorchFormat(ShardSetFormat):
    """Files of `torch.save`, known by content, as much else is named `.pt`, `.bin` or `.ckpt`."""

    name = "pytorch"
    usual_name = "pytorch_model.bin"
    usual_suffixes = (".bin", ".pt", ".pth")
    index_precedence = ONE_FILE + 1  # a folder often has the same weights as safetensors
    holds_tree_spec = True
    holds_plain_values = True
    holds_strings = False
    holds_ties = True
    can_write = True

    def open(
        self, fs: ReadableFileSystem, location: Location, options: ReadOptions
    ) -> FormatReader:
        from tsckpt._formats.pytorch.reader import PytorchReader

        return PytorchReader(fs, location, options)

    def new_writer(
        self, staging: Staging, prefix: str, options: WriteOptions, tracker: ProgressTracker
    ) -> FormatWriter:
        from tsckpt._formats.pytorch.writer import PytorchWriter

        return PytorchWriter(staging, prefix, options, tracker)

    def plan_commit(
        self, staging: Staging, prefix: str, manifest: Manifest, options: WriteOptions
    ) -> list[Operation]:
        return plan_single_file(staging.listing, prefix, manifest.files[0])

    def check_constant(self, constant: Constant) -> None:
        from tsckpt._formats.pytorch import pickling

        if not isinstance(constant.value, np.ndarray):
            pickling.encode_constant(constant)
        elif not pickling.holds_dtype(dtypes.resolve(constant.value.dtype)):
            raise UnimplementedError(f"pytorch cannot hold the dtype {constant.value.dtype}")

    def precedence_of(self, name: str) -> int | None:
        """Prefer the model to the optimizer and the arguments that a trainer leaves beside it."""
        if name == "training_args.bin":
            return None
        return NAMED_MODEL if name.endswith("model.bin") else BY_CONTENT

    def has_content(self, source: SourceFile, head: bytes) -> bool:
        if is_zip(head):
            from tsckpt._formats.pytorch.files import is_pytorch_zip

            return is_pytorch_zip(source, head)
        # A pickle or a tar archive may hold anything, so its name has to say so too.
        is_named = source.path.lower().endswith((*self.usual_suffixes, ".ckpt", ".nemo"))
        return is_legacy_pytorch(head) or (is_named and self.may_have_content(source, head))

    def may_have_content(self, source: SourceFile, head: bytes) -> bool:
        if is_gzip(head):  # unpacking is slow, and is worth it only for an older .nemo
            return source.path.lower().endswith(".nemo")
        is_archive = is_tar(head) or (is_zip(head) and not other_kind(head, source.path))
        return is_archive or is_plain_pickle(head)

    def find_sharded(self, fs: ReadableFileSystem, paths: list[str]) -> list[Location]:
        """Return the sets of per-rank files. A model's is preferred to its optimizer's."""
        return [
            Location(self.name, one, files, SHARDED if "model" in name_of(one) else BY_CONTENT)
            for one, files in find_rank_files(fs, paths).items()
        ]
