"""The names of writers' hidden files.

    .tsckpt-<token>.<n>        a staged file, or one that has been moved aside
    .tsckpt-<token>.<label>    a sign, which says that its writer lives, and what it is doing

A token is `<host>-<disk>-<process>-<random>`. Those of 0.1.0 have only the last part.
"""

import functools
import os
import re
import socket
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from tsckpt._storage.listing import Listing
from tsckpt._storage.local.filesystem import calls
from tsckpt._storage.paths import join

# How labels begin.
LOCK = "lock"  # is locked for as long as its writer lives
TURN = "turn"  # its writer is changing real names
STEP = "step"  # its writer is saving that step of a run
STOP = "stop"  # is left by another writer, which is about to change what this one is changing

HIDDEN_NAME = re.compile(
    r"\.tsckpt-(?P<token>"
    r"(?:(?P<host>[0-9a-f]{8})-(?P<disk>[0-9a-f]{8})-(?P<process>[0-9]{1,10})-)?[0-9a-f]{16}"
    r")\.(?P<label>[0-9]+|lock|stop|(?:turn|step)[-0-9a-f]*)"
)

_boot_and_namespace = functools.cache(calls.boot_and_namespace)


class Owner(NamedTuple):
    """The writer that a token stands for."""

    token: str
    host: str | None  # is the same for those that see the same processes
    disk: (
        str | None
    )  # is the same for those that see the same locks, such as a machine's containers
    process: int

    @classmethod
    def new(cls, device: int) -> "Owner":
        boot, namespace = _boot_and_namespace()
        host, process = digest(f"{socket.gethostname()} {boot} {namespace}"), os.getpid()
        disk = digest(f"{boot or host} {device}")
        return cls(f"{host}-{disk}-{process}-{os.urandom(8).hex()}", host, disk, process)

    def path(self, folder: str, label: str) -> str:
        return join(folder, f".tsckpt-{self.token}.{label}")


class Sign(NamedTuple):
    """A hidden file, whose label is a number if it is a staged one."""

    owner: Owner
    label: str


def signs_in(listing: Listing) -> Iterator[Sign]:
    for match in filter(None, map(HIDDEN_NAME.fullmatch, listing.starting_with(".tsckpt-"))):
        owner = Owner(match["token"], match["host"], match["disk"], int(match["process"] or 0))
        yield Sign(owner, match["label"])


def digest(text: str) -> str:
    return f"{zlib.crc32(text.encode('utf-8', 'backslashreplace')):08x}"
