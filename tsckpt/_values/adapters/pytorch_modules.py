"""The state of PyTorch's modules: its names without any wrappers, and its versions."""

import contextlib
import copy
import sys
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._core.metadata import checked_metadata

# By module and class, the attribute under which a wrapper keeps the real module.
_WRAPPERS = {
    ("torch._dynamo.eval_frame", "OptimizedModule"): "_orig_mod",
    ("torch.nn.parallel", "DistributedDataParallel"): "module",
    ("torch.nn.parallel", "DataParallel"): "module",
}
_HIDDEN_SCOPES = {"_checkpoint_wrapped_module", "_fsdp_wrapped_module"}  # by their own wrappers


def is_module(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))


class BareNames:
    """Takes out of a module's keys what `torch.compile` or data parallelism has put in."""

    def __init__(self, modules: Iterable[tuple[str, Any]]) -> None:
        """Takes what `named_modules` gives."""
        attributes = {
            getattr(sys.modules[home], name): attribute
            for (home, name), attribute in _WRAPPERS.items()
            if sys.modules.get(home)
        }
        wrappers = tuple(attributes)
        self._wrapped = {
            (*_visible(path), attribute)
            for path, inner in modules
            if isinstance(inner, wrappers)
            for kind, attribute in attributes.items()
            if isinstance(inner, kind)
        }

    def __bool__(self) -> bool:
        return bool(self._wrapped)

    def of(self, key: str) -> str:
        if not self._wrapped:
            return key
        names = tuple(key.split("."))
        return ".".join(name for i, name in enumerate(names) if names[: i + 1] not in self._wrapped)


def scope_of(path: str) -> str:
    """Return what the keys of a submodule begin with, for its path in `named_modules`."""
    if "_wrapped_module" in path:
        path = ".".join(_visible(path))
    return path and f"{path}."


def without_wrappers(name: str) -> str:
    """Take out of a parameter's name whatever may be a wrapper's, where the module is unknown."""
    return ".".join(part for part in _visible(name) if part not in _WRAPPERS.values())


def _visible(path: str) -> list[str]:
    return [name for name in path.split(".") if name and name not in _HIDDEN_SCOPES]


def state_of(module: Any) -> Any:
    """As it is saved: under the same names, however the module is wrapped."""
    state = module.state_dict()
    if not (bare := BareNames(module.named_modules(remove_duplicate=False))):
        return state
    renamed = copy.copy(state)
    renamed.clear()
    renamed.update((bare.of(key), value) for key, value in state.items())
    if versions := versions_in(state):  # a real module comes after its wrapper, and so wins
        set_versions(renamed, {bare.of(path): version for path, version in versions.items()})
    return renamed


def versions_in(state: Any) -> dict[str, Any] | None:
    """What tells each submodule, on loading, whether the state is of an older version of it."""
    if isinstance(state, OrderedDict) and hasattr(state, "_metadata"):
        if isinstance(own := state._metadata, dict) and all(map(_is_usual, own, own.values())):
            return {path: dict(version) for path, version in own.items()}
        with contextlib.suppress(InvalidArgumentError):
            versions = checked_metadata(state._metadata)
            return versions if all(isinstance(one, dict) for one in versions.values()) else None
    return None


def _is_usual(path: Any, version: Any) -> bool:
    """Whether an entry of `_metadata` is as PyTorch makes it, and so needs no further check."""
    return type(path) is str and path.isascii() and version in ({"version": 1}, {"version": 2})


def set_versions(state: Any, versions: dict[str, Any] | None) -> None:
    if versions:
        state._metadata = OrderedDict(versions)
    else:
        vars(state).pop("_metadata", None)
