"""Collects notices by source and topic, for ``stats()`` and for the commands."""

import logging
from collections import Counter
from collections.abc import Iterable
from typing import Any

from dali_mm.core.notice import Notice
from dali_mm.errors import printable

MAX_TOPICS = 50
"""A source lists at most this many topics. Rows whose keys all differ would otherwise fill the log."""
_OVERFLOW = Notice(
    "further topics", f"There are more than {MAX_TOPICS} topics, and the others are not listed."
)


class Notices:
    """The first notice of each source and topic, with the number of samples that had such a notice.

    With ``logs``, each first notice is also logged as a warning.
    """

    def __init__(self, *, logs: bool = False) -> None:
        self._logs = logs
        self._entries: dict[tuple[str | None, str], dict[str, Any]] = {}
        self._topics: Counter[str | None] = Counter()

    def add(self, source: str | None, row: int | None, notices: Iterable[Notice]) -> None:
        """Adds the notices of one sample, of a whole source, or without a source those of the recipe."""
        counted = set()
        for notice in notices:
            is_new = (source, notice.topic) not in self._entries
            topic, message = _OVERFLOW if is_new and self._topics[source] >= MAX_TOPICS else notice
            if (source, topic) not in self._entries:
                self._list(source, row, topic, message)
            if row is not None and topic not in counted:
                counted.add(topic)
                self._entries[source, topic]["samples"] += 1

    def summary(self) -> list[dict[str, Any]]:
        """Returns the notices as plain data, in the order in which they were first met."""
        return [dict(entry) for entry in self._entries.values()]

    def _list(self, source: str | None, row: int | None, topic: str, message: str) -> None:
        self._topics[source] += 1
        entry = {"source": source, "topic": printable(topic), "message": printable(message), "row": row}
        self._entries[source, topic] = entry | {"samples": 0}
        if self._logs:
            where = f"source {source!r}" if row is None else f"source {source!r}, first in row {row}"
            logging.getLogger("dali_mm").warning(
                "%s%s", "" if source is None else f"{where}: ", entry["message"]
            )
