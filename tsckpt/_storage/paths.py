"""Paths and URLs as text."""

import os
import posixpath
import re

URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+:]+)://")


def join(folder: str, *names: str) -> str:
    """In a URL, with slashes on every system."""
    return posixpath.join(folder, *names) if URL.match(folder) else os.path.join(folder, *names)
