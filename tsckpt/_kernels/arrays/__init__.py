"""Loops over arrays in memory, and the buffers that the other kernels share."""
