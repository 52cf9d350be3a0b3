"""What a conversion takes from its source."""

from tsckpt._api.reader import handle_of
from tsckpt._core import dtypes
from tsckpt._core.errors import (
    AS_SENTENCE,
    CheckpointError,
    InvalidArgumentError,
    UnimplementedError,
    without_frames,
)
from tsckpt._formats.tensorflow.object_graph import GRAPH_KEY, VALUE_SUFFIX
from tsckpt._transfer.workers import Progress
from tsckpt._values.structure import Branch, Leaf, Structure, tensors_in, without
from tsckpt.tools import _hints
from tsckpt.tools._aliases import Aliases, graph_in
from tsckpt.tools._choice import Choice
from tsckpt.tools._damage import find_damage
from tsckpt.tools._optimizer import (
    optimizer_state,
    pytorch_optimizer_state,
    weights_filed_under_optimizers,
    without_pytorch_optimizers,
)

_BOOKKEEPING = {GRAPH_KEY, f"save_counter{VALUE_SUFFIX}"}


class Taken:
    """The tensors, and the structure with the plain values in it. Call `settle` last."""

    def __init__(
        self, aliases: Aliases, choice: Choice, salvage: bool, progress: Progress | None
    ) -> None:
        self._source, self._choice, self._salvage = aliases.checkpoint, choice, salvage
        self._catalog = catalog = handle_of(self._source).catalog
        self.names, self._losses = choice.tensors(aliases), choice.losses(aliases)
        if GRAPH_KEY in self._source and not choice.exclude.match(GRAPH_KEY):  # it comes along
            self.names = list(filter({GRAPH_KEY, *self.names}.__contains__, self._source))
        self.structure, problems = catalog.salvage_structure()
        self._losses += problems
        if self.structure is not None and choice:
            self.structure = without(self.structure, self._is_unwanted_value)
        choice.require_used(self._source.path)
        self.notes = catalog.listing_notes() + self._warn_of_lost_weights()
        self.damage = find_damage(self._source, self.names if salvage else [], progress)

    def strip_optimizer(self) -> None:
        has_graph = GRAPH_KEY in self._source and GRAPH_KEY not in self.damage.tensors
        state = optimizer_state(self._source, graph_in(self._source) if has_graph else None)
        if (whole := self.structure) is not None:
            self.structure = rest = without_pytorch_optimizers(whole)
            state |= set(tensors_in(whole)) - set(tensors_in(rest))
        if self.structure == whole:
            state |= pytorch_optimizer_state(self._source)
        self.names = [name for name in self.names if name not in state]
        if not state and self.structure == whole:
            self.notes.append("found no optimizer state to strip")

    def settle(self, copies_foreign: bool) -> None:
        """Drops what cannot be read, or without `salvage`, raises for it."""
        entries, damaged = self._catalog.entries, self.damage.tensors
        odd = (n for n in self.names if entries[n].dtype not in dtypes.BY_CODE and n not in damaged)
        refused = (name for name in odd if not (copies_foreign and self._catalog.foreign(name)))
        problems = [*self._losses, *map(self._refusal, refused)]
        if problems and not self._salvage:
            raise without_frames(problems[0])
        self.damage.add(problems)
        self.names = [name for name in self.names if name not in damaged]
        causes = [*self.damage.problems, *([] if entries else self._catalog.notes())]
        if set(self.names) <= _BOOKKEEPING and (causes or not entries.keys() <= _BOOKKEEPING):
            cause = next(iter(causes), "all are left out")
            reason = f"there is no tensor to write; {cause}"
            raise InvalidArgumentError(reason, path=self._source.path)

    def _is_unwanted_value(self, node: Structure, path: str) -> bool:
        """It is chosen as a tensor in its place would be, whose name may have dots."""
        if isinstance(node, Leaf) or (isinstance(node, Branch) and node.children):
            return False
        return not self._choice.takes(path, path.replace("/", "."))

    def _refusal(self, name: str) -> CheckpointError:
        try:
            self._catalog.dtype(name)
        except UnimplementedError as error:
            hint = "" if self._salvage else _hints.EXCLUDE_OR_SALVAGE
            return UnimplementedError(
                error.reason, path=error.path, tensor=name, wording=AS_SENTENCE, hint=hint
            )
        raise AssertionError("it has a dtype after all")

    def _warn_of_lost_weights(self) -> list[str]:
        weights = weights_filed_under_optimizers(self._source)
        if not weights or not weights.isdisjoint(self.names):
            return []
        return [
            "the model's weights are left out, since Keras gave them keys such as "
            + repr(min(weights)),
            _hints.STRIP_INSTEAD,
        ]
