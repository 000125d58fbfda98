"""Lets users register their own sources: any indexable dataset whose rows are like a built-in kind's."""

import inspect
import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, create_model

from dali_mm.core.sample import Source
from dali_mm.errors import RecipeError
from dali_mm.recipe.options import unknown
from dali_mm.sources.kinds import BUILT_IN_KINDS, KINDS, Content, Kind
from dali_mm.sources.paths import Paths
from dali_mm.sources.rows.digests import file_digest
from dali_mm.sources.rows.sequence import SequenceTable
from dali_mm.storage.locations import kind_of

_Opener = TypeVar("_Opener", bound=Callable[..., Any])

_RESERVED_KEYS = frozenset(
    {"kind", "path", "name", "weight", "mandatory", "repeat", "limit", "subset", "media_root", "frame_rate"}
    | {"roles", "image_placeholder", "video_placeholder", "ignore_audio", "min_ratings", "field", "buckets"}
    | {"object_store", "frame_choice", "frame_cache", "min_side", "bad_element", "as_stored", "documents"}
    | {"keywords", "where", "holdout", "holdout_groups", "eval_frames"}
    | {
        "pose_direction",
        "axes",
        "pose_scale",
        "pixel_centre",
        "intrinsics_size",
        "depth_scale",
        "depth_kind",
        "depth_invalid",
        "depth_far",
    }
)
"""The keys that never go to an opener. The list is closed, so that a new key takes nothing from an opener."""


class _WithExtraKeys(BaseModel):
    model_config = ConfigDict(extra="allow")


def register_source(kind: str, *, form: Content = "conversations") -> Callable[[_Opener], _Opener]:
    """Decorates a class or function that opens a dataset, so that recipes can say ``kind: <kind>``.

    The class or function is called with the source's path, and with the recipe keys that dali-mm does not
    know as keyword arguments. It must return a dataset that supports ``len(dataset)`` and ``dataset[row]``.
    Indexing must give the same dict for a row every time, and is done on several threads at once. To have a
    row skipped and counted, raise ``DataError``.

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
        if "holdout" in list(inspect.signature(opener).parameters)[1:]:
            raise RecipeError(
                f"register_source: kind {kind!r} has an argument `holdout`, but dali-mm applies that key "
                "itself, so that training and validation differ; rename the argument"
            )
        # Overriding a field with a class variable turns its key into an extra key, which the opener receives.
        keys = _keys_of(opener, base_options.model_fields)
        if form == "tokens":
            keys.discard("transform")  # For this form, dali-mm always applies the transform itself.
        opener_keys: dict[str, Any] = dict.fromkeys(keys, (ClassVar, None))
        options: Any = create_model(
            "RegisteredOptions", __base__=(base_options, _WithExtraKeys), **opener_keys
        )
        KINDS[kind] = Kind(options, partial(_open, opener, reader, keys - {"split"}), form)
        return opener

    return register


def _keys_of(opener: Callable[..., Any], built_in_keys: Iterable[str]) -> set[str]:
    """Returns the keys that go to the opener although built-in kinds read them too.

    These are ``split``, and any other key that is not reserved and that the opener's signature accepts.
    """
    keys = set(built_in_keys) - _RESERVED_KEYS
    parameters = list(inspect.signature(opener).parameters.values())
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return keys
    return keys & {"split", *(parameter.name for parameter in parameters[1:])}


def _open(
    opener: Callable[..., Any],
    reader: Callable[..., Source],
    taken_keys: set[str],
    options: Any,
    paths: Paths,
) -> Source:
    path = paths.existing_location("path", options.path)
    extra_keys = options.model_extra
    try:
        inspect.signature(opener).bind(path, **extra_keys)
    except TypeError as error:
        raise RecipeError(f"{paths.where}: kind {options.kind!r} {error}") from None
    for key in extra_keys.keys() & taken_keys - inspect.signature(opener).parameters.keys():
        message = "%s.%s: it is passed to the **keywords of kind %r, and dali-mm itself does not apply it"
        logging.getLogger("dali_mm").warning(message, paths.where, key, options.kind)
    table = SequenceTable(str(path), opener(path, **extra_keys))
    if not table.fingerprint and kind_of(path) == "file":
        table.fingerprint = f"{file_digest(path):016x}"
    return reader(options, paths, table)
