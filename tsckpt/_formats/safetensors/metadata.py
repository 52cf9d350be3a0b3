"""Encodes the user's metadata and the tree spec into a header, whose metadata holds only strings.

Whatever plain strings cannot express goes into a JSON object under the key "tsckpt":

    "added"       the keys that tsckpt added only for other programs
    "json"        the keys whose strings are JSON for a value of another type
    "structure"   the tree spec
    "versions"    1, in place of a tree spec whose modules all have that version
"""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from tsckpt._core.metadata import Metadata, checked_metadata
from tsckpt._core.text import is_unicode
from tsckpt._formats.safetensors.header import OWN_KEY
from tsckpt._values import leaf_types, tree_spec_json
from tsckpt._values.tree_spec import Branch, is_nested_at_slashes, leaf_types_in

_ADDED = {"format": "pt"}  # without which transformers refuses the file


def encode(metadata: Metadata, tree_spec: Branch | None) -> dict[str, str]:
    """Return the strings to store as the header's `__metadata__`."""
    own: dict[str, Any] = {
        "added": [key for key in _ADDED if key not in metadata],
        "json": [key for key, value in metadata.items() if not _is_text(value)],
    }
    if tree_spec is not None and _needs_storing(tree_spec):
        own["structure"] = tree_spec_json.encode(tree_spec).decode("utf-8", "surrogatepass")
    elif tree_spec is not None and any(_versions_in(tree_spec)):
        own["versions"] = 1
    strings = _ADDED | metadata | {key: json.dumps(metadata[key]) for key in own["json"]}
    own = {field: value for field, value in own.items() if value}
    return strings | {OWN_KEY: json.dumps(own, separators=(",", ":"))} if own else strings


def decode(stored: Metadata) -> tuple[Metadata, bytes]:
    """Return the user's metadata, and the encoded tree spec or b"".

    Other programs may have edited the header. If it no longer parses, it is returned as it is.
    """
    with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
        own = json.loads(stored[OWN_KEY])
        metadata = {key: value for key, value in stored.items() if key != OWN_KEY}
        for key in own.get("added", ()):
            if metadata.get(key) == _ADDED[key]:
                del metadata[key]
        for key in own.get("json", ()):
            with contextlib.suppress(KeyError, ValueError):
                metadata[key] = json.loads(stored[key])
        return checked_metadata(metadata), own.get("structure", "").encode("utf-8", "surrogatepass")
    return stored, b""


def may_have_dropped_versions(stored: Metadata) -> bool:
    """Return whether tsckpt wrote the header without recording the modules' versions."""
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        return "versions" not in json.loads(stored[OWN_KEY])
    return False


def _versions_in(branch: Branch) -> Iterator[Any]:
    yield from (branch.versions or {}).values()
    for child in branch.children.values():
        if isinstance(child, Branch):
            yield from _versions_in(child)


def _needs_storing(tree_spec: Branch) -> bool:
    """Return whether the tree spec holds anything that the tensors' names do not imply.

    Otherwise it is left out, so that a published model's header does not list every name twice.
    """
    has_only_arrays = all(
        leaf_type in (leaf_types.ARRAY, leaf_types.JAX) or leaf_types.is_torch_leaf_type(leaf_type)
        for leaf_type in set(leaf_types_in(tree_spec))
    )
    has_later_versions = any(one != {"version": 1} for one in _versions_in(tree_spec))
    return not has_only_arrays or has_later_versions or not is_nested_at_slashes(tree_spec)


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and is_unicode(value)
