"""`python -m tsckpt.compat script.py`, which runs a script or a module after `install()`."""

import os
import runpy
import sys

from tsckpt.compat import install

_USAGE = """\
usage: python -m tsckpt.compat (SCRIPT | -m MODULE) [ARGUMENT...]

Runs a script or a module in which `import tensorflow` gives tsckpt.compat."""


def main(arguments: list[str]) -> int:
    if arguments[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return 0
    is_module = arguments[:1] == ["-m"]
    sys.argv = arguments[1:] if is_module else arguments
    if not sys.argv or not (is_module or os.path.exists(sys.argv[0])):
        cause = f"\n\nThere is no script {sys.argv[0]!r}." if sys.argv else ""
        print(_USAGE + cause, file=sys.stderr)
        return 2
    install()
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        return 0
    if not sys.flags.safe_path:  # as Python does, the script's folder replaces the working one
        sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
    return 0


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))
