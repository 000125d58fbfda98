"""Exchanges the samples of a sequence for waiting ones, until it is full and has a given work."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dali_mm.util.compiled import kernel, kernel_part

TOKENS, WORK, IMAGES, PIXELS = range(4)
"""The rows of the sizes."""
FREE, TAKEN, KEPT = range(3)
"""The states of a sample. One that is kept is in the sequence, and is never given back."""

_GAP, _ERROR = 0.004, 0.004
"""The search ends once a sequence is this near to being full, and its work this near to the target."""
_GAP_WEIGHT, _EXCESS_WEIGHT = 3.0, 6.0
_PAIRED_FREE, _PAIRED_TAKEN = 64, 6
"""The numbers of samples among which pairs are tried."""
_MAX_MOVES = 64
_STUCK, _RESTARTS = 0.01, 3
"""A search whose work ends this far above the target starts again, up to so many times."""

Integers = NDArray[np.int64]


class Goal(NamedTuple):
    """What a sequence is to have."""

    tokens: int
    work: float
    most_work: float
    """All other ranks wait for a sequence with more, so it had better stay shorter."""


def search(sizes: Integers, limits: Integers, states: Integers, overdue: int, goal: Goal) -> tuple[int, int]:
    """Changes ``states``, and returns the tokens and the work of the sequence.

    No move can replace one large sample by many small ones. So while the sequence is too heavy, the search
    starts again without its heaviest sample.
    """
    start = states.copy()
    best: tuple[float, int, int] = _exchange(sizes, limits, states, overdue, goal)
    tried = states
    for _ in range(_RESTARTS):
        if best[2] < (1 + _STUCK) * goal.work or TAKEN not in tried:
            break
        sizes, heaviest = sizes.copy(), (sizes[WORK] * (tried == TAKEN)).argmax()
        sizes[TOKENS, heaviest], tried = limits[TOKENS] + 1, start.copy()
        if (found := _exchange(sizes, limits, tried, overdue, goal))[0] < best[0]:
            best, states[:] = found, tried
    return best[1:]


@kernel
def _exchange(
    sizes: Integers, limits: Integers, states: Integers, overdue: int, goal: Goal
) -> tuple[float, int, int]:
    """Changes ``states`` by a local search, and returns the fault, the tokens and the work of the sequence.

    The samples are oldest first, and the last is an empty one. The first ``overdue`` are taken if they fit.
    Each move gives back up to two samples, young ones first, and takes up to two, old ones first. Pairs are
    tried only when single samples no longer help.
    """
    empty, room = len(states) - 1, limits.copy()
    for turn in range(4):  # The kept samples, the overdue ones, those that were taken, and any that fit
        for index in range(overdue if turn == 1 else empty):
            if (states[index] != KEPT) if turn == 1 else (states[index] == (KEPT, KEPT, TAKEN, FREE)[turn]):
                fits = True
                for kind in range(4):
                    fits &= sizes[kind, index] <= room[kind]
                for kind in range(4):
                    room[kind] -= fits * sizes[kind, index]
                states[index] = (TAKEN if turn > 1 else KEPT) if fits else FREE
    free, taken = np.empty(empty + 1, np.int64), np.empty(empty + 1, np.int64)
    free[0] = taken[0] = empty
    best, pairs = _fault(limits[TOKENS] - room[TOKENS], limits[WORK] - room[WORK], goal), 0
    for _ in range(_MAX_MOVES):
        if best == 0 or pairs > 2:
            break
        frees = takens = 1
        for index in range(empty):
            if states[index] == FREE:
                free[frees], frees = index, frees + 1
            if states[empty - 1 - index] == TAKEN:
                taken[takens], takens = empty - 1 - index, takens + 1
        before = best
        best, move = _best_move(sizes, limits, room, taken[:takens], free[:frees], pairs, goal, best)
        for place in range(4):
            states[move[place]] = FREE if place < 2 else TAKEN
            for kind in range(4):
                room[kind] += sizes[kind, move[place]] * (1 if place < 2 else -1)
        pairs = 0 if best < before else pairs + 1
    states[empty] = FREE
    return best, limits[TOKENS] - room[TOKENS], limits[WORK] - room[WORK]


@kernel_part
def _fault(tokens: int, work: int, goal: Goal) -> float:
    per_token, per_work = 1 / goal.tokens, 1 / goal.work  # The compiler takes these out of the loops.
    gap, error = 1 - tokens * per_token - _GAP, abs(work * per_work - 1) - _ERROR
    excess = (work - goal.most_work) * per_work
    fault = _GAP_WEIGHT * (gap if gap > 0 else 0.0) + (error if error > 0 else 0.0)
    return fault + _EXCESS_WEIGHT * (excess if excess > 0 else 0.0)


@kernel_part
def _best_move(
    sizes: Integers,
    limits: Integers,
    room: Integers,
    taken: Integers,
    free: Integers,
    pairs: int,
    goal: Goal,
    best: float,
) -> tuple[float, tuple[int, int, int, int]]:
    """Returns the least fault of a move, with the two samples that it gives back and the two that it takes.

    ``pairs`` is 0 for single samples, 1 for pairs on the side that is taken, and 2 for pairs on both.
    """
    most, move = limits[TOKENS], (free[0], free[0], free[0], free[0])
    for a in range(len(taken) if pairs == 0 or len(taken) <= _PAIRED_TAKEN else _PAIRED_TAKEN + 1):
        for b in range(1, a) if pairs == 2 else range(1):
            tokens = most - room[TOKENS] - sizes[TOKENS, taken[a]] - sizes[TOKENS, taken[b]]
            work = limits[WORK] - room[WORK] - sizes[WORK, taken[a]] - sizes[WORK, taken[b]]
            for c in range(len(free) if pairs == 0 or len(free) < _PAIRED_FREE else _PAIRED_FREE):
                tokens_with, work_with = tokens + sizes[TOKENS, free[c]], work + sizes[WORK, free[c]]
                for d in range(0 if tokens_with > most else max(c, 1) if pairs else 1):
                    length = tokens_with + sizes[TOKENS, free[d]]
                    fault = _fault(length, work_with + sizes[WORK, free[d]], goal)
                    if fault < best and length <= most:
                        fits = True
                        for kind in (IMAGES, PIXELS):
                            freed = room[kind] + sizes[kind, taken[a]] + sizes[kind, taken[b]]
                            fits &= sizes[kind, free[c]] + sizes[kind, free[d]] <= freed
                        if fits:
                            best, move = fault, (taken[a], taken[b], free[c], free[d])
                            if best == 0:
                                return best, move
    return best, move
