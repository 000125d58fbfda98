"""The exceptions that dali-mm raises."""

from enum import Enum


class Error(Exception):
    """Base of every error that dali-mm raises on purpose."""


class RecipeError(Error):
    """The recipe, an argument of the loader or a saved state is wrong."""


class StorageError(Error):
    """A store or a disk failed or hung. That says nothing about the data, so nothing is skipped."""


class Reason(str, Enum):
    """Why something was left out: the keys of ``stats()["skipped"]``."""

    BAD_ROW = "bad_row"
    BAD_FILE = "bad_file"
    MISSING_FILE = "missing_file"
    UNSUPPORTED = "unsupported"
    OVER_LIMIT = "over_limit"
    NON_FINITE_POSE = "non_finite_pose"
    UNPAIRED = "unpaired"
    NO_DEPTH = "no_depth"
    NEEDS_LABELS = "needs_labels"
    FILTERED = "filtered"
    TOO_SMALL = "too_small"
    TOO_MANY_IMAGES = "too_many_images"
    TOO_LONG = "too_long"
    NO_ROOM = "no_room"

    def __str__(self) -> str:
        return self.value

    @property
    def is_damage(self) -> bool:
        """Whether ``on_error: raise`` stops for it. The other reasons occur in healthy datasets."""
        return self in ("bad_row", "bad_file", "missing_file", "unsupported", "over_limit")


class DataError(Error):
    """A row or a file cannot be used. The message names it and the cause."""

    def __init__(self, message: str, reason: Reason = Reason.BAD_ROW) -> None:
        super().__init__(message)
        self.reason = reason
