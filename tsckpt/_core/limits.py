"""Size limits, each far above real use. docs/safety.md lists them for users."""

MAX_ARRAY_RANK = 64  # NumPy's limit, and so the limit for reading and writing; 254 are listed
MAX_SHARDS = 99_998  # file names have five digits, and replacing a checkpoint needs one spare
MAX_NAME_BYTES = 65_536
MAX_NESTING = 100  # of containers in `save` and `like`, which also ends one that holds itself
MAX_BLOCK_BYTES = 2**31 + 2**20  # of a table block held in memory; protobuf's limit is 2**31
MAX_INDEX_BYTES = 2**31  # of a V2 index, which is enough for 20 million tensors
MAX_KEY_EXPANSION = 256  # of a block's keys, which share prefixes; without Snappy, 16 is the most
MAX_SNAPPY_EXPANSION = 32  # Snappy itself cannot pass 22
MAX_PROTO_BYTES = 2**31  # protobuf's limit, and by default that for filling out a TensorProto
MAX_VARIANT_NESTING = 32  # two messages each, of the 100 that protobuf will nest
MAX_STATE_FILE_BYTES = 64 << 20
MAX_JSON_BYTES = 100_000_000  # of metadata, and as in their library, of a safetensors header
MAX_DEFLATE_EXPANSION = 1040  # Deflate itself cannot pass 1032
MAX_PADDED_STRING_BYTES = 2**31  # of one tensor in an .npz, whose strings all have one length
MAX_PICKLE_BYTES = 2**30  # of what a PyTorch file holds beside its tensors' elements
MAX_PICKLE_EXPANSION = 64  # from a zip archive, and again into names and values, which may repeat
MIN_PICKLE_ALLOWANCE = 16 << 20  # to which even the smallest pickle may expand
MAX_REPEATED_BYTES = 2**31  # of a tensor whose elements share their bytes, as an expanded one's do
