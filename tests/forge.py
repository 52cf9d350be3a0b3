"""Builds checkpoint files by hand, with right checksums, in ways that tsckpt never would."""

import io
import pickle
import struct
import tarfile
import zipfile
from pathlib import Path

import cramjam

from tsckpt._formats.tensorflow.keys import slice_key
from tsckpt._kernels.encoding._crc32c import crc32c, mask
from tsckpt._kernels.encoding._index import Entry, shape_field, slice_field
from tsckpt._kernels.encoding._wire import encode_varint as varint


def field(number, body):
    if isinstance(body, int):
        return varint(number << 3) + varint(body % 2**64)
    return varint(number << 3 | 2) + varint(len(body)) + body


def chunk_crcs(data, chunk_size):
    """Return the CRC of each `chunk_size` bytes of `data`, packed as little-endian uint32s."""
    chunks = (data[start : start + chunk_size] for start in range(0, len(data), chunk_size))
    return b"".join(struct.pack("<I", crc32c(chunk)) for chunk in chunks)


def block(entries):
    encoded = [
        b"\0" + varint(len(key)) + varint(len(value)) + key + value for key, value in entries
    ]
    return b"".join(encoded) + struct.pack("<II", 0, 1)


def table_of_blocks(stored_blocks):
    """From (last key, stored bytes, type) for each data block."""
    data = bytearray()

    def append(stored, kind):
        handle = varint(len(data)) + varint(len(stored))
        data.extend(
            stored + bytes([kind]) + struct.pack("<I", mask(crc32c(stored + bytes([kind]))))
        )
        return handle

    index = [(key, append(stored, kind)) for key, stored, kind in stored_blocks]
    footer = append(block([]), 0) + append(block(index), 0)
    return bytes(data) + footer.ljust(40, b"\0") + bytes.fromhex("57fb808b247547db")


def table(entries, snappy=False):
    """A table with all entries in one block."""
    entries = sorted(entries.items())
    stored = bytes(cramjam.snappy.compress_raw(block(entries))) if snappy else block(entries)
    return table_of_blocks([(entries[-1][0], stored, int(snappy))])


def entry(dtype, shape, payload, **changes):
    fields = {"size": len(payload), "masked_crc": mask(crc32c(payload)), **changes}
    return Entry(dtype, shape, **fields).encode()


def v2(prefix, entries, data=b"", header=b"\x08\x01", snappy=False):
    Path(f"{prefix}.index").write_bytes(table({b"": header, **entries}, snappy))
    Path(f"{prefix}.data-00000-of-00001").write_bytes(data)


def v1(path, dtype, shape, protos, version=b"\x08\x01", snappy=False):
    """One tensor called "w", from a TensorProto for each slice's extents."""
    slices = b"".join(slice_field(4, extents) for extents in protos)
    tensor = field(1, b"w") + shape_field(2, shape) + field(3, dtype) + slices
    entries = {b"": field(1, field(1, tensor) + field(2, version))}
    for extents, proto in protos.items():
        if proto is not None:
            data = field(1, b"w") + slice_field(2, extents) + field(3, proto)
            entries[slice_key(b"w", extents)] = field(2, data)
    Path(path).write_bytes(table(entries, snappy))


def pytorch(path, pickled, storages=(), **members):
    """An archive of `torch.save`, with any bytes for its pickle."""
    members |= {f"data/{key}": data for key, data in dict(storages).items()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in {"data.pkl": pickled, **members}.items():
            archive.writestr(f"archive/{name}", data)


def opcodes(*values):
    """The pickles of plain values, without their first and last opcodes."""
    return b"".join(pickle.dumps(value, 2)[2:-1] for value in values)


def tar(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def zipped(members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def legacy_storage(array):
    """A float32 storage, as PyTorch pickles it outside `torch.save`."""
    start = b"".join(pickle.dumps(value, 2) for value in (0x1950A86A20F9469CFC6C, 1001, {}))
    storage = b"(%bctorch\nFloatStorage\n%btQ." % (
        opcodes("storage"),
        opcodes("0", "cpu", array.size, None),
    )
    return (
        start + storage + pickle.dumps(["0"], 2) + struct.pack("<q", array.size) + array.tobytes()
    )


def plain_pickle(arrays, protocol):
    """What `pickle.dumps` makes of a dict of float32 tensors, with Python's own framing."""

    class Call:
        def __init__(self, function, *arguments):
            self.__reduce_ex__ = lambda _: (function, arguments)

    def load_from_bytes(): ...

    def rebuild(): ...

    names = {load_from_bytes: b"storage\n_load_from_bytes", rebuild: b"_utils\n_rebuild_tensor"}

    class Pickler(pickle._Pickler):
        def save(self, value, *rest):
            if name := callable(value) and names.get(value):
                self.write(b"ctorch.%b\n" % name)
            else:
                super().save(value, *rest)

    def tensor(array):
        storage = Call(load_from_bytes, legacy_storage(array))
        return Call(rebuild, storage, 0, array.shape, tuple(n // 4 for n in array.strides))

    Pickler(file := io.BytesIO(), protocol).dump({k: tensor(v) for k, v in arrays.items()})
    return file.getvalue()


def first_pytorch_members():
    """The members of PyTorch 0.1's archive, for views of a 4 x 6 grid of float32."""

    def header(kind, *values):
        return b"(%bctorch\nFloat%b\nt." % (opcodes(*values), kind)

    storages = b"K\1." + header(b"Storage", 1, "cpu") + struct.pack("<q24f", 24, *range(24))
    views = {  # the storage, and then the rank, shape, strides and offset
        "w": (1, 2, 4, 6, 6, 1, 0),
        "turned": (1, 2, 6, 4, 1, 6, 0),
        "row": (2, 1, 6, 1, 6),
        "none": (1, 0, 0),
    }
    tensors, state = b"K\4.", b"}"
    for key, (name, (storage, *numbers)) in enumerate(views.items(), 10):
        tensors += header(b"Tensor", key, storage) + struct.pack(f"<{len(numbers)}q", *numbers)
        state += opcodes(name, str(key)) + b"Qs"
    storages += pickle.dumps([(2, 1, 6, 18)], 2)
    return {"storages": storages, "tensors": tensors, "pickle": state + b"."}
