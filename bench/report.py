"""Presents the results of one run."""

from typing import NamedTuple

MAX_GROWTH = 64 << 20


class Result(NamedTuple):
    work: str
    seconds: float
    peers: list  # of (name, seconds, target)
    growth: int | None  # in bytes, beyond the arrays


def print_table(results, write):
    write("| Work | tsckpt, ms | Peer | ms | Ratio | Target | Extra MiB |")
    write("| --- | ---: | --- | ---: | ---: | --- | ---: |")
    for work, seconds, peers, growth in results:
        ours = f"{work} | {_milliseconds(seconds)}"
        memory = (
            "" if growth is None else f"{growth / 2**20:.0f}{' MISSED' * (growth > MAX_GROWTH)}"
        )
        for name, theirs, target in peers:
            ratio = theirs / seconds
            goal = f"{target:.3g}x{' MISSED' * (ratio < target)}" if target else ""
            write(
                f"| {ours} | {name} | {_milliseconds(theirs)} | {ratio:.2f}x | {goal} | {memory} |"
            )
            ours, memory = " | ", ""


def _milliseconds(seconds):
    return f"{seconds * 1000:.0f}" if seconds >= 0.1 else f"{seconds * 1000:.3g}"
