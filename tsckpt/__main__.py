"""`python -m tsckpt` is the `tsckpt` command."""

from tsckpt.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
