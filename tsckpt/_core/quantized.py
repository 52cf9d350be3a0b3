"""NumPy's dtypes for TensorFlow's quantized types."""

from tsckpt._core.dtypes import BY_NAME

qint8, quint8, qint16, quint16, qint32 = (
    BY_NAME[name].numpy for name in ("qint8", "quint8", "qint16", "quint16", "qint32")
)
