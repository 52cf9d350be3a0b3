"""PyTorch's modules and optimizers, which tsckpt knows better than other stateful objects."""

import copy
import sys
from typing import Any

# By module and class, the attribute under which a wrapper keeps the real module.
_WRAPPERS = {
    ("torch._dynamo.eval_frame", "OptimizedModule"): "_orig_mod",
    ("torch.nn.parallel", "DistributedDataParallel"): "module",
    ("torch.nn.parallel", "DataParallel"): "module",
}
_OPTIMIZERS_WITH_OTHER_SHAPES = {"Adafactor", "LBFGS"}
_ADDED_OPTIONS = {"initial_lr", "param_names"}


def is_module(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def is_optimizer(value: Any) -> bool:
    """One with PyTorch's own layout of state, which a wrapper or a subclass need not have."""
    if (torch := sys.modules.get("torch")) is None or not isinstance(value, torch.optim.Optimizer):
        return False
    return type(value).state_dict is torch.optim.Optimizer.state_dict


def has_state_like_its_parameters(optimizer: Any) -> bool:
    """Whether each tensor of its state, if it is not a scalar, has the parameter's shape."""
    kind = type(optimizer)
    is_pytorchs = kind.__module__.startswith("torch.optim.")
    return is_pytorchs and kind.__name__ not in _OPTIMIZERS_WITH_OTHER_SHAPES


def fault_of_groups(optimizer: Any, groups: Any) -> str | None:
    """Why saved `param_groups` cannot be this optimizer's."""
    if not isinstance(groups, list) or not all(map(_is_group, groups)):
        return "into has an optimizer there, but what is saved is no optimizer's state"
    saved, own = ([len(g["params"]) for g in each] for each in (groups, optimizer.param_groups))
    if saved != own:
        return f"its groups have {saved} parameters, but those of the optimizer in into {own}"
    for group, live in zip(groups, optimizer.param_groups, strict=True):
        # A scheduler or another release of PyTorch adds options, but takes none away.
        missing = optimizer.defaults.keys() - group.keys()
        if missing and (foreign := group.keys() - live.keys() - _ADDED_OPTIONS):
            return (
                f"it is the state of another kind of optimizer than {type(optimizer).__name__}: "
                f"it has {sorted(map(str, foreign))}, and lacks {sorted(missing)}"
            )
    return None


def _is_group(group: Any) -> bool:
    keys = group.get("params") if isinstance(group, dict) else None
    return isinstance(keys, list) and all(isinstance(key, int | str) for key in keys)


def parameters_by_key(optimizer: Any, groups: list[dict[str, Any]]) -> dict[Any, Any]:
    """By the keys that a saved state has for them."""
    pairs = zip(groups, optimizer.param_groups, strict=True)
    return {
        key: parameter
        for saved, own in pairs
        for key, parameter in zip(saved["params"], own["params"], strict=True)
    }


def state_of(stateful: Any) -> Any:
    """Its state as it is saved: for a module, under the same names however it is wrapped."""
    state = stateful.state_dict()
    if not is_module(stateful) or not (names := names_without_wrappers(stateful, state)):
        return state
    renamed = copy.copy(state)
    renamed.clear()
    renamed.update((names.get(key, key), value) for key, value in state.items())
    return renamed


def names_without_wrappers(module: Any, state: Any) -> dict[str, str]:
    """For those of its keys that `torch.compile` or data parallelism has changed."""
    attributes = {
        getattr(sys.modules[home], name): attribute
        for (home, name), attribute in _WRAPPERS.items()
        if home in sys.modules
    }
    wrapped = [
        (f"{path}." if path else "", attribute)
        for path, inner in module.named_modules(remove_duplicate=False)
        for kind, attribute in attributes.items()
        if isinstance(inner, kind)
    ]
    names: dict[str, str] = {}
    for scope, attribute in reversed(wrapped):  # the innermost first, while its scope is unchanged
        for key in state:
            if (name := names.get(key, key)).startswith(start := f"{scope}{attribute}."):
                names[key] = scope + name.removeprefix(start)
    return names
