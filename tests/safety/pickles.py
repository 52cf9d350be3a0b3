"""Small pickles that would crash, hang or exhaust a naive reader, and how each is refused."""

import pickle

_DOUBLING = b"K\0" + b"2\x86" * 60  # a tuple of a tuple twice, and so on
_DEEP = b"K\0" + b"\x85" * 200_000
_EQUAL_HASHES = b"".join(pickle.dumps(i * (2**61 - 1), 2)[2:-1] + b"N" for i in range(20_000))
_LONG_TEXT = b"X\0\0\1\0" + b"a" * 65536
_MODULE = b"cm\nM\n)\x81q\1}(U\x0b_parameters}U\x08_buffers}U\x08_modules}(U\1ah\1U\1bh\1uub."

HOSTILE_PICKLES = {
    "deep lists": (b"]" * 200_000 + b"a" * 199_999 + b".", "limit of 100 deep"),
    "deep key": (b"}" + _DEEP + b"Ns.", "limit of 100 deep"),
    "doubling": (_DOUBLING + b".", "64 times its size"),
    "doubling key": (b"}" + _DOUBLING + b"Ns.", "64 times its size"),
    "doubling set": (b"\x8f(" + _DOUBLING + b"\x90.", "64 times its size"),
    "repeated text": (b"](" + _LONG_TEXT + b"2" * 50_000 + b"e.", "64 times its size"),
    "long names": (b"}" + _LONG_TEXT + b"](" + b"]" * 50_000 + b"es.", "64 times its size"),
    "equal hashes": (b"}(" + _EQUAL_HASHES + b"u.", "same hash"),
    "module in itself": (_MODULE, "limit of 100 deep"),
    "large memo": (b"Nr\xff\xff\xff\xff", "cut off"),
    "large bytes": (b"\x8e" + (2**50).to_bytes(8, "little") + b".", "cut off"),
    "large bytearray": (b"\x96" + (2**50).to_bytes(8, "little") + b".", "cut off"),
    "large frame": (b"\x95" + (2**50).to_bytes(8, "little") + b"N", "cut off"),
    "extension": (b"\x82\1.", "malformed"),
}
