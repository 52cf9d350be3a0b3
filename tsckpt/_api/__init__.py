"""The public functions and classes that save, load and open checkpoints of any format."""
