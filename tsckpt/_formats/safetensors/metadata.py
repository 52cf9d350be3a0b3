"""Fits the user's metadata and a state's structure into a header, which holds only strings.

What takes more than those is a JSON object under the key "tsckpt", with any of these fields:

    "added"       the keys that are there only for other programs
    "json"        the keys whose strings are JSON for some other value
    "structure"   the structure
    "versions"    1, in place of a structure whose modules all have that version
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

_FOR_OTHERS = {"format": "pt"}  # without which transformers refuses the file


def encode(metadata: Metadata, tree_spec: Branch | None) -> dict[str, str]:
    own: dict[str, Any] = {
        "added": [key for key in _FOR_OTHERS if key not in metadata],
        "json": [key for key, value in metadata.items() if not _is_text(value)],
    }
    if tree_spec is not None and _says_more_than_the_names(tree_spec):
        own["structure"] = tree_spec_json.encode(tree_spec).decode("utf-8", "surrogatepass")
    elif tree_spec is not None and any(_versions_in(tree_spec)):
        own["versions"] = 1
    strings = _FOR_OTHERS | metadata | {key: json.dumps(metadata[key]) for key in own["json"]}
    own = {field: value for field, value in own.items() if value}
    return strings | {OWN_KEY: json.dumps(own, separators=(",", ":"))} if own else strings


def decode(stated: Metadata) -> tuple[Metadata, bytes]:
    """The metadata and any encoded structure. Other programs may have edited what we wrote."""
    with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
        own = json.loads(stated[OWN_KEY])
        metadata = {key: value for key, value in stated.items() if key != OWN_KEY}
        for key in own.get("added", ()):
            if metadata.get(key) == _FOR_OTHERS[key]:
                del metadata[key]
        for key in own.get("json", ()):
            with contextlib.suppress(KeyError, ValueError):
                metadata[key] = json.loads(stated[key])
        return checked_metadata(metadata), own.get("structure", "").encode("utf-8", "surrogatepass")
    return stated, b""


def may_have_dropped_versions(stated: Metadata) -> bool:
    """Whether tsckpt wrote the header, but did not say which versions the modules had."""
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        return "versions" not in json.loads(stated[OWN_KEY])
    return False


def _versions_in(branch: Branch) -> Iterator[Any]:
    yield from (branch.versions or {}).values()
    for child in branch.children.values():
        if isinstance(child, Branch):
            yield from _versions_in(child)


def _says_more_than_the_names(tree_spec: Branch) -> bool:
    """A published model's header is not to have all of its names twice."""
    has_only_arrays = all(
        leaf_type in (leaf_types.ARRAY, leaf_types.JAX) or leaf_types.is_torch_leaf_type(leaf_type)
        for leaf_type in set(leaf_types_in(tree_spec))
    )
    has_later_versions = any(one != {"version": 1} for one in _versions_in(tree_spec))
    return not has_only_arrays or has_later_versions or not is_nested_at_slashes(tree_spec)


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and is_unicode(value)
