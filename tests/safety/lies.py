"""Files with right checksums that lie. As a script, it tries each with memory capped."""

import resource
import signal
import struct
import sys
from pathlib import Path

import tsckpt
from tests import forge
from tests.forge import field, varint
from tsckpt._formats.tensorflow.keys import slice_key
from tsckpt._kernels.encoding._crc32c import crc32c, mask
from tsckpt._kernels.encoding._index import Entry

HUGE, ALL, FOUR = 2**40, ((0, -1),), b"abcd"
MAGIC = bytes.fromhex("57fb808b247547db")


def one_entry(encoded, data=FOUR, **options):
    return lambda path: forge.v2(path, {b"w": encoded}, data, **options)


def index(content):
    return lambda path: Path(f"{path}.index").write_bytes(content)


def strings(lengths, text=b""):
    widths = b"".join(struct.pack("<I" if n < 2**32 else "<Q", n) for n in lengths)
    mark = struct.pack("<I", mask(crc32c(widths)))
    payload = b"".join(map(varint, lengths)) + mark + text
    crc = mask(crc32c(widths + mark + text))
    return one_entry(forge.entry(7, (len(lengths),), payload, masked_crc=crc), payload)


def sliced(shape, slices, data=FOUR, stored_shape=(4,), dtype=4):
    entries = {slice_key(b"w", s): forge.entry(dtype, stored_shape, data) for s in slices}
    whole = Entry(4, shape, slices=tuple(slices)).encode()
    return lambda path: forge.v2(path, {b"w": whole, **entries}, data)


def v1(dtype, shape, protos):
    return lambda path: forge.v1(path, dtype, shape, protos)


def long_shared_keys():
    entries = [varint(10**5) + b"\3\0" + i.to_bytes(3) for i in range(30_000)]
    block = b"\0" + varint(10**5) + b"\0" + bytes(10**5) + b"".join(entries) + bytes(4)
    return index(forge.table_of_blocks([(b"\xff", block, 0)]))


LIES = {
    "size beyond the file": one_entry(forge.entry(4, (HUGE,), FOUR, size=HUGE)),
    "shape beyond the size": one_entry(forge.entry(4, (HUGE,), FOUR)),
    "size beyond the shape": one_entry(forge.entry(4, (3,), FOUR)),
    "offset beyond the file": one_entry(forge.entry(4, (4,), FOUR, offset=2**63 - 1)),
    "negative offset": one_entry(forge.entry(4, (4,), FOUR, offset=-4)),
    "negative size": one_entry(forge.entry(7, (1,), b"", size=-4)),
    "negative dimension": one_entry(forge.entry(4, (-2, -2), FOUR)),
    "shape that overflows": one_entry(forge.entry(4, (2**62, 4), b"")),
    "empty shape that overflows": one_entry(forge.entry(4, (0, 2**62, 4), b"")),
    "rank of 100,000": one_entry(forge.entry(4, (1,) * 100_000, b"a")),
    "shard out of range": one_entry(forge.entry(4, (4,), FOUR, shard=1)),
    "negative shard": one_entry(forge.entry(4, (4,), FOUR, shard=-1)),
    "two billion shards": one_entry(forge.entry(4, (4,), FOUR), header=field(1, 2**31 - 1)),
    "all the shards allowed": one_entry(forge.entry(4, (4,), FOUR), header=field(1, 99_999)),
    "no shards": one_entry(forge.entry(4, (4,), FOUR), header=b""),
    "too many strings": one_entry(forge.entry(7, (HUGE,), FOUR)),
    "long string": strings([HUGE], b"a"),
    "string lengths that wrap": strings([2**63, 2**63 + 1], b"a"),
    "too many variants": one_entry(forge.entry(21, (HUGE,), FOUR)),
    "long variant": one_entry(forge.entry(21, (1,), varint(2**63)), varint(2**63)),
    "slice outside the shape": sliced((4,), [((2, 4),)]),
    "slice that overflows": sliced((4,), [((2**63 - 1, 2**63 - 1),)]),
    "slice of another rank": sliced((4,), [((0, 4), (0, 1))]),
    "slice of another dtype": sliced((4,), [((0, 4),)], dtype=6),
    "one slice of a huge tensor": sliced((HUGE,), [((0, 4),)]),
    "one slice many times": sliced((4,), [((0, 4),)] * 20_000),
    "slices that share their bytes": sliced(
        (2**31,), [((i << 20, 2**20),) for i in range(2048)], bytes(2**20), (2**20,)
    ),
    "huge Snappy block": index(forge.table_of_blocks([(b"w", varint(2**31) + bytes(9), 1)])),
    "broken Snappy block": index(forge.table_of_blocks([(b"w", b"\x20\xff\xff", 1)])),
    "unknown compression": index(forge.table_of_blocks([(b"w", forge.block([]), 7)])),
    "huge index block": index((b"\0\0\0" + varint(HUGE)).ljust(40, b"\0") + MAGIC),
    "huge restart count": index(forge.table_of_blocks([(b"w", b"\xff" * 8, 0)])),
    "keys that unfold": long_shared_keys(),
    "V1 huge shape": v1(1, (HUGE,), {ALL: field(5, FOUR)}),
    "V1 huge shape in a large file": v1(9, (2**27 + 1,), {ALL: field(10, bytes(5 << 20))}),
    "V1 too few values": v1(3, (5,), {ALL: field(7, FOUR)}),
    "V1 too many values": v1(3, (3,), {ALL: field(7, FOUR)}),
    "V1 too many values in a large file": v1(3, (3,), {ALL: field(7, bytes(2 << 20))}),
    "V1 endless number": v1(3, (3,), {ALL: field(7, b"\xff" * (2 << 20))}),
    "V1 content": v1(1, (1,), {ALL: field(4, FOUR)}),
    "V1 long string": v1(7, (1,), {ALL: b"\x42" + varint(HUGE) + bytes(2 << 20)}),
    "V1 slice without a value": v1(1, (1,), {ALL: None}),
    "V1 overlap": v1(4, (4,), {ALL: field(7, FOUR), ((0, 4),): field(7, FOUR)}),
}

if __name__ == "__main__":
    tsckpt.save(f"{sys.argv[1]}/warm", {"w": 1}, format="v1")  # so that imports are not capped
    tsckpt.load(f"{sys.argv[1]}/warm")
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**30 // 2,) * 2)
    for number, (name, write) in enumerate(LIES.items()):
        write(path := f"{sys.argv[1]}/{number}")
        print(name, end=": ", flush=True)
        signal.setitimer(signal.ITIMER_VIRTUAL, 20)  # a hang ends the process
        try:
            tsckpt.load(path)
            print("loaded")
        except tsckpt.errors.CheckpointError as error:
            print("refused" if path in str(error) else error)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
