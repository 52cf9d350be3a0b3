"""A seeded permutation of range(n) in which any one position can be looked up by itself.

Saved iterator states depend on this exact order, so it must never change.

A position is split into two digits, whose radices multiply to at least n. Each of a few rounds adds
a keyed hash of one digit to the other: a Feistel network, which is a bijection whatever the hash.
A result of n or more goes through it again until it is in range.
"""

import math

from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from tsckpt._kernels.arrays._buffer cimport View, readable, writable


cdef enum:
    ROUND_PAIRS = 4
    MIN_RADIX = 4  # smaller digits would need more rounds to mix

cdef uint64_t GOLDEN_RATIO = 0x9E3779B97F4A7C15ULL


cdef inline uint64_t mix(uint64_t x) noexcept nogil:
    """Hash `x` with SplitMix64's finaliser."""
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ULL
    x = (x ^ x >> 27) * 0x94D049BB133111EBULL
    return x ^ x >> 31


cdef inline uint64_t feistel_round(uint64_t digit, uint64_t radix, uint64_t salt) noexcept nogil:
    """Do one Feistel round: return `digit` plus a hash of `salt`, modulo `radix`."""
    digit += (mix(salt) >> 32) * radix >> 32
    return digit - radix if digit >= radix else digit


def permute(positions, epochs, uint64_t n, uint64_t seed):
    """Replace each int64 in `positions` with the index at that position of its epoch's order."""
    cdef View items = writable(positions), keys = readable(epochs)
    cdef uint64_t high_radix = max(math.isqrt(n), MIN_RADIX)
    cdef uint64_t low_radix = max((n + high_radix - 1) // high_radix, <uint64_t>MIN_RADIX)
    cdef uint64_t position, epoch, key, high, low
    cdef Py_ssize_t i
    if items.size != keys.size or n > 2ULL**62:
        raise ValueError("expected one epoch for each position, and at most 2**62 items")
    seed = mix(seed + GOLDEN_RATIO)
    with nogil:
        for i in range(items.size // 8):
            memcpy(&position, items.data + 8 * i, 8)
            memcpy(&epoch, keys.data + 8 * i, 8)
            if position >= n:
                raise ValueError("a position is out of range")
            high, low = position // low_radix, position % low_radix
            while True:
                key = mix(seed + epoch)
                for _ in range(ROUND_PAIRS):
                    key += GOLDEN_RATIO
                    high = feistel_round(high, high_radix, key + low)
                    key += GOLDEN_RATIO
                    low = feistel_round(low, low_radix, key + high)
                position = high * low_radix + low
                if position < n:
                    break
            memcpy(items.data + 8 * i, &position, 8)
