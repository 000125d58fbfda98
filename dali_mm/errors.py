"""The exceptions that dali-mm raises, and the form of their messages."""

from enum import Enum

MAX_MESSAGE_LENGTH = 2000


def printable(text: object) -> str:
    """Returns the text with its unprintable characters escaped, and without its middle if it is very long.

    This keeps a dataset's text from sending control codes to a terminal, flooding it, or failing to encode.
    """
    text, kept = str(text), MAX_MESSAGE_LENGTH // 4
    if not text.isprintable():
        text = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    if len(text) <= MAX_MESSAGE_LENGTH:
        return text
    return f"{text[:kept]} [{len(text) - 2 * kept:,} characters are left out] {text[-kept:]}"


class Error(Exception):
    """The base class of every error that dali-mm raises on purpose. Its message is safe to print."""

    def __init__(self, *message: object) -> None:
        super().__init__(*map(printable, message))


class RecipeError(Error):
    """The recipe, an argument of the loader or a saved state is invalid."""


class StorageError(Error):
    """An object store or a disk failed or hung.

    Such a failure says nothing about the data, so no row is skipped because of it.
    """


class Reason(str, Enum):
    """The reason why a row, sample or frame was skipped.

    The values are the keys of ``stats()["skipped"]``.
    """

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
        """Whether the data is damaged, so that ``on_error: raise`` stops the run.

        The other reasons also occur in healthy datasets.
        """
        return self in ("bad_row", "bad_file", "missing_file", "unsupported", "over_limit")

    @property
    def is_loss(self) -> bool:
        """Whether a sample that the user wants is lost, to damage or to a limit, and not filtered out."""
        return self.is_damage or self in ("too_long", "too_many_images", "no_room", "needs_labels")


class DataError(Error):
    """A row or a file cannot be used. The message names the row or file and the cause."""

    def __init__(self, message: str, reason: Reason = Reason.BAD_ROW) -> None:
        super().__init__(message)
        self.reason = reason
