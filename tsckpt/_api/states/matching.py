"""What one `into=` has found so far: the reads that it needs, and all that does not match."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tsckpt._api.handle import Handle
from tsckpt._api.states.filling import Filling, Later
from tsckpt._api.states.leaves import Leaves
from tsckpt._api.states.nested import NativeBuilder
from tsckpt._api.states.saved import Saved
from tsckpt._core.errors import (
    REASON_ONLY,
    CheckpointError,
    InvalidArgumentError,
    TensorNotFoundError,
)
from tsckpt._values import forms
from tsckpt._values.arrays import SCALAR_TYPES
from tsckpt._values.containers import SEQUENCES, updated
from tsckpt._values.structure import Leaf, Structure, tensor_name, tensors_in

_MAX_LISTED = 10


class Matching:
    """A mismatch is only noted, so that one error can list them all."""

    def __init__(self, handle: Handle) -> None:
        self.handle, self.catalog = handle, handle.catalog
        self.saved, self.filling = Saved(self.catalog), Filling(handle)
        self.leaves = Leaves(self.catalog, self.filling)
        self.builder = NativeBuilder(self.catalog, self.filling)
        self.claimed: set[str] = set()  # the tensors that the template has a place for
        self.checks: list[Callable[[], object]] = []  # of new values, before anything changes
        self._problems: list[CheckpointError] = []
        self._unlisted = 0

    def attempt(self, match: Callable[..., Any], *arguments: Any) -> Any:
        """What the call gives, or None if it finds a mismatch."""
        try:
            return match(*arguments)
        except (InvalidArgumentError, TensorNotFoundError) as error:
            self._problems.append(error)
            return None

    def note(self, path: str | None, reason: str) -> None:
        error = InvalidArgumentError(reason, path=self.catalog.prefix, tensor=path)
        self._problems.append(error)

    def note_missing(self, name: str) -> None:
        if len(self._problems) >= _MAX_LISTED:
            self._unlisted += 1  # looking for near names would take long
        elif self.attempt(self.catalog.entry, name):
            self.note(name, "it is stored as one tensor, but into has an object there")

    def note_left_over(self, node: Structure, path: str | None) -> None:
        for name in tensors_in(node, path):
            if name not in self.claimed:
                self.claimed.add(name)
                self.note(name, "it is left over, as into has no place for it")

    def raise_problems(self) -> None:
        if not self._problems:
            return
        first = self._problems[0]
        texts = [
            error.reason
            if isinstance(error, TensorNotFoundError) or error.tensor is None
            else f"tensor {error.tensor!r}: {error.reason}"
            for error in self._problems[:_MAX_LISTED]
        ]
        if more := len(self._problems) - len(texts) + self._unlisted:
            texts.append(f"and {more:,} more")
        kind = (
            TensorNotFoundError if isinstance(first, TensorNotFoundError) else InvalidArgumentError
        )
        reason = f"into does not match: {' | '.join(texts)}"
        raise kind(reason, path=self.catalog.prefix, tensor=first.tensor, wording=REASON_ONLY)

    def replacement(self, node: Structure, path: str | None, old: Any) -> Later:
        """All that was saved in the place of a plain value."""
        self.claimed.update(tensors_in(node, path))
        if isinstance(node, Leaf) and node.form == forms.ARRAY:
            name = tensor_name(node, path)
            shape, dtype = self.catalog.entry(name).shape, self.catalog.dtype(name)
            is_listed = isinstance(old, SEQUENCES) and shape and not self.saved.is_recorded
            if is_listed or (isinstance(old, SCALAR_TYPES) and not shape):
                node = Leaf(forms.form_like(old, shape, dtype), name)
        new = self.builder.build(node, path)
        return lambda: _in_class_of(old, new())


def _in_class_of(old: Any, new: Any) -> Any:
    """A checkpoint names no class, so an enum, a `torch.Size` or a defaultdict is the caller's."""
    if isinstance(old, dict) and isinstance(new, dict) and not old:
        return new if type(old) is dict else updated(old, new.items())
    is_own_class = type(old).__module__ != "builtins" and not isinstance(old, np.generic)
    if is_own_class and type(new) in (int, float, str, list, tuple) and isinstance(old, type(new)):
        return type(old)(new)
    return new
