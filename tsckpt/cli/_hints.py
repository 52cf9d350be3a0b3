"""The tools' hints, as they read on the command line."""

from tsckpt.tools import _hints

_WITH_FLAGS = {
    _hints.REPLACE: "--force replaces it",
    _hints.USE_AS_PREFIX: "to use it as a prefix, add --format v2",
    _hints.EXCLUDE_OR_CAST: "use --exclude, or for floats, --cast float32",
    _hints.EXCLUDE_OR_SALVAGE: "--exclude leaves it out, and --salvage all that cannot be read",
    _hints.DROP_THE_GRAPH: "--plain-names leaves the graph out",
    _hints.USE_PLAIN_NAMES: "--plain-names would give the tensors their variables' names",
    _hints.KEEP_TEXT: "--keep-text would keep them",
    _hints.STRIP_INSTEAD: "--strip-optimizer would keep the weights",
}


def with_flags(hint: str) -> str:
    """Reword a hint, or a note that ends in one."""
    start, separator, end = hint.rpartition("; ")
    return _WITH_FLAGS.get(hint) or start + separator + _WITH_FLAGS.get(end, end)
