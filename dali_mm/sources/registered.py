"""Lets users register their own sources: any indexable dataset whose rows are like a built-in kind's."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, create_model

from dali_mm.core.sample import Source
from dali_mm.errors import RecipeError
from dali_mm.recipe.options import unknown
from dali_mm.recipe.sources import Content, SourceOptions
from dali_mm.sources.kinds import BUILT_IN_KINDS, KINDS, Kind
from dali_mm.sources.rows.file_caches import file_digest
from dali_mm.sources.rows.sequence import SequenceTable
from dali_mm.sources.selection.paths import Paths
from dali_mm.storage.locations import kind_of

_Opener = TypeVar("_Opener", bound=Callable[..., Any])


class _WithExtraKeys(BaseModel):
    model_config = ConfigDict(extra="allow")


def register_source(kind: str, *, form: Content = "conversations") -> Callable[[_Opener], _Opener]:
    """Decorates a class or function that opens a dataset, so that recipes can say ``kind: <kind>``.

    The class or function is called with the source's path. The recipe keys that it names, or that dali-mm
    does not know, are its keyword arguments. It must return a dataset that supports ``len(dataset)`` and
    ``dataset[row]``. Indexing must give the same dict for a row every time, and is done on several threads at
    once. To have a row skipped and counted, raise ``DataError``.

    A dataset that reads its rows a file at a time may list the number of rows in each file as
    ``block_sizes``. Rows are then shuffled so that about eight files are in use at once. A dataset of scenes
    may list the ``name`` of each row as ``row_names``, so that choosing scenes need not read every row.

    Args:
        kind: A name that no built-in kind has. Registering a name again replaces the earlier kind.
        form: The built-in kind whose rows have the same fields as the dataset's dicts.
    """
    if kind in BUILT_IN_KINDS:
        raise RecipeError(f"register_source: the kind {kind!r} is built in")
    forms = {name: entry.of_registered_rows for name, entry in KINDS.items() if entry.of_registered_rows}
    if form not in forms:
        raise RecipeError(f"register_source: {unknown('form of rows', form, forms)}")
    base_options, reader = forms[form]

    def register(opener: _Opener) -> _Opener:
        arguments = list(inspect.signature(opener).parameters)[1:]
        if "holdout" in arguments:
            raise RecipeError(
                f"register_source: kind {kind!r} has an argument `holdout`, but dali-mm applies that key "
                "itself, so that training and validation differ; rename the argument"
            )
        # Overriding a field with a class variable turns its key into an extra key, which the opener receives.
        own_keys = base_options.model_fields.keys() - SourceOptions.model_fields.keys()
        opener_keys: dict[str, Any] = {
            key: (ClassVar, base_options.model_fields[key].get_default(call_default_factory=True))
            for key in own_keys.intersection(["split", *arguments])
        }
        options: Any = create_model(
            "RegisteredOptions", __base__=(base_options, _WithExtraKeys), **opener_keys
        )
        KINDS[kind] = Kind(options, partial(_open, opener, reader), form)
        return opener

    return register


def _open(opener: Callable[..., Any], reader: Callable[..., Source], options: Any, paths: Paths) -> Source:
    path = paths.existing_location("path", options.path)
    extra_keys = options.model_extra
    try:
        inspect.signature(opener).bind(path, **extra_keys)
    except TypeError as error:
        raise RecipeError(f"{paths.where}: kind {options.kind!r} {error}") from None
    table = SequenceTable(str(path), rows := opener(path, **extra_keys))
    where = f"{paths.where}: kind {options.kind!r} has {len(table):,} rows"
    if (sizes := getattr(rows, "block_sizes", None)) is not None:
        if sum(sizes := [*map(int, sizes)]) != len(table) or min(sizes) < 0:
            raise RecipeError(f"{where}, which its block_sizes must add up to, not {sizes!r:.80}")
        table.blocks = [size for size in sizes if size]
    if (names := getattr(rows, "row_names", None)) is not None:
        if len(names) != len(table):
            raise RecipeError(f"{where}, but {len(names):,} row_names")
        table.scene_names = [*map(str, names)]
    if not table.fingerprint and kind_of(path) == "file":
        table.fingerprint = f"{file_digest(path):016x}"
    source = reader(options, paths, table)
    source.reads_whole_blocks = len(table.blocks) > 1
    return source
