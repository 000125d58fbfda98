"""The keys that every source of a recipe has."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, model_validator
from typing_extensions import Self

from dali_mm.recipe.options import Data, Options, is_url
from dali_mm.recipe.sections import Count


class CommonSourceKeys(Options):
    """The keys of a source that a recipe checks without knowing the source's kind."""

    kind: str
    """One of those below, or a registered one."""
    path: Data
    """A file, a folder or a prepared folder; or a pattern or a list of them. Rows may also lie at a URL, and
    a recipe that is a dict may hold the rows themselves, as a list or a dataset."""
    name: str = ""
    """Names it in `batch.samples` and `stats()`, and seeds its order. By default the path's stem."""
    weight: Annotated[float, Field(ge=0)] | Literal["size"] = 1.0
    """In an endless run: its share of the samples. `size` is its share of all rows; 0 is only when
    mandatory."""
    mandatory: bool = False
    """In an endless run: every step is planned with a sample of it, even if that bends the weights."""
    repeat: Count = 1
    """In a finite run: how often an epoch gives each row."""
    limit: Count | None = None
    """Uses only that many of the rows that are not held out."""
    subset: Literal["first", "random"] = "first"
    """Which ones. A `random` subset is the same for every seed."""

    @model_validator(mode="after")
    def _keys_have_a_use(self) -> Self:
        return self._only_with(self.limit is not None, "limit", "subset")

    @property
    def has_urls(self) -> bool:
        values = [value for _, value in self]
        values += [inner for value in values if isinstance(value, dict) for inner in value.values()]
        values += self.path[:1] if isinstance(self.path, list | tuple) else ()
        return any(map(is_url, values))


def _as_holdout(value: Any) -> Any:
    is_count = isinstance(value, int) and not isinstance(value, bool) and value >= 1
    if not (is_count or (isinstance(value, float) and 0 < value < 1)):
        raise ValueError(f"must be a number of rows, or a fraction between 0 and 1, not {value!r:.60}")
    return value


class SourceOptions(CommonSourceKeys):
    """The keys that every source has. Each kind adds its own in a subclass."""

    holdout: Annotated[int | float, BeforeValidator(_as_holdout)] | None = None
    """A number of rows, or a fraction of them, that training never sees and `mode="eval"` gives. The choice
    depends only on the data, and a scene is held out whole."""


class SourceEntry(CommonSourceKeys):
    """A source as the recipe holds it: its kind checks the other keys when it is opened."""

    model_config = ConfigDict(extra="allow")

    path: Data = None
