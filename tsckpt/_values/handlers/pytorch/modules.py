"""The handler for `torch.nn.Module`.

A submodule's scope is the prefix of its keys in the state dict, such as "encoder.fc.".
"""

import copy
import enum
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._values.handlers.containers import set_versions, versions_in
from tsckpt._values.handlers.items import plan_ties
from tsckpt._values.handlers.objects import Objects, back_up_attributes
from tsckpt._values.handlers.pytorch import memory, meta
from tsckpt._values.handlers.pytorch.memory import is_torch_tensor
from tsckpt._values.handlers.pytorch.optimizers import OptimizerOwner
from tsckpt._values.handlers.pytorch.parameters import (
    COMPILED,
    Unwrapper,
    is_module,
    remember_module,
    scope_of,
)
from tsckpt._values.handlers.pytorch.tensors import SparseTensors, Tensors, assign_sparse, new_on
from tsckpt._values.keys import name_of_key
from tsckpt._values.mismatches import LEFT_OVER
from tsckpt._values.read_queue import Thunk
from tsckpt._values.restoring import PendingLoad, Restore, Undo
from tsckpt._values.saved import Cursor
from tsckpt._values.tree_spec import Leaf

_NamedModules: TypeAlias = list[tuple[str, Any]]  # from `named_modules(remove_duplicate=False)`

_EXTRA_STATE = "_extra_state"  # the suffix of the key for a module's `get_extra_state()`


class Modules(Objects):
    """Handles modules. Their tensors are filled in place, so `load_state_dict` copies nothing.

    The exception is a submodule with load hooks, which may compare, rename or resize tensors.
    """

    shares_memory = True
    packages = ("torch",)

    def accepts(self, value: Any) -> bool:
        return is_module(value)

    def state_of(self, target: Any) -> Any:
        remember_module(target)
        named = list(target.named_modules(remove_duplicate=False))
        get_state = functools.partial(_unwrapped_state, target, Unwrapper(named))
        if _has_custom_state(target, named):
            return OptimizerOwner(target).tagged_state(get_state)
        return get_state()

    def require_memory(self, restore: Restore, saved: Cursor, template: Any) -> None:
        named = list(template.named_modules(remove_duplicate=False))
        for key, tensor in _meta_tensors(named):
            meta.require_replaced(restore, saved.child(key), tensor)

    def plan_load(self, restore: Restore, saved: Cursor, target: Any) -> None:
        remember_module(target, saved.path)
        named = list(target.named_modules(remove_duplicate=False))
        owner = OptimizerOwner(target if _has_custom_state(target, named) else None)
        live = owner.tagged_state(target.state_dict)
        plan = _ModulePlan(restore, saved, target, named, live)
        if restore.rules.options.device is not None:
            restore.defer(saved, functools.partial(_plan_swaps, restore, saved, named, plan.tied))
        state = owner.plan_state(restore, saved, plan.state, live)
        run = functools.partial(owner.load, restore, target, state, live)

        def back_up() -> Undo:
            return _chain_undos(plan.back_up(), owner.back_up())

        restore.changes.loads.append(PendingLoad(saved.path, run, back_up, plan.may_raise))


def _unwrapped_state(module: Any, unwrapper: Unwrapper) -> Any:
    """Return a module's state dict, with the same keys however the module is wrapped."""
    state = module.state_dict()
    if not unwrapper:
        return state
    renamed = copy.copy(state)
    renamed.clear()
    renamed.update((unwrapper.unwrap(key), value) for key, value in state.items())
    if versions := versions_in(state):  # a wrapped module comes after its wrapper, and so wins
        set_versions(renamed, {unwrapper.unwrap(path): one for path, one in versions.items()})
    return renamed


def _meta_tensors(named: _NamedModules) -> Iterator[tuple[str, Any]]:
    """Yield a module's tensors that are on `meta`, by key, also those outside its state dict."""
    unwrapper, tensor_class = Unwrapper(named), sys.modules["torch"].Tensor
    for path, inner in named:
        for key, value in (vars(inner) | inner._parameters | inner._buffers).items():
            if issubclass(type(value), tensor_class) and meta.is_meta(value):
                yield unwrapper.unwrap(scope_of(path) + key), value


