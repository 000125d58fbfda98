"""Turns the timestamps of a video's frames into times that start at 0 and always increase."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dali_mm.geometry.camera import Floats

NO_TIMESTAMP = -(2**63)

_MAX_REORDERED_FRAMES = 16
"""No codec shows a frame more than this many places from where it is decoded."""
_MAX_GAP_SECONDS = 10
"""A longer gap in an MPEG stream is a jump of its clock. The ``ffmpeg`` command has the same threshold."""


class Timing(NamedTuple):
    """What a file says about the times of its frames."""

    timestamps: NDArray[np.int64]
    """The timestamp of each frame in the order of showing, in ticks, or ``NO_TIMESTAMP``."""
    tick: Fraction
    """The length of a tick, in seconds."""
    rate: Fraction
    """The stated number of frames per second."""
    last_duration: int
    """The number of ticks for which the last frame is shown, or 0 if that is unknown."""
    may_jump: bool = False
    """Whether the clock may jump forwards, as it does where MPEG streams were joined."""
    is_even: bool = False
    """Whether the header proves that the rate is constant, whatever the timestamps say."""


def frame_times(timing: Timing) -> tuple[Floats, float]:
    """Returns each frame's time and the video's duration, in seconds.

    If the frame rate is constant, the times are computed from it, which removes the timestamps' rounding.
    """
    times, rate = _repaired_times(timing), timing.rate
    constant_rate_times = np.arange(len(times)) / float(rate)
    if timing.is_even or np.abs(times - constant_rate_times).max() <= min(1.01 * timing.tick, 0.25 / rate):
        return constant_rate_times, float(len(times) / rate)
    return times, float(times[-1] + (timing.last_duration * timing.tick or times[-1] / (len(times) - 1)))


def _repaired_times(timing: Timing) -> Floats:
    """Returns the time of each frame after the first, in seconds.

    Timestamps that are only shuffled among neighbours are sorted. Frames whose timestamps are absent or
    repeated are spread evenly between their neighbours. Where the clock jumps, time goes on by the video's
    usual step.
    """
    count = len(timing.timestamps)
    indexes = np.flatnonzero(timing.timestamps != NO_TIMESTAMP)
    ticks = timing.timestamps[indexes].astype(np.float64)
    if _is_shuffled(ticks):
        ticks = np.sort(ticks)
    is_new = np.diff(ticks, prepend=-np.inf) != 0
    indexes, ticks = indexes[is_new], ticks[is_new]
    steps = np.diff(ticks) / np.diff(indexes)
    is_usable = steps > 0
    if timing.may_jump:
        is_usable &= steps * float(timing.tick) <= _MAX_GAP_SECONDS
    if not is_usable.any():
        return np.arange(count) / float(timing.rate)
    usual_step = np.median(steps[is_usable])
    all_steps = np.full(count - 1, usual_step)
    all_steps[indexes[0] : indexes[-1]] = np.repeat(np.where(is_usable, steps, usual_step), np.diff(indexes))
    return np.asarray(np.concatenate([[0], np.cumsum(all_steps)]) * float(timing.tick))


def _is_shuffled(ticks: Floats) -> bool:
    """Returns whether the timestamps all differ, and sorting moves none of them far."""
    distances = np.abs(np.argsort(ticks) - np.arange(len(ticks)))
    return len(np.unique(ticks)) == len(ticks) and bool(distances.max(initial=0) <= _MAX_REORDERED_FRAMES)
