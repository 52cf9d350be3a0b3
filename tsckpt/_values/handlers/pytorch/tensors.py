"""Handlers for PyTorch's dense and sparse tensors, dtypes, devices and generators."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tsckpt._core.errors import DataLossError, InvalidArgumentError, UnimplementedError
from tsckpt._core.types import Array
from tsckpt._values import leaf_types
from tsckpt._values.building import Builder
from tsckpt._values.handlers.base import Container, Flat, Handler, TensorHandler, Wrapper
from tsckpt._values.handlers.numpy_arrays import fill_array, new_array, require_no_overlap
from tsckpt._values.handlers.objects import GeneratorHandler, is_stateful
from tsckpt._values.handlers.plain import PlainHandler
from tsckpt._values.handlers.pytorch import accelerators, dtensors, memory, meta
from tsckpt._values.handlers.pytorch.memory import is_torch_tensor
from tsckpt._values.leaf_types import LeafType, is_array_leaf_type
from tsckpt._values.mismatches import UnfitTensorError
from tsckpt._values.pieces import LazyTensor, Piece
from tsckpt._values.read_queue import Memory, Thunk
from tsckpt._values.restoring import PendingLoad, Restore, Undo
from tsckpt._values.saved import Cursor
from tsckpt._values.tree_spec import SPARSE_KINDS, SPARSE_PARTS, Branch, Constant, Leaf

_MIN_STAGED_BYTES = 128 << 10  # a smaller tensor on an accelerator is downloaded in one copy


class Tensors(TensorHandler):
    """Handles dense tensors on any device, and `DTensor`s, of which each rank has one shard."""

    tags = (leaf_types.TORCH, leaf_types.tag_of(leaf_types.SHARDED_TORCH))
    packages = ("torch",)

    def accepts(self, value: Any) -> bool:
        return is_torch_tensor(value) and not (memory.is_sparse(value) or is_stateful(value))

    def flatten(self, value: Any) -> Flat:
        return memory.local_shards(value)

    def to_numpy(self, value: Any) -> Array:
        return memory.to_numpy(value)

    def to_lazy(self, value: Any) -> LazyTensor | None:
        return accelerators.lazy_download(value) if _is_large_on_accelerator(value) else None

    def digest_on_device(self, value: Any) -> bytes | None:
        is_large = _is_large_on_accelerator(value)
        return accelerators.digest(value) if is_large and memory.address_of(value) else None

    def freeze_storage(self, value: Any) -> None:
        memory.freeze_storage(value)

    def memory(self, value: Any) -> Memory | None:
        return memory.memory_of(value)

    def fill(self, restore: Restore, name: str, target: Any, piece: Piece | None) -> None:
        if meta.is_meta(target):
            _materialise(restore, name, target, piece)
        elif (local := _read_into(restore, name, target, piece)) is not None:
            restore.changes.filled.append((self, local))

    def require_memory(self, restore: Restore, saved: Cursor, template: Any) -> None:
        meta.require_replaced(restore, saved, template)

    def announce_fill(self, target: Any) -> None:
        """Make autograd refuse a backward pass that needs the old values."""
        if not target.is_inference():
            sys.modules["torch"].autograd.graph.increment_version(target)

    def back_up(self, target: Any) -> Undo:
        return functools.partial(memory.assign, target, target.detach().to("cpu", copy=True))

    def build(self, restore: Restore, saved: Cursor, like: Any) -> Thunk:
        if memory.is_uninitialised(like):
            return new_on(restore, saved, "cpu")
        if not like.is_meta and (adapted := self.build_adapted(restore, saved, like)):
            return adapted
        if (name := self.consume_array(restore, saved, like)) is None:
            return new_on(restore, saved, like.device)
        shape, dtype = restore.reads.describe(name)
        if shape == like.shape and memory.dtype_for(dtype.numpy) is not None:
            return new_like(restore, name, like)
        if memory.is_sharded(like):
            restore.fit(name, *self.describe(like))
        return new_on(restore, saved, like.device)

    def new(self, builder: Builder, saved: Cursor, leaf_type: LeafType) -> Thunk:
        if (device := _device_for(builder, leaf_type)) is None:
            return new_array(builder, saved)
        if isinstance(saved.node, Constant):
            return _new_tensor(builder, saved, device)
        key = builder.reads.canonical_name(saved.tensor or ""), device
        if key not in builder.tied:
            builder.tied[key] = _new_tensor(builder, saved, device)
        return builder.tied[key]

    def copy(self, value: Any, copy_child: Callable[[Any], Any]) -> Any:
        return value if memory.is_uninitialised(value) else value.detach().clone()


def _device_for(builder: Builder, leaf_type: LeafType) -> str | None:
    """Return the device for a new tensor of a leaf type, or None to build a NumPy array."""
    if sys.modules.get("torch") is None or not leaf_types.is_torch_leaf_type(leaf_type):
        return None
    is_cpu = leaf_type in (leaf_types.TORCH, leaf_types.SHARDED_TORCH)
    device = "cpu" if is_cpu else str(leaf_type).partition(":")[2]
    return device if builder.array_leaf_type or memory.has_device(device) else "cpu"


def new_on(restore: Restore, saved: Cursor, device: Any) -> Thunk:
    """Plan a new value with no template. If an array was saved, it becomes a tensor on `device`."""
    node = saved.node
    is_array = isinstance(node, Leaf) or hasattr(getattr(node, "value", None), "ndim")
    if not (isinstance(node, Leaf | Constant) and is_array and is_array_leaf_type(node.leaf_type)):
        return restore.new(saved)
    restore.consume(saved.values())
    return _new_tensor(restore, saved, device)


def _new_tensor(builder: Builder, saved: Cursor, device: Any) -> Thunk:
    if isinstance(saved.node, Constant):
        return new_array(builder, saved, functools.partial(memory.from_numpy, device=device))
    reads, name = builder.reads, saved.tensor or ""
    shape, dtype = reads.describe(name)
    if memory.is_host(device) or memory.dtype_for(dtype.numpy) is None:
        return reads.array(name, memory.from_numpy)
    reads.require_stored(name)
    tensor = memory.empty(shape, dtype.numpy, device)
    reads.upload(name, None, accelerators.DeviceTensor(tensor), None)
    return lambda: tensor


def new_like(restore: Restore, name: str, like: Any) -> Thunk:
    """Plan a tensor with the stored dtype, and with the device, strides and sharding of `like`."""
    if memory.is_on_host(like) and like.is_contiguous() and not memory.why_not_plain(like):
        return restore.reads.array(name, memory.from_numpy)  # NumPy asks for huge pages
    tensor = memory.empty_like(like, restore.reads.describe(name)[1].numpy)
    _read_into(restore, name, tensor, None)
    return lambda: tensor


def new_padded(restore: Restore, name: str, like: Any) -> Thunk:
    """Plan a tensor exactly like another, with the stored values cast, and zeros beyond them."""
    _read_into(restore, name, tensor := sys.modules["torch"].zeros_like(like), None)
    return lambda: tensor


def _materialise(restore: Restore, name: str, target: Any, piece: Piece | None) -> None:
    """Plan to read a new tensor, and to swap it with one that is on `meta`."""
    is_covered = restore.fit(name, tuple(target.shape), memory.dtype_of(target), piece).is_covered
    if not is_covered:
        raise InvalidArgumentError(
            "it is on the device meta, so what it has beyond the stored shape would be "
            "uninitialised; give it memory and values first"
        )
    if restore.rules.options.device is None:
        reason = "this tensor cannot be filled in place, since it is on the device meta"
        raise UnfitTensorError(reason, ("device",))
    _read_into(restore, name, meta.allocate(restore, target), piece)
    meta.plan_swaps(restore, name, [target])


def _read_into(restore: Restore, name: str, target: Any, piece: Piece | None) -> Any:
    """Plan to fill a tensor, and return the part of it that this rank holds, if any."""
    if memory.is_sharded(target):
        restore.fit(name, tuple(target.shape), memory.dtype_of(target), piece)
        local, start = dtensors.shard_of(target)
        if start is None:
            return None
        target, piece = local, Piece(local, shape=target.shape, start=start)
    memory.require_fillable(target)
    if memory.is_on_host(target):
        fill_array(restore, name, memory.view(target), piece)
        return target
    require_no_overlap(target.stride(), target.shape, 1)
    box, part, _ = restore.fit(name, tuple(target.shape), memory.dtype_of(target), piece)
    out = accelerators.part_of(target, part) if part else target
    restore.reads.upload(name, box, accelerators.DeviceTensor(out), memory.memory_of(out))
    return target


class SparseTensors(Handler):
    """Handles sparse tensors, which are stored as their indices, values and shape."""

    tags = SPARSE_KINDS
    packages = ("torch",)

    def accepts(self, value: Any) -> bool:
        return is_torch_tensor(value) and memory.is_sparse(value)

    def unpack(self, value: Any) -> Container | Wrapper | None:
        return Container(Branch(_sparse_kind(value)), _sparse_parts(value), dict)

    def match(self, restore: Restore, saved: Cursor, template: Any) -> Thunk | None:
        if saved.node is not None and restore.earlier_occurrence(saved, template):
            return None
        new = self.plan_matching(restore, saved, template)

        def back_up() -> Undo:
            return functools.partial(assign_sparse, template, template.detach().clone())

        restore.changes.loads.append(
            PendingLoad(saved.path, lambda: assign_sparse(template, new()), back_up, False)
        )
        return None

    def plan_matching(self, restore: Restore, saved: Cursor, template: Any) -> Thunk:
        """Plan a new tensor, which must have the template's layout, shape and dtype."""
        if saved.branch is None:
            if saved.node is None:
                return restore.new(saved)
            if saved.tensor is not None:
                restore.reads.describe(saved.tensor)  # raises for a sparse one in a pickle
            raise InvalidArgumentError("it is not saved as a sparse tensor, but into has one")
        new = self.build(restore, saved, template)

        def checked() -> Any:
            stored, own = map(_describe_sparse, (tensor := new(), template))
            if stored != own:
                raise InvalidArgumentError(f"it is stored as {stored}, but into has {own}")
            return tensor

        return restore.checked(saved, checked)

    def build(self, restore: Restore, saved: Cursor, like: Any) -> Thunk:
        branch, kind = saved.branch, _sparse_kind(like)
        if branch is not None and saved.tree.is_recorded:
            kind = branch.kind
        if branch is None or kind not in SPARSE_KINDS:
            return restore.new(saved)
        return _new_sparse(restore, saved, kind, like.device)

    def new(self, builder: Builder, saved: Cursor, leaf_type: LeafType) -> Thunk:
        values = saved.child("values").node
        stored = values.leaf_type if isinstance(values, Leaf) else leaf_types.TORCH
        wanted = builder.array_leaf_type(str(stored)) if builder.array_leaf_type else stored
        device = _device_for(builder, wanted)
        if device is None:
            return builder.new_children(saved, saved.as_branch.children)
        return _new_sparse(builder, saved, str(leaf_type), device)

    def copy(self, value: Any, copy_child: Callable[[Any], Any]) -> Any:
        return value.detach().clone()


