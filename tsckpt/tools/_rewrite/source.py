"""What a conversion takes from its source."""

import functools

from tsckpt._api.checkpoint import reader_of
from tsckpt._core import dtypes
from tsckpt._core.errors import (
    AS_SENTENCE,
    CheckpointError,
    InvalidArgumentError,
    UnimplementedError,
    without_frames,
)
from tsckpt._core.text import listing
from tsckpt._formats.base import Format
from tsckpt._transfer.workers import Progress
from tsckpt._values.object_graph import GRAPH_KEY, VALUE_SUFFIX
from tsckpt._values.tree_spec import Branch, Constant, Leaf, TreeSpec, tensor_name, without
from tsckpt.tools import _hints
from tsckpt.tools._common.names import Aliases, Choice, graph_if_any
from tsckpt.tools._common.plain_values import is_text, plain_nodes_in, read_plain, with_leaves
from tsckpt.tools._optimizers.finder import Optimizers
from tsckpt.tools._optimizers.tensorflow import weights_filed_under_optimizers
from tsckpt.tools._verify.damage import find_damage

_BOOKKEEPING = {GRAPH_KEY, f"save_counter{VALUE_SUFFIX}"}


class Taken:
    """The tensors, and the structure with the plain values in it. Call `settle` last."""

    def __init__(
        self, aliases: Aliases, choice: Choice, salvage: bool, progress: Progress | None
    ) -> None:
        self._source, self._choice, self._salvage = aliases.checkpoint, choice, salvage
        self._reader = reader = reader_of(self._source)
        self.names, self._losses = choice.tensors(aliases), choice.missing(aliases)
        if GRAPH_KEY in self._source and not choice.exclude.match(GRAPH_KEY):  # it comes along
            self.names = list(filter({GRAPH_KEY, *self.names}.__contains__, self._source))
        self.tree_spec, problems = reader.salvage_tree_spec()
        self._whole = self.tree_spec
        self.inlined: set[str] = set()  # the tensors whose values have moved into the structure
        self._losses += problems
        if self.tree_spec is not None and choice:
            self.tree_spec = without(self.tree_spec, self._is_unwanted_value)
        choice.require_used(self._source.path)
        self.notes = reader.listing_notes() + self._warn_of_lost_weights()
        self.damage = find_damage(self._source, self.names if salvage else [], progress)

    @functools.cached_property
    def optimizers(self) -> Optimizers:
        """Those of the whole source, as a part that was chosen may not show what it belongs to."""
        graph = None if GRAPH_KEY in self.damage.tensors else graph_if_any(self._source)
        return Optimizers(self._source, self._whole, graph)

    def strip_optimizer(self) -> None:
        state, before = self.optimizers.tensors(), self.tree_spec
        if before is not None:
            self.tree_spec = self.optimizers.stripped(before)
        self.names = [name for name in self.names if name not in state]
        if not state and self.tree_spec == before:
            self.notes.append("found no optimizer state to strip")

    def settle_text(self, format: Format, keep_text: bool, strip_optimizer: bool = False) -> None:
        """Leave out the state's text if the result may be published, or else fit it to a format."""
        if not keep_text and (strip_optimizer or format.is_for_publishing):
            self._strip_text()
        elif not format.holds_strings:
            self._inline_text()

    def _strip_text(self) -> None:
        """Leave out strings, bytes and paths, which may hold tokens or tell of private files."""
        if self.tree_spec is not None and (texts := self._texts()):
            self.tree_spec = without(
                self.tree_spec, lambda node, path: is_text(node, path, self._source)
            )
            self._drop_tensors_of(texts)
            self.notes.append(
                f"strings, bytes and paths are left out: {listing(list(texts))}; {_hints.KEEP_TEXT}"
            )

    def _inline_text(self) -> None:
        """Move strings and bytes into the structure, for a format with no tensors of strings."""

        def inlined(node: TreeSpec, path: str) -> TreeSpec:
            if not isinstance(node, Leaf) or texts.get(path) is not node:
                return node
            return Constant(read_plain(self._source, tensor_name(node, path), node.leaf_type))

        if self.tree_spec is not None and (texts := self._texts()):
            self.tree_spec = with_leaves(self.tree_spec, inlined)
            self.inlined = self._drop_tensors_of(texts)

    def _texts(self) -> dict[str, TreeSpec]:
        """Return the nodes of the text that is taken, by their paths."""
        assert self.tree_spec is not None
        texts = {
            at: node
            for at, node in plain_nodes_in(self.tree_spec)
            if is_text(node, at, self._source)
        }
        readable = set(self.names).difference(self.damage.tensors) if texts else ()
        return {
            path: node
            for path, node in texts.items()
            if not isinstance(node, Leaf) or tensor_name(node, path) in readable
        }

    def _drop_tensors_of(self, nodes: dict[str, TreeSpec]) -> set[str]:
        names = {tensor_name(node, path) for path, node in nodes.items() if isinstance(node, Leaf)}
        self.names = [name for name in self.names if name not in names]
        return names

    def settle(self, copies_foreign: bool) -> None:
        """Drops what cannot be read, or without `salvage`, raises for it."""
        entries, damaged = self._reader.entries, self.damage.tensors
        odd = (n for n in self.names if entries[n].dtype not in dtypes.BY_CODE and n not in damaged)
        refused = (name for name in odd if not (copies_foreign and self._reader.foreign(name)))
        problems = [*self._losses, *map(self._refusal, refused)]
        if problems and not self._salvage:
            raise without_frames(problems[0])
        self.damage.add(problems)
        self.names = [name for name in self.names if name not in damaged]
        causes = [*self.damage.problems, *([] if entries else self._reader.notes())]
        if set(self.names) <= _BOOKKEEPING and (causes or not entries.keys() <= _BOOKKEEPING):
            cause = next(iter(causes), "all are left out")
            reason = f"there is no tensor to write; {cause}"
            raise InvalidArgumentError(reason, path=self._source.path)
        self._drop_leaves_not_taken()

    def _drop_leaves_not_taken(self) -> None:
        """Drop just those, so that the plain values beside them stay."""
        if self.tree_spec is not None and len(self.names) < len(self._source):
            taken = set(self.names)
            self.tree_spec = without(
                self.tree_spec,
                lambda node, path: isinstance(node, Leaf) and tensor_name(node, path) not in taken,
            )

    def _is_unwanted_value(self, node: TreeSpec, path: str) -> bool:
        """It is chosen as a tensor in its place would be, whose name may have dots."""
        if isinstance(node, Leaf) or (isinstance(node, Branch) and node.children):
            return False
        return not self._choice.takes(path, path.replace("/", "."))

    def _refusal(self, name: str) -> CheckpointError:
        try:
            self._reader.dtype(name)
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
