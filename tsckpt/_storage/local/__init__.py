"""The machine's own file system."""
