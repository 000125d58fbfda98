"""The format of a saved state, which holds a position as plain data for a checkpoint."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, cast

from pydantic import Field, model_validator
from typing_extensions import Self

from dali_mm.core.position import History, KnownEnd, OpenEnd, Position, Span
from dali_mm.errors import DataError, RecipeError
from dali_mm.plan.checkpoint.key import ResumeKey
from dali_mm.plan.checkpoint.probes import Probe
from dali_mm.plan.packing.window import MAX_STEPS
from dali_mm.recipe.options import Options
from dali_mm.recipe.recipe import Recipe
from dali_mm.recipe.sections import MAX_TOKENS
from dali_mm.recipe.sources import SourceEntry
from dali_mm.sources.kinds import kind_of_entry
from dali_mm.sources.rows.options import ALL_SPLITS, RowOptions
from dali_mm.util.parsing import parse_json

STATE_VERSION = 3
_BALANCE_VERSION = 2
"""The version of the rules for equal work, on which the end of a finite run depends."""

States = Mapping[str, Any] | Sequence[Mapping[str, Any]]
"""One rank's saved state, or a list of the states of several ranks."""

_SOURCE_KEY_OF_VERSION_1 = re.compile(r"sources\[(\d{1,9})\]\.(.*)", re.DOTALL)
_KeptKey = Literal[
    "tokenizer",
    "error_budget",
    "packing.max_tokens",
    "packing.max_sample_tokens",
    "packing.too_long",
    "packing.work",
    "format.always_image",
    "sources.split",
    "sources.holdout_groups",
    "sources.undistort",
]
_Whole = Annotated[int, Field(ge=0, lt=2**53)]
_Positive = Annotated[int, Field(ge=1, lt=2**53)]
_Share = Annotated[float, Field(ge=0, lt=2**53)]


