"""`torch.save`: one file under any name, or a set of shards as transformers wrote them."""

import numpy as np

from tsckpt._core import dtypes
from tsckpt._core.errors import UnimplementedError
from tsckpt._core.sniff import is_legacy_pytorch, is_zip
from tsckpt._formats.base import BY_CONTENT, ONE_FILE
from tsckpt._formats.reader import FormatReader, Location, ReadOptions
from tsckpt._formats.shard_sets.commit import plan_single_file
from tsckpt._formats.shard_sets.format import ShardSetFormat
from tsckpt._formats.writer import FormatWriter, Manifest, WriteOptions
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.source import SourceFile
from tsckpt._storage.staging.base import Staging
from tsckpt._storage.staging.operations import Operation
from tsckpt._transfer.workers import ProgressTracker
from tsckpt._values.tree_spec import Constant

# The last two mean torch.export and torch.package, which the reader rejects with a clear error.
_TELLTALE_MEMBERS = ("data.pkl", "byteorder", "archive_format", "extern_modules")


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
        return BY_CONTENT - 1 if name.endswith("model.bin") else BY_CONTENT

    def has_content(self, source: SourceFile, head: bytes) -> bool:
        if not is_zip(head):
            return is_legacy_pytorch(head)
        from tsckpt._formats.archive import member_names

        return b"/data.pkl" in head or any(
            name.rpartition("/")[2] in _TELLTALE_MEMBERS for name in member_names(source)
        )
