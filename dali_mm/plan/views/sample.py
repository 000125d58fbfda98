"""Frames a sample's views for a step's Shape, and replaces frames that are known to be bad with spares."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from random import Random

from dali_mm.core.format import Format
from dali_mm.core.jitter import Jitter
from dali_mm.core.render import VIEWS, Geometry, Render
from dali_mm.core.sample import SampleId
from dali_mm.core.scene import Frame, Scene, Views
from dali_mm.core.step import Shape
from dali_mm.errors import DataError
from dali_mm.geometry.turns import turn_camera, turn_pose
from dali_mm.geometry.view_map import ViewMap
from dali_mm.plan.views.colour import draw_jitter
from dali_mm.plan.views.crops import draw_framing
from dali_mm.plan.views.frame_choice import choose_frames, spare_frames
from dali_mm.plan.views.walk import choose_overlapping, overlapping_spares
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.recipe.view_settings import ViewSettings
from dali_mm.sources.scenes.covisibility import require_covisibility
from dali_mm.sources.scenes.presets import name_key
from dali_mm.util.seeds import draws

Faults = Mapping[Render, DataError]
"""The renders whose files are known to be bad, each with its error."""

MAX_SPARES = 64
"""A scene is given up when it has this many more bad frames than views."""

_MIN_COLOUR_COVERAGE = 0.5
"""The colour image must cover at least this fraction of a view."""
_CHECKED_FRAMES = 16


@dataclass(frozen=True, slots=True)
class ViewPlanner:
    """Plans the renders of a sample's views: their frames, crops, cameras and colour jitter."""

    recipe: ResolvedRecipe
    format: Format
    settings: ViewSettings
    """The settings of the sample's source."""
    shape: Shape
    shared_jitter: Jitter | None
    """The colour jitter of all views, or None if each view draws its own."""

    def plan(
        self, id_: SampleId, geometry: Scene | Views, faults: Faults, lost: list[DataError]
    ) -> list[Render]:
        """Returns a render for each view, using none of those in ``faults``.

        For each frame of a scene that is replaced, the reason is appended to ``lost``. Raises ``DataError``
        if the scene has too many bad frames. Fixed frames are never replaced.
        """
        if isinstance(geometry, Views) or self.settings.has_fixed_frames:
            frames = geometry.frames
            return [self._render(id_, slot, frames[slot], "centre") for slot in range(len(frames))]
        random = draws(self.recipe.seed, "frames", *id_)
        if not (geometry.facts.has_poses or self.format.mixes_single_views):
            return self._views_of_one_frame(id_, geometry, random, faults, lost)
        chosen, spares = chosen_and_spares(geometry, self.shape.views, self.settings, random)
        bad_frames: dict[int, DataError] = {}
        renders: list[tuple[int, Render]] = []
        for slot, index in enumerate(chosen):
            while len(renders) == slot:
                while index in bad_frames:
                    index = next(spares)
                try:
                    renders.append((index, self._good_render(id_, slot, geometry, index, faults)))
                except DataError as error:
                    bad_frames[index] = DataError(str(error), error.reason)
                    lost.append(bad_frames[index])
                    if len(bad_frames) >= min(len(geometry.frames), len(chosen) + MAX_SPARES):
                        raise _too_many_bad_frames(len(bad_frames), error) from None
        if self.settings.views.sampler in ("sequence", "even") and chosen == sorted(chosen):
            renders.sort(key=itemgetter(0))  # A spare frame takes its own place in time.
        return [render for _, render in renders]

    def check(self, id_: SampleId, geometry: Scene | Views) -> None:
        """Raises ``DataError`` if the sample's cameras are unusable, before the sample takes room in a step.

        For a scene, some evenly spaced frames are tried, and one usable frame is enough. For fixed views,
        only the first is tried.
        """
        is_scene, errors = isinstance(geometry, Scene), []
        count = len(geometry.frames) if is_scene else 1
        framing = self.settings.views.framing if is_scene else "centre"
        for index in range(0, count, -(-count // _CHECKED_FRAMES)):
            try:
                self._render(id_, 0, geometry.frames[index], framing)
            except DataError as error:
                errors.append(error)
            else:
                return
        raise errors[0]

    def _views_of_one_frame(
        self, id_: SampleId, scene: Scene, random: Random, faults: Faults, lost: list[DataError]
    ) -> list[Render]:
        """Returns crops of one random frame. Without poses, only those views are known to share a world."""
        candidates = random.sample(range(len(scene.frames)), min(len(scene.frames), 1 + MAX_SPARES))
        for index in candidates:
            try:
                return [
                    self._good_render(id_, slot, scene, index, faults) for slot in range(self.shape.views)
                ]
            except DataError as error:
                lost.append(DataError(str(error), error.reason))
        raise _too_many_bad_frames(len(candidates), lost[-1])

    def _good_render(self, id_: SampleId, slot: int, scene: Scene, index: int, faults: Faults) -> Render:
        """Returns the render of a scene's frame. Raises ``DataError`` if it is among the ``faults``."""
        render = self._render(id_, slot, scene.frames[index], self.settings.views.framing)
        if faults and render in faults:
            raise DataError(str(faults[render]), faults[render].reason)
        return render

    def _render(self, id_: SampleId, slot: int, frame: Frame, method: str) -> Render:
        random = draws(self.recipe.seed, "view", *id_, slot)
        try:
            turns = self.settings.views.turn_portraits
            framing = draw_framing(
                method, frame.camera, self.shape.size, random, turns=turns, upright=frame.turn
            )
        except DataError as error:
            raise DataError(f"{(frame.depth or frame.colour).blob.name}: {error}") from None
        jitter = self.shared_jitter
        if jitter is None and self.settings.colour is not None:
            jitter = draw_jitter(self.settings.colour, random, blurs_last=self.settings.blurs_last)
        view = ViewMap.between(frame.colour_camera, framing.camera, framing.turn)
        if view.part_inside(frame.colour.size) < _MIN_COLOUR_COVERAGE:
            raise DataError(
                f"{frame.colour.blob.name}: by its intrinsics, the {frame.colour.size} colour image covers "
                "under half of the view; are the intrinsics those of another resolution?"
            )
        geometry = Geometry(
            depth=frame.depth if self.recipe.outputs.geometry else None,
            view=ViewMap.between(frame.depth_camera, framing.camera, framing.turn),
            camera=turn_camera(framing.camera, framing.turn),
            pose=turn_pose(frame.pose, framing.turn),
            rasters=tuple([(name, frame.raster(name)) for name in self.format.view_rasters]),
            source_size=frame.depth_camera.size,
        )
        own_dataset, _, rest = frame.name.partition("/")
        dataset = self.settings.dataset or own_dataset
        dataset = self.format.dataset_names.get(name_key(dataset), dataset)
        return Render(
            image=frame.colour,
            view=view,
            filter="lanczos" if view.shrinks else "cubic",
            normalisation=self.format.view_normalisation,
            jitter=jitter or (),
            geometry=geometry,
            output=VIEWS,
            name=f"{dataset}/{rest}",
        )


def chosen_and_spares(
    scene: Scene, views: int, settings: ViewSettings, random: Random
) -> tuple[list[int], Iterator[int]]:
    """Returns the indexes of the frames that the sampler draws, and of those that can replace them."""
    options = settings.views
    if not (scene.facts.has_poses or options.sampler == "even"):
        options = options.model_copy(update={"sampler": "global"})  # No frame is nearer than another.
    if options.sampler != "covisibility":
        chosen = choose_frames(scene.frames, views, options, random)
        return chosen, spare_frames(len(scene.frames), chosen, random)
    covisibility = require_covisibility(scene, settings.covisibility_folder)
    chosen = choose_overlapping(covisibility, views, options, random)
    overlapping = overlapping_spares(covisibility, chosen, options, random)
    return chosen, chain(overlapping, spare_frames(len(scene.frames), chosen, random))


def _too_many_bad_frames(count: int, last: DataError) -> DataError:
    return DataError(f"the scene has {count} bad frames. The last problem: {last}", last.reason)