def _new_sparse(builder: Builder, saved: Cursor, kind: str, device: Any) -> Thunk:
    parts = {key: _sparse_part(builder, saved, key) for key in SPARSE_PARTS[kind]}

    def build() -> Any:
        try:
            return _sparse_from_parts(kind, {key: new() for key, new in parts.items()}).to(device)
        except (RuntimeError, TypeError, ValueError) as error:
            reason = f"it is no valid sparse tensor: {str(error).splitlines()[0]}"
            raise DataLossError(reason, path=builder.reads.path, tensor=saved.path) from None

    return build


def _sparse_part(builder: Builder, saved: Cursor, key: str) -> Thunk:
    """Plan one part of a sparse tensor as an array."""
    if isinstance(node := saved.child(key).node, Constant):  # as a pickle holds the size
        builder.consume(saved.child(key).values())
        return lambda: np.array(node.value)
    builder.reads.describe(name := saved.child(key).tensor or saved.prefix + key)
    builder.consume([name])
    return builder.reads.array(name)


def _tensor_parts(kind: str) -> tuple[str, ...]:
    """Return the names of a sparse tensor's indices and values."""
    return SPARSE_PARTS[kind][: SPARSE_PARTS[kind].index("size")]


def _sparse_kind(tensor: Any) -> str:
    return str(tensor.layout).removeprefix("torch.")


