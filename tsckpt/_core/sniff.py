"""Names the things that people mistake for checkpoints."""

SNIFF_BYTES = 64


def is_lfs_pointer(head: bytes) -> bool:
    return head.startswith(b"version https://git-lfs.")


def may_be_damaged_table(head: bytes) -> bool:
    """A table's first key is empty."""
    return len(head) < 2 or head.startswith(b"\0\0") or is_lfs_pointer(head)


def what_is(head: bytes, path: str) -> str:
    """Describes a file, which begins with `head`, that does not end the way a table does."""
    if not head:
        return "the file is empty, perhaps from a failed download or copy"
    if is_lfs_pointer(head):
        return "the file is a Git LFS pointer, not the data; run `git lfs pull` to get it"
    if head.startswith(b"PK\x03\x04"):
        return "the file is a zip archive, such as a PyTorch checkpoint, an .npz or a .keras file"
    if head[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
        return "the file is a Python pickle, such as an older PyTorch checkpoint"
    if head.startswith(b"\x89HDF"):
        return "the file is HDF5, such as Keras's .h5 weights"
    if head.startswith(b"\x93NUMPY"):
        return "the file is a NumPy .npy array"
    if head[4:9] == b"\0\0\0\0{":
        if path.lower().endswith(".safetensors"):
            return "the file is in the safetensors format; read it with tsckpt.open or tsckpt.load"
        return "the file is in the safetensors format; it needs the ending .safetensors"
    if head.startswith(b"\x1f\x8b"):
        return "the file is gzip-compressed; unpack it first"
    if head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "the file is a web page, perhaps from a failed download"
    if path.endswith((".meta", ".pb", ".pbtxt")):
        return "the file is a TensorFlow graph, and the weights are in other files"
    if may_be_damaged_table(head):
        return "the file has no table footer; it is cut off or damaged"
    return "the file is not a TensorFlow checkpoint (it has no table footer)"
