"""NumPy's arrays in a pickle. They may be its weights, or only such as a generator's state."""

from collections.abc import Mapping
from dataclasses import replace

from tsckpt._core.selection import Region
from tsckpt._core.types import Array
from tsckpt._transfer.plan import Payload, Work
from tsckpt._values import leaf_types
from tsckpt._values.tree_spec import Branch, Constant, Leaf, TreeSpec

_MAX_PLAIN_BYTES = 64 << 10  # of all of a file's arrays together


def arrays_to_list(arrays: Mapping[str, Array], has_tensors: bool) -> dict[str, Array]:
    """All that hold numbers, or none."""
    numbers = {name: array for name, array in arrays.items() if array.dtype.kind not in "SU"}
    are_few = sum(array.nbytes for array in numbers.values()) <= _MAX_PLAIN_BYTES
    return {} if has_tensors and are_few else numbers


def with_leaves_for(arrays: Mapping[str, Array], root: Branch) -> Branch:
    names = {id(array): name for name, array in arrays.items()}

    def replaced(node: TreeSpec) -> TreeSpec:
        if isinstance(node, Constant) and id(node.value) in names:
            return Leaf(leaf_types.ARRAY, names[id(node.value)])
        return within(node) if isinstance(node, Branch) else node

    def within(branch: Branch) -> Branch:
        return replace(branch, children={key: replaced(c) for key, c in branch.children.items()})

    return within(root) if names else root


class ArrayPayload(Payload):
    """It has been read and checked with the pickle."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def read(self, region: Region, verify: bool) -> Work:
        region.out[...] = region.pick(self._array)
        yield region.out.nbytes

    def verify(self) -> Work:
        yield 0
