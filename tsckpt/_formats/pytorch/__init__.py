"""Reads the files of `torch.save`, without PyTorch. docs/format.md describes them."""
