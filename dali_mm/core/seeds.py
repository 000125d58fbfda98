"""Random draws that depend on a key alone, never on what was drawn before."""

import hashlib
import random

Key = tuple[object, ...]

_ROUNDS = 8
_MASK_64 = (1 << 64) - 1
ODD_FACTORS = (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)


def digest(*key: object) -> int:
    """64 bits from the printed form of the key's parts."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), "little")


def draws(*key: object) -> random.Random:
    return random.Random(digest(*key))


def permute(index: int, length: int, key: int) -> int:
    """Where ``index`` goes in the shuffle of ``range(length)`` that ``key`` fixes.

    A Feistel network shuffles the next power of four; values that fall outside are sent through again.
    """
    half = max(2, ((length - 1).bit_length() + 1) // 2)
    while True:
        left, right = index >> half, index & ((1 << half) - 1)
        for round_ in range(_ROUNDS):
            mixed = ((right ^ key) + round_ * ODD_FACTORS[0]) * ODD_FACTORS[1] & _MASK_64
            mixed = (mixed ^ mixed >> 31) * ODD_FACTORS[2] & _MASK_64
            left, right = right, left ^ mixed >> (64 - half)
        index = left << half | right
        if index < length:
            return index
