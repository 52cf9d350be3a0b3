"""The checkpoint formats, which map tensor names and boxes to byte ranges in files.

docs/format.md describes the bytes.
"""
