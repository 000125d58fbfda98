"""The keys that every source of a recipe has."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator
from typing_extensions import Self

from dali_mm.recipe.options import Data, Options, is_url
from dali_mm.recipe.sections import Count

Content = Literal["conversations", "markup", "scene_qa", "scenes", "tokens"]
"""The types of content that a source can hold. Each format reads only some of them."""
_Weight = Annotated[float, Field(ge=0)]
_Schedule = Annotated[
    dict[Annotated[int, Field(ge=0)], _Weight],
    Field(min_length=1),
    AfterValidator(lambda weights: dict(sorted(weights.items()))),
]


class CommonSourceKeys(Options):
    """The keys of a source that a recipe checks without knowing the source's kind."""

    kind: str
    """The kind of data in the source. It is one of the built-in kinds below, or a kind that was added with
    `register_source`."""
    path: Data
    """The location of the data: a file, a folder, a prepared folder, a glob pattern or a list of those. Files
    of rows may also be at a URL. A recipe that is a Python dict may hold the rows themselves, as a list or a
    dataset."""
    name: str = ""
    """The name of the source in `batch.samples` and `stats()`. The name also seeds the order of the source's
    rows. The default is the stem of the path."""
    weight: _Weight | Literal["size"] | _Schedule = 1.0
    """In an endless run, the source's share is proportional to its weight. With `size`, the weight is the
    source's fraction of all rows. A mapping such as `{0: 1, 5000: 0.2}` gives the weight at some steps, and
    it changes linearly between them. A source with weight 0 is read only if it is `mandatory`."""
    mandatory: bool = False
    """In an endless run, every step is planned with a sample of this source, even if the source then gets
    more than its weight."""
    repeat: Count = 1
    """In a finite run, the number of times that each row is given in one epoch."""
    limit: Count | None = None
    """The maximum number of rows to use. Held-out rows do not count towards it."""
    subset: Literal["first", "random"] = "first"
    """Which rows `limit` keeps: the `first` rows, or a `random` subset. The random subset is the same for
    every seed."""

    @model_validator(mode="after")
    def _refuse_unused_keys(self) -> Self:
        return self._only_with(self.limit is not None, "limit", "subset")

    def weight_at(self, step: int | None, size: float) -> float:
        """Returns the weight at a step, or else its greatest. ``size`` is the source's share of all rows."""
        if not isinstance(self.weight, dict):
            return size if self.weight == "size" else self.weight
        weights = list(self.weight.values())
        return max(weights) if step is None else float(np.interp(step, list(self.weight), weights))

    @property
    def has_urls(self) -> bool:
        """Whether any key of the source holds a URL.

        Of a list, only the first entry is checked.
        """
        values = [value for _, value in self]
        values += [
            inner_value for value in values if isinstance(value, dict) for inner_value in value.values()
        ]
        values += [root for value in values if isinstance(value, list | tuple) for root in value[:1]]
        return any(map(is_url, values))


def _as_holdout(value: Any) -> Any:
    is_count = isinstance(value, int) and not isinstance(value, bool) and value >= 1
    if not (is_count or (isinstance(value, float) and 0 < value < 1)):
        raise ValueError(f"must be a number of rows, or a fraction between 0 and 1, not {value!r:.60}")
    return value


class SourceOptions(CommonSourceKeys):
    """The keys that every source has. Each kind adds its own in a subclass."""

    holdout: Annotated[int | float, BeforeValidator(_as_holdout)] | None = None
    """The number of rows, or the fraction of them, that is held out for validation. Training never sees these
    rows, and `mode="eval"` gives them. A number takes the first rows, and a fraction takes rows from all over
    the source."""
    holdout_groups: bool = True
    """Whether rows that share a picture, a video or a place stay on one side of a holdout, which takes one
    pass over the rows. If false, each row or scene is chosen by a hash of its own, appending data moves some
    across the line, and other sources have no say."""


class SourceEntry(CommonSourceKeys):
    """An entry of a recipe's ``sources``. The keys of its kind are checked when the source is opened."""

    model_config = ConfigDict(extra="allow")

    path: Data = None
