"""Only the other kernels use it."""