class SavedState(Options):
    """One rank's saved state: the fields of its ``Position``, and the ``ResumeKey`` of its run."""

    version: int
    rank: _Whole
    world_size: _Positive
    run: dict[str, Any]
    sources: tuple[dict[str, Any], ...]
    step: _Whole
    cursors: tuple[tuple[_Whole, _Whole], ...]
    waiting: tuple[Annotated[tuple[_Whole, ...], Field(min_length=3, max_length=4)], ...]
    backlog: tuple[tuple[_Whole, _Whole, _Positive, _Whole, _Whole], ...] = ()
    end: tuple[_Whole, bool] | tuple[_Whole, bool, _Whole] | None = None
    """A ``KnownEnd``, and the version of the rules for equal work by which it was counted."""
    bags: tuple[_Positive, ...] = ()
    histories: tuple[tuple[tuple[tuple[_Whole, _Positive], ...], _Share], ...] = ()
    first_epoch: _Whole = 0
    credits: tuple[float, ...] = ()
    recent_work: tuple[_Share, _Share] = (0.0, 0.0)
    window: tuple[Annotated[tuple[_Whole, ...], Field(min_length=3)], ...] = ()
    probes: tuple[str, ...] = ()
    """The ``Probe`` of each source, as text."""
    kept: dict[_KeptKey, Any] = Field(default_factory=dict)
    """The values that the run keeps for keys that its recipe does not set, since their defaults have
    changed."""

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        if missing_keys := {"seed", "format", "tokenizer"} - self.run.keys():
            raise ValueError(f"run: the key {min(missing_keys)!r} is missing")
        if len(self.sources) != len(self.cursors) or {len(self.histories), len(self.credits)} - {
            0,
            len(self.cursors),
        }:
            raise ValueError(
                "sources: their number differs from that of the cursors or the histories or credits"
            )
        for source in self.sources:
            name, rows = source.get("name"), source.get("rows")
            if not (isinstance(name, str) and isinstance(source.get("data"), str)):
                raise ValueError("sources: each needs a name and a fingerprint of its data")
            if not (isinstance(rows, int) and rows > 0):
                raise ValueError(f"sources: {name!r} needs its number of rows")
        if len({source["name"] for source in self.sources}) < len(self.sources):
            raise ValueError("sources: two have the same name")
        return self

    @model_validator(mode="after")
    def _rows_can_be_drawn(self) -> Self:
        for source, index, since, *_ in self.waiting:
            if source >= len(self.cursors) or since > self.step + MAX_STEPS:
                raise ValueError(f"waiting: the sample {[source, index, since]} was never drawn in this run")
        if sum(sum(step[3:]) for step in self.window) > len(self.waiting):
            raise ValueError("window: its steps have more samples than are waiting")
        for span in map(Span._make, self.backlog):
            if span.source >= len(self.cursors) or span.rank >= span.world_size or span.length < 1:
                raise ValueError(f"backlog: {list(span)} describes no run of rows in any source")
        for (earlier_sizes, _), settings in zip(self.histories, self.sources, strict=False):
            sizes = [*(rows for _, rows in earlier_sizes), settings["rows"]]
            if sizes != sorted(set(sizes)):
                raise ValueError(f"histories: source {settings['name']!r} cannot have had these sizes")
        return self

    @classmethod
    def of(
        cls,
        position: Position,
        key: ResumeKey,
        rank: int,
        world_size: int,
        kept: Mapping[str, Any],
        probes: Sequence[Probe],
    ) -> Self:
        """Returns the state of a rank at that position."""
        return cls(
            version=STATE_VERSION,
            rank=rank,
            world_size=world_size,
            run=dict(key.run),
            sources=tuple(map(dict, key.sources)),
            step=position.step,
            cursors=position.cursors,
            waiting=position.waiting,
            backlog=position.backlog,
            end=(*position.end, _BALANCE_VERSION) if isinstance(position.end, KnownEnd) else None,
            bags=position.bags,
            histories=position.histories,
            first_epoch=position.first_epoch,
            credits=position.credits,
            recent_work=position.recent_work,
            window=position.window,
            probes=tuple(" ".join(probe).rstrip() for probe in probes),
            kept=cast(Any, dict(kept)),
        )

    @classmethod
    def read(cls, state: object) -> Self:
        """Parses a state of any format version. Raises ``RecipeError`` if it is malformed."""
        if not isinstance(state, Mapping) or "version" not in state:
            raise RecipeError(f"state: must be a dict that state_dict() returned, not {state!r:.80}")
        if state["version"] == 1:
            state = _from_version_1(state)
        if state["version"] == 2:
            state = _from_version_2(state)
        if (version := state["version"]) != STATE_VERSION:
            raise RecipeError(
                f"state: its format version is {version!r:.20}, but this dali-mm reads versions 1 to "
                f"{STATE_VERSION}"
            )
        return cls.parse(state, "state")

    @property
    def probes_by_name(self) -> dict[str, Probe]:
        """The probe of each source. A state from before version 3 has none."""
        pairs = zip(self.sources, self.probes, strict=False)
        return {source["name"]: Probe(*text.split(" ", 1)) for source, text in pairs}

    @property
    def has_outdated_end(self) -> bool:
        """Whether the run's end was counted by other rules for equal work, and so may have moved."""
        is_balanced = self.world_size > 1 and self.run.get("packing.work", True) is not None
        # A run from before version 3, whose end is marked False, is never balanced.
        return is_balanced and self.end is not None and self.end[1] and self.end[2:] != (_BALANCE_VERSION,)

    @property
    def position(self) -> Position:
        """The position that the state holds."""
        backlog, histories = tuple(map(Span._make, self.backlog)), tuple(map(History._make, self.histories))
        end = KnownEnd(*self.end[:2]) if self.end else OpenEnd.AS_FROM_THE_START
        return Position(
            self.step,
            self.cursors,
            self.waiting,
            backlog,
            end,
            self.bags,
            histories,
            self.first_epoch,
            self.credits,
            self.recent_work,
            self.window,
        )


def read_states(text: str, where: object) -> States:
    """Parses states from JSON text. If it is not JSON, raises a ``RecipeError`` that names ``where``."""
    try:
        return cast(States, parse_json(text, where))
    except DataError as error:
        raise RecipeError(str(error)) from None


