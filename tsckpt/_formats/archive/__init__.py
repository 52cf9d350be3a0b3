"""Reads zip archives, in which NumPy and PyTorch keep their arrays."""
