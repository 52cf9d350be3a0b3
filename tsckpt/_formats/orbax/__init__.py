"""Reads the checkpoints of Orbax through TensorStore, without JAX."""
