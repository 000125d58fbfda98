"""Random draws that depend on a key alone, never on what was drawn before."""

import hashlib
import random
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MASK_64 = (1 << 64) - 1
ODD_FACTORS = (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
"""The three odd 64-bit constants of SplitMix64, which the hash functions multiply by."""
_ROUND_OFFSETS = [round_ * ODD_FACTORS[0] & _MASK_64 for round_ in range(8)]


def digest(*key: object) -> int:
    """Returns a 64-bit hash of the ``repr`` of the arguments."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), "little")


def draws(*key: object) -> random.Random:
    """Returns a random number generator that is seeded by the arguments alone."""
    return random.Random(digest(*key))


def hashed(numbers: NDArray[np.uint64], key: int) -> NDArray[np.uint64]:
    """Returns a pseudo-random value for each number. Different numbers get different values."""
    mixed = numbers * np.uint64(ODD_FACTORS[0]) + np.uint64(key)
    for factor in ODD_FACTORS[1:]:
        mixed = (mixed ^ mixed >> np.uint64(31)) * np.uint64(factor)
    return mixed


def permute(index: int, length: int, key: int) -> int:
    """Returns the value at ``index`` in the permutation of ``range(length)`` that ``key`` selects.

    A Feistel network permutes the range up to the next power of four. A result that is not below ``length``
    is sent through the network again.
    """
    while (index := _scramble(index, length, key)) >= length:
        pass
    return index


def permute_run(start: int, stop: int, length: int, key: int) -> list[int]:
    """Returns ``permute`` of each index from ``start`` up to ``stop``.

    This costs a twentieth of calling ``permute`` for each index.
    """
    indexes = np.arange(start, stop, dtype=np.uint64)
    outside = np.arange(len(indexes))
    while len(outside):
        indexes[outside] = _scramble(indexes[outside], length, key)
        outside = outside[indexes[outside] >= length]
    return indexes.tolist()


def _scramble(index: Any, length: int, key: int) -> Any:
    """Applies the Feistel network once, to a number or to an array of uint64."""
    half_bits = max(2, ((length - 1).bit_length() + 1) // 2)
    left, right = index >> half_bits, index & ((1 << half_bits) - 1)
    for offset in _ROUND_OFFSETS:
        mixed = ((right ^ key) + offset) * ODD_FACTORS[1] & _MASK_64
        mixed = (mixed ^ mixed >> 31) * ODD_FACTORS[2] & _MASK_64
        left, right = right, left ^ mixed >> (64 - half_bits)
    return left << half_bits | right


def file_stem(name: str) -> str:
    """Returns a name that is safe as one part of a path. Different names give different stems."""
    safe = re.sub(r"[^\w-]+", "_", name, flags=re.ASCII)[-80:]
    return name if safe == name else f"{safe}-{digest(name):016x}"
