import pytest

from tsckpt import TensorSlice, errors
from tsckpt._core.slices import parse_shape_and_slice


@pytest.mark.parametrize(
    ("text", "canonical"),
    [("0,2:-", "0,2:-"), ("", ""), (":-::-:", "-:-"), (",0,,1,", "0,1"), ("-0,+03\t", "0,3")],
)
def test_parse_and_str(text, canonical):
    assert str(TensorSlice.parse(text)) == canonical
    assert TensorSlice.parse(text) == TensorSlice.parse(canonical)


@pytest.mark.parametrize(
    "text", ["0,0", "0,-1", "-1,2", "3", "0x1,2", "1,2,3", "\t-", f"{2**63},1", f"{2**63 - 1},1"]
)
def test_bad_slice_is_refused(text):
    with pytest.raises(errors.InvalidArgumentError, match="bad slice"):
        TensorSlice.parse(text)


@pytest.mark.parametrize(
    "text", [" ", "-", " -", "4  -", "4 - ", "4 3,2", "4 4 -", "-4 -", f"{2**62} 4 -:-"]
)
def test_bad_shape_and_slice_is_refused(text):
    with pytest.raises(errors.InvalidArgumentError, match="bad shape and slice"):
        parse_shape_and_slice(text)
