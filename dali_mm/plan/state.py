"""A position as plain data for a checkpoint, with what it takes to refuse one from another run."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, cast

from pydantic import Field, model_validator
from typing_extensions import Self

from dali_mm.core.format import Format
from dali_mm.core.position import Position, Span
from dali_mm.core.sample import Source
from dali_mm.errors import DataError, RecipeError
from dali_mm.plan.reshard import reshard
from dali_mm.recipe.options import Options
from dali_mm.recipe.recipe import Recipe
from dali_mm.recipe.usage import has_effect
from dali_mm.sources import source_options
from dali_mm.text.tokenizer import tokenizer_fingerprint
from dali_mm.util.parsing import parse_json

STATE_VERSION = 1

States = Mapping[str, Any] | Sequence[Mapping[str, Any]]

# Data may move between runs; the fingerprints stand in for these.
_PLACES = {
    "path",
    "media_root",
    "invalid_frames",
    "texts",
    "buckets",
    "object_store",
    "transform",
    "frame_cache",
}
_Whole = Annotated[int, Field(ge=0, lt=2**53)]
_Positive = Annotated[int, Field(ge=1, lt=2**53)]


class _Saved(Options):
    version: int
    rank: _Whole
    world_size: _Positive
    run: dict[str, Any]
    step: _Whole
    cursors: tuple[tuple[_Whole, _Whole], ...]
    waiting: tuple[tuple[_Whole, _Whole, _Whole], ...]
    backlog: tuple[tuple[_Whole, _Whole, _Positive, _Whole, _Whole], ...] = ()
    end: _Whole | None = None
    bags: tuple[_Positive, ...] = ()

    @model_validator(mode="after")
    def _rows_can_be_drawn(self) -> Self:
        if absent := {"seed", "format", "tokenizer"} - self.run.keys():
            raise ValueError(f"run: it does not tell its {min(absent)}")
        for source, index, since in self.waiting:
            if source >= len(self.cursors) or since > self.step:
                raise ValueError(f"waiting: {[source, index, since]} was never drawn")
        for span in map(Span._make, self.backlog):
            if span.source >= len(self.cursors) or span.rank >= span.world_size or span.length < 1:
                raise ValueError(f"backlog: {list(span)} is no run of rows")
        return self

    @property
    def position(self) -> Position:
        backlog = tuple(map(Span._make, self.backlog))
        return Position(self.step, self.cursors, self.waiting, backlog, self.end, self.bags)


@dataclass(frozen=True, slots=True)
class Run:
    """What a position belongs to. ``resume_key`` holds everything that decides the batches, by dotted key."""

    rank: int
    world_size: int
    rows: tuple[int, ...]
    resume_key: dict[str, Any]
    used_keys: Collection[str]
    """The recipe keys that the format uses. A change to one that it does not use never blocks a resume."""

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        sources: Mapping[str, Source],
        format_: Format,
        rank: int,
        world_size: int,
    ) -> Self:
        settings = recipe.model_dump(
            mode="json", exclude={"on_error", "error_budget", "fillers", "sources", "tokenizer", "format"}
        )
        settings |= {"tokenizer": tokenizer_fingerprint(format_.tokenizer), "format": recipe.format.name}
        settings |= {f"format.{key}": value for key, value in format_.resume_key().items()}
        settings["number of sources"] = len(sources)
        for index, (options, name) in enumerate(zip(source_options(recipe), sources, strict=True)):
            own: dict[str, Any] = {
                "name": name,
                "rows": len(sources[name]),
                "data": sources[name].fingerprint,
            }
            if getattr(options, "frame_cache", None):  # Cached frames are JPEGs, so other pixels.
                own["has a frame cache"] = True
            if options.model_extra is not None:
                own["own keys"] = sorted(options.model_extra)
            # The fingerprint stands in for a choice of scenes, whose list file may move too.
            places = _PLACES | ({"scenes"} & type(options).model_fields.keys())
            given = options.model_dump(
                mode="json", exclude=places, fallback=lambda value: type(value).__name__
            )
            settings[f"sources[{index}]"] = given | own
        resume_key = dict(_flatten(json.loads(json.dumps(settings))))  # As they come back from a file.
        return cls(rank, world_size, tuple(map(len, sources.values())), resume_key, format_.uses)

    def save(self, position: Position) -> dict[str, Any]:
        return _Saved(
            version=STATE_VERSION,
            rank=self.rank,
            world_size=self.world_size,
            run=self.resume_key,
            step=position.step,
            cursors=position.cursors,
            waiting=position.waiting,
            backlog=position.backlog,
            end=position.end,
            bags=position.bags,
        ).model_dump(mode="json")

    def load(self, states: States) -> tuple[Position, list[Position]]:
        """This rank's position; and if the world size has changed, the old ranks', from which it follows."""
        saved = [self._checked(one) for one in (states if isinstance(states, list | tuple) else [states])]
        for one in saved:
            if (one.rank, one.world_size) == (self.rank, self.world_size):
                return one.position, []
        saved.sort(key=lambda one: one.rank)
        if not saved or [(s.rank, s.world_size) for s in saved] != [
            (r, len(saved)) for r in range(len(saved))
        ]:
            found = ", ".join(f"rank {one.rank} of {one.world_size}" for one in saved[:4]) or "no rank"
            raise RecipeError(
                f"state: saved by {found}{' and more' * (len(saved) > 4)}, but this is rank {self.rank} of "
                f"{self.world_size}; give it its own state, or a list with one state of every rank"
            )
        old = [one.position for one in saved]
        return reshard(old, self.rows, self.rank, self.world_size), old

    def _checked(self, state: object) -> _Saved:
        if not isinstance(state, Mapping) or "version" not in state:
            raise RecipeError(f"state: must be a dict that state_dict() gave, not {state!r:.80}")
        if (version := state["version"]) != STATE_VERSION:
            raise RecipeError(f"state: its format version is {version!r}; this dali-mm reads {STATE_VERSION}")
        saved = _Saved.parse(state, "state")
        # A key that only this release knows cannot have shaped the saved run, and is not compared.
        now = dict.fromkeys((key.rpartition(".")[0] for key in self.resume_key), "set") | self.resume_key
        changes = [
            f"{key} was {value!r} and is {now.get(key)!r}"
            for key, value in saved.run.items()
            if now.get(key) != value and has_effect(key, self.used_keys)
        ]
        if changes or len(saved.cursors) != len(self.rows):
            raise RecipeError(f"state: saved with another recipe or other data: {'; '.join(changes)}")
        return saved


def read_states(text: str, where: object) -> States:
    try:
        return cast(States, parse_json(text, where))
    except DataError as error:
        raise RecipeError(str(error)) from None


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
