"""The basics that all layers share: dtypes, slices, boxes, selections, errors and limits."""
