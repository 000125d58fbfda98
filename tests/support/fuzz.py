"""Seeded mutation. ``DALI_MM_FUZZ=100`` runs a hundred times as many cases."""

import copy
import os
import random
import re

_WORDS = [
    b"nan",
    b"inf",
    b"-1",
    b"0",
    b"1e999",
    b"1e30",
    b"1e-30",
    b"9" * 30,
    b"9" * 5000,
    b"",
    b"null",
    b"[]",
    b"../x",
]
_NUMBER = re.compile(rb"-?\d+\.?\d*(e[-+]?\d+)?")
VALUES = [
    None,
    True,
    -1,
    0,
    1.5,
    2**63,
    10**400,
    float("nan"),
    float("inf"),
    "",
    "x",
    "\0",
    "\ud800",
    [],
    [[]],
    {},
    [0, [1]],
]


def generators(count):
    return map(random.Random, range(count * int(os.environ.get("DALI_MM_FUZZ", 1))))


def mutated(data, rng):
    """Mostly near the start, where headers lie."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, way = rng.randrange(min(len(data), rng.choice((40, 300, 10**9))) + 1), rng.randrange(7)
        if way == 0:
            del data[at : at + rng.choice((1, 8, 10**9))]
        elif way == 1:
            data[at:at] = data[rng.randrange(at + 1) : at][:200]
        elif way == 2:
            data[at : at + 4] = rng.choice((b"\xff" * 4, bytes(4), b"\x7f\xff\xff\xff", b"\xff\xff\xff\x7f"))
        elif way < 5 and (number := _NUMBER.search(data, at)):
            data[number.start() : number.end()] = rng.choice(_WORDS)
        else:
            data[at : at + 1] = rng.randbytes(1)
    return bytes(data)


def with_a_value_changed(data, rng):
    """Plain data, with one value anywhere in it replaced or removed."""
    inner = data = copy.deepcopy(data)
    while True:
        key = rng.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
        if not (isinstance(inner[key], dict | list) and inner[key] and rng.random() < 0.85):
            break
        inner = inner[key]
    if rng.random() < 0.1:
        del inner[key]
    else:
        inner[key] = rng.choice(VALUES)
    return data
