"""Reads the ZeRO checkpoints of DeepSpeed, without DeepSpeed or PyTorch."""
