"""Saves a position as plain data for a checkpoint, and refuses to load one that belongs to another run."""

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
"""One rank's saved state, or a list of the states of several ranks."""

# Data may move between runs, so these keys of a source are not compared. Its fingerprint is compared instead.
_LOCATION_KEYS = {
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


class _SavedState(Options):
    """One rank's saved state: the fields of its ``Position``, and the run that the position belongs to."""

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
        if missing_keys := {"seed", "format", "tokenizer"} - self.run.keys():
            raise ValueError(f"run: the key {min(missing_keys)!r} is missing")
        for source, index, since in self.waiting:
            if source >= len(self.cursors) or since > self.step:
                raise ValueError(f"waiting: the sample {[source, index, since]} was never drawn in this run")
        for span in map(Span._make, self.backlog):
            if span.source >= len(self.cursors) or span.rank >= span.world_size or span.length < 1:
                raise ValueError(f"backlog: {list(span)} describes no run of rows in any source")
        return self

    @property
    def position(self) -> Position:
        backlog = tuple(map(Span._make, self.backlog))
        return Position(self.step, self.cursors, self.waiting, backlog, self.end, self.bags)


@dataclass(frozen=True, slots=True)
class Run:
    """The run that a position belongs to, which saves and loads positions."""

    rank: int
    world_size: int
    rows: tuple[int, ...]
    """The number of rows in each source."""
    resume_key: dict[str, Any]
    """Everything that decides the batches, by dotted key."""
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
        """Returns the run of that rank, with a resume key made from the recipe, the format and the data."""
        settings = recipe.model_dump(
            mode="json", exclude={"on_error", "error_budget", "fillers", "sources", "tokenizer", "format"}
        )
        settings |= {"tokenizer": tokenizer_fingerprint(format_.tokenizer), "format": recipe.format.name}
        settings |= {f"format.{key}": value for key, value in format_.resume_key().items()}
        settings["number of sources"] = len(sources)
        for index, (options, name) in enumerate(zip(source_options(recipe), sources, strict=True)):
            identity: dict[str, Any] = {
                "name": name,
                "rows": len(sources[name]),
                "data": sources[name].fingerprint,
            }
            if getattr(options, "frame_cache", None):  # Cached frames are JPEGs, so their pixels differ.
                identity["has a frame cache"] = True
            if options.model_extra is not None:
                identity["own keys"] = sorted(options.model_extra)
            # A file that lists the chosen scenes may move too, and the fingerprint covers that choice.
            excluded_keys = _LOCATION_KEYS | ({"scenes"} & type(options).model_fields.keys())
            source_settings = options.model_dump(
                mode="json", exclude=excluded_keys, fallback=lambda value: type(value).__name__
            )
            settings[f"sources[{index}]"] = source_settings | identity
        # The round trip through JSON gives the values the types that they have in a loaded state.
        resume_key = dict(_flatten(json.loads(json.dumps(settings))))
        return cls(rank, world_size, tuple(map(len, sources.values())), resume_key, format_.uses)

    def save(self, position: Position) -> dict[str, Any]:
        """Returns the position as a state that can be written as JSON."""
        return _SavedState(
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
        """Returns this rank's position, and the old ranks' positions if the world size has changed.

        The list is empty if ``states`` holds a state of this rank and world size. Otherwise ``states`` must
        hold one state of every old rank, from which this rank's position is derived.
        """
        unchecked = states if isinstance(states, list | tuple) else [states]
        saved = [self._checked(state) for state in unchecked]
        for state in saved:
            if (state.rank, state.world_size) == (self.rank, self.world_size):
                return state.position, []
        saved.sort(key=lambda state: state.rank)
        saved_ranks = [(state.rank, state.world_size) for state in saved]
        if not saved or saved_ranks != [(rank, len(saved)) for rank in range(len(saved))]:
            saved_by = (
                ", ".join(f"rank {state.rank} of {state.world_size}" for state in saved[:4]) or "no rank"
            )
            if len(saved) > 4:
                saved_by += " and more"
            raise RecipeError(
                f"state: saved by {saved_by}, but this is rank {self.rank} of {self.world_size}; "
                "load this rank's own state, or a list with one state of every rank"
            )
        old_positions = [state.position for state in saved]
        return reshard(old_positions, self.rows, self.rank, self.world_size), old_positions

    def _checked(self, state: object) -> _SavedState:
        """Parses a state. Raises ``RecipeError`` if it is malformed or belongs to another run."""
        if not isinstance(state, Mapping) or "version" not in state:
            raise RecipeError(f"state: must be a dict that state_dict() returned, not {state!r:.80}")
        if (version := state["version"]) != STATE_VERSION:
            raise RecipeError(
                f"state: its format version is {version!r}, but this dali-mm reads version {STATE_VERSION}"
            )
        saved = _SavedState.parse(state, "state")
        # Only saved keys are compared. A key that is new in this release cannot have affected the saved run.
        current = dict.fromkeys((key.rpartition(".")[0] for key in self.resume_key), "set") | self.resume_key
        changes = [
            f"{key} was {value!r} and is {current.get(key)!r}"
            for key, value in saved.run.items()
            if current.get(key) != value and has_effect(key, self.used_keys)
        ]
        if changes or len(saved.cursors) != len(self.rows):
            raise RecipeError(f"state: saved with another recipe or other data: {'; '.join(changes)}")
        return saved


def read_states(text: str, where: object) -> States:
    """Parses states from JSON text. If it is not JSON, raises a ``RecipeError`` that names ``where``."""
    try:
        return cast(States, parse_json(text, where))
    except DataError as error:
        raise RecipeError(str(error)) from None


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each value of the nested dicts with its dotted key."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
