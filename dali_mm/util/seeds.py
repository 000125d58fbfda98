"""Random draws that depend on a key alone, never on what was drawn before."""

import hashlib
import random
from typing import Any

import numpy as np
from numpy.typing import NDArray

Key = tuple[object, ...]

_MASK_64 = (1 << 64) - 1
ODD_FACTORS = (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
_ROUND_OFFSETS = [round_ * ODD_FACTORS[0] & _MASK_64 for round_ in range(8)]


def digest(*key: object) -> int:
    """64 bits from the printed form of the key's parts."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), "little")


def draws(*key: object) -> random.Random:
    return random.Random(digest(*key))


def hashed(numbers: NDArray[np.uint64], key: int) -> NDArray[np.uint64]:
    """A pseudo-random value for each number. Different numbers get different values."""
    mixed = numbers * np.uint64(ODD_FACTORS[0]) + np.uint64(key)
    for factor in ODD_FACTORS[1:]:
        mixed = (mixed ^ mixed >> np.uint64(31)) * np.uint64(factor)
    return mixed


def permute(index: int, length: int, key: int) -> int:
    """Where ``index`` goes in the shuffle of ``range(length)`` that ``key`` fixes.

    A Feistel network shuffles the next power of four; values that fall outside are sent through again.
    """
    while (index := _scramble(index, length, key)) >= length:
        pass
    return index


def permute_run(start: int, stop: int, length: int, key: int) -> list[int]:
    """The same for each index from ``start`` to ``stop``, at a twentieth of the cost of each."""
    places = np.arange(start, stop, dtype=np.uint64)
    outside = np.arange(len(places))
    while len(outside):
        places[outside] = _scramble(places[outside], length, key)
        outside = outside[places[outside] >= length]
    return places.tolist()


def _scramble(index: Any, length: int, key: int) -> Any:
    """Of a number, or of an array of uint64."""
    half = max(2, ((length - 1).bit_length() + 1) // 2)
    left, right = index >> half, index & ((1 << half) - 1)
    for offset in _ROUND_OFFSETS:
        mixed = ((right ^ key) + offset) * ODD_FACTORS[1] & _MASK_64
        mixed = (mixed ^ mixed >> 31) * ODD_FACTORS[2] & _MASK_64
        left, right = right, left ^ mixed >> (64 - half)
    return left << half | right
