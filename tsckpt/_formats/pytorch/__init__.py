"""The files of `torch.save`, read without PyTorch. docs/format.md describes them."""