def _plan_swaps(restore: Restore, saved: Cursor, named: _NamedModules, tied: list[Any]) -> Thunk:
    """Plan to give a module's own tensors the memory that those in its state dict get.

    `tied` has the tensors of the state dict that are not read themselves.
    """
    tensors, reported = dict(_meta_tensors(named)), {one.path for one in restore.mismatches.found}
    for key, tensor in tensors.items():
        if reported.isdisjoint([(cursor := saved.child(key)).path, cursor.tensor or ""]):
            meta.require_replaced(restore, cursor, tensor)
    meta.plan_swaps(restore, saved.path, [*tensors.values(), *tied], (inner for _, inner in named))
    return lambda: None


def _has_custom_state(module: Any, named: _NamedModules) -> bool:
    """Return whether a module's state may hold more than tensors, such as an optimizer's state."""
    base = sys.modules["torch"].nn.Module
    kinds: set[Any] = {type(inner) for _, inner in named}
    has_extra_state = any(kind.get_extra_state is not base.get_extra_state for kind in kinds)
    return has_extra_state or type(module).state_dict is not base.state_dict


class _HookLevel(enum.IntEnum):
    """The most intrusive code, beside `Module`'s own, that runs when a submodule loads."""

    NONE = 0
    BUILTIN = 1  # PyTorch's own hooks, which only adapt a state that does not fit
    AFTER = 2  # the program's hooks, which run after the tensors are loaded
    BEFORE = 3  # the program's hooks, which run first and must see the module's old values


