"""Gives memory to the tensors that are on the device `meta`, for `load(device=...)`.

The values are read into new tensors, which are then swapped with those on `meta`. So a parameter
stays the same object, and its ties, and any optimizer that has it, stay valid.
"""

import functools
import sys
import weakref
from collections.abc import Iterable
from typing import Any

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._values.handlers.pytorch import memory
from tsckpt._values.restoring import PendingLoad, Restore
from tsckpt._values.saved import Cursor

_STAYS_ON_META = (
    "nothing is loaded into it, so it would stay on the device meta; initialise it first"
)


def is_meta(value: Any) -> bool:
    return memory.is_torch_tensor(value) and value.is_meta and not memory.is_uninitialised(value)


def allocate(restore: Restore, tensor: Any) -> Any:
    """Return the uninitialised tensor that is to replace one on `meta`, and all tied to it."""
    if (key := memory.meta_identity(tensor)) not in restore.materialised:
        restore.materialised[key] = memory.empty_on(restore.rules.options.device, tensor)
    return restore.materialised[key]


def replacement_of(restore: Restore, tensor: Any) -> Any:
    """Return the tensor that is to replace one on `meta`, or the same tensor if none is."""
    if restore.materialised and is_meta(tensor):
        return restore.materialised.get(memory.meta_identity(tensor), tensor)
    return tensor


def require_replaced(restore: Restore, saved: Cursor, tensor: Any) -> None:
    """Record a mismatch if a tensor would stay on `meta`, unless one has been reported already."""
    if is_meta(replacement_of(restore, tensor)):
        restore.leaves_meta = True
        if not restore.rules.is_skipped(saved):
            restore.mismatches.add(saved.path, _STAYS_ON_META)


def plan_swaps(
    restore: Restore, path: str | None, tensors: Iterable[Any], modules: Iterable[Any] = ()
) -> None:
    """Plan to swap those tensors with their replacements, before any object loads its state.

    `modules` are those that hold them. PyTorch swaps no tensor that has a weak reference, so a
    recurrent module must drop its own meanwhile, as it does in `Module.to`.
    """
    pairs = []
    for tensor in tensors:
        if (new := replacement_of(restore, tensor)) is not tensor:
            pairs.append((tensor, _dressed_as(tensor, new)))
    if not pairs:
        return
    torch = sys.modules["torch"]
    recurrent = [module for module in modules if isinstance(module, torch.nn.RNNBase)]
    droppable = {id(reference) for one in recurrent for reference in one._flat_weight_refs}
    if any(id(one) not in droppable for tensor, _ in pairs for one in weakref.getweakrefs(tensor)):
        raise InvalidArgumentError(
            "a weak reference keeps a tensor on the device meta from being replaced; call "
            "to_empty() on its module, and leave out device="
        )

    def swap(from_meta: bool) -> None:
        for module in recurrent:
            module._flat_weight_refs = []
        for tensor, other in pairs:
            if tensor.is_meta == from_meta != other.is_meta:  # one may be listed twice
                torch.utils.swap_tensors(tensor, other)
        for module in recurrent:
            module._init_flat_weights()

    run, undo = functools.partial(swap, True), functools.partial(swap, False)
    restore.changes.loads.insert(0, PendingLoad(path, run, lambda: undo, False))


def _dressed_as(old: Any, new: Any) -> Any:
    """Return an alias of `new` with the class and attributes of `old`, as a swap takes those."""
    alias = new.detach().requires_grad_(old.requires_grad)
    alias.__class__ = type(old)
    vars(alias).update(vars(old))
    return alias


def require_device(device: Any) -> None:
    """Raise unless `device=` names a device that this process can put tensors on."""
    if (torch := sys.modules.get("torch")) is None:
        raise InvalidArgumentError("device is for PyTorch's tensors, and into has none")
    try:
        found = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InvalidArgumentError(f"device={device!r:.100} is no device: {error}") from None
    if found.type == "meta" or not memory.has_device(str(found)):
        raise InvalidArgumentError(f"this process has no memory on the device {found}")
