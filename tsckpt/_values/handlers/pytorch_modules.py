"""The handler for PyTorch's modules."""

import copy
import enum
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._values.adapters import pytorch, pytorch_modules, pytorch_shards, pytorch_sparse
from tsckpt._values.changes import Load, Undo, in_turn
from tsckpt._values.handlers import pytorch_parameters
from tsckpt._values.handlers.attributes import back_up_attributes
from tsckpt._values.handlers.items import tied_keys
from tsckpt._values.handlers.objects import Objects
from tsckpt._values.handlers.pytorch_holders import Holder
from tsckpt._values.handlers.pytorch_tensors import SparseTensors, new_on
from tsckpt._values.keys import name_of_key
from tsckpt._values.mismatches import LEFT_OVER
from tsckpt._values.reader import Later, difference, require_match
from tsckpt._values.restoring import Restore
from tsckpt._values.saved import Saved
from tsckpt._values.tree_spec import Leaf

_EXTRA_STATE = "_extra_state"  # ends the key of what a module's `get_extra_state` gives


class Modules(Objects):
    """A module's tensors are filled in place, which leaves `load_state_dict` nothing to copy.

    The exception is a submodule with load hooks, which may compare, rename or resize tensors.
    """

    shares_memory = True

    def accepts(self, value: Any) -> bool:
        return pytorch_modules.is_module(value)

    def state_of(self, target: Any) -> Any:
        pytorch_parameters.remember(target)
        get_state = functools.partial(pytorch_modules.state_of, target)
        return Holder(target).marked(get_state) if _has_own_state(target) else get_state()

    def plan_load(self, restore: Restore, saved: Saved, target: Any) -> None:
        pytorch_parameters.remember(target, saved.path)
        holder = Holder(target if _has_own_state(target) else None)
        plan = _Plan(restore, saved, target, live := holder.marked(target.state_dict))
        state = restore.checked(
            saved, lambda: holder.with_groups_followed(restore, plan.state(), live)
        )

        def run() -> None:
            target.load_state_dict(state())
            holder.finish_load(restore, state(), live)

        def back_up() -> Undo:
            return in_turn(plan.back_up(), holder.back_up())

        restore.changes.loads.append(Load(saved.path, run, back_up, plan.may_refuse))


def _has_own_state(module: Any) -> bool:
    """Whether its state may hold more than tensors, such as that of an optimizer."""
    base = sys.modules["torch"].nn.Module
    kinds: set[Any] = set(map(type, module.modules()))
    has_extra_state = any(kind.get_extra_state is not base.get_extra_state for kind in kinds)
    return has_extra_state or type(module).state_dict is not base.state_dict


class _Hooks(enum.IntEnum):
    """What code beside `Module`'s own runs when a submodule loads."""

    NONE = 0
    STOCK = 1  # PyTorch's, which only adapts a state that does not fit
    AFTER = 2  # the program's, once the tensors are loaded
    BEFORE = 3  # the program's, which must find the old values in the module


