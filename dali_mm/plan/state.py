"""A position as plain data for a checkpoint, with what it takes to refuse one from another run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from pydantic import NonNegativeInt, model_validator

from dali_mm.core.options import Options
from dali_mm.core.recipe import Recipe
from dali_mm.core.sample import Source
from dali_mm.core.step import Position
from dali_mm.errors import RecipeError
from dali_mm.sources import source_options

STATE_VERSION = 1

# Data may move between runs; the fingerprints stand in for these.
_PLACES = {"path", "media_root", "invalid_frames"}
_Whole = NonNegativeInt


class _Saved(Options):
    version: int
    rank: _Whole
    world_size: _Whole
    run: dict[str, Any]
    step: _Whole
    cursors: tuple[tuple[_Whole, _Whole], ...]
    waiting: tuple[tuple[_Whole, _Whole, _Whole], ...]

    @model_validator(mode="after")
    def _waiting_rows_were_drawn(self) -> Self:
        for source, position, since in self.waiting:
            if source >= len(self.cursors) or position >= self.cursors[source][0] or since > self.step:
                raise ValueError(f"waiting: {[source, position, since]} was never drawn")
        return self


@dataclass(frozen=True, slots=True)
class Run:
    """What a position belongs to. ``facts`` holds everything that decides the batches, by dotted key."""

    rank: int
    world_size: int
    sources: int
    facts: dict[str, Any]

    @classmethod
    def of(
        cls, recipe: Recipe, sources: Mapping[str, Source], tokenizer: str, rank: int, world_size: int
    ) -> Self:
        settings = recipe.model_dump(mode="json", exclude={"on_error", "sources"})
        settings |= {"tokenizer": tokenizer, "number of sources": len(sources)}
        for index, (options, name) in enumerate(zip(source_options(recipe), sources, strict=True)):
            found = {"name": name, "rows": len(sources[name]), "data": sources[name].fingerprint}
            settings[f"sources[{index}]"] = options.model_dump(mode="json", exclude=_PLACES) | found
        return cls(rank, world_size, len(sources), dict(_flatten(settings)))

    def save(self, position: Position) -> dict[str, Any]:
        return _Saved(
            version=STATE_VERSION,
            rank=self.rank,
            world_size=self.world_size,
            run=self.facts,
            step=position.step,
            cursors=position.cursors,
            waiting=position.waiting,
        ).model_dump(mode="json")

    def load(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> Position:
        """From this rank's state, or from a list that holds it."""
        states = [_parse(one) for one in (state if isinstance(state, list | tuple) else [state])]
        saved = next(
            (one for one in states if (one.rank, one.world_size) == (self.rank, self.world_size)), None
        )
        if saved is None:
            found = ", ".join(f"rank {one.rank} of {one.world_size}" for one in states[:4]) or "no rank"
            raise RecipeError(f"state: saved by {found}, but this is rank {self.rank} of {self.world_size}")
        # A key that only this release knows cannot have shaped the saved run, and is not compared.
        changes = [
            f"{key} was {value!r} and is {self.facts.get(key)!r}"
            for key, value in saved.run.items()
            if self.facts.get(key) != value
        ]
        if changes or len(saved.cursors) != self.sources:
            raise RecipeError(f"state: saved with another recipe or other data: {'; '.join(changes)}")
        return Position(saved.step, saved.cursors, saved.waiting)


def _parse(state: object) -> _Saved:
    version = state.get("version") if isinstance(state, Mapping) else None
    if version != STATE_VERSION:
        raise RecipeError(f"state: its format version is {version!r}; this dali-mm reads {STATE_VERSION}")
    return _Saved.parse(state, "state")


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
