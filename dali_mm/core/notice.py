"""``Notice``, which reports something in the data that is not used, although its row is."""

from typing import NamedTuple

MIXED_SPLITS = "mixed splits"
"""The topic of a source that holds test data beside its training data. No run starts on such a source."""
BOX_CUT_OFF = "box cut off"
"""The topic of a box that reaches beyond the part of its picture that the model sees."""


class Notice(NamedTuple):
    """Something in a row or a source that a user should know of, such as a key that is not read.

    Training logs one warning for each source and topic. ``stats()``, ``init`` and ``check`` list them.
    """

    topic: str
    """A few words that are equal for all cases of one finding, such as ``unread key 'photo'``."""
    message: str
    """Full sentences that say what was found, and what the user can do about it."""


def mixed_splits(training: object, other: object) -> Notice:
    """Returns the notice for a source that reads both of these."""
    message = (
        f"The source reads both {training!s:.120} and {other!s:.120}, so test or validation data is mixed "
        "with training data. Set `split: train` in the source, or `split: all` to read everything."
    )
    return Notice(MIXED_SPLITS, message)
