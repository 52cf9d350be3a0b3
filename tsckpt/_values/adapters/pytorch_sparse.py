"""Takes PyTorch's sparse tensors apart into dense ones, and puts them together."""

import sys
from typing import Any

from tsckpt._core.types import Array
from tsckpt._values.adapters import pytorch

_BY_ROWS, _BY_COLUMNS = ("crow_indices", "col_indices"), ("ccol_indices", "row_indices")
_INDICES = {
    "sparse_coo": ("indices",),
    **dict.fromkeys(("sparse_csr", "sparse_bsr"), _BY_ROWS),
    **dict.fromkeys(("sparse_csc", "sparse_bsc"), _BY_COLUMNS),
}
PARTS = {kind: (*names, "values", "size") for kind, names in _INDICES.items()}
PARTS["sparse_coo"] += ("is_coalesced",)


def kind_of(tensor: Any) -> str:
    return str(tensor.layout).removeprefix("torch.")


def describe(tensor: Any) -> str:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return f"{kind_of(tensor)} {dtype} {tuple(tensor.shape)}"


def parts_of(tensor: Any) -> dict[str, Any]:
    """Return what it consists of, under the names in `PARTS`."""
    tensor, kind = tensor.detach(), kind_of(tensor)
    if kind == "sparse_coo":  # coalescing would change the order of later sums
        parts = tensor._indices(), tensor._values(), tuple(tensor.shape), tensor.is_coalesced()
        return dict(zip(PARTS[kind], parts, strict=True))
    tensors = {name: getattr(tensor, name)() for name in (*_INDICES[kind], "values")}
    return tensors | {"size": tuple(tensor.shape)}


def from_parts(kind: str, parts: dict[str, Array]) -> Any:
    """Make one on the CPU. PyTorch checks the indices, since wrong ones could crash it later."""
    torch, size = sys.modules["torch"], parts["size"].tolist()
    tensors = [pytorch.from_numpy(parts[name]) for name in (*_INDICES[kind], "values")]
    if kind == "sparse_coo":
        is_coalesced = bool(parts["is_coalesced"])
        return torch.sparse_coo_tensor(
            *tensors, size, is_coalesced=is_coalesced, check_invariants=True
        )
    layout = getattr(torch, kind)
    return torch.sparse_compressed_tensor(*tensors, size, layout=layout, check_invariants=True)


def assign(target: Any, source: Any) -> None:
    """Give a sparse tensor the elements of another of its shape."""
    torch, old, new = sys.modules["torch"], parts_of(target), parts_of(source)
    tensors = [name for name, part in old.items() if pytorch.is_tensor(part)]
    with torch.no_grad():
        if any(old[name].shape != new[name].shape for name in tensors) or (
            old.get("is_coalesced") != new.get("is_coalesced")
        ):
            target.resize_as_sparse_(source).copy_(source)
        else:  # this also reaches the tensor that a `state_dict()` detached it from
            for name in tensors:
                old[name].copy_(new[name])
