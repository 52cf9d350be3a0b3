"""What an adapter says of a tensor that may be spread over several processes."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from tsckpt._core.slices import Shape
from tsckpt._values import leaf_types


class Local(NamedTuple):
    """The boxes of a tensor that this process holds."""

    arrays: list[tuple[Shape | None, Any]]  # each with its start, or None if it is the whole
    shape: Shape = ()  # of the whole, if there are starts
    leaf_type: leaf_types.LeafType = leaf_types.ARRAY
    identity: Hashable = None  # the same for tied weights, which are stored once
