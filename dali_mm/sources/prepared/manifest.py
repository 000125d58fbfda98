"""The manifest, which describes what a prepared folder holds once it is complete.

The manifest is written before the shards, so ranks need not synchronise after writing theirs.
"""

from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from typing_extensions import Self

from dali_mm.errors import DataError, Reason, RecipeError
from dali_mm.recipe.options import Options
from dali_mm.recipe.sampling import SamplingOptions
from dali_mm.recipe.sources import SourceOptions
from dali_mm.sources.scenes.files.numbers import read_json
from dali_mm.storage.locations import MANIFEST, Location, inside, kind_of

PREPARED_VERSION = 3
"""The version of the shard format that is written. All earlier versions are read too."""

MEDIA_LOCATION_KEYS = {"media_root", "object_store", "buckets"}
"""The recipe keys that locate the raw media files. A prepared source does not need them."""
_KEYS_OF_THE_RUN = (
    *("origin", "settings", "fingerprint", "rows_per_shard", "max_side", "depth", "colour", "video_fps"),
    "accept_truncated",
)


class Manifest(Options):
    """The contents of ``prepared.json``."""

    version: int
    """The version of the shard format."""
    kind: str
    """The kind of the raw source."""
    settings: dict[str, Any]
    """The recipe keys of the raw source that have already been applied to the rows."""
    fingerprint: str
    """The fingerprint of the raw source."""
    origin: str
    """A digest of the locations of the raw data, and of the sizes and versions of its row files."""
    blocks: tuple[NonNegativeInt, ...]
    """The lengths of the raw source's blocks, which are the runs of rows that are cheap to read together."""
    rows_per_shard: PositiveInt
    """The number of rows in every shard but the last."""
    max_side: PositiveInt | None
    """The longest side, in pixels, to which images and depth maps were shrunk, or None if they were not."""
    depth: Literal["keep", "tiff"]
    """With `tiff`, depth maps were converted to TIFF. With `keep`, they kept their format where possible."""
    colour: Literal["keep", "tiff"] = "keep"
    """With `tiff`, the images that are not JPEGs were converted to TIFF."""
    video_fps: PositiveFloat | None = None
    """The rate at which the frames of video files were stored as images, or None if the files were kept."""
    notices: tuple[tuple[str, str], ...] = ()
    """The topic and the message of each notice that opening the raw source gave."""
    contents: int = 0
    """The raw source's digest of its contents."""
    accept_truncated: bool = False
    """Whether truncated pictures were converted as far as their data went."""

    @model_validator(mode="after")
    def _has_rows(self) -> Self:
        if not self.rows:
            raise ValueError("blocks: there are no rows")
        return self

    @property
    def rows(self) -> int:
        """The number of rows in all shards."""
        return sum(self.blocks)

    @property
    def shards(self) -> int:
        """The number of shards."""
        return -(-self.rows // self.rows_per_shard)

    @property
    def run(self) -> str:
        """What tells this folder's shards from those of any other ``prepare``."""
        return self.origin if self.version < 3 else repr([getattr(self, key) for key in _KEYS_OF_THE_RUN])

    def rows_of(self, shard: int) -> range:
        """Returns the numbers of the rows in a shard."""
        return range(shard * self.rows_per_shard, min((shard + 1) * self.rows_per_shard, self.rows))

    def other_settings(self, options: SourceOptions) -> dict[str, Any]:
        """Returns the keys in which ``options`` differ from those of the raw source, with the raw values.

        A key that the manifest lacks is newer than the shards, which were prepared as its default says.
        """
        prepared, settings = _with_defaults(self.settings, options), settings_of(options)
        if "undistort" in settings:
            prepared["undistort"] = self.settings.get("undistort", False)
        keys = settings | self.settings
        return {key: prepared.get(key) for key in keys if settings.get(key) != prepared.get(key)}

    @classmethod
    def read(cls, folder: Location) -> Self:
        """Reads a folder's manifest. Raises ``DataError`` if it is damaged or of another format version."""
        path = inside(folder, MANIFEST)
        parsed = read_json(path)
        version = parsed.get("version") if isinstance(parsed, dict) else None
        if version not in range(1, PREPARED_VERSION + 1):
            raise DataError(
                f"{path}: its format version is {version!r:.20}; this dali-mm reads 1 to {PREPARED_VERSION}",
                Reason.UNSUPPORTED,
            )
        try:
            return cls.parse(parsed, str(path))
        except RecipeError as error:
            raise DataError(str(error), Reason.BAD_FILE) from None


def is_prepared(path: Location) -> bool:
    """Returns whether ``path`` is a folder that has a manifest."""
    return kind_of(path) == "directory" and kind_of(inside(path, MANIFEST)) == "file"


def settings_of(options: SourceOptions) -> dict[str, Any]:
    """Returns the keys of a source that are applied while preparing, with their JSON values.

    ``split`` and ``transform`` are left out when they are unset, because older manifests lack them.
    """
    applied_when_loading = {
        "dataset",
        "scenes",
        "crop",
        "scenes_from",
        "scene_as",
        *SamplingOptions.model_fields,
    } - (options.model_extra or {}).keys()
    common = SourceOptions.model_fields.keys() - (options.model_extra or {}).keys()
    settings = options.model_dump(mode="json", exclude=common | MEDIA_LOCATION_KEYS | applied_when_loading)
    for key in {"split", "transform"} & type(options).model_fields.keys():
        if settings[key] is None:
            del settings[key]
    return settings


def _with_defaults(stored: dict[str, Any], options: BaseModel) -> dict[str, Any]:
    """Returns stored JSON values, with the default of each key that they lack, at any depth."""
    defaults = {
        key: field.get_default(call_default_factory=True)
        for key, field in type(options).model_fields.items()
        if not field.is_required() and key not in stored
    }
    values = options.model_copy(update=defaults).model_dump(mode="json", include=set(defaults)) | stored
    for key, section in options:
        if isinstance(section, BaseModel) and isinstance(stored.get(key), dict):
            values[key] = _with_defaults(stored[key], section)
    return values


def shard_names(shard: int) -> tuple[str, str]:
    """Returns the file names of a shard's tar and of its index."""
    return f"shard-{shard:06}.tar", f"shard-{shard:06}.index"
