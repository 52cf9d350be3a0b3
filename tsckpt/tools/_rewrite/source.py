"""Selects the tensors and plain values that `convert` and `average` copy from a source."""

import functools
from collections.abc import Callable

from tsckpt._api.checkpoint import reader_of
from tsckpt._core import dtypes
from tsckpt._core.errors import (
    AS_SENTENCE,
    CheckpointError,
    InvalidArgumentError,
    UnimplementedError,
    without_traceback,
)
from tsckpt._core.text import listing
from tsckpt._formats.base import Format
from tsckpt._transfer.workers import Progress
from tsckpt._values.object_graph import GRAPH_KEY, VALUE_SUFFIX
from tsckpt._values.tree_spec import Branch, Constant, Leaf, TreeSpec, drop_nodes, tensor_name
from tsckpt.tools import _hints
from tsckpt.tools._common.names import Aliases, NameFilter, read_graph_if_present
from tsckpt.tools._common.plain_values import is_text, map_leaves, plain_nodes_in, read_plain
from tsckpt.tools._optimizers.finder import OptimizerFinder
from tsckpt.tools._optimizers.tensorflow import weights_under_optimizer_keys
from tsckpt.tools._verify.damage import find_damage

_BOOKKEEPING = {GRAPH_KEY, f"save_counter{VALUE_SUFFIX}"}


