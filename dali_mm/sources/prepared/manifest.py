"""What a prepared folder is to hold. It is written before the shards, so ranks need not meet afterwards."""

from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt, model_validator
from typing_extensions import Self

from dali_mm.errors import DataError, Reason, RecipeError
from dali_mm.recipe.options import Options
from dali_mm.recipe.sources import SourceOptions
from dali_mm.sources.number_files import read_json
from dali_mm.storage.locations import Location, inside, kind_of

PREPARED_VERSION = 1
MANIFEST = "prepared.json"

MEDIA_LOCATION_KEYS = {"media_root", "object_store", "buckets"}
"""Keys that say where the raw media lie, which shards no longer need."""


class Manifest(Options):
    version: int
    kind: str
    settings: dict[str, Any]
    """The source's own keys, which have been applied to the rows."""
    fingerprint: str
    origin: str
    """A digest of where the raw files lay, and of when those of rows had last changed."""
    blocks: tuple[NonNegativeInt, ...]
    rows_per_shard: PositiveInt
    max_side: PositiveInt | None
    depth: Literal["keep", "tiff"]

    @model_validator(mode="after")
    def _has_rows(self) -> Self:
        if not self.rows:
            raise ValueError("blocks: there are no rows")
        return self

    @property
    def rows(self) -> int:
        return sum(self.blocks)

    @property
    def shards(self) -> int:
        return -(-self.rows // self.rows_per_shard)

    def rows_of(self, shard: int) -> range:
        return range(shard * self.rows_per_shard, min((shard + 1) * self.rows_per_shard, self.rows))

    @classmethod
    def read(cls, folder: Location) -> Self:
        path = inside(folder, MANIFEST)
        found = read_json(path)
        version = found.get("version") if isinstance(found, dict) else None
        if version != PREPARED_VERSION:
            raise DataError(
                f"{path}: its format version is {version!r:.20}; this dali-mm reads {PREPARED_VERSION}",
                Reason.UNSUPPORTED,
            )
        try:
            return cls.parse(found, str(path))
        except RecipeError as error:
            raise DataError(str(error), Reason.BAD_FILE) from None


def is_prepared(path: Location) -> bool:
    return kind_of(path) == "directory" and kind_of(inside(path, MANIFEST)) == "file"


def settings_of(options: SourceOptions) -> dict[str, Any]:
    """The keys that preparing applies. Two are left out when unset, since older manifests lack them."""
    applied_when_loading = {"dataset", "scenes"} - (options.model_extra or {}).keys()
    common = SourceOptions.model_fields.keys() - (options.model_extra or {}).keys()
    settings = options.model_dump(mode="json", exclude=common | MEDIA_LOCATION_KEYS | applied_when_loading)
    for key in {"split", "transform"} & type(options).model_fields.keys():
        if settings[key] is None:
            del settings[key]
    return settings


def shard_names(shard: int) -> tuple[str, str]:
    """Of its tar and of its index."""
    return f"shard-{shard:06}.tar", f"shard-{shard:06}.index"
