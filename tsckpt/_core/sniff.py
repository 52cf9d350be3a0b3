"""Recognition of file types from `head`, the first `SNIFF_BYTES` bytes of a file.

This tells the formats apart, and explains files that people mistake for checkpoints.
"""

import os

SNIFF_BYTES = 512  # as long as a tar header

_PYTORCH_MAGIC = 0x1950A86A20F9469CFC6C
_PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_KINDS_BY_MAGIC = {
    b"GGUF": "a GGUF model",
    b"\x89HDF": "HDF5, such as Keras's .h5 weights",
}
_KINDS_BY_EXTENSION = {
    ".ocdbt": "a part of an Orbax checkpoint",
    ".onnx": "an ONNX model",
    ".msgpack": "MessagePack, such as Flax's weights",
}


def is_lfs_pointer(head: bytes) -> bool:
    return head.startswith(b"version https://git-lfs.")


def may_be_damaged_table(head: bytes) -> bool:
    """Return whether a file could be a TensorFlow table that is damaged or was not downloaded.

    A table begins with two zero bytes, because its first key is empty.
    """
    return len(head) < 2 or head.startswith(b"\0\0") or is_lfs_pointer(head)


def is_zip(head: bytes) -> bool:
    return head.startswith(b"PK\x03\x04")


def is_tar(head: bytes) -> bool:
    has_magic = head[257:].startswith((b"ustar\x0000", b"ustar  \0"))  # POSIX's, or GNU's
    return has_magic and not is_zip(head) and not head.startswith(_PICKLE_STARTS)


def is_gzip(head: bytes) -> bool:
    return head.startswith(b"\x1f\x8b")


def is_plain_pickle(head: bytes) -> bool:
    """Return whether a file is a pickle of protocol 2 or later, and no legacy `torch.save` file."""
    is_truncated_pytorch = head[2:4] == b"\x8a\x0a"
    is_pickle = head.startswith(_PICKLE_STARTS) and len(head) > 4 and not is_truncated_pytorch
    return is_pickle and not is_legacy_pytorch(head) and not is_safetensors(head)


def is_safetensors(head: bytes) -> bool:
    """Return whether a file begins with a 64-bit header size below 4 GiB and a JSON object."""
    return head[4:8] == bytes(4) and head[8:].lstrip().startswith(b"{")


def is_legacy_pytorch(head: bytes) -> bool:
    """Return whether a file is in `torch.save`'s old, non-zip format.

    That begins with a pickled magic number: in binary, or in decimal with pickle protocol 1.
    """
    binary = b"\x8a\x0a" + _PYTORCH_MAGIC.to_bytes(10, "little")
    return (head[:1] == b"\x80" and binary in head[:24]) or head.startswith(b"L%d" % _PYTORCH_MAGIC)


def is_failed_download(head: bytes) -> bool:
    """Return whether a file is what a failed download or Git clone leaves behind."""
    return not head or is_lfs_pointer(head) or _is_web_page(head)


def other_kind(head: bytes, path: str) -> str | None:
    """Describe a file that holds a model in a format that tsckpt does not read, or return None."""
    if is_zip(head) and head[30:].startswith((b"metadata.json", b"config.json")):
        return "a Keras model, a zip archive of HDF5 weights"
    for start, kind in _KINDS_BY_MAGIC.items():
        if head.startswith(start):
            return kind
    if head[4:8] == b"TFL3":
        return "a TensorFlow Lite model"
    return _KINDS_BY_EXTENSION.get(os.path.splitext(path)[1].lower())


def is_foreign(head: bytes, path: str) -> bool:
    """Return whether the file is a plain pickle, or a model that tsckpt does not read."""
    return is_plain_pickle(head) or other_kind(head, path) is not None


def describe_file(head: bytes, path: str) -> str:
    """Say what a file really is, for the error when it is not in the expected format."""
    if not head:
        return "the file is empty, perhaps from a failed download or copy"
    if is_lfs_pointer(head):
        return "the file is a Git LFS pointer, not the data; run `git lfs pull` to get it"
    if _is_web_page(head):
        return "the file is a web page, perhaps from a failed download"
    if kind := other_kind(head, path):
        return f"the file is {kind}, which tsckpt does not read"
    if is_zip(head):
        return "the file is a zip archive; tsckpt.open reads those that PyTorch and NumPy write"
    if head.startswith(_PICKLE_STARTS):
        return "the file is a Python pickle; tsckpt.open reads one if it is given its path"
    if head.startswith(b"\x93NUMPY"):
        return "the file is a NumPy .npy array"
    if is_safetensors(head):
        return "the file is in the safetensors format; read it with tsckpt.open or tsckpt.load"
    if is_tar(head):
        return "the file is a tar archive; tsckpt.open reads those that hold PyTorch's files"
    if is_gzip(head):
        return "the file is gzip-compressed; unpack it first"
    if path.endswith((".meta", ".pb", ".pbtxt")):
        return "the file is a TensorFlow graph, and the weights are in other files"
    if may_be_damaged_table(head):
        return "the file has no table footer; it is cut off or damaged"
    return "the file is not a TensorFlow checkpoint (it has no table footer), nor any other kind"


def _is_web_page(head: bytes) -> bool:
    return head.lstrip().lower().startswith((b"<!doctype html", b"<html"))
