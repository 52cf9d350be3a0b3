"""The `tsckpt` command as a process of its own, which is also `python -m tsckpt`."""

import gc
import os


def run() -> int:
    """Most of a short command's time is Python's starting and ending, so this cuts those."""
    os.environ.setdefault(
        "OPENBLAS_NUM_THREADS", "1"
    )  # NumPy would start threads that we never use
    gc.disable()
    from tsckpt.cli import main

    gc.freeze()  # modules are no garbage, so no collection need look at them
    gc.enable()
    status = main()
    gc.freeze()  # nor need the last one look at what the command has left
    return status


if __name__ == "__main__":
    raise SystemExit(run())
