"""For JAX programs. `tsckpt.save` and `into=` take their trees and arrays by themselves."""

import functools
import itertools
import pickle
from typing import Any

import jax
from jax._src import distributed  # JAX has no public way to its coordination service

from tsckpt._core.collective import TIMEOUT_SECONDS, Alone, Group

__all__ = ["group"]


class _Processes:
    """Talks through the coordination service, as a collective would have to wait for devices."""

    def __init__(self, client: Any) -> None:
        self._client, self._meetings = client, itertools.count()
        self.rank, self.size = distributed.global_state.process_id, jax.process_count()

    def allgather(self, message: Any, /) -> list[Any]:
        client, meeting = self._client, next(self._meetings)
        client.key_value_set_bytes(_key(meeting, self.rank), pickle.dumps(message))
        messages = [
            client.blocking_key_value_get_bytes(_key(meeting, rank), TIMEOUT_SECONDS * 1000)
            for rank in range(self.size)
        ]
        if meeting:  # all have come to this meeting, so all have read the last one's
            client.key_value_delete(_key(meeting - 1, self.rank))
        return list(map(pickle.loads, messages))

    def __repr__(self) -> str:
        return f"<group: rank {self.rank} of {self.size}>"


def _key(meeting: int, rank: int) -> str:
    return f"tsckpt/{meeting}/{rank}"


_processes_of = functools.lru_cache(maxsize=1)(_Processes)


def group() -> Group:
    """For `group=`: the processes that `jax.distributed.initialize` has joined, or just this."""
    client = distributed.global_state.client
    return Alone() if client is None or jax.process_count() == 1 else _processes_of(client)
