"""Runs a command in a process of its own, and measures the peak of all its memory."""

import re
import subprocess
import sys
import time

from bench.report import Result

MAX_MEMORY = 256 << 20
# The child reports its own peak, since `wait4` would count the memory of this process too.
COMMAND = """
import sys, tsckpt.cli
status = tsckpt.cli.main(sys.argv[1:])
print(open("/proc/self/status").read(), "exit", status)
"""


def measured(words, folder, status=0):
    command = [sys.executable, "-c", COMMAND, *words.split()]
    start = time.perf_counter()
    output = subprocess.check_output(command, cwd=folder, text=True)
    seconds = time.perf_counter() - start
    assert output.endswith(f"exit {status}\n")
    peak = int(re.search(r"VmHWM:\s+(\d+) kB", output)[1]) << 10
    return Result(f"`tsckpt {words}`", seconds, [], peak, MAX_MEMORY)