class _ModulePlan:
    """Plans the reads for one module, and builds the state for its `load_state_dict`."""

    def __init__(
        self, restore: Restore, saved: Cursor, module: Any, named: _NamedModules, live: Any
    ) -> None:
        self._restore, self._saved = restore, saved
        self._live, self._unwrapper = live, Unwrapper(named)
        self._modules: dict[str, list[Any]] = {}  # by scope, which a hidden wrapper may share
        for path, inner in named:
            self._modules.setdefault(scope_of(path), []).append(inner)
        self._hooks: dict[str, _HookLevel] = {}
        for scope, modules in self._modules.items():  # a parent comes before its children
            inherited = self._hooks[self._scope_of(scope[:-1])] if scope else _root_level(module)
            self._hooks[scope] = max(inherited, *map(_module_level, modules))
        self._new: dict[str, Thunk] = {}
        self._absent: list[str] = []
        self.tied: list[Any] = []
        self._kept: set[str] = set()  # the keys that are excluded
        self._mismatched_scopes: set[str] = set()  # those with a key that did not fit
        self.may_raise = max(self._hooks.values()) >= _HookLevel.AFTER
        self._plan_keys()

    def _plan_keys(self) -> None:
        restore, saved = self._restore, self._saved
        restore.require_all_consumed(saved)
        cursors = {key: self._cursor_for(key) for key in self._live}
        restore.record_layers(cursors.values())
        tied = plan_ties(restore, self._live, cursors.__getitem__)
        self.tied = [self._live[key] for key in tied]
        for key, value in self._live.items():
            if key not in tied:
                restore.attempt(cursors[key], self._plan_key, key, cursors[key], value)
        self._new |= {key: self._new[other] for key, other in tied.items() if other in self._new}
        if saved.branch and max(self._hooks.values()):
            restore.on_unconsumed(saved, saved.branch.children, self._take_unexpected)

    def _cursor_for(self, key: str) -> Cursor:
        """Return the cursor for a key, which may be saved with or without its wrappers' names."""
        if (cursor := self._saved.child(key)).node is not None:
            return cursor
        cursor = self._saved.child(plain := self._unwrapper.unwrap(key))
        if cursor.node is None and plain in self._compiled_keys:
            return self._saved.child(self._compiled_keys[plain])
        return cursor

    @functools.cached_property
    def _compiled_keys(self) -> dict[str, str]:
        """The saved keys that `torch.compile` has left its mark in, by the keys without it."""
        return _by_uncompiled(self._saved.branch.children if self._saved.branch else ())

    def _plan_key(self, key: str, cursor: Cursor, value: Any) -> None:
        restore, hooks = self._restore, self._hooks[self._scope_of(key)]
        if restore.leaves_out(cursor):
            self._kept.add(key)
            restore.rules.record_kept(self._saved.child(self._unwrapper.unwrap(key)))
        elif cursor.node is None:
            self._absent.append(key)
            self._mismatched_scopes.add(self._scope_of(key))
            (restore.soft_mismatches if hooks else restore.mismatches).add_missing(cursor.path)
        elif key.endswith(_EXTRA_STATE) or not is_torch_tensor(value):
            self.may_raise = True
            self._new[key] = restore.build(cursor, value)
        elif memory.is_sparse(value):
            self.may_raise = True  # some layouts require an unchanged number of elements
            self._new[key] = SparseTensors().plan_matching(restore, cursor, value)
        elif memory.is_uninitialised(value):
            self._new[key] = restore.build(cursor, value)
        else:
            self._plan_tensor(key, cursor, value, hooks)

    def _plan_tensor(self, key: str, cursor: Cursor, tensor: Any, hooks: _HookLevel) -> None:
        """Plan to fill a dense tensor in place, or to read a new one if a hook must handle it."""
        restore, reads = self._restore, self._restore.reads
        if not isinstance(cursor.node, Leaf):
            raise InvalidArgumentError("what is saved there is no tensor, but into has one")
        stored, shape = reads.describe(name := cursor.tensor or ""), tuple(tensor.shape)
        is_sharded = memory.is_sharded(tensor)
        is_legacy_scalar = (stored[0], shape) == ((1,), ())  # PyTorch accepts this
        is_adapted = bool(hooks) and Tensors().needs_adapting(restore, cursor, tensor)
        if stored[0] != shape and (hooks or is_legacy_scalar) and not (is_sharded or is_adapted):
            own = shape, memory.dtype_of(tensor)
            if tensor.numel() and stored[1] != own[1]:  # an observer's buffer starts out empty
                restore.fit(name, *own)  # raises, or the hook would cast unchecked
            restore.soft_mismatches.found.append(restore.rules.mismatch(name, stored, own))
            self._mismatched_scopes.add(self._scope_of(key))
            self._new[key] = new_on(restore, cursor, "cpu")
        elif hooks is _HookLevel.BEFORE and not tensor.is_meta:
            restore.fit(name, shape, memory.dtype_of(tensor))
            restore.record_visit(cursor, tensor)
            if (target := memory.memory_of(tensor)) and stored[0] == shape:
                reads.expect_copy(name, None, target)
            is_like_target = is_sharded or is_adapted
            self._new[key] = (
                restore.build(cursor, tensor) if is_like_target else new_on(restore, cursor, "cpu")
            )
        else:
            restore.match(cursor, tensor)

    def _take_unexpected(self, keys: list[Any]) -> None:
        """Pass on the extra saved keys that a hook may rename or drop. The others are left over."""
        unwrapped_scopes = {self._unwrapper.unwrap(scope): scope for scope in self._modules}
        for stored_key in keys:
            key = name_of_key(stored_key)
            # Put the wrappers back into the key, unless it was saved with them.
            if len(scope := _longest_scope(key, unwrapped_scopes)) >= len(self._scope_of(key)):
                key = unwrapped_scopes[scope] + key.removeprefix(scope)
            if self._hooks[self._scope_of(key)] and key not in self._live:
                cursor = self._saved.exact_child(stored_key)
                self._restore.soft_mismatches.add(cursor.path, LEFT_OVER)
                self._mismatched_scopes.add(self._scope_of(key))
                self._new[key] = new_on(self._restore, cursor, "cpu")

    def _scope_of(self, key: str) -> str:
        return _longest_scope(key, self._modules)

    def state(self) -> Any:
        """Return the state to load, once the reads are done."""
        state = copy.copy(self._live)
        for key in self._absent:
            del state[key]
        state.update((key, new()) for key, new in self._new.items())
        if own := versions_in(self._live):
            set_versions(state, self._versions(own))
        return state

    def _versions(self, own: dict[str, Any]) -> dict[str, Any]:
        """Return the version that each submodule was saved with, or {} where it is unknown."""
        stored = (self._saved.branch and self._saved.branch.versions) or {}
        # A compiled module comes after its wrapper, and so wins.
        stored = stored | {at: stored[key] for at, key in _by_uncompiled(stored).items()}
        found = {at: stored.get(at, stored.get(self._unwrapper.unwrap(at))) for at in own}
        # Where a version may be lost and all keys fit, there is no older state to convert.
        is_renamed = bool(self._restore.rules.options.rename)
        if is_renamed if stored else self._saved.tree.has_lost_versions:
            mismatched = _with_outer_scopes(self._mismatched_scopes)
            lost = (at for at in own if found[at] is None and scope_of(at) not in mismatched)
            found |= {at: own[at] for at in lost}
        if self._kept:  # nor is there in a module that loads nothing
            loading = _with_outer_scopes(map(self._scope_of, self._live.keys() - self._kept))
            found |= {at: own[at] for at in own if scope_of(at) not in loading}
        return {at: version or {} for at, version in found.items()}

    def back_up(self) -> Undo:
        """Back up all that is not filled in place, and return the function that restores it.

        That does not call `load_state_dict`, which would run the hooks again.
        """
        filled = (one for key, one in self._live.items() if key not in self._new)
        skipped = {memory.local_shards(one).identity for one in filled if is_torch_tensor(one)}
        modules = {id(module): module for own in self._modules.values() for module in own}
        undos = (
            undo for one in modules.values() for undo in _back_up(one, skipped, self._restore.copy)
        )
        return _chain_undos(*undos)


