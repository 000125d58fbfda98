"""Reads conversations that a caller hands over one by one."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from dali_mm.core.sample import Sample
from dali_mm.errors import DataError
from dali_mm.sources.conversations.about_scenes import SceneIndex
from dali_mm.sources.conversations.source import ConversationOptions, Conversations
from dali_mm.sources.rows.fields import present_fields
from dali_mm.sources.selection.paths import Paths


class GivenConversations:
    """Reads rows as a source of conversations does. It is that source's table, of one row."""

    blocks, fingerprint = (1,), ""

    def __init__(self, options: ConversationOptions, paths: Paths, scenes: SceneIndex | None) -> None:
        self._scenes = scenes
        self._row: Mapping[str, Any] = {}
        self._of_rows = Conversations(options, paths, self)
        # These keys expect the dataset's own rows, so they do not apply to a text or a list of messages.
        plain_options = options.model_copy(
            update={"transform": None, "columns": {}, "fields": (), "scenes_from": ()}
        )
        self._of_messages = Conversations(plain_options, paths, self)

    def __len__(self) -> int:
        return 1

    def row(self, number: int) -> AbstractContextManager[Mapping[str, Any]]:
        return nullcontext(present_fields(self._row))

    def parse(self, row: Any, number: int) -> Sample:
        """Returns the sample of a row, of a list of messages or of the user's text."""
        if isinstance(row, Mapping):
            self._row = row
            sample = self._of_rows.sample(number)
            return self._scenes.looked_up(sample) if self._scenes else sample
        if not isinstance(row, str | list | tuple):
            raise DataError(f"it must be a text, a row or a list of messages, not {type(row).__name__}")
        self._row = {"messages": [{"role": "user", "content": row}] if isinstance(row, str) else list(row)}
        return self._of_messages.sample(number)
