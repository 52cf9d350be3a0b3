"""`save`, `load`, `open` and their classes, which are the same for every format."""