def _describe_sparse(tensor: Any) -> str:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return f"{_sparse_kind(tensor)} {dtype} {tuple(tensor.shape)}"


def _sparse_parts(tensor: Any) -> dict[str, Any]:
    """Return a sparse tensor's components, under the names in `SPARSE_PARTS`."""
    tensor, kind = tensor.detach(), _sparse_kind(tensor)
    if kind == "sparse_coo":  # coalescing would change the order of later sums
        parts = tensor._indices(), tensor._values(), tuple(tensor.shape), tensor.is_coalesced()
        return dict(zip(SPARSE_PARTS[kind], parts, strict=True))
    tensors = {name: getattr(tensor, name)() for name in _tensor_parts(kind)}
    return tensors | {"size": tuple(tensor.shape)}


def _sparse_from_parts(kind: str, parts: dict[str, Array]) -> Any:
    """Build a sparse tensor on the CPU, with its indices checked, as bad ones can crash PyTorch."""
    torch, size = sys.modules["torch"], parts["size"].tolist()
    tensors = [memory.from_numpy(parts[name]) for name in _tensor_parts(kind)]
    if kind == "sparse_coo":
        is_coalesced = bool(parts["is_coalesced"])
        return torch.sparse_coo_tensor(
            *tensors, size, is_coalesced=is_coalesced, check_invariants=True
        )
    layout = getattr(torch, kind)
    return torch.sparse_compressed_tensor(*tensors, size, layout=layout, check_invariants=True)


