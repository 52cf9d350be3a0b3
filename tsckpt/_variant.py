"""One element of a variant tensor."""

from tsckpt import _messages


class Variant:
    """An opaque value of TensorFlow's, such as an iterator's state, carried untouched."""

    __slots__ = ("_encoded",)
    _encoded: bytes

    @classmethod
    def from_bytes(cls, encoded: bytes) -> "Variant":
        """Wraps a serialised VariantTensorDataProto."""
        variant = cls.__new__(cls)
        variant._encoded = bytes(encoded)
        return variant

    def to_bytes(self) -> bytes:
        """The serialised VariantTensorDataProto."""
        return self._encoded

    @property
    def type_name(self) -> str:
        """The name of the C++ type that TensorFlow decodes this into."""
        return str(_messages.parse("VariantTensorDataProto", self._encoded).type_name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Variant) and self.to_bytes() == other.to_bytes()

    def __repr__(self) -> str:
        return f"<Variant of {len(self._encoded)} bytes>"
