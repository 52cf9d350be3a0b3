"""String operations that work on both local paths and URLs."""

import os
import posixpath
import re

URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+:]+)://")


def is_relative(path: str) -> bool:
    """Return whether `path` is a local path that depends on the working folder."""
    return not URL.match(path) and not os.path.isabs(path)


def join(folder: str, *names: str) -> str:
    """Join like `os.path.join`, but always with "/" in a URL."""
    return posixpath.join(folder, *names) if URL.match(folder) else os.path.join(folder, *names)


def split(path: str) -> tuple[str, str]:
    """Return the folder and the name. The folder of `zip://model` is `zip://`."""
    if url := URL.match(path):
        folder, name = posixpath.split(path[url.end() :])
        return url[0] + folder, name
    return os.path.split(path)


def folder_of(path: str) -> str:
    return split(path)[0]


def name_of(path: str) -> str:
    return split(path)[1]