def assign_sparse(target: Any, source: Any) -> None:
    """Copy a sparse tensor into another of the same shape."""
    torch, old, new = sys.modules["torch"], _sparse_parts(target), _sparse_parts(source)
    tensors = [name for name, part in old.items() if is_torch_tensor(part)]
    with torch.no_grad():
        if any(old[name].shape != new[name].shape for name in tensors) or (
            old.get("is_coalesced") != new.get("is_coalesced")
        ):
            target.resize_as_sparse_(source).copy_(source)
        else:  # this also updates the tensor that `state_dict()` detached the target from
            for name in tensors:
                old[name].copy_(new[name])


class DtypesAndDevices(PlainHandler):
    """Handles dtypes and devices, which are saved by name.

    Without PyTorch, they load as strings.
    """

    tags = (leaf_types.TORCH_DTYPE, leaf_types.TORCH_DEVICE)

    def accepts(self, value: Any) -> bool:
        torch = sys.modules.get("torch")
        return torch is not None and isinstance(value, torch.dtype | torch.device)

    def flatten(self, value: Any) -> Flat:
        if isinstance(value, sys.modules["torch"].dtype):
            return Constant(str(value).removeprefix("torch."), leaf_types.TORCH_DTYPE)
        return Constant(str(value), leaf_types.TORCH_DEVICE)

    def new(self, builder: Builder, saved: Cursor, leaf_type: LeafType) -> Thunk:
        name, torch = saved.as_constant.value, sys.modules.get("torch")

        def convert() -> Any:
            if torch is None:
                return name
            if leaf_type == leaf_types.TORCH_DEVICE:
                with contextlib.suppress(RuntimeError):
                    return torch.device(name)
            elif isinstance(dtype := vars(torch).get(name), torch.dtype):  # `getattr` may import
                return dtype
            reason = f"this PyTorch has no {leaf_type} {name!r:.100}"
            raise UnimplementedError(reason, path=builder.reads.path, tensor=saved.path)

        return convert


class Generators(GeneratorHandler):
    def accepts(self, value: Any) -> bool:
        return isinstance(value, getattr(sys.modules.get("torch"), "Generator", ()))

    def state_of(self, target: Any) -> Any:
        return target.get_state()

    def load(self, target: Any, state: Any) -> None:
        target.set_state(state)

    def spare(self, target: Any) -> Any:
        return sys.modules["torch"].Generator(target.device)


def _is_large_on_accelerator(tensor: Any) -> bool:
    return memory.is_on_accelerator(tensor) and tensor.nbytes >= _MIN_STAGED_BYTES
