"""The parts of `tsckpt.lightning`."""
