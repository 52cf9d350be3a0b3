"""How many CPUs this process can keep busy."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def usable_cpus() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(allowed or 1, quota_in(Path("/")) or 2**31)


@functools.cache
def quota_in(root: Path) -> int | None:
    """A container's share of time, in whole CPUs. More threads would only get it throttled."""
    with contextlib.suppress(OSError, ValueError):
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
        quotas = [quota for line in memberships for quota in _quotas(root / "sys/fs/cgroup", line)]
        return max(math.ceil(min(quotas)), 1)
    return None


def _quotas(mount: Path, membership: str) -> Iterator[float]:
    """Of a cgroup and those above it. A container may see its own as the top one."""
    _, controllers, group = membership.split(":", 2)
    if controllers and "cpu" not in controllers.split(","):
        return
    own = PurePosixPath(group.lstrip("/"))
    for folder in own, *own.parents:
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        with contextlib.suppress(OSError, ValueError):  # as for "max", which is no limit
            texts = ((mount / controllers / folder / name).read_text() for name in names)
            quota, period = map(int, " ".join(texts).split())
            if quota > 0:
                yield quota / period
