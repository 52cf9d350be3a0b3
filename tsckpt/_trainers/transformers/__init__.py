"""The parts of `tsckpt.transformers`."""
