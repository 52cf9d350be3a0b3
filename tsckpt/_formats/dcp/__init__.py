"""Reads the folders of `torch.distributed.checkpoint` (DCP), without PyTorch."""
