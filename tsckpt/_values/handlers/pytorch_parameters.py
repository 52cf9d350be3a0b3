"""Finds the names of an optimizer's parameters. There are three kinds of name:

    model/fc.weight    a path in the state that the optimizer is saved or restored with
    fc.weight          relative to some module, as in `param_names` and in DCP
    model:fc.weight    relative to a module outside the state, which was last known as "model"

`pytorch_pairing.py` compares them.
"""

import gc
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from tsckpt._values.adapters import pytorch, pytorch_modules, pytorch_shards

Names: TypeAlias = tuple[str, ...]  # of one parameter; a tied one has several

# The modules that were saved or restored, each with its last known label, for an optimizer that
# comes in a call of its own. A module is hashable, as `named_modules` keeps a set of them.
_labels: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()


def remember(module: Any, label: str | None = None) -> None:
    _labels[module] = label or _labels.get(module)


def remembered_modules() -> list[Any]:
    return list(_labels)


def all_modules() -> list[Any]:
    """Return every module in the process. That takes a pass over all of Python's objects."""
    kind = sys.modules["torch"].nn.Module
    found = (value for value in gc.get_objects() if issubclass(type(value), kind))
    return [module for module in found if "_modules" in vars(module)]  # else it is half made


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def names_in_state(parameters: list[Any], state: Iterable[tuple[str | None, Any]]) -> list[Names]:
    """Return the paths of each parameter, among the modules and tensors of a state."""
    paths: dict[int, dict[str, None]] = {id(parameter): {} for parameter in parameters}
    tensors = {}
    for path, value in state:
        if pytorch.is_tensor(value):
            tensors[path] = value
        elif pytorch_modules.is_module(value):
            for name, parameter in _named_parameters(value):
                paths.get(id(parameter), {})[name if path is None else f"{path}/{name}"] = None
    # A `state_dict()` has other tensor objects than its module, but the same memory.
    known = {path for own in paths.values() for path in own}
    tensors = {path: tensor for path, tensor in tensors.items() if path not in known}
    by_address: dict[int, list[Any]] = defaultdict(list)
    for parameter in parameters if tensors else ():
        by_address[_address(parameter)].append(parameter)
    for path, tensor in tensors.items():
        for parameter in by_address.get(_address(tensor), ()):
            if path and _identity(tensor) == _identity(parameter):
                paths[id(parameter)][path] = None
    return [tuple(paths[id(parameter)]) for parameter in parameters]


def names_in_modules(parameters: list[Any], modules: list[Any]) -> Iterator[list[Names]]:
    """Yield the names that each of the modules has for the parameters, if it holds any."""
    wanted = set(map(id, parameters))
    for module in modules:
        names: dict[int, Names] = {}
        label = _labels.get(module)
        for name, parameter in _named_parameters(module):
            if id(parameter) in wanted:
                labelled = [f"{label.replace('/', ':')}:{name}"] if label else []
                names[id(parameter)] = (*names.get(id(parameter), ()), name, *labelled)
        if names:
            yield [names.get(id(parameter), ()) for parameter in parameters]


def _named_parameters(module: Any) -> Iterator[tuple[str, Any]]:
    modules = list(module.named_modules(remove_duplicate=False))
    bare = pytorch_modules.BareNames(modules)
    for path, inner in modules:
        if inner._parameters:
            scope = bare.of(pytorch_modules.scope_of(path))
            yield from ((scope + key, one) for key, one in inner._parameters.items())


def _address(tensor: Any) -> int:
    """Return a number that is quick to get, and equal for tensors with the same identity."""
    local = getattr(tensor, "_local_tensor", tensor)
    return id(tensor) if pytorch.oddity(local) else pytorch.address_of(local) or id(tensor)


def _identity(tensor: Any) -> Any:
    return pytorch_shards.localise(tensor).identity or id(tensor)


def given_names(groups: list[dict[str, Any]]) -> list[Names]:
    """Return the names that groups have for their parameters, as `param_names` or as DCP's keys."""
    names: list[Names] = []
    for group in groups:
        listed = group.get("param_names")
        if not isinstance(listed, list | tuple) or len(listed) != len(group["params"]):
            listed = [None] * len(group["params"])
        pairs = zip(group["params"], listed, strict=True)
        names += (tuple(name for name in pair if isinstance(name, str)) for pair in pairs)
    return names


def joined(first: list[Names], *others: list[Names]) -> list[Names]:
    """Return all the names that the lists have for each parameter."""
    return [tuple(dict.fromkeys(sum(names, ()))) for names in zip(first, *others, strict=True)]


def completed(names: list[Names], *others: list[Names]) -> list[Names]:
    """Give each parameter that has no name those from the other lists."""
    return [own or more for own, more in zip(names, joined(names, *others), strict=True)]
