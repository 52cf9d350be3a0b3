import random

import pytest

from tests.forge import chunk_crcs
from tsckpt._kernels.encoding import _crc32c
from tsckpt._kernels.encoding._crc32c import crc32c

DATA = memoryview(random.Random(0).randbytes(100_000))


def bit_by_bit(data):
    state = 0xFFFFFFFF
    for byte in data:
        state ^= byte
        for _ in range(8):
            state = state >> 1 ^ 0x82F63B78 * (state & 1)
    return state ^ 0xFFFFFFFF


def test_known_values():
    assert crc32c(b"123456789") == 0xE3069283
    assert _crc32c.mask(0xE3069283) == 0xC78AB0E5
    assert _crc32c.unmask(0xC78AB0E5) == 0xE3069283
    assert crc32c(DATA[:20_001]) == bit_by_bit(DATA[:20_001])


def test_every_routine_agrees_with_the_portable_one():
    for size in [*range(1100), *range(6100, 6200), 11_775, 11_776, 15_872, 65_535, 65_536, 99_001]:
        for offset in 0, 1, 7, 33:
            crcs = _crc32c.crc32c_by_routine(DATA[offset : offset + size], size)
            assert set(crcs.values()) == {crcs["portable"]}, (size, offset, crcs)


@pytest.mark.parametrize("at", [0, 1, 4097, len(DATA)])
def test_crcs_of_parts_combine_and_split(at):
    whole, head, tail, size = crc32c(DATA), crc32c(DATA[:at]), crc32c(DATA[at:]), len(DATA) - at
    assert crc32c(DATA[at:], head) == _crc32c.combine(head, tail, size) == whole
    assert _crc32c.without_head(whole, head, size) == tail
    assert _crc32c.without_tail(whole, tail, size) == head


@pytest.mark.parametrize("size", [0, 1, 4096, 4097, len(DATA)])
def test_chunks_combine(size):
    packed = chunk_crcs(DATA[:size], 4096)
    assert _crc32c.combine_chunks(packed, 4096, size) == crc32c(DATA[:size])
    with pytest.raises(ValueError, match="expected the CRCs"):
        _crc32c.combine_chunks(packed + b"1234", 4096, size)
