"""Sources that users bring: any sequence of rows in the form of a built-in kind."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from pydantic import ConfigDict, create_model

from dali_mm.core.options import unknown
from dali_mm.core.sample import Source
from dali_mm.errors import DataError, RecipeError
from dali_mm.sources.conversations import ConversationOptions, Conversations
from dali_mm.sources.kinds import KINDS, Content, Kind
from dali_mm.sources.paths import Paths
from dali_mm.sources.rows.table import present_fields
from dali_mm.sources.scene_qa import SceneQA, SceneQAOptions
from dali_mm.sources.scenes.listed import ListedScenes

_Opener = TypeVar("_Opener", bound=Callable[..., Any])

_READERS: dict[str, tuple[Any, Callable[..., Source]]] = {
    "conversations": (ConversationOptions, Conversations),
    "scene_qa": (SceneQAOptions, SceneQA),
    "scenes": (SceneQAOptions, ListedScenes),
}


def register_source(kind: str, *, rows: Content = "conversations") -> Callable[[_Opener], _Opener]:
    """Decorates a class or function that opens a dataset, so that recipes can say ``kind: <kind>``.

    It is called with the source's path, and with the keys that dali-mm does not know as keyword arguments.
    What it returns needs ``len()`` and ``[row]``, which must give the same dict for a row every time, on any
    thread. To have a row skipped and counted, raise ``DataError``.

    Args:
        kind: A name that no built-in kind has. Registering it again replaces it.
        rows: The form of those dicts.
    """
    if kind in _READERS:
        raise RecipeError(f"register_source: the kind {kind!r} is built in")
    if rows not in _READERS:
        raise RecipeError(f"register_source: {unknown('form of rows', rows, _READERS)}")
    known, reader = _READERS[rows]
    options = create_model("RegisteredOptions", __base__=known, __config__=ConfigDict(extra="allow"))

    def register(opener: _Opener) -> _Opener:
        KINDS[kind] = Kind(options, partial(_open, opener, reader), rows)
        return opener

    return register


def _open(opener: Callable[..., Any], reader: Callable[..., Source], options: Any, paths: Paths) -> Source:
    path, own = paths.existing("path", options.path), options.model_extra
    try:
        inspect.signature(opener).bind(path, **own)
    except TypeError as error:
        raise RecipeError(f"{paths.where}: kind {options.kind!r} {error}") from None
    return reader(options, paths, _SequenceTable(str(path), opener(path, **own)))


class _SequenceTable:
    def __init__(self, name: str, rows: Any) -> None:
        self._name, self._rows = name, rows
        self.blocks = [len(rows)]
        self.fingerprint = str(getattr(rows, "fingerprint", ""))
        if not len(self):
            raise DataError(f"{name}: holds no rows")

    def __len__(self) -> int:
        return self.blocks[0]

    @contextmanager
    def row(self, number: int) -> Iterator[Mapping[str, Any]]:
        try:
            yield present_fields(self._rows[number])
        except DataError as error:
            raise DataError(f"{self._name}: {error}", error.reason) from error.__cause__
