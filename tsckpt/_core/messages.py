"""The protobuf messages that are parsed by the protobuf runtime rather than by the kernels.

Their classes are built on first use, in a private descriptor pool. Generated code would be tied to
one runtime version, and the default pool would clash with TensorFlow's messages of the same names.
"""

import functools
from typing import Any

from tsckpt._core import dtypes

_STATE = """
    1 model_checkpoint_path {path}, 2 all_model_checkpoint_paths {path}*,
    3 all_model_checkpoint_timestamps double*, 4 last_preserved_timestamp double"""

# A field is "number name type", and a type that ends in * repeats. Names and paths are bytes,
# since they need not be UTF-8. V1's shapes and slices are bytes for the _index kernel to decode.
_SCHEMAS = {
    "Dim": "1 size int64, 2 name string",
    "TensorShapeProto": "2 dim Dim*, 3 unknown_rank bool",
    "TensorProto": """
        1 dtype DataType, 2 tensor_shape TensorShapeProto, 3 version_number int32,
        4 tensor_content bytes, 5 float_val float*, 6 double_val double*, 7 int_val int32*,
        8 string_val bytes*, 9 scomplex_val float*, 10 int64_val int64*, 11 bool_val bool*,
        12 dcomplex_val double*, 13 half_val int32*, 15 variant_val VariantTensorDataProto*,
        16 uint32_val uint32*, 17 uint64_val uint64*, 18 float8_val bytes""",
    "VariantTensorDataProto": "1 type_name string, 2 metadata bytes, 3 tensors TensorProto*",
    "VersionDef": "1 producer int32, 2 min_consumer int32, 3 bad_consumers int32*",
    "SavedSliceMeta": "1 name bytes, 2 shape bytes, 3 type int32, 4 slice bytes*",
    "SavedTensorSliceMeta": "1 tensor SavedSliceMeta*, 2 versions bytes",
    "SavedSlice": "3 data TensorProto",
    "SavedTensorSlices": "1 meta SavedTensorSliceMeta, 2 data SavedSlice",
    "StateFile": _STATE.format(path="bytes"),
    "CheckpointState": _STATE.format(path="string"),  # as TensorFlow's functions return it
    "TrackableObjectGraph": "1 nodes Node*",
    "Node": """
        1 children Edge*, 2 attributes Attribute*, 3 slots Slot*, 4 registered_saver bytes,
        5 has_values bytes""",
    "Edge": "1 node int32, 2 name bytes",
    "Attribute": "1 name bytes, 2 variable bytes, 3 key bytes",
    "Slot": "1 original int32, 2 name bytes, 3 node int32",
}


@functools.cache
def message_class(name: str) -> Any:
    """Return the class of the message with that name in `_SCHEMAS`."""
    from google.protobuf import message_factory

    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(f"tensorflow.{name}"))


def parse(name: str, data: bytes) -> Any:
    """Decode a message. A malformed one raises `ValueError`, as it does in the kernels."""
    from google.protobuf.message import DecodeError

    try:
        return message_class(name).FromString(data)
    except DecodeError as error:
        raise ValueError(f"it is not a valid {name} message") from error


@functools.cache
def _pool() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool

    file = descriptor_pb2.FileDescriptorProto(
        name="tsckpt.proto", package="tensorflow", syntax="proto3"
    )
    enum = file.enum_type.add(name="DataType")
    enum.value.add(name="DT_INVALID", number=0)
    for code in range(1, dtypes.TENSORFLOW_DTYPES[-1].code + 1):
        enum.value.add(name=dtypes.enum_name_of(code), number=code)

    for message_name, fields in _SCHEMAS.items():
        message = file.message_type.add(name=message_name)
        for number, name, kind in map(str.split, fields.split(",")):
            field = message.field.add(name=name, number=int(number))
            field.label = field.LABEL_REPEATED if kind.endswith("*") else field.LABEL_OPTIONAL
            kind = kind.removesuffix("*")
            if kind.islower():
                field.type = getattr(field, f"TYPE_{kind.upper()}")
            else:
                field.type = field.TYPE_ENUM if kind == "DataType" else field.TYPE_MESSAGE
                field.type_name = f".tensorflow.{kind}"

    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return pool