class _Plan:
    """Plans the reads for one module, and makes the state for its `load_state_dict`."""

    def __init__(self, restore: Restore, saved: Saved, module: Any, live: Any) -> None:
        self._restore, self._saved = restore, saved
        named = list(module.named_modules(remove_duplicate=False))
        self._live, self._bare = live, pytorch_modules.BareNames(named)
        self._modules: dict[str, list[Any]] = {}  # by scope, which a hidden wrapper may share
        for path, inner in named:
            self._modules.setdefault(pytorch_modules.scope_of(path), []).append(inner)
        self._hooks: dict[str, _Hooks] = {}
        for scope, modules in self._modules.items():  # a parent comes before its children
            inherited = self._hooks[self._scope_of(scope[:-1])] if scope else _hooks_of_root(module)
            self._hooks[scope] = max(inherited, *map(_hooks_of, modules))
        self._new: dict[str, Later] = {}
        self._absent: list[str] = []
        self._unfitting: set[str] = set()  # the scopes of the keys that were not as expected
        self.may_refuse = max(self._hooks.values()) >= _Hooks.AFTER
        self._plan_keys()

    def _plan_keys(self) -> None:
        restore, saved = self._restore, self._saved
        restore.require_whole(saved)
        places = {key: self._place_of(key) for key in self._live}
        tied = tied_keys(self._live, places.__getitem__)
        for key, value in self._live.items():
            if key not in tied:
                restore.attempt(places[key], self._plan_key, key, places[key], value)
        self._new |= {key: self._new[other] for key, other in tied.items() if other in self._new}
        if saved.branch and max(self._hooks.values()):
            restore.take_unclaimed(saved, saved.branch.children, self._take_unexpected)

    def _place_of(self, key: str) -> Saved:
        place = self._saved.child(key)
        is_as_saved = not self._bare or place.node is not None  # with the wrappers in its name
        return place if is_as_saved else self._saved.child(self._bare.of(key))

    def _plan_key(self, key: str, place: Saved, value: Any) -> None:
        restore, hooks = self._restore, self._hooks[self._scope_of(key)]
        if place.node is None:
            self._absent.append(key)
            self._unfitting.add(self._scope_of(key))
            (restore.doubts if hooks else restore.mismatches).add_missing(place.path)
        elif key.endswith(_EXTRA_STATE) or not pytorch.is_tensor(value):
            self.may_refuse = True
            self._new[key] = restore.build(place, value)
        elif pytorch.is_sparse(value):
            self.may_refuse = True  # some layouts want as many elements as they have
            self._new[key] = SparseTensors().checked_like(restore, place, value)
        elif pytorch.is_uninitialised(value):
            self._new[key] = restore.build(place, value)
        else:
            self._plan_tensor(key, place, value, hooks)

    def _plan_tensor(self, key: str, place: Saved, tensor: Any, hooks: _Hooks) -> None:
        restore, reader = self._restore, self._restore.reader
        if not isinstance(place.node, Leaf):
            raise InvalidArgumentError("what is saved there is no tensor, but into has one")
        stored, shape = reader.describe(name := place.tensor or ""), tuple(tensor.shape)
        is_sharded = pytorch_shards.is_sharded(tensor)
        is_legacy_scalar = (stored[0], shape) == ((1,), ())  # which PyTorch takes
        if stored[0] != shape and (hooks or is_legacy_scalar) and not is_sharded:
            if tensor.numel():  # an observer's empty buffer has no dtype to keep either
                require_match(reader, name, stored[0], pytorch.dtype_of(tensor), None)
            restore.doubts.add(name, difference(stored, (shape, pytorch.dtype_of(tensor))))
            self._unfitting.add(self._scope_of(key))
            self._new[key] = new_on(restore, place, "cpu")
        elif hooks is _Hooks.BEFORE and not tensor.is_meta:
            require_match(reader, name, shape, pytorch.dtype_of(tensor), None)
            restore.note(place, tensor)
            if memory := pytorch.memory_of(tensor):
                reader.will_copy(name, None, memory)
            self._new[key] = (
                restore.build(place, tensor) if is_sharded else new_on(restore, place, "cpu")
            )
        else:
            restore.match(place, tensor)

    def _take_unexpected(self, keys: list[Any]) -> None:
        """Pass on the saved keys that a hook may rename or drop. The others are left over."""
        bare_scopes = {self._bare.of(scope): scope for scope in self._modules}
        for stored_key in keys:
            key = name_of_key(stored_key)
            # Put the wrappers back into the key, unless it was saved with them.
            if len(scope := _longest_scope(key, bare_scopes)) >= len(self._scope_of(key)):
                key = bare_scopes[scope] + key.removeprefix(scope)
            if self._hooks[self._scope_of(key)] and key not in self._live:
                place = self._saved.exact_child(stored_key)
                self._restore.doubts.add(place.path, LEFT_OVER)
                self._unfitting.add(self._scope_of(key))
                self._new[key] = new_on(self._restore, place, "cpu")

    def _scope_of(self, key: str) -> str:
        return _longest_scope(key, self._modules)

    def state(self) -> Any:
        state = copy.copy(self._live)
        for key in self._absent:
            del state[key]
        state.update((key, new()) for key, new in self._new.items())
        if own := pytorch_modules.versions_in(self._live):
            pytorch_modules.set_versions(state, self._versions(own))
        return state

    def _versions(self, own: dict[str, Any]) -> dict[str, Any]:
        """Return the version that saved each submodule, or {} where it is unknown."""
        stored = self._saved.branch and self._saved.branch.versions
        if stored or not self._saved.tree.has_lost_versions:
            stored = stored or {}
            return {at: stored.get(at, stored.get(self._bare.of(at), {})) for at in own}
        # The format keeps no versions. Where all keys fit, there is no older state to convert.
        unfitting = {scope[:end] for scope in self._unfitting for end in range(len(scope) + 1)}
        return {at: {} if pytorch_modules.scope_of(at) in unfitting else own[at] for at in own}

    def back_up(self) -> Undo:
        """Copy what is not filled in place. Loading the copy would run the hooks again."""
        filled = (one for key, one in self._live.items() if key not in self._new)
        skipped = {
            pytorch_shards.localise(one).identity for one in filled if pytorch.is_tensor(one)
        }
        modules = {id(module): module for own in self._modules.values() for module in own}
        undos = (
            undo for one in modules.values() for undo in _back_up(one, skipped, self._restore.copy)
        )
        return in_turn(*undos)


