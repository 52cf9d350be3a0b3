"""The commands that write a new checkpoint from old ones: `convert` and `average`.

Both take the same steps:

1. `destination` checks the path and the format to write.
2. `source` selects the tensors and plain values to keep.
3. `tensors` describes how to make each new tensor, without reading any yet.
4. `output` adds the metadata and the tree spec, writes the checkpoint and reports on it.

`tree_spec` and `object_graph` update those two records when tensors are dropped or renamed.
"""
