"""The keys with which a source of conversations names its scenes, and with which a row names one of them."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PlainSerializer, model_validator
from typing_extensions import Self

from dali_mm.core.sample import Turn
from dali_mm.errors import DataError
from dali_mm.recipe.options import Data, Options
from dali_mm.recipe.sources import CommonSourceKeys, SourceEntry
from dali_mm.sources.conversations.placeholders import Placeholder, with_prompts_changed
from dali_mm.sources.rows.fields import text_of
from dali_mm.sources.rows.keys import take

SCENE = Placeholder("scene", re.compile("<scene>"))
"""The placeholder of a scene's frames."""
SCENE_KEYS = ("scene_id", "scene_name", "scan_id", "scene")

_REFUSED = {
    *CommonSourceKeys.model_fields,
    "holdout",
    "holdout_groups",
    "colour",
    "eval_frames",
    "scene_weights",
}
_REFUSED -= {"kind", "path", "name"}
_LOCATIONS = {"path", "name", "media_root", "scenes", "invalid_frames", "covisibility_folder", "frame_cache"}


def _as_entries(value: Any) -> Any:
    entries = []
    for entry in value if isinstance(value, list | tuple) else [value]:
        keys = dict(entry) if isinstance(entry, Mapping) else {"path": entry}
        for key in sorted(_REFUSED & keys.keys()):
            raise ValueError(f"the questions decide what is trained on, so `{key}` belongs to their source")
        entries.append({"kind": "scenes", **keys})
    return entries


def _without_locations(entries: Sequence[SourceEntry]) -> list[Any]:
    """Serialises the entries for saved states. Files may move between runs, and a function is not JSON."""
    dump = partial(SourceEntry.model_dump, mode="json", exclude_unset=True, exclude=_LOCATIONS)
    return [sorted(dump(entry, fallback=lambda value: type(value).__name__).items()) for entry in entries]


class SceneKeys(Options):
    """The keys of a source of conversations whose rows are about scenes."""

    scenes_from: Annotated[
        tuple[SourceEntry, ...],
        BeforeValidator(_as_entries, json_schema_input_type=Data | dict[str, Any] | list[Any]),
        PlainSerializer(_without_locations),
    ] = ()
    """The scenes that the rows name by `scene_id` or `scene_name`. Give their path, the keys of a source of
    `kind: scenes`, or a list of those. The section `views` chooses the frames, by default 8 at even steps."""
    scene_as: Literal["pictures", "video"] = "pictures"
    """Whether the model gets a scene's frames as separate pictures, or as one video at the `frame_rate`."""

    @model_validator(mode="after")
    def _needs_scenes(self) -> Self:
        return self._only_with(bool(self.scenes_from), "scenes_from", "scene_as")


def take_scene_name(row: dict[str, Any]) -> str:
    """Removes the name of the row's scene and returns it, or else an empty string."""
    name = take(row, SCENE_KEYS)
    return "" if name is None else text_of(name, "the name of the scene").strip()


def with_scene_placeholder(turns: list[Turn], stand_ins: Sequence[Placeholder]) -> list[Turn]:
    """Returns the turns with ``<scene>`` in place of the one placeholder that may stand for the scene."""
    for placeholder in stand_ins:
        if not SCENE.count(turns):
            turns = with_prompts_changed(turns, partial(placeholder.spellings.sub, SCENE.text))
    if (count := SCENE.count([turn for turn in turns if turn.role == "user"])) > 1:
        raise DataError(f"the text has {count} placeholders, but one stands for all frames of the scene")
    return turns
