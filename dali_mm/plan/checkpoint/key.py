"""Describes everything that decides a run's batches, and finds where two such descriptions differ."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from typing_extensions import Self

from dali_mm.core.format import Format
from dali_mm.core.sample import Source
from dali_mm.recipe.options import Options
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.recipe.sampling import keys_that_are_set, sampling_of
from dali_mm.recipe.sources import SourceOptions
from dali_mm.recipe.usage import has_effect
from dali_mm.text.tokenizer import tokenizer_fingerprint

Values = Mapping[str, Any]
"""Settings by their dotted keys."""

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
_SEPARATE_KEYS = {"on_error", "error_budget", "fillers", "sources", "tokenizer", "format"}
"""The recipe keys that do not decide which samples a batch has, or that are described in another way."""
_MAX_LISTED = 12
_DEFAULT = "at its default"


class Difference(NamedTuple):
    """A setting whose value in another run is not the one in this run."""

    key: str
    other: Any
    current: Any
    source: int | None = None
    """The index of the source that the key belongs to, if it belongs to one."""

    @property
    def full_key(self) -> str:
        """The key as a recipe would write it."""
        return self.key if self.source is None else f"sources[{self.source}].{self.key}"

    def __str__(self) -> str:
        return f"{self.full_key} was {_shown(self.other)} and is {_shown(self.current)}"

    def between(self, other_place: str, current_place: str) -> str:
        """Describes the difference between two runs that take place at the same time."""
        other, current = _shown(self.other), _shown(self.current)
        return f"{self.full_key} is {other} {other_place} and {current} {current_place}"


@dataclass(frozen=True, slots=True)
class _Settings:
    values: Values
    off_default: Values
    """Those of the values that are not the default."""

    @classmethod
    def of(cls, options: Options, exclude: set[str], identity: Values) -> Self:
        def dump(exclude_defaults: bool) -> dict[str, Any]:
            values = options.model_dump(
                mode="json",
                exclude=exclude,
                exclude_defaults=exclude_defaults,
                fallback=lambda value: type(value).__name__,
            )
            return _flat({**values, **identity})

        return cls(dump(False), dump(True))

    def differences(self, other: Values, source: int | None = None) -> Iterator[Difference]:
        """Yields the differences from ``other``, in which a missing key stands for its default.

        A key that is new in this release therefore differs only if the recipe sets it.
        """
        current = dict.fromkeys((key.rpartition(".")[0] for key in self.values), "set") | dict(self.values)
        for key, value in other.items():
            if current.get(key) != value:
                yield Difference(key, value, current.get(key), source)
        for key, value in self.off_default.items():
            if key not in other:
                yield Difference(key, _DEFAULT, value, source)


class ResumeKey:
    """The settings of a recipe and its format, with the settings and the fingerprint of each source."""

    def __init__(self, recipe: ResolvedRecipe, sources: Mapping[str, Source], format_: Format) -> None:
        identity = {"tokenizer": tokenizer_fingerprint(format_.tokenizer), "format": recipe.format.name}
        settings = _Settings.of(recipe, _SEPARATE_KEYS, identity)
        # A format has no defaults to compare with, so only those of its keys that the other run has count.
        format_values = _flat({"format": format_.resume_key()})
        self._settings = _Settings({**settings.values, **format_values}, settings.off_default)
        self._used_keys: Collection[str] = format_.uses
        self._sources = [
            _source_settings(options, name, source)
            for options, (name, source) in zip(recipe.source_options.values(), sources.items(), strict=True)
        ]

    @property
    def run(self) -> Values:
        """The settings that do not belong to a source."""
        return self._settings.values

    @property
    def sources(self) -> list[Values]:
        """The settings of each source. Defaults are left out, so that hundreds of sources stay small."""
        return [settings.off_default for settings in self._sources]

    def differences(self, run: Values, sources: Sequence[Values | None]) -> list[Difference]:
        """Returns the differences from another run. A source that is None is not compared.

        A recipe key that the format does not use is no difference.
        """
        differences = [
            difference
            for difference in self._settings.differences(run)
            if has_effect(difference.key, self._used_keys)
        ]
        if len(sources) != len(self._sources):
            differences.append(Difference("number of sources", len(sources), len(self._sources)))
        for index, (other, settings) in enumerate(zip(sources, self._sources, strict=False)):
            if other is not None:
                differences += settings.differences(other, index)
        return differences


def listed(sentences: Sequence[object]) -> str:
    """Joins the first few sentences with semicolons, and counts the others."""
    text = "; ".join(map(str, sentences[:_MAX_LISTED]))
    return f"{text}; and {len(sentences) - _MAX_LISTED} more" if len(sentences) > _MAX_LISTED else text


def _source_settings(options: SourceOptions, name: str, source: Source) -> _Settings:
    identity: dict[str, Any] = {"name": name, "rows": len(source), "data": source.fingerprint}
    if getattr(options, "frame_cache", None):  # Cached frames are JPEGs, so their pixels differ.
        identity["has a frame cache"] = True
    if isinstance(options.weight, dict):  # A schedule is compared as a whole.
        identity["weight"] = list(options.weight.items())
    if options.model_extra is not None:
        identity["own keys"] = sorted(options.model_extra)
    sampling = sampling_of(options)
    for key, section in (("views", sampling.views), ("colour", sampling.colour)):
        if section and section.model_fields_set:  # A default counts too, as it replaces the recipe's.
            identity[key] = list(keys_that_are_set(section).items())
    # A file that lists the chosen scenes may move too, and the fingerprint covers that choice.
    # It covers the rows that are held out too.
    excluded_keys = _LOCATION_KEYS | {"holdout_groups"} | ({"scenes"} & type(options).model_fields.keys())
    return _Settings.of(options, excluded_keys, identity)


def _shown(value: Any) -> str:
    return _DEFAULT if value is _DEFAULT else f"{value!r:.200}"


def _flat(settings: Values) -> dict[str, Any]:
    """Returns the values of nested dicts by their dotted keys, with the types that they have in JSON."""
    return dict(_flatten(json.loads(json.dumps(settings))))


def _flatten(settings: Values, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
