"""Moves and checksums byte ranges between files and arrays, on threads. Knows no format."""
