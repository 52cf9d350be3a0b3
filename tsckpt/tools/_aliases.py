"""The other names that TensorFlow 2's tensors go by."""

import contextlib
import functools

from tsckpt._api.checkpoint import Checkpoint
from tsckpt._api.stored import StoredTensor
from tsckpt._core.errors import CheckpointError, DataLossError, InvalidArgumentError
from tsckpt._values.object_graph import GRAPH_KEY, VALUE_SUFFIX, Graph


def graph_in(checkpoint: Checkpoint) -> Graph:
    tensor = checkpoint[GRAPH_KEY]
    try:
        if (tensor.dtype_name, tensor.shape) != ("string", ()):
            raise ValueError("it is not one string")
        return Graph(tensor[()])
    except CheckpointError:
        raise
    except ValueError as error:
        raise DataLossError(
            f"its object graph is malformed: {error}", path=checkpoint.path
        ) from None


def graph_if_any(checkpoint: Checkpoint) -> Graph | None:
    return graph_in(checkpoint) if GRAPH_KEY in checkpoint else None


class Aliases:
    """A tensor has a key, a short name without the key's ending, and perhaps a variable's name."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    def short_name(self, key: str) -> str:
        short = key.removesuffix(VALUE_SUFFIX)
        return key if not short or short in self.checkpoint else short

    @functools.cached_property
    def variables(self) -> dict[str, str]:
        """By key, the names that the variables had, if those can be read."""
        with contextlib.suppress(CheckpointError):
            if GRAPH_KEY in self.checkpoint:
                return graph_in(self.checkpoint).variables()
        return {}

    def of(self, key: str) -> tuple[str, str, str]:
        return key, self.short_name(key), self.variables.get(key, key)

    def find(self, name: str) -> StoredTensor:
        """A tensor, given by any name that `ls` shows for it."""
        for key in name, name + VALUE_SUFFIX:
            if key in self.checkpoint:
                return self.checkpoint[key]
        keys = [key for key, variable in self.variables.items() if variable == name]
        if len(keys) > 1:
            choices = ", ".join(repr(self.short_name(key)) for key in keys[:10])
            raise InvalidArgumentError(
                f"{len(keys)} variables are called {name!r}; choose one of {choices}",
                path=self.checkpoint.path,
            )
        return self.checkpoint[keys[0] if keys else name]
