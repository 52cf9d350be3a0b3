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

from tsckpt._core.errors import InvalidArgumentError
from tsckpt._values.handlers.pytorch.parameters import parameters_of

WAY_OUT = (
    "resume on as many ranks as saved it, and from there save a state that has whole parameters "
    "(for FSDP1, FSDP.optim_state_dict(model, optimizer)); or leave the optimizer out of into"
)


def local_optimizer(optimizer: Any) -> Any:
    """Return the optimizer that holds this rank's state: a ZeRO's inner one, or else itself."""
    return getattr(optimizer, "optim", optimizer) if is_zero(optimizer) else optimizer


def is_zero(optimizer: Any) -> bool:
    module = sys.modules.get("torch.distributed.optim")
    return isinstance(optimizer, getattr(module, "ZeroRedundancyOptimizer", ()))


def is_flat_shard(parameter: Any) -> bool:
    """Return whether FSDP1 has flattened a parameter, so that its shape depends on the ranks."""
    return getattr(parameter, "_is_flat_param", False) or hasattr(parameter, "_fsdp_flattened")


@contextlib.contextmanager
def giving_local_states(optimizers: Iterable[Any], rank_count: int | None) -> Iterator[None]:
    """Make each ZeRO's `state_dict()` return this rank's share, wherever it is called from.

    `rank_count` is the number of ranks that save together, or None in a restore. If they are too
    few to have all shares, the optimizer is left as it is, and must have been consolidated.
    """
    patched = []
    for zero in filter(is_zero, optimizers):
        if rank_count is None or rank_count >= zero.world_size:
            patched.append(zero)
        elif not zero._all_state_dicts:
            raise InvalidArgumentError(
                f"this ZeroRedundancyOptimizer is spread over {zero.world_size} ranks; save it on "
                "all of them with group=, or call its consolidate_state_dict() first"
            )
    try:
        for zero in patched:
            zero.state_dict = functools.partial(_local_state, zero)
        yield
    finally:
        for zero in patched:
            vars(zero).pop("state_dict", None)


def clear_local_state(optimizer: Any) -> None:
    """Empty a ZeRO's state, since its `load_state_dict` only adds to that."""
    if is_zero(optimizer):
        local_optimizer(optimizer).state = defaultdict(dict)


def _local_state(zero: Any) -> dict[str, Any]:
    state: dict[str, Any] = sys.modules["torch"].optim.Optimizer.state_dict(zero)
    slots = local_optimizer(zero).state
    state["state"] = {n: slots[one] for n, one in enumerate(parameters_of(zero)) if slots.get(one)}
    return state