def _longest_scope(key: str, scopes: dict[str, Any]) -> str:
    """Return the longest of the scopes that a key begins with. The root's is ""."""
    end = len(key)
    while (end := key.rfind(".", 0, end)) >= 0:
        if key[: end + 1] in scopes:
            return key[: end + 1]
    return ""


def _hooks_of_root(module: Any) -> _Hooks:
    own = getattr(module.load_state_dict, "__func__", module.load_state_dict)
    return (
        _kind_of(own) if own is not sys.modules["torch"].nn.Module.load_state_dict else _Hooks.NONE
    )


def _hooks_of(module: Any) -> _Hooks:
    kinds, method = [_Hooks.NONE], type(module)._load_from_state_dict
    if method is not sys.modules["torch"].nn.Module._load_from_state_dict:
        kinds.append(_kind_of(method))
    for hook in module._load_state_dict_pre_hooks.values():
        kinds.append(_kind_of(getattr(hook, "hook", hook)))
    for hook in module._load_state_dict_post_hooks.values():
        kinds.append(min(_kind_of(hook), _Hooks.AFTER))
    return max(kinds)


def _kind_of(hook: Any) -> _Hooks:
    home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    if home.startswith(("torch.distributed.", "torch._dynamo.")):  # wrappers that restore prefixes
        return _Hooks.NONE
    return _Hooks.STOCK if home.startswith("torch.") else _Hooks.BEFORE


def _back_up(module: Any, filled: set[Any], copy_state: Callable[[Any], Any]) -> Iterator[Undo]:
    """Yield the functions that put back a module's attributes, tensors and extra state."""
    yield back_up_attributes(module)
    unsaved = module._non_persistent_buffers_set
    for name, tensor in (module._parameters | module._buffers).items():
        if tensor is not None and name not in unsaved:
            identity = pytorch_shards.localise(tensor).identity
            if identity is None or identity not in filled:
                yield _back_up_tensor(tensor)
    if type(module).get_extra_state is not sys.modules["torch"].nn.Module.get_extra_state:
        yield functools.partial(module.set_extra_state, copy_state(module.get_extra_state()))


def _back_up_tensor(tensor: Any) -> Undo:
    kind, data = type(tensor), tensor.data
    if pytorch.is_sparse(tensor):
        return functools.partial(pytorch_sparse.assign, tensor, data.clone())
    old = data.clone() if pytorch.oddity(data) else data.to("cpu", copy=True)

    def undo() -> None:
        if type(tensor) is kind and (tensor.shape, tensor.dtype) == (old.shape, old.dtype):
            pytorch.assign(tensor, old)
        else:  # a hook has resized it, or it was a lazy module's
            tensor.data, tensor.__class__ = old.to(data.device), kind

    return undo
