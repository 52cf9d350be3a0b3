"""Compares the results of one run with their floors, and presents them."""

import html
import math
import tomllib
from pathlib import Path
from typing import NamedTuple

COLOURS = {
    "TensorFlow": "#e8830c",
    "safetensors": "#3274b5",
    "torch.save": "#c23b22",
    "torch.load, mapped": "#c23b22",
    "DCP": "#8a5fb0",
    "Orbax": "#3a9a5b",
    "boto3": "#6b7280",
}
CHARTED = ("GPT-2", "50,000", "256 MiB to", "256 MiB from")
FLOORS = tomllib.loads(Path(__file__).with_name("floors.toml").read_text())


class Result(NamedTuple):
    work: str
    seconds: float
    peers: list  # of (name, seconds)
    growth: int | None  # in bytes, beyond the arrays
    max_growth: int = 64 << 20

    def failures(self):
        for name, theirs in self.peers:
            if (floor := FLOORS.get(self.work, {}).get(name)) is None:
                yield f"floors.toml has no floor against {name}"
            elif theirs / self.seconds < floor:
                yield f"{theirs / self.seconds:.2f}x {name} is under the floor of {floor}x"
        if self.growth is not None and self.growth > self.max_growth:
            yield f"{self.growth >> 20} MiB is over {self.max_growth >> 20} MiB"


def print_table(results, write):
    write("| Work | tsckpt, ms | Peer | ms | Ratio | Extra MiB |")
    write("| --- | ---: | --- | ---: | ---: | ---: |")
    for work, seconds, peers, growth, _ in results:
        ours = f"{work} | {_milliseconds(seconds)}"
        memory = "" if growth is None else f"{growth / 2**20:.0f}"
        races = [f"{name} | {_milliseconds(own)} | {own / seconds:.2f}x" for name, own in peers]
        for race in races or [" | | "]:
            write(f"| {ours} | {race} | {memory} |".replace("  ", " "))
            ours, memory = " | ", ""


def _milliseconds(seconds):
    return f"{seconds * 1000:.0f}" if seconds >= 0.1 else f"{seconds * 1000:.3g}"


def chart(results):
    """An SVG with a bar for each race of many tensors against another library, on a log scale."""
    bars = [
        (result.work, name, theirs / result.seconds)
        for result in results
        for name, theirs in result.peers
        if name in COLOURS and result.work.startswith(CHARTED)
    ]

    def x(ratio):
        return round(380 + 60 * math.log2(ratio))

    height = 18 * len(bars) + 50
    parts = [f'<rect width="900" height="{height}" fill="white"/>']
    parts.append(f'<text x="{x(1)}" y="16">How many times as fast tsckpt is (log scale)</text>')
    for row, (work, name, ratio) in enumerate(bars):
        y, (left, right) = 30 + 18 * row, sorted([x(1), x(ratio)])
        if not row or bars[row - 1][0] != work:
            parts.append(f'<text x="10" y="{y + 11}">{html.escape(work)}</text>')
        size = f'width="{right - left + 1}" height="14"'
        parts.append(f'<rect x="{left}" y="{y}" {size} fill="{COLOURS[name]}"/>')
        parts.append(f'<text x="{right + 6}" y="{y + 11}">{ratio:.1f}x {name}</text>')
    style = 'xmlns="http://www.w3.org/2000/svg" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg {style} width="900" height="{height}">', *parts, "</svg>\n"])