def _by_uncompiled(names: Iterable[Any]) -> dict[str, str]:
    """Return the names that pass through a compiled module, by what they would be without it."""
    paths = (name.split(".") for name in names if isinstance(name, str) and COMPILED in name)
    return {".".join(part for part in path if part != COMPILED): ".".join(path) for path in paths}


def _with_outer_scopes(scopes: Iterable[str]) -> set[str]:
    return {scope[:end] for scope in set(scopes) for end in range(len(scope) + 1)}


def _longest_scope(key: str, scopes: dict[str, Any]) -> str:
    """Return the longest of the scopes that a key begins with. The root's is ""."""
    end = len(key)
    while (end := key.rfind(".", 0, end)) >= 0:
        if key[: end + 1] in scopes:
            return key[: end + 1]
    return ""


def _root_level(module: Any) -> _HookLevel:
    """Return the hook level that an overridden `load_state_dict` implies for all submodules."""
    own = getattr(module.load_state_dict, "__func__", module.load_state_dict)
    is_standard = own is sys.modules["torch"].nn.Module.load_state_dict
    return _HookLevel.NONE if is_standard else _level_of(own)


def _module_level(module: Any) -> _HookLevel:
    """Return the highest `_HookLevel` of a module's load hooks and `_load_from_state_dict`."""
    kinds, method = [_HookLevel.NONE], type(module)._load_from_state_dict
    if method is not sys.modules["torch"].nn.Module._load_from_state_dict:
        kinds.append(_level_of(method))
    for hook in module._load_state_dict_pre_hooks.values():
        kinds.append(_level_of(getattr(hook, "hook", hook)))
    for hook in module._load_state_dict_post_hooks.values():
        kinds.append(min(_level_of(hook), _HookLevel.AFTER))
    return max(kinds)


def _level_of(hook: Any) -> _HookLevel:
    """Classify a hook by the package that defines it."""
    home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    if home.startswith(("torch.distributed.", "torch._dynamo.")):  # wrappers that restore prefixes
        return _HookLevel.NONE
    return _HookLevel.BUILTIN if home.startswith("torch.") else _HookLevel.BEFORE


def _back_up(module: Any, filled: set[Any], copy_state: Callable[[Any], Any]) -> Iterator[Undo]:
    """Yield the functions that restore a module's attributes, tensors and extra state."""
    yield back_up_attributes(module)
    unsaved = module._non_persistent_buffers_set
    for name, tensor in (module._parameters | module._buffers).items():
        if tensor is not None and name not in unsaved:
            identity = memory.local_shards(tensor).identity
            if identity is None or identity not in filled:
                yield _back_up_tensor(tensor)
    if type(module).get_extra_state is not sys.modules["torch"].nn.Module.get_extra_state:
        yield functools.partial(module.set_extra_state, copy_state(module.get_extra_state()))


def _back_up_tensor(tensor: Any) -> Undo:
    kind, data = type(tensor), tensor.data
    if memory.is_sparse(tensor):
        return functools.partial(assign_sparse, tensor, data.clone())
    old = data.clone() if memory.why_not_plain(data) else data.to("cpu", copy=True)

    def undo() -> None:
        if type(tensor) is kind and (tensor.shape, tensor.dtype) == (old.shape, old.dtype):
            memory.assign(tensor, old)
        else:  # a hook has resized it, or it was a lazy module's
            tensor.data, tensor.__class__ = old.to(data.device), kind

    return undo


def _chain_undos(*undos: Undo) -> Undo:
    """Return one function that calls all of `undos` in order."""
    return lambda: [undo() for undo in undos]