class SourceSelection:
    """The tensors (`names`) and the tree spec to copy, which the methods narrow down.

    `decoded` is the source's tree spec, with the errors of any parts that could not be decoded.
    With `salvage`, the constructor verifies the selected tensors. Call `finalize` last.
    """

    def __init__(
        self,
        aliases: Aliases,
        name_filter: NameFilter,
        decoded: tuple[Branch | None, list[CheckpointError]],
        salvage: bool = False,
        progress: Progress | None = None,
    ) -> None:
        self.source, self._name_filter, self._salvage = aliases.checkpoint, name_filter, salvage
        self._reader = reader_of(self.source)
        self.names, self._errors = name_filter.select(aliases), name_filter.missing_errors(aliases)
        # The object graph is kept, whatever `include` says, unless it is excluded.
        if GRAPH_KEY in self.source and not name_filter.exclude.match(GRAPH_KEY):
            self.names = list(filter({GRAPH_KEY, *self.names}.__contains__, self.source))
        self.tree_spec, problems = decoded
        self._full_tree_spec = self.tree_spec
        self.inlined: set[str] = set()  # tensors whose values were moved into the tree spec
        self._errors += problems
        if name_filter:
            self._drop_nodes(self._is_filtered_out)
        name_filter.require_all_matched(self.source.path)
        self.notes = self._reader.listing_notes() + self._reader.rank_notes()
        self.notes += self._lost_weights_notes()
        self.damage = find_damage(self.source, self.names if salvage else [], progress)

    @functools.cached_property
    def optimizers(self) -> OptimizerFinder:
        """The optimizers of the whole source, since a selected part may not be recognisable."""
        graph = None if GRAPH_KEY in self.damage.tensors else read_graph_if_present(self.source)
        return OptimizerFinder(self.source, self._full_tree_spec, graph)

    def strip_optimizer(self) -> None:
        """Leave out optimizer state, or add a note if there is none."""
        state, before = self.optimizers.tensors(), self.tree_spec
        if before is not None:
            self.tree_spec = self.optimizers.strip(before)
        self.names = [name for name in self.names if name not in state]
        if not state and self.tree_spec == before:
            self.notes.append("found no optimizer state to strip")

    def fit_plain_values(
        self, format: Format, keep_text: bool, strip_optimizer: bool = False
    ) -> None:
        """Leave out the state's text if the result may be published, and fit the rest to it."""
        if not keep_text and (strip_optimizer or format.is_for_publishing):
            self._strip_text()
        if format.holds_plain_values:
            self._inline(self._plain_nodes())
        elif not format.holds_strings:
            self._inline(self._text_nodes())

    def _strip_text(self) -> None:
        """Leave out strings, bytes and paths, which may hold tokens or reveal private files."""
        if texts := self._text_nodes():
            self._drop_nodes(lambda node, path: is_text(node, path, self.source))
            self._drop_tensors_of(texts)
            self.notes.append(
                f"strings, bytes and paths are left out: {listing(list(texts))}; {_hints.KEEP_TEXT}"
            )

    def _inline(self, nodes: dict[str, TreeSpec]) -> None:
        """Move those plain values from tensors into the tree spec."""

        def inlined(node: TreeSpec, path: str) -> TreeSpec:
            if not isinstance(node, Leaf) or nodes.get(path) is not node:
                return node
            return Constant(read_plain(self.source, tensor_name(node, path), node.leaf_type))

        if self.tree_spec is not None and nodes:
            self.tree_spec = map_leaves(self.tree_spec, inlined)
            self.inlined = self._drop_tensors_of(nodes)

    def _plain_nodes(self) -> dict[str, TreeSpec]:
        """Return the nodes of the selected and readable plain values, by path."""
        nodes = dict(plain_nodes_in(self.tree_spec or Branch()))
        readable = set(self.names).difference(self.damage.tensors) if nodes else ()
        return {
            path: node
            for path, node in nodes.items()
            if not isinstance(node, Leaf) or tensor_name(node, path) in readable
        }

    def _text_nodes(self) -> dict[str, TreeSpec]:
        nodes = self._plain_nodes().items()
        return {path: node for path, node in nodes if is_text(node, path, self.source)}

    def _drop_tensors_of(self, nodes: dict[str, TreeSpec]) -> set[str]:
        """Deselect the tensors of those nodes, and return their names."""
        names = {tensor_name(node, path) for path, node in nodes.items() if isinstance(node, Leaf)}
        self.names = [name for name in self.names if name not in names]
        return names

    def finalize(self, copies_opaque: bool) -> None:
        """Drop the tensors that cannot be read if salvaging, and else raise for the first.

        With `copies_opaque`, tensors of unsupported dtypes are kept, to be copied as raw bytes.
        This also raises if nothing but TensorFlow's bookkeeping is left to write.
        """
        entries, damaged = self._reader.entries, self.damage.tensors
        unknown = (name for name in self.names if entries[name].dtype not in dtypes.BY_CODE)
        intact = (name for name in unknown if name not in damaged)
        refused = (name for name in intact if not (copies_opaque and self._reader.opaque(name)))
        problems = [*self._errors, *map(self._unknown_dtype_error, refused)]
        if problems and not self._salvage:
            raise without_traceback(problems[0])
        self.damage.add(problems)
        self.names = [name for name in self.names if name not in damaged]
        causes = [*self.damage.problems, *([] if entries else self._reader.notes())]
        if set(self.names) <= _BOOKKEEPING and (causes or not entries.keys() <= _BOOKKEEPING):
            cause = next(iter(causes), "all are left out")
            reason = f"there is no tensor to write; {cause}"
            raise InvalidArgumentError(reason, path=self.source.path)
        if self.tree_spec is not None and len(self.names) < len(self.source):
            kept = set(self.names)  # drop only leaves, so that the plain values beside them stay
            self._drop_nodes(lambda n, at: isinstance(n, Leaf) and tensor_name(n, at) not in kept)

    def _drop_nodes(self, is_dropped: Callable[[TreeSpec, str], bool]) -> None:
        if self.tree_spec is not None:
            self.tree_spec = drop_nodes(self.tree_spec, is_dropped)

    def _is_filtered_out(self, node: TreeSpec, path: str) -> bool:
        """Return whether the name filter rejects a constant or an empty container.

        It is matched as a tensor at that path would be, whose name may join the keys with dots.
        """
        if isinstance(node, Leaf) or (isinstance(node, Branch) and node.children):
            return False
        return not self._name_filter.accepts(path, path.replace("/", "."))

    def _unknown_dtype_error(self, name: str) -> CheckpointError:
        try:
            self._reader.dtype(name)
        except UnimplementedError as error:
            hint = "" if self._salvage else _hints.EXCLUDE_OR_SALVAGE
            return UnimplementedError(
                error.reason, path=error.path, tensor=name, wording=AS_SENTENCE, hint=hint
            )
        raise AssertionError("it has a dtype after all")

    def _lost_weights_notes(self) -> list[str]:
        """Return a warning if the filter left out all weights that Keras put under an optimizer."""
        weights = weights_under_optimizer_keys(self.source)
        if not weights or not weights.isdisjoint(self.names):
            return []
        return [
            "the model's weights are left out, since Keras gave them keys such as "
            + repr(min(weights)),
            _hints.STRIP_INSTEAD,
        ]
