"""Keeps a CPU tensor's memory valid while it is saved, even if the program frees its storage.

Offloading and sharded training free a tensor with `untyped_storage().resize_(0)`, at any time. A
copy-on-write clone shares the memory and outlives that, and the storage stays resizable.
"""

import contextlib
import sys
import weakref
from typing import Any


class _Hold:
    """A copy-on-write clone of a storage. When it goes, the storage is an ordinary one again."""

    def __init__(self, tensor: Any, address: int) -> None:
        self._torch, self._address, self._clone = sys.modules["torch"], address, None
        self._tensor = tensor.detach()  # keeps this storage, whatever the original is given
        self._clone = self._torch._lazy_clone(self._tensor)

    def __del__(self) -> None:
        if self._clone is None:
            return
        self._clone, storage = None, self._tensor.untyped_storage()
        # A storage that is resized while it is marked copy-on-write keeps the mark, and then fails
        # at every write (PyTorch 2.13). Cloning it again mends that, though the call raises.
        if self._torch._C._data_address(self._tensor) != self._address:
            with contextlib.suppress(RuntimeError):
                self._torch._lazy_clone(as_bytes(storage))
        storage.data_ptr()  # takes the mark off; with no clone left, that copies nothing


# Views of one storage share a hold, since letting go of one of two would copy the memory.
_holds: weakref.WeakValueDictionary[tuple[int, int], _Hold] = weakref.WeakValueDictionary()


def hold(tensor: Any) -> object:
    """Return an object that keeps the tensor's present memory valid, or None if none is needed."""
    storage = tensor.untyped_storage()
    if not storage.resizable() or not (address := address_of(tensor)):
        return None
    if (found := _holds.get(key := (storage._cdata, address))) is None:
        with contextlib.suppress(RuntimeError):  # shared memory cannot be cloned so
            found = _holds[key] = _Hold(tensor, address)
    return found


def address_of(tensor: Any) -> int:
    """Return the address of a tensor's storage. `data_ptr()` would copy one that is held."""
    return int(sys.modules["torch"]._C._data_address(tensor))


def as_bytes(storage: Any) -> Any:
    """Return a tensor of all of a storage's bytes."""
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
