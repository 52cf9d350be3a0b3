"""The `accelerate` command, on loopback."""

import loopback  # noqa: F401
from accelerate.commands.accelerate_cli import main

main()
