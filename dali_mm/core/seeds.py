"""Random draws that depend on a key alone, never on what was drawn before."""

import hashlib
import random


def digest(*key: object) -> int:
    """64 bits from the printed form of the key's parts."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), "little")


def draws(*key: object) -> random.Random:
    return random.Random(digest(*key))
