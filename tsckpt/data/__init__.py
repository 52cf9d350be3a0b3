"""A dataset over the rows of some tensors, whose iterator can be saved and resumed exactly."""

from tsckpt.data._dataset import Dataset, DatasetIterator, TensorSliceDataset

__all__ = ["Dataset", "DatasetIterator", "TensorSliceDataset"]