def _from_version_1(state: Mapping[str, Any]) -> dict[str, Any]:
    """Converts a state of version 1, which had the keys of all sources in ``run``."""
    if not isinstance(state.get("run"), Mapping):
        raise RecipeError("state: run: must hold the settings of the saved run")
    run: dict[str, Any] = {}
    sources: dict[int, dict[str, Any]] = {}
    for key, value in state["run"].items():
        if match := _SOURCE_KEY_OF_VERSION_1.fullmatch(str(key)):
            sources.setdefault(int(match[1]), {})[match[2]] = value
        elif key != "number of sources":
            run[key] = value
    return {**state, "version": 2, "run": run, "sources": [sources[index] for index in sorted(sources)]}


def _from_version_2(state: Mapping[str, Any]) -> dict[str, Any]:
    """Converts a state of version 2. Its run keeps the old defaults, and so goes on with the same rows."""
    run, sources = state.get("run"), state.get("sources")
    if not (isinstance(run, Mapping) and isinstance(sources, list | tuple)):
        return {**state, "version": 3}
    kept: dict[str, Any] = {"tokenizer": "bytes", "error_budget": 0.5, "sources.split": ALL_SPLITS}
    if run.get("packing.too_long", "skip") == "skip":
        kept["packing.too_long"] = "skip"
    if run.get("format") in ("transformers", "g2vlm", "nanovlm") and run.get("epochs") is not None:
        run, kept = {**run, "packing.work": None}, kept | {"packing.work": None}  # The end depends on it.
    if run.get("format") == "transformers":
        limits = {"packing.max_tokens": 36864, "packing.max_sample_tokens": MAX_TOKENS}
        limits = {key: value for key, value in limits.items() if run.get(key) is None}
        run, kept = {**run, **limits}, kept | limits
        if str(run.get("format.family", "qwen")).startswith("qwen"):
            run.pop("format.chat template", None)  # It was the tokenizer's, and is now the processor's.
        if state.get("end") is not None and not run.get("format.always_image"):
            kept["format.always_image"] = False  # That end was counted without room for blank pictures.
    converted = []
    for source in sources:
        settings = source if isinstance(source, Mapping) else {}
        if settings.get("holdout") or " without " in str(settings.get("data")):
            kept["sources.holdout_groups"] = False
        if settings.get("kind") == "scenes":
            kept["sources.undistort"] = False
            source = {"undistort": False, **settings}
        converted.append(source)
    end = None if state.get("end") is None else (state["end"], False)
    return {**state, "version": 3, "run": run, "sources": converted, "kept": kept, "end": end}


def unset_kept_values(recipe: Recipe, state: SavedState) -> dict[str, Any]:
    """Returns those of a state's kept values whose keys the recipe does not set."""
    if state.run["format"] != recipe.format.name:
        return {}
    return {key: value for key, value in state.kept.items() if not _sets(recipe, key)}


def with_kept_values(recipe: Recipe, kept: Mapping[str, Any]) -> Recipe:
    """Returns the recipe with these values. One for ``sources`` goes to each that has the key unset."""
    for key, value in kept.items():
        name, _, field = key.partition(".")
        section = getattr(recipe, name)
        if name == "sources":
            changed = tuple(
                entry.model_copy(update={field: value}) if _leaves_unset(entry, field) else entry
                for entry in section
            )
        elif field:
            keys = section.model_dump(exclude_unset=True) | {field: value}
            changed = section.parse(keys, f"state: kept: {name}")
        else:
            changed = getattr(Recipe.parse({"sources": [{"kind": ""}], name: value}, "state: kept"), name)
        recipe = recipe.model_copy(update={name: changed})
    return recipe


def _leaves_unset(entry: SourceEntry, key: str) -> bool:
    options = kind.options if (kind := kind_of_entry(entry)) else SourceEntry
    takes_key = key in options.model_fields and (key != "split" or issubclass(options, RowOptions))
    return takes_key and getattr(entry, key, None) is None


def _sets(recipe: Recipe, key: str) -> bool:
    name, _, field = key.partition(".")
    section, field = (getattr(recipe, name), field) if field else (recipe, name)
    return name != "sources" and field in section.model_fields_set and getattr(section, field) is not None
