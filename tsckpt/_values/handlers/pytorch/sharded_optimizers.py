"""Knows the PyTorch optimizers of which each rank holds only a share: ZeRO's and FSDP1's.

A `ZeroRedundancyOptimizer` lists all parameters, but keeps the state of only some, in its inner
optimizer `optim`. Each rank saves that share under the numbers of all, so together they save an
ordinary optimizer's state, and nothing has to be consolidated.
"""

import contextlib
import functools
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from tsckpt._values.handlers.pytorch.parameters import parameters_of
from tsckpt._values.tree_spec import OptimizerShare


def local_optimizer(optimizer: Any) -> Any:
    """Return the optimizer that holds this rank's state: a ZeRO's inner one, or else itself."""
    return getattr(optimizer, "optim", optimizer) if is_zero(optimizer) else optimizer


def is_zero(optimizer: Any) -> bool:
    module = sys.modules.get("torch.distributed.optim")
    return isinstance(optimizer, getattr(module, "ZeroRedundancyOptimizer", ()))


def is_flat_shard(parameter: Any) -> bool:
    """Return whether FSDP1 has flattened a parameter, so that its shape depends on the ranks."""
    return getattr(parameter, "_is_flat_param", False) or hasattr(parameter, "_fsdp_flattened")


def share_of(zero: Any, state: dict[str, Any]) -> OptimizerShare:
    """Return which share of a ZeRO this rank holds, given its state dict."""
    own = set(map(id, parameters_of(local_optimizer(zero))))
    others = (n for n, one in enumerate(parameters_of(zero)) if id(one) not in own)
    copies = tuple(n for n in others if n in state["state"]) if zero._all_state_dicts else None
    return OptimizerShare(zero.rank, zero.world_size, copies)


@contextlib.contextmanager
def giving_local_states(optimizers: Iterable[Any]) -> Iterator[None]:
    """Make each ZeRO's `state_dict()` return what this rank has, wherever it is called from."""
    zeros = list(filter(is_zero, optimizers))
    try:
        for zero in zeros:
            zero.state_dict = functools.partial(_local_state, zero)
        yield
    finally:
        for zero in zeros:
            vars(zero).pop("state_dict", None)


def clear_local_state(optimizer: Any) -> None:
    """Empty a ZeRO's state, since its `load_state_dict` only adds to that."""
    if is_zero(optimizer):
        local_optimizer(optimizer).state = defaultdict(dict)


def _local_state(zero: Any) -> dict[str, Any]:
    """Return a state dict with this rank's share, and any copies that a consolidation has left."""
    is_consolidated = bool(zero._all_state_dicts)
    kind = type(zero) if is_consolidated else sys.modules["torch"].optim.Optimizer
    state: dict[str, Any] = kind.state_dict(zero)
    local, slots = local_optimizer(zero), {}
    own = set(map(id, parameters_of(local)))
    for number, parameter in enumerate(parameters_of(zero)):
        if id(parameter) in own:
            slots[number] = local.state.get(parameter)
        elif is_consolidated:
            slots[number] = state["state"].get(number)
    state["state"] = {number: one for number, one in slots.items() if one}
    return state
