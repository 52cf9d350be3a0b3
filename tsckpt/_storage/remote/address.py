"""Takes a URL apart, so that a checkpoint's endings go on its path and nowhere else."""

import re
from typing import NamedTuple

# The question marks in a pattern of V1 shards begin no query.
_QUERY = re.compile(r"https?://(?:-\?{5}-of-|[^?])*(\?.*)", re.DOTALL)
# An ending on one of these would name another server or bucket.
_ROOT = re.compile(r"(https?|s?ftp|s3a?|gc?s|az|abfss?)://[^/]*")
# These wrap no other file system, so in their paths "::" is only text.
_PLAIN = re.compile(r"(https?|s?ftp|s3a?|gc?s|az|abfss?|hf|memory)://")


class Address(NamedTuple):
    """What surrounds a path in a URL. In fsspec's chains, `::` joins file systems."""

    before: str  # such as "simplecache::"
    query: str  # such as "?token=x"
    after: str  # such as "::archive.zip"

    @classmethod
    def of(cls, url: str) -> tuple["Address", str]:
        """Gives the path too, with its protocol."""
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
