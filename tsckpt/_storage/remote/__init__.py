"""Object stores and other file systems, through fsspec.

An object appears whole or not at all, and durably, once it is put. But there is no rename, no hard
link and no lock, and an open object is not kept once it is replaced.
"""
