"""Turns names and boxes into byte ranges and back. docs/format.md describes the bytes."""
