"""A training run: its steps on disk, which to keep, and saves in the background."""
