"""The folders of `torch.distributed.checkpoint`, read without PyTorch."""
