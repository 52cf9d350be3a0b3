"""Looks up and filters tensors by name.

A TensorFlow 2 tensor has up to three names, and the commands accept any of them:

- its key, such as "net/kernel/.ATTRIBUTES/VARIABLE_VALUE"
- its short name, which is the key without that suffix
- the name of its variable, which the object graph records
"""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Collection

from tsckpt._api.checkpoint import Checkpoint, reader_of
from tsckpt._api.stored import StoredTensor
from tsckpt._core.errors import CheckpointError, DataLossError, InvalidArgumentError
from tsckpt._core.names import decode_name
from tsckpt._values.object_graph import GRAPH_KEY, VALUE_SUFFIX, Graph, split_key
from tsckpt._values.patterns import Globs, Patterns


class Aliases:
    """Maps between the key, the short name and the variable name of a checkpoint's tensors."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    def short_name(self, key: str) -> str:
        """Return the key without TensorFlow 2's suffix, unless another tensor has that name."""
        short = key.removesuffix(VALUE_SUFFIX)
        return key if not short or short in self.checkpoint else short

    @functools.cached_property
    def variables(self) -> dict[str, str]:
        """The variable name for each key. It is empty if there is no readable object graph."""
        with contextlib.suppress(CheckpointError):
            if GRAPH_KEY in self.checkpoint:
                return read_graph(self.checkpoint).variables()
        return {}

    def names_of(self, key: str) -> tuple[str, str, str]:
        """Return a tensor's key, short name and variable name, with the key for any it lacks."""
        return key, self.short_name(key), self.variables.get(key, key)

    def find(self, name: str) -> StoredTensor:
        """Return the tensor that has this key, short name or variable name."""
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


class NameFilter:
    """The `include` and `exclude` globs of a command. It is false if there are none."""

    def __init__(self, include: Patterns, exclude: Patterns) -> None:
        self._include, self.exclude = Globs(include), Globs(exclude)

    def __bool__(self) -> bool:
        return bool(self._include or self.exclude)

    def accepts(self, *names: str) -> bool:
        """Return whether a value with these alternative names is included and not excluded."""
        is_included = not self._include or self._include.match(*names)
        return not self.exclude.match(*names) and is_included

    def select(self, aliases: Aliases) -> list[str]:
        """Return the keys of the checkpoint's tensors that pass the filter."""
        keys = aliases.checkpoint
        return [key for key in keys if self.accepts(*aliases.names_of(key))] if self else list(keys)

    def missing_errors(self, aliases: Aliases) -> list[CheckpointError]:
        """Return the errors for missing tensors that pass the filter, and for missing shards.

        A missing shard whose tensors are unknown always counts, as one of them might pass.
        """
        missing = reader_of(aliases.checkpoint).missing
        return [error for error in missing if error.tensor is None or self.accepts(error.tensor)]

    def require_all_matched(self, path: str) -> None:
        self._include.require_all_matched(path)
        self.exclude.require_all_matched(path)


def to_plain_names(aliases: Aliases, names: list[str]) -> dict[str, str]:
    """Map each key to its variable name if that is unique, and else to its short name.

    The object graph is left out of the result.
    """
    short_names = {name: aliases.short_name(name) for name in names if name != GRAPH_KEY}
    wanted = {name: aliases.variables.get(name, short) for name, short in short_names.items()}
    counts = Counter(wanted.values())
    return {name: new if counts[new] == 1 else short_names[name] for name, new in wanted.items()}


def read_graph(checkpoint: Checkpoint) -> Graph:
    """Read and parse the object graph. Raise `DataLossError` if it is malformed."""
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


def read_graph_if_present(checkpoint: Checkpoint) -> Graph | None:
    return read_graph(checkpoint) if GRAPH_KEY in checkpoint else None


def tensors_by_attribute(graph: Graph, names: Collection[str]) -> dict[tuple[int, str], list[str]]:
    """Return the tensors of each attribute in an object graph, by node number and key.

    An attribute may have several. For example, a lookup table with key T has T-keys and T-values.
    """
    by_path = defaultdict(list)
    for name in names:
        by_path[split_key(name)[0]].append(name)
    found = {}
    for number, node in enumerate(graph.nodes):
        for key in (decode_name(attribute.key) for attribute in node.attributes):
            near = [key] if key in names else by_path[split_key(key)[0]]
            found[number, key] = [name for name in near if name.startswith(key)]
    return found
