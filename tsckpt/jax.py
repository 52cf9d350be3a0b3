"""JAX helpers: `group` for jobs of several processes.

`tsckpt.save` and `tsckpt.load(into=...)` handle JAX's trees and arrays without this module.
"""

import contextlib
import functools
import pickle
import time
from typing import Any

import jax
from jax._src import distributed  # JAX has no public API for its coordination service

from tsckpt._core.collective import TIMEOUT_SECONDS, Alone, Group
from tsckpt._core.versions import require_supported

__all__ = ["group"]

_DISCONNECTED = "tsckpt/disconnected"
_POLL_MILLISECONDS = 2000


class _CoordinationGroup:
    """A `Group` that exchanges messages through the key-value store of JAX's coordination service.

    A JAX collective is avoided because it would have to wait for the devices.
    """

    def __init__(self, client: Any, prefix: str = "tsckpt") -> None:
        self._client, self._prefix, self._channel_count = client, prefix, 0
        self.rank, self.size = distributed.global_state.process_id, jax.process_count()
        self._number = 0  # of the current gather or scatter

    def gather(self, message: Any, /) -> list[Any] | None:
        self._number += 1
        if self.rank:
            self._put(self.rank, message)
            return None
        return [message, *map(self._take, range(1, self.size))]

    def scatter(self, messages: Any, /) -> Any:
        self._number += 1
        if self.rank:
            return self._take(self.rank)
        for rank in range(1, self.size):
            self._put(rank, messages[rank])
        return messages[0]

    def allgather(self, message: Any, /) -> list[Any]:
        return list(self.scatter([self.gather(message)] * self.size))

    def side_channel(self) -> "_CoordinationGroup":
        """Return a group of the same processes, whose messages have other keys."""
        self._channel_count += 1
        return _CoordinationGroup(self._client, f"{self._prefix}/channel {self._channel_count}")

    def disconnect(self) -> None:
        """Fail every rank's pending and later waits for a message."""
        with contextlib.suppress(RuntimeError):
            self._client.key_value_set_bytes(f"{_DISCONNECTED}/{self.rank}", b"1")

    def _put(self, rank: int, message: Any) -> None:
        self._client.key_value_set_bytes(
            f"{self._prefix}/{self._number}/{rank}", pickle.dumps(message)
        )

    def _take(self, rank: int) -> Any:
        """Wait for a message and delete it. Between short waits, look for a disconnected rank."""
        client, key = self._client, f"{self._prefix}/{self._number}/{rank}"
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            try:
                data = client.blocking_key_value_get_bytes(key, _POLL_MILLISECONDS)
            except RuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error) or time.monotonic() > deadline:
                    raise
                if client.key_value_dir_get_bytes(_DISCONNECTED):
                    raise RuntimeError("a rank has left the group") from None
            else:
                client.key_value_delete(key)
                return pickle.loads(data)

    def __repr__(self) -> str:
        return f"<group: rank {self.rank} of {self.size}>"


_group_for = functools.lru_cache(maxsize=1)(_CoordinationGroup)


def group() -> Group:
    """Return the processes that `jax.distributed.initialize` has joined, to pass as `group=`.

    Returns:
        An object with `rank`, `size` and `allgather`. Outside a distributed job it is a group of
        one, so the same script runs in both.

    Raises:
        UnimplementedError: JAX is older than 0.7.

    Example:
        >>> import jax, tsckpt
        >>> tsckpt.save("model", {"w": jax.numpy.ones(2)}, group=tsckpt.jax.group())
    """
    require_supported("jax")
    client = distributed.global_state.client
    return Alone() if client is None or jax.process_count() == 1 else _group_for(client)
