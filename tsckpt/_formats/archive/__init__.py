"""Reads zip archives, the container of NumPy's .npz and of `torch.save`."""
