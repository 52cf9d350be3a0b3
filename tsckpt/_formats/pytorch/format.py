"""`torch.save`: one file under any name, or a set of shards as transformers wrote them."""

from tsckpt._core.sniff import is_legacy_pytorch, is_zip
from tsckpt._formats.base import BY_CONTENT, ONE_FILE
from tsckpt._formats.reader import FormatReader, Location, ReadOptions
from tsckpt._formats.shard_sets.format import ShardSetFormat
from tsckpt._storage.base import ReadableFileSystem
from tsckpt._storage.source import SourceFile

# The last two mean torch.export and torch.package, which the reader rejects with a clear error.
_TELLTALE_MEMBERS = ("data.pkl", "archive_format", "extern_modules")


class PytorchFormat(ShardSetFormat):
    """Files of `torch.save`, known by content, as much else is named `.pt`, `.bin` or `.ckpt`."""

    name = "pytorch"
    usual_name = "pytorch_model.bin"
    usual_suffixes = (".bin", ".pt", ".pth")
    index_precedence = ONE_FILE + 1  # a folder often has the same weights as safetensors

    def open(
        self, fs: ReadableFileSystem, location: Location, options: ReadOptions
    ) -> FormatReader:
        from tsckpt._formats.pytorch.reader import PytorchReader

        return PytorchReader(fs, location, options)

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
