# This kernel has only a C interface, declared in _buffer.pxd.
