"""All that saving and loading V1 and V2 need, which is otherwise imported on first use."""

# ruff: noqa: F401

import difflib

import tsckpt._api.copy_slice
import tsckpt._api.reader
import tsckpt._api.writer
import tsckpt._core.quantized
import tsckpt._formats.tensorflow.v1.catalog
import tsckpt._formats.tensorflow.v1.sink
import tsckpt._formats.tensorflow.v2.catalog
import tsckpt._formats.tensorflow.v2.sink
import tsckpt._training.manager
import tsckpt._values.variant
import tsckpt.ops
