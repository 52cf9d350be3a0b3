import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.forge import field
from tsckpt import _table
from tsckpt._core import messages
from tsckpt._kernels.encoding import _index, _strings, _wire

int63s = st.integers(0, 2**63 - 1)
keys = st.lists(st.sampled_from([b"\0", b"\xff", b"a", b"bb"]), max_size=8).map(b"".join)


@given(st.dictionaries(keys, st.binary(max_size=200), max_size=60), st.sampled_from([1, 2, 16]))
def test_block_round_trips(entries, restart_interval):
    builder = _table.BlockBuilder(restart_interval)
    for key in sorted(entries):
        builder.add(key, entries[key])
    assert list(zip(*_table.decode_block(builder.finish(), 9999), strict=True)) == sorted(
        entries.items()
    )


@pytest.mark.parametrize(
    ("block", "cause"),
    [
        ("0100", "too short"),
        ("000200 6161 020100 61 00000000", "implausibly long"),
        ("ffffff7f", "restart count"),
        ("000105 61 00000000", "value reaches past"),
        ("000900 61 00000000", "length reaches past"),
        ("010100 61 00000000", "shares more"),
        ("000100 62 000100 61 00000000", "out of order"),
        ("ffffffffffffffffffffff 00000000", "longer than ten"),
    ],
)
def test_malformed_block_is_refused(block, cause):
    with pytest.raises(ValueError, match=cause):
        _table.decode_block(bytes.fromhex(block), 4)


@given(
    st.lists(st.integers(0, 2**15), max_size=4).map(tuple),
    st.tuples(st.integers(0, 2**31 - 1), int63s, int63s, st.integers(0, 2**32 - 1)),
    st.lists(st.lists(st.tuples(int63s, st.just(-1) | int63s), max_size=3).map(tuple), max_size=3),
)
def test_entry_round_trips_with_unknown_fields(shape, place, slices):
    unknown = field(99, b"kept")
    encoded, entries = _index.Entry(3, shape, *place, tuple(slices), unknown).encode(), []
    _index.decode_entries((encoded, b"", encoded), entries)
    _, blank, entry = entries
    assert (blank.shape, blank.slices, blank.other_fields) == ((), (), b"")
    assert (entry.dtype, entry.shape, entry.slices) == (3, shape, tuple(slices))
    assert (entry.shard, entry.offset, entry.size, entry.masked_crc) == place
    assert entry.other_fields == unknown
    proto = messages.parse("TensorProto", _index.shape_field(2, shape))
    assert tuple(dim.size for dim in proto.tensor_shape.dim) == shape


@given(st.sampled_from(["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]), st.data())
def test_varints_agree_with_protobuf(dtype, data):
    items = data.draw(arrays(dtype, st.integers(1, 200)))
    kind = items.dtype.kind, items.itemsize
    encoded = bytearray(10 * len(items))
    del encoded[_wire.encode(items, *kind, encoded) :]
    proto = messages.message_class("TensorProto")(uint64_val=[int(x) % 2**64 for x in items])
    assert field(17, bytes(encoded)) == proto.SerializeToString()
    assert _wire.encoded_size(items, *kind) == len(encoded)
    assert _wire.count_complete(encoded + b"\x80") == (len(items), len(encoded))
    decoded = np.empty_like(items)
    assert _wire.decode(encoded, *kind, decoded) == len(encoded)
    assert decoded.tobytes() == items.tobytes()
    with pytest.raises(ValueError, match="cut off"):
        _wire.decode(encoded[:-1], *kind, decoded)


@given(st.lists(st.binary(max_size=200), max_size=20))
def test_string_fields_agree_with_protobuf(strings):
    array, decoded = np.array(strings, object), np.empty(len(strings), object)
    encoded = messages.message_class("TensorProto")(string_val=strings).SerializeToString()
    assert _strings.join(array, 8) == encoded
    _strings.split_fields(encoded, 8, decoded)
    assert decoded.tolist() == strings
    with pytest.raises(ValueError, match="fewer strings"):
        _strings.split_fields(encoded, 8, np.empty(len(strings) + 1, object))


@given(st.binary(max_size=40))
def test_offsets_found_in_any_bytes_lie_within_them(data):
    assert _wire.find_final_field(data, len(data), (2, 3)) in (None, *range(len(data) + 1))
    assert _wire.count_complete(data)[1] <= len(data)


def test_counting_string_fields_reports_a_first_one_that_is_cut_off():
    message = field(8, bytes(300)) + field(8, bytes(20)) + field(9, bytes(20))
    assert [_strings.count_fields(message[:n], 8) for n in (9, 320, 999)] == [
        (1, 303),
        (1, 303),
        (2, 325),
    ]
