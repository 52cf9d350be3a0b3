"""PyTorch's optimizers, whose parameters tell what a saved state must look like."""

import sys
from typing import Any

_WITH_OTHER_SHAPES = {"Adafactor.step", "LBFGS.step"}
_ADDED_OPTIONS = {"initial_lr", "param_names"}


def optimizer_in(value: Any) -> Any:
    """The value, or the one optimizer that it wraps, or else None."""
    if (torch := sys.modules.get("torch")) is None:
        return None
    kind = torch.optim.Optimizer
    inner = [one for one in getattr(value, "__dict__", {}).values() if isinstance(one, kind)]
    if len(inner) == 1 and getattr(value, "param_groups", own := inner[0].param_groups) is own:
        return inner[0]
    return value if isinstance(value, kind) else None


def has_the_usual_state(value: Any) -> bool:
    """Whether it is an optimizer whose `state_dict` is PyTorch's own."""
    torch = sys.modules.get("torch")
    return torch is not None and type(value).state_dict is torch.optim.Optimizer.state_dict


def has_state_like_its_parameters(optimizer: Any) -> bool:
    """Whether each tensor of its state, if it is not a scalar, has the parameter's shape."""
    step = type(optimizer).step
    return (
        step.__module__.startswith("torch.optim.") and step.__qualname__ not in _WITH_OTHER_SHAPES
    )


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


def undo_casts(optimizer: Any, state: dict[str, Any]) -> None:
    """`load_state_dict` gives all state its parameter's dtype, even master weights and counts."""
    tensor = sys.modules["torch"].Tensor
    for key, parameter in parameters_by_key(optimizer, state["param_groups"]).items():
        slots = optimizer.state.get(parameter, {})
        for name in slots.keys() & state["state"].get(key, {}).keys() if slots else ():
            saved, loaded = state["state"][key][name], slots[name]
            if (
                isinstance(saved, tensor)
                and isinstance(loaded, tensor)
                and saved.dtype != loaded.dtype
            ):
                slots[name] = saved.to(loaded.device)
