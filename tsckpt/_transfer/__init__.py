"""Runs a plan: moves and checksums ranges of bytes, on threads. Knows nothing of the formats."""
