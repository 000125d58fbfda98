"""The source of described folders without poses, in which each image is a row."""

from bisect import bisect_right
from dataclasses import replace
from itertools import accumulate

from dali_mm.core.sample import Sample, Source
from dali_mm.core.scene import Scene
from dali_mm.errors import DataError
from dali_mm.sources.prepared.scenes import with_scene
from dali_mm.sources.scenes.frames import FolderFrames
from dali_mm.sources.scenes.source import SceneOptions, Scenes
from dali_mm.sources.selection.paths import Paths
from dali_mm.util.seeds import digest


def open_scenes(options: SceneOptions, paths: Paths) -> Source:
    """Opens a source of ``kind: scenes``."""
    folders = Scenes(options, paths)
    return SingleViews(folders) if options.has_single_views else folders


class SingleViews(Source):
    """Gives each frame of some folders as a scene of its own, so that an epoch has every image once.

    The rows are named after their folders, so that a holdout keeps the frames of one recording together. If
    there is only one folder, each row is named after its frame.
    """

    holds_scenes = True

    def __init__(self, folders: Scenes) -> None:
        self._folders = folders
        self._samples = [_sample_or_error(folders, row) for row in range(len(folders))]
        # A folder that cannot be read keeps one row, which reports it.
        self._counts = [1 if isinstance(one, DataError) else len(_frames_of(one)) for one in self._samples]
        self._starts = [0, *accumulate(self._counts)]
        self.blocks, self.notices = self._starts[-1:], folders.notices
        self.has_transform = folders.has_transform
        self.fingerprint = f"{digest(folders.fingerprint, self._counts):016x}"

    def earlier_fingerprints(self, rows: int) -> list[str]:
        """Returns the fingerprints from when the source held only the folders of its first ``rows`` rows."""
        if rows not in self._starts:
            return []
        count = self._starts.index(rows)
        earlier = self._folders.earlier_fingerprints(count)
        return [f"{digest(fingerprint, self._counts[:count]):016x}" for fingerprint in earlier]

    def scene_names(self) -> list[str]:
        """Returns the name of each row's scene."""
        names = self._folders.scene_names()
        if len(names) == 1 and isinstance(sample := self._samples[0], Sample):
            frames = _frames_of(sample)
            return [f"{names[0]}/{number}" for number in frames.listing.numbers[frames.kept].tolist()]
        return [name for name, count in zip(names, self._counts, strict=True) for _ in range(count)]

    def sample(self, row: int) -> Sample:
        """Returns a scene of one frame. The first row of a folder reports the frames that it leaves out."""
        folder = bisect_right(self._starts, row) - 1
        if isinstance(whole := self._samples[folder], DataError):
            raise DataError(str(whole), whole.reason)
        frames, index = _frames_of(whole), row - self._starts[folder]
        frames = replace(frames, kept=frames.kept[index : index + 1])
        sample = replace(frames.sample(() if index else whole.left_out), notices=whole.notices)
        if len(self._samples) > 1:
            return sample
        scene = sample.geometry
        assert isinstance(scene, Scene)
        return with_scene(sample, replace(scene, name=f"{scene.name}/{frames.label(0).number}"))


def _sample_or_error(folders: Scenes, row: int) -> Sample | DataError:
    try:
        return folders.sample(row)
    except DataError as error:
        return error.with_traceback(None)


def _frames_of(sample: Sample) -> FolderFrames:
    scene = sample.geometry
    assert isinstance(scene, Scene)
    assert isinstance(scene.frames, FolderFrames)
    return scene.frames
