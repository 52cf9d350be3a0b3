"""The vocabulary of all layers: dtypes, slices, boxes, selections, errors and limits."""
