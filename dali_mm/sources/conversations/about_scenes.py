"""Looks up the scenes that conversations name."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from dali_mm.core.sample import Sample, Source
from dali_mm.core.scene import NamedScene, Scene
from dali_mm.errors import DataError, Reason
from dali_mm.recipe.view_settings import ViewSettings
from dali_mm.sources.selection.scene_choice import slashed, spellings_of


class _Found(NamedTuple):
    name: str
    source: Source
    row: int
    settings: ViewSettings


class SceneIndex:
    """The scenes of some sources, by their whole names and by the names of their folders."""

    def __init__(self, sources: Sequence[tuple[Source, ViewSettings]], frame_rate: float | None) -> None:
        self.sources, self._frame_rate = [source for source, _ in sources], frame_rate
        self._scenes: dict[str, list[_Found]] = defaultdict(list)
        for source, settings in sources:
            for row, name in enumerate(source.scene_names() or ()):
                for spelling in {*spellings_of(name), *name.split("/")}:
                    self._scenes[spelling].append(_Found(name, source, row, settings))

    def find(self, name: str) -> _Found:
        """Returns the one scene of that name, or raises ``DataError``."""
        found = self._scenes.get(slashed(name), [])
        if len(found) > 1:
            found = [one for one in found if one.name == slashed(name)] or found
        if not found:
            example = next((scenes[0].name for scenes in self._scenes.values()), "")
            message = f"scenes_from has no scene {name!r:.80}; its scenes have names such as {example!r:.80}"
            raise DataError(message, Reason.MISSING_FILE)
        if len(found) > 1:
            raise DataError(
                f"{name!r:.80} names {len(found)} scenes, such as {found[0].name!r:.80} and "
                f"{found[1].name!r:.80}; keep one with the key `scenes` inside scenes_from"
            )
        return found[0]

    def looked_up(self, sample: Sample) -> Sample:
        """Returns the sample with the scene that it names, if it names one."""
        if sample.named_scene is None:
            return sample
        found = self.find(sample.named_scene.name)
        of_scene = found.source.sample(found.row)
        scene = of_scene.geometry
        assert isinstance(scene, Scene)
        named = NamedScene(sample.named_scene.name, scene, found.settings, self._frame_rate)
        return replace(sample, named_scene=named, notices=(*sample.notices, *of_scene.notices))


class AboutScenes(Source):
    """A source of conversations whose samples come with the scenes that they name."""

    def __init__(self, rows: Source, index: SceneIndex, *, runs_users_code: bool) -> None:
        self._rows, self._index = rows, index
        self.blocks, self.fingerprint, self.contents = rows.blocks, rows.fingerprint, rows.contents
        self.reads_whole_blocks = rows.reads_whole_blocks
        self.has_transform = runs_users_code or any(one.has_transform for one in (rows, *index.sources))
        self.has_shared_keys = any(source.has_shared_keys for source in index.sources)
        self.notices = [*dict.fromkeys(notice for one in (rows, *index.sources) for notice in one.notices)]

    def sample(self, row: int) -> Sample:
        """Returns the row's sample with its scene, whose frames are still to be chosen."""
        return self._index.looked_up(self._rows.sample(row))

    def earlier_fingerprints(self, rows: int) -> Iterable[str]:
        """Returns the fingerprints from before rows were appended."""
        return self._rows.earlier_fingerprints(rows)

    def scene_names(self) -> list[str]:
        """Returns the whole name of each row's scene, or the row's own name for one that is not found."""
        whole_names = {name: self._whole_name(name) for name in set(self._written_names)}
        return [whole_names[name] for name in self._written_names]

    def shared_keys(self, row: int) -> Sequence[str]:
        """Returns the place that the dataset's own files give for the row's scene."""
        found = self._index.find(self._written_names[row])
        return found.source.shared_keys(found.row) if found.source.has_shared_keys else ()

    @cached_property
    def _written_names(self) -> Sequence[str]:
        return self._rows.scene_names() or [""] * len(self)

    def _whole_name(self, name: str) -> str:
        try:
            return self._index.find(name).name
        except DataError:
            return name
