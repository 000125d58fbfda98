"""Sources that users bring: any sequence of rows in the form of a built-in kind."""

import inspect
import logging
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, create_model

from dali_mm.core.sample import Source
from dali_mm.errors import RecipeError
from dali_mm.recipe.options import unknown
from dali_mm.sources.kinds import KINDS, Content, Kind, named_kinds
from dali_mm.sources.paths import Paths
from dali_mm.sources.rows.sequence import SequenceTable
from dali_mm.sources.rows.table import file_digest
from dali_mm.storage.locations import kind_of

_Opener = TypeVar("_Opener", bound=Callable[..., Any])

_KEYS_THAT_OPENERS_MAY_TAKE = {"holdout", "dataset", "scenes", "transform"}
_BUILT_IN = frozenset(named_kinds())


class _WithOwnKeys(BaseModel):
    model_config = ConfigDict(extra="allow")


def register_source(kind: str, *, form: Content = "conversations") -> Callable[[_Opener], _Opener]:
    """Decorates a class or function that opens a dataset, so that recipes can say ``kind: <kind>``.

    It is called with the source's path, and with the keys that dali-mm does not know as keyword arguments.
    What it returns needs ``len()`` and ``[row]``, which must give the same dict for a row every time, on
    several threads at once. To have a row skipped and counted, raise ``DataError``.

    Args:
        kind: A name that no built-in kind has. Registering it again replaces it.
        form: The built-in kind whose rows those dicts are like.
    """
    if kind in _BUILT_IN:
        raise RecipeError(f"register_source: the kind {kind!r} is built in")
    forms = {name: entry.of_registered_rows for name, entry in KINDS.items() if entry.of_registered_rows}
    if form not in forms:
        raise RecipeError(f"register_source: {unknown('form of rows', form, forms)}")
    known, reader = forms[form]

    def register(opener: _Opener) -> _Opener:
        # A class variable in the place of a field makes its key one of the opener's own.
        keys = _keys_of(opener) & known.model_fields.keys()
        if form == "tokens":
            keys.discard("transform")  # For this form, the key has never gone to the opener.
        passed_on: dict[str, Any] = dict.fromkeys(keys, (ClassVar, None))
        options: Any = create_model("RegisteredOptions", __base__=(known, _WithOwnKeys), **passed_on)
        KINDS[kind] = Kind(options, partial(_open, opener, reader), form)
        return opener

    return register


def _keys_of(opener: Callable[..., Any]) -> set[str]:
    """The keys that built-in kinds read, but that go to the opener: ``split``, and those that it takes."""
    parameters = list(inspect.signature(opener).parameters.values())
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return {"split", *_KEYS_THAT_OPENERS_MAY_TAKE}
    return {"split", *(_KEYS_THAT_OPENERS_MAY_TAKE & {parameter.name for parameter in parameters[1:]})}


def _open(opener: Callable[..., Any], reader: Callable[..., Source], options: Any, paths: Paths) -> Source:
    path, own = paths.anywhere("path", options.path), options.model_extra
    try:
        inspect.signature(opener).bind(path, **own)
    except TypeError as error:
        raise RecipeError(f"{paths.where}: kind {options.kind!r} {error}") from None
    for key in own.keys() & _KEYS_THAT_OPENERS_MAY_TAKE - inspect.signature(opener).parameters.keys():
        message = "%s.%s: it is passed to the **keywords of kind %r, and dali-mm itself does not apply it"
        logging.getLogger("dali_mm").warning(message, paths.where, key, options.kind)
    table = SequenceTable(str(path), opener(path, **own))
    if not table.fingerprint and kind_of(path) == "file":
        table.fingerprint = f"{file_digest(path):016x}"
    return reader(options, paths, table)
