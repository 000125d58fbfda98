"""Applies a source's ``eval_frames`` file, which names fixed tuples of frames for evaluation.

A text file has one tuple on each line: a scene's name, and then its frames. A JSON file maps each scene's
name to a list of frames, or to a list of such lists.
"""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from dali_mm.core.sample import Sample, Source
from dali_mm.core.scene import Frame, FrameLabel, Frames, Scene
from dali_mm.errors import DataError, Reason, RecipeError
from dali_mm.geometry.camera import Floats
from dali_mm.recipe.sampling import sampling_of
from dali_mm.recipe.sources import SourceOptions
from dali_mm.sources.prepared.scenes import with_scene
from dali_mm.sources.scenes.files.numbers import read_json
from dali_mm.sources.selection.paths import Paths
from dali_mm.sources.selection.scene_choice import slashed
from dali_mm.storage.files import read_text
from dali_mm.util.seeds import digest


class FrameTuple(NamedTuple):
    """A scene's name and some of its frames, each given by its number or by the name of its colour file."""

    scene: str
    frames: tuple[str, ...]


def eval_frames(source: Source, options: SourceOptions, paths: Paths) -> "FrameTuples | None":
    """Returns the tuples of the source's ``eval_frames``, or None if it lacks that key."""
    if (path := sampling_of(options).eval_frames) is None or not source.holds_scenes:
        return None
    where = f"{paths.where}.eval_frames"
    if options.holdout is not None:
        raise RecipeError(f"{where}: it chooses the scenes that are held out, so remove `holdout`")
    path = paths.existing("eval_frames", path)
    tuples = read_frame_tuples(path)
    rows = _rows_of_scenes(source.scene_names() or [], tuples, f"{where}: {path}")
    return FrameTuples(source, tuples, rows, path)


def read_frame_tuples(path: Path) -> list[FrameTuple]:
    """Returns the tuples of a file in its order. Raises ``RecipeError`` if the file is malformed."""
    try:
        tuples = list(_json_tuples(path) if path.suffix.lower() == ".json" else _text_tuples(path))
    except DataError as error:
        raise RecipeError(str(error)) from None
    if not tuples:
        raise RecipeError(f"{path}: it names no tuple of frames")
    return tuples


class FrameTuples(Source):
    """A source in which each row is one tuple: a scene that has only the named frames, in their order."""

    def __init__(self, scenes: Source, tuples: Sequence[FrameTuple], rows: Sequence[int], path: Path) -> None:
        self._scenes, self._tuples, self.scene_rows, self._path = scenes, tuples, rows, path
        self.blocks = [len(tuples)]
        self.fingerprint = scenes.fingerprint and f"{scenes.fingerprint} tuples {digest(tuples):016x}"
        self.holds_scenes, self.notices = scenes.holds_scenes, scenes.notices
        self.is_indexed, self.has_transform = scenes.is_indexed, scenes.has_transform

    def scene_names(self) -> list[str]:
        """Returns the scene of each tuple."""
        return [frame_tuple.scene for frame_tuple in self._tuples]

    def sample(self, row: int) -> Sample:
        """Returns a tuple's sample. Raises ``DataError`` if its scene lacks one of its frames."""
        sample = self._scenes.sample(self.scene_rows[row])
        scene = sample.geometry
        assert isinstance(scene, Scene)
        labels = [scene.frames.label(index) for index in range(len(scene.frames))]
        indexes = [self._index_of(name, labels, scene.name) for name in self._tuples[row].frames]
        frames = _ChosenFrames(scene.frames, indexes)
        without_depth = sum(frames[index].depth is None for index in range(len(frames)))
        chosen = replace(scene, frames=frames, frames_without_depth=without_depth, covisibility=lambda: None)
        return replace(with_scene(sample, chosen), left_out=())

    def _index_of(self, name: str, labels: Sequence[FrameLabel], scene: str) -> int:
        if re.fullmatch("[0-9]{1,18}", name):
            matches = [index for index, label in enumerate(labels) if label.number == int(name)]
        else:
            ending = re.compile(rf"(^|/){re.escape(slashed(name))}(\.\w+)?$")
            matches = [index for index, label in enumerate(labels) if ending.search(label.colour)]
        if len(matches) > 1:
            raise DataError(f"{self._path}: {name!r:.80} names {len(matches)} frames of {scene}")
        if not matches:
            raise DataError(
                f"{self._path}: {scene} has no usable frame {name!r:.80}. Its first frame has the number "
                f"{labels[0].number} and the file {Path(labels[0].colour).name}",
                Reason.MISSING_FILE,
            )
        return matches[0]


@dataclass(frozen=True, slots=True)
class _ChosenFrames:
    """Some of a scene's frames, in a given order."""

    frames: Frames
    indexes: list[int]

    @property
    def poses(self) -> Floats:
        return self.frames.poses[self.indexes]

    def label(self, index: int) -> FrameLabel:
        return self.frames.label(self.indexes[index])

    def __len__(self) -> int:
        return len(self.indexes)

    def __getitem__(self, index: int) -> Frame:
        return self.frames[self.indexes[index]]


def _text_tuples(path: Path) -> Iterator[FrameTuple]:
    for number, line in enumerate(read_text(path).splitlines(), 1):
        lexer = shlex.shlex(re.split(r"(?:^|\s)#", line)[0], posix=True)
        lexer.whitespace, lexer.whitespace_split = " \t\xa0,;", True
        lexer.quotes, lexer.escape, lexer.commenters = '"', "", ""
        try:
            words = list(lexer)
        except ValueError:
            raise DataError(f"{path}, line {number}: a quotation mark is not closed") from None
        if len(words) == 1:
            raise DataError(f"{path}, line {number}: a scene's name must be followed by its frames")
        if words:
            yield FrameTuple(words[0], tuple(words[1:]))


def _json_tuples(path: Path) -> Iterator[FrameTuple]:
    def is_tuple(value: Any) -> bool:
        return bool(value) and isinstance(value, list) and all(type(frame) in (int, str) for frame in value)

    document = read_json(path)
    if not isinstance(document, dict):
        raise DataError(f"{path}: it must map each scene's name to a list of frames, or to several lists")
    for scene, value in document.items():
        tuples = [value] if is_tuple(value) else value
        if not (tuples and isinstance(tuples, list) and all(map(is_tuple, tuples))):
            raise DataError(
                f"{path}: scene {scene!r:.80} must have a list of frames or several lists, not {value!r:.60}"
            )
        yield from (FrameTuple(scene, tuple(map(str, frames))) for frames in tuples)


def _rows_of_scenes(names: Sequence[str], tuples: Sequence[FrameTuple], where: str) -> list[int]:
    """Returns the row of each tuple's scene, which is named by its whole path or by the last parts of it."""
    whole_paths: dict[str, list[int]] = {}
    endings: dict[str, list[int]] = {}
    for row, name in enumerate(names):
        whole_paths.setdefault(name, []).append(row)
        parts = name.split("/")
        for start in range(1, len(parts)):
            endings.setdefault("/".join(parts[start:]), []).append(row)
    rows = []
    for scene, _ in tuples:
        matches = whole_paths.get(slashed(scene)) or endings.get(slashed(scene), [])
        if len(matches) != 1:
            raise RecipeError(
                f"{where}: {scene!r:.80} must name one scene of the source, but it names {len(matches)}. The "
                f"scenes have names such as {names[matches[0] if matches else 0]!r:.80}"
            )
        rows += matches
    return rows
