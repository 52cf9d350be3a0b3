"""Handlers for PyTorch's tensors, and for its dtypes, devices and generators."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from tsckpt._core.errors import DataLossError, InvalidArgumentError, UnimplementedError
from tsckpt._core.types import Array
from tsckpt._values import leaf_types
from tsckpt._values.adapters import pytorch, pytorch_devices, pytorch_shards, pytorch_sparse
from tsckpt._values.building import Builder
from tsckpt._values.changes import Load, Undo
from tsckpt._values.handlers.base import Container, Flat, Handler, TensorHandler, Wrapper
from tsckpt._values.handlers.numpy_arrays import fill_array, new_array, require_no_overlap
from tsckpt._values.handlers.objects import GeneratorHandler, is_stateful
from tsckpt._values.handlers.plain import PlainHandler
from tsckpt._values.pieces import LazyTensor, Piece
from tsckpt._values.reader import Later, Memory, require_match
from tsckpt._values.restoring import Restore
from tsckpt._values.saved import Saved
from tsckpt._values.tree_spec import SPARSE_KINDS, Branch, Constant, Leaf

_MIN_STAGED_BYTES = 128 << 10  # of a tensor on an accelerator; a smaller one is simply copied


class Tensors(TensorHandler):
    """Dense tensors on any device, and `DTensor`s, of which each rank has one box."""

    words = (leaf_types.TORCH, leaf_types.word_of(leaf_types.SHARDED_TORCH))

    def accepts(self, value: Any) -> bool:
        return pytorch.is_tensor(value) and not (pytorch.is_sparse(value) or is_stateful(value))

    def flatten(self, value: Any) -> Flat:
        return pytorch_shards.localise(value)

    def to_numpy(self, value: Any) -> Array:
        return pytorch.to_numpy(value)

    def to_lazy(self, value: Any) -> LazyTensor | None:
        is_staged = pytorch_devices.is_on_accelerator(value) and value.nbytes >= _MIN_STAGED_BYTES
        return pytorch_devices.elements_of(value) if is_staged else None

    def pin(self, value: Any) -> None:
        pytorch.pin(value)

    def memory(self, value: Any) -> Memory | None:
        return pytorch.memory_of(value)

    def fill(self, restore: Restore, name: str, target: Any, piece: Piece | None) -> None:
        if (local := _read_into(restore, name, target, piece)) is not None:
            restore.changes.filled.append((self, local))

    def announce_fill(self, target: Any) -> None:
        """Make autograd refuse a backward pass that needs the old values."""
        if not target.is_inference():
            sys.modules["torch"].autograd.graph.increment_version(target)

    def back_up(self, target: Any) -> Undo:
        return functools.partial(pytorch.assign, target, target.detach().to("cpu", copy=True))

    def build(self, restore: Restore, saved: Saved, like: Any) -> Later:
        if pytorch.is_uninitialised(like):
            return new_on(restore, saved, "cpu")
        if (name := self.array_for(restore, saved, like)) is None:
            return new_on(restore, saved, like.device)
        shape, dtype = restore.reader.describe(name)
        if shape == like.shape and pytorch.dtype_for(dtype.numpy) is not None:
            return new_like(restore, name, like)
        if pytorch_shards.is_sharded(like):
            require_match(restore.reader, name, *self.describe(like), None)
        return new_on(restore, saved, like.device)

    def new(self, builder: Builder, saved: Saved, leaf_type: leaf_types.LeafType) -> Later:
        if (device := _device_for(builder, leaf_type)) is None:
            return new_array(builder, saved)
        if isinstance(saved.node, Constant):
            return _new_tensor(builder, saved, device)
        key = builder.reader.first_name(saved.tensor or ""), device
        if key not in builder.tied:
            builder.tied[key] = _new_tensor(builder, saved, device)
        return builder.tied[key]

    def copy(self, value: Any, copy_child: Callable[[Any], Any]) -> Any:
        return value if pytorch.is_uninitialised(value) else value.detach().clone()


def _device_for(builder: Builder, leaf_type: leaf_types.LeafType) -> str | None:
    """Return the device for a new tensor of that form, or None if it is to be a NumPy array."""
    if sys.modules.get("torch") is None or not leaf_types.is_torch_leaf_type(leaf_type):
        return None
    device = (
        "cpu"
        if leaf_type in (leaf_types.TORCH, leaf_types.SHARDED_TORCH)
        else str(leaf_type).partition(":")[2]
    )
    return device if builder.array_leaf_type or pytorch_devices.is_available(device) else "cpu"


def new_on(restore: Restore, saved: Saved, device: Any) -> Later:
    """Plan a new value, which is a tensor on that device if an array was saved."""
    node = saved.node
    is_array = isinstance(node, Leaf) or hasattr(getattr(node, "value", None), "ndim")
    if (
        not isinstance(node, Leaf | Constant)
        or not is_array
        or not leaf_types.is_array_leaf_type(node.leaf_type)
    ):
        return restore.new(saved)
    restore.claim(list(saved.values()))
    return _new_tensor(restore, saved, device)


def _new_tensor(builder: Builder, saved: Saved, device: Any) -> Later:
    if isinstance(saved.node, Constant):
        return new_array(builder, saved, functools.partial(pytorch.from_numpy, device=device))
    reader, name = builder.reader, saved.tensor or ""
    shape, dtype = reader.describe(name)
    if pytorch.is_host(device) or pytorch.dtype_for(dtype.numpy) is None:
        return reader.array(name, pytorch.from_numpy)
    reader.require_stored(name)
    tensor = pytorch.empty(shape, dtype.numpy, device)
    reader.upload(name, None, pytorch_devices.DeviceTensor(tensor), None)
    return lambda: tensor


def new_like(restore: Restore, name: str, like: Any) -> Later:
    """Plan a tensor with the stored dtype, and with the device, strides and sharding of another."""
    if pytorch.is_on_host(like) and like.is_contiguous() and not pytorch.oddity(like):
        return restore.reader.array(name, pytorch.from_numpy)  # NumPy asks for huge pages
    tensor = pytorch.empty_like(like, restore.reader.describe(name)[1].numpy)
    _read_into(restore, name, tensor, None)
    return lambda: tensor


def _read_into(restore: Restore, name: str, target: Any, piece: Piece | None) -> Any:
    """Plan to fill a tensor, and return the part of it that this rank holds, if any."""
    if pytorch_shards.is_sharded(target):
        require_match(restore.reader, name, tuple(target.shape), pytorch.dtype_of(target), piece)
        local, start = pytorch_shards.shard_of(target)
        if start is None:
            return None
        target, piece = local, Piece(local, shape=target.shape, start=start)
    pytorch.require_fillable(target)
    if not pytorch_devices.is_on_accelerator(target):
        fill_array(restore, name, pytorch.view(target), piece)
        return target
    require_no_overlap(target.stride(), target.shape, 1)
    box = require_match(restore.reader, name, tuple(target.shape), pytorch.dtype_of(target), piece)
    restore.reader.upload(
        name, box, pytorch_devices.DeviceTensor(target), pytorch.memory_of(target)
    )
    return target


class SparseTensors(Handler):
    """They are stored as the dense tensors that they consist of, and their shape."""

    words = SPARSE_KINDS

    def accepts(self, value: Any) -> bool:
        return pytorch.is_tensor(value) and pytorch.is_sparse(value)

    def open(self, value: Any) -> Container | Wrapper | None:
        return Container(
            Branch(pytorch_sparse.kind_of(value)), pytorch_sparse.parts_of(value), dict
        )

    def match(self, restore: Restore, saved: Saved, template: Any) -> Later | None:
        if saved.node is not None and restore.first_place_of(saved, template):
            return None
        new = self.checked_like(restore, saved, template)

        def back_up() -> Undo:
            return functools.partial(pytorch_sparse.assign, template, template.detach().clone())

        restore.changes.loads.append(
            Load(saved.path, lambda: pytorch_sparse.assign(template, new()), back_up, False)
        )
        return None

    def checked_like(self, restore: Restore, saved: Saved, template: Any) -> Later:
        """Plan a new tensor, which must have the layout, shape and dtype of the template."""
        if saved.branch is None:
            if saved.node is None:
                return restore.new(saved)
            if saved.tensor is not None:
                restore.reader.describe(saved.tensor)  # raises for a sparse one in a pickle
            raise InvalidArgumentError("it is not saved as a sparse tensor, but into has one")
        new = self.build(restore, saved, template)

        def checked() -> Any:
            stored, own = map(pytorch_sparse.describe, (tensor := new(), template))
            if stored != own:
                raise InvalidArgumentError(f"it is stored as {stored}, but into has {own}")
            return tensor

        return restore.checked(saved, checked)

    def build(self, restore: Restore, saved: Saved, like: Any) -> Later:
        branch, kind = saved.branch, pytorch_sparse.kind_of(like)
        if branch is not None and saved.tree.is_recorded:
            kind = branch.kind
        if branch is None or kind not in SPARSE_KINDS:
            return restore.new(saved)
        return _new_sparse(restore, saved, kind, like.device)

    def new(self, builder: Builder, saved: Saved, leaf_type: leaf_types.LeafType) -> Later:
        assert saved.branch is not None
        values = saved.child("values").node
        stored = values.leaf_type if isinstance(values, Leaf) else leaf_types.TORCH
        device = _device_for(
            builder, builder.array_leaf_type(str(stored)) if builder.array_leaf_type else stored
        )
        if device is None:
            return builder.new_children(saved, saved.branch.children)
        return _new_sparse(builder, saved, str(leaf_type), device)

    def copy(self, value: Any, copy_child: Callable[[Any], Any]) -> Any:
        return value.detach().clone()


def _new_sparse(builder: Builder, saved: Saved, kind: str, device: Any) -> Later:
    names = {
        key: saved.child(key).tensor or saved.prefix + key for key in pytorch_sparse.PARTS[kind]
    }
    for name in names.values():
        builder.reader.describe(name)
    builder.claim(names.values())
    parts = {key: builder.reader.array(name) for key, name in names.items()}

    def build() -> Any:
        try:
            return pytorch_sparse.from_parts(kind, {key: new() for key, new in parts.items()}).to(
                device
            )
        except (RuntimeError, TypeError, ValueError) as error:
            reason = f"it is no valid sparse tensor: {str(error).splitlines()[0]}"
            raise DataLossError(reason, path=builder.reader.path, tensor=saved.path) from None

    return build


class DtypesAndDevices(PlainHandler):
    """They are stored by name, which is also what a process without PyTorch gets."""

    words = (leaf_types.TORCH_DTYPE, leaf_types.TORCH_DEVICE)

    def accepts(self, value: Any) -> bool:
        torch = sys.modules.get("torch")
        return torch is not None and isinstance(value, torch.dtype | torch.device)

    def flatten(self, value: Any) -> Flat:
        if isinstance(value, sys.modules["torch"].dtype):
            return Constant(str(value).removeprefix("torch."), leaf_types.TORCH_DTYPE)
        return Constant(str(value), leaf_types.TORCH_DEVICE)

    def new(self, builder: Builder, saved: Saved, leaf_type: leaf_types.LeafType) -> Later:
        name, torch = saved.constant.value, sys.modules.get("torch")

        def convert() -> Any:
            if torch is None:
                return name
            if leaf_type == leaf_types.TORCH_DEVICE:
                with contextlib.suppress(RuntimeError):
                    return torch.device(name)
            elif isinstance(dtype := vars(torch).get(name), torch.dtype):  # `getattr` may import
                return dtype
            reason = f"this PyTorch has no {leaf_type} {name!r:.100}"
            raise UnimplementedError(reason, path=builder.reader.path, tensor=saved.path)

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
