"""JAX helpers: `group` for jobs of several processes.

`tsckpt.save` and `tsckpt.load(into=...)` handle JAX's trees and arrays without this module.
"""

import functools
import itertools
import pickle
from typing import Any

import jax
from jax._src import distributed  # JAX has no public API for its coordination service

from tsckpt._core.collective import TIMEOUT_SECONDS, Alone, Group

__all__ = ["group"]


class _CoordinationGroup:
    """A `Group` that exchanges messages through the key-value store of JAX's coordination service.

    A JAX collective is avoided because it would have to wait for the devices.
    """

    def __init__(self, client: Any) -> None:
        self._client, self._call_numbers = client, itertools.count()
        self.rank, self.size = distributed.global_state.process_id, jax.process_count()

    def allgather(self, message: Any, /) -> list[Any]:
        client, call = self._client, next(self._call_numbers)
        client.key_value_set_bytes(_key(call, self.rank), pickle.dumps(message))
        messages = [
            client.blocking_key_value_get_bytes(_key(call, rank), TIMEOUT_SECONDS * 1000)
            for rank in range(self.size)
        ]
        if call:  # every rank has reached this call, so all have read the previous one's messages
            client.key_value_delete(_key(call - 1, self.rank))
        return list(map(pickle.loads, messages))

    def __repr__(self) -> str:
        return f"<group: rank {self.rank} of {self.size}>"


def _key(call: int, rank: int) -> str:
    return f"tsckpt/{call}/{rank}"


_group_for = functools.lru_cache(maxsize=1)(_CoordinationGroup)


def group() -> Group:
    """Return the processes that `jax.distributed.initialize` has joined, to pass as `group=`.

    Returns:
        An object with `rank`, `size` and `allgather`. Outside a distributed job it is a group of
        one, so the same script runs in both.

    Example:
        >>> import jax, tsckpt
        >>> tsckpt.save("model", {"w": jax.numpy.ones(2)}, group=tsckpt.jax.group())
    """
    client = distributed.global_state.client
    return Alone() if client is None or jax.process_count() == 1 else _group_for(client)
