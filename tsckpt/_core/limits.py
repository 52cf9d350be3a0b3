"""Size limits, each far above real use. docs/safety.md lists them for users."""

MAX_ARRAY_RANK = 64  # NumPy's limit, so ours for reading and writing; listing allows 254
MAX_SHARDS = 99_998  # file names have five digits, and replacing a checkpoint needs one spare
MAX_NAME_BYTES = 65_536
MAX_NESTING = 100  # container depth in `save` and `like`, which also stops cycles
MAX_BLOCK_BYTES = 2**31 + 2**20  # a table block held in memory; protobuf's limit is 2**31
MAX_INDEX_BYTES = 2**31  # a V2 index, which is enough for 20 million tensors
MAX_PROTO_BYTES = 2**31  # protobuf's limit, and the default for filling out a short TensorProto
MAX_VARIANT_NESTING = 32  # each level takes two of the 100 messages that protobuf will nest
MAX_STATE_FILE_BYTES = 64 << 20
MAX_JSON_BYTES = 100_000_000  # metadata, and a safetensors header, as in the safetensors library
MAX_PADDED_STRING_BYTES = 2**31  # one string tensor in an .npz, which pads all to one length
MAX_PICKLE_BYTES = 2**30  # everything in a PyTorch file other than tensor data
MAX_TAR_MEMBERS = 100_000  # in an archive that holds a checkpoint, such as a .nemo
MAX_REPEATED_BYTES = 2**31  # a tensor whose elements share storage, as after `expand`

# The most that stored bytes may grow when they are decoded, as a ratio.
MAX_KEY_EXPANSION = 256  # a block's prefix-compressed keys; without Snappy, 16 is the most
MAX_SNAPPY_EXPANSION = 32  # Snappy itself cannot exceed 22
MAX_DEFLATE_EXPANSION = 1040  # Deflate itself cannot exceed 1032
MAX_ZSTD_EXPANSION = 2**15  # which it reaches for zeros
MAX_PICKLE_EXPANSION = 64  # for unzipping, and again for names and values, which may repeat
MIN_PICKLE_ALLOWANCE = 16 << 20  # the bytes to which even the smallest pickle may expand
