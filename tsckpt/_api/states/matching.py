"""What one `into=` has found so far: the reads that it needs, and all that does not match."""

import enum
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tsckpt._api.handle import Handle
from tsckpt._api.states.filling import Filling, Later
from tsckpt._api.states.leaves import Leaves
from tsckpt._api.states.nested import NativeBuilder
from tsckpt._api.states.saved import Saved
from tsckpt._api.team import Team
from tsckpt._core.errors import (
    REASON_ONLY,
    CheckpointError,
    InvalidArgumentError,
    TensorNotFoundError,
)
from tsckpt._values import forms
from tsckpt._values.arrays import SCALAR_TYPES
from tsckpt._values.containers import SEQUENCES, mapping_like
from tsckpt._values.structure import (
    Branch,
    Leaf,
    Structure,
    constants_in,
    forms_in,
    tensor_name,
    tensors_in,
)

LEFT_OVER = "it is left over, as into has no place for it"
_MAX_LISTED = 10


class Matching:
    """A mismatch is only noted, so that one error can list them all."""

    def __init__(self, handle: Handle, team: Team) -> None:
        self.handle, self.catalog, self.team = handle, handle.catalog, team
        self.saved, self.filling = Saved(self.catalog), Filling(handle)
        self.leaves = Leaves(self.catalog, self.filling)
        self.builder = NativeBuilder(self.catalog, self.filling)
        self.claimed: set[str] = set()  # the saved values that the template has a place for
        self.left_over: dict[str, None] = {}  # an ordered set, of which other ranks may claim some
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

    def claim(self, node: Structure, path: str | None) -> None:
        self.claimed.update([path or "", *_values_in(node, path)])

    def note(self, path: str | None, reason: str) -> None:
        error = InvalidArgumentError(reason, path=self.catalog.prefix, tensor=path)
        self._problems.append(error)

    def note_missing(self, name: str) -> None:
        if len(self._problems) >= _MAX_LISTED:
            self._unlisted += 1  # looking for near names would take long
        elif self.attempt(self.catalog.entry, name):
            self.note(name, "it is stored as one tensor, but into has an object there")

    def note_left_over(self, node: Structure, path: str | None) -> None:
        self.left_over.update(
            (name, None) for name in _values_in(node, path) if name not in self.claimed
        )

    def settle_left_over(self, of_all_ranks: list[list[str]]) -> None:
        """Each rank of a pipeline has only some of a model's layers."""
        if names := {name for own in of_all_ranks for name in own}:
            claimed = set().union(*self.team.gather("load: claim", lambda: names & self.claimed))
            for name in self.left_over:
                if name not in claimed:
                    self.note(name, LEFT_OVER)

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
        self.claim(node, path)
        if self.team.size > 1 and forms.SHARDED_TORCH in forms_in(node):
            self.note(  # whole tensors in their place would only fail later
                path,
                "it holds DTensors, but into has none there to show how to shard them; for an "
                "optimizer, give the optimizer itself",
            )
        if isinstance(node, Leaf) and node.form == forms.ARRAY:
            name = tensor_name(node, path)
            shape, dtype = self.catalog.entry(name).shape, self.catalog.dtype(name)
            is_listed = isinstance(old, SEQUENCES) and shape and not self.saved.is_recorded
            if is_listed or (isinstance(old, SCALAR_TYPES) and not shape):
                node = Leaf(forms.form_like(old, shape, dtype), name)
        new = self.builder.build(node, path)

        @functools.cache
        def convert() -> Any:
            try:
                return in_class_of(old, new())
            except ValueError as error:
                raise InvalidArgumentError(error, path=self.catalog.prefix, tensor=path) from None

        if isinstance(old, enum.Enum):  # it may have no such member any more
            self.checks.append(convert)
        return convert


def _values_in(node: Structure, path: str | None) -> list[str]:
    """The names of its tensors, and of its constants but for None, which holds nothing."""
    constants = constants_in(node, path) if isinstance(node, Branch) else ()
    return [*tensors_in(node, path), *(name for name, value in constants if value is not None)]


def in_class_of(old: Any, new: Any) -> Any:
    """A checkpoint names no class, so an enum, a `torch.Size` or a defaultdict is the caller's."""
    if isinstance(old, dict) and isinstance(new, dict):
        return new if type(old) is dict else mapping_like(old, new.items())
    is_own_class = type(old).__module__ != "builtins" and not isinstance(old, np.generic)
    if is_own_class and type(new) in (int, float, str, list, tuple) and isinstance(old, type(new)):
        return type(old)(new)
    return new
