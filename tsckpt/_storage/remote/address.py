"""Splits a URL, so that a checkpoint's suffixes are added to its path and not to its query."""

import re
from typing import NamedTuple

# The question marks in a V1 shard pattern do not begin a query.
_QUERY = re.compile(r"https?://(?:-\?{5}-of-|[^?])*(\?.*)", re.DOTALL)
# A bare host or bucket. It needs a slash, or a suffix would change which one it names.
_ROOT = re.compile(r"(https?|s?ftp|s3a?|gc?s|az|abfss?)://[^/]*")
# These wrap no other file system, so in their paths "::" is only text.
_PLAIN = re.compile(r"(https?|s?ftp|s3a?|gc?s|az|abfss?|hf|memory)://")


class Address(NamedTuple):
    """The parts of a URL around its path. In fsspec, `::` chains file systems together."""

    before: str  # such as "simplecache::"
    query: str  # such as "?token=x"
    after: str  # such as "::archive.zip"

    @classmethod
    def of(cls, url: str) -> tuple["Address", str]:
        """Split a URL into its address and its path. The path keeps its protocol and host."""
        links = url.split("::")
        own = next(i for i, link in enumerate(links) if "://" in link)
        if _PLAIN.match(links[own]):
            links[own:] = ["::".join(links[own:])]
        query = match[1] if (match := _QUERY.fullmatch(links[own])) else ""
        before, after = "::".join([*links[:own], ""]), "::".join(["", *links[own + 1 :]])
        path = links[own].removesuffix(query)
        return cls(before, query, after), f"{path}/" if _ROOT.fullmatch(path) else path

    @property
    def is_chain(self) -> bool:
        return bool(self.before or self.after)

    def url(self, path: str) -> str:
        return f"{self.before}{path}{self.query}{self.after}"
