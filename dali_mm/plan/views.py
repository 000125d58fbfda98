"""Frames a sample's views for a step's Shape, with spares in the place of frames known to be bad."""

from collections.abc import Mapping
from dataclasses import dataclass

from dali_mm.core.render import VIEWS, Geometry, Jitter, Normalisation, Render
from dali_mm.core.sample import Frame, SampleId, Scene, Views
from dali_mm.core.step import Shape
from dali_mm.errors import DataError
from dali_mm.geometry.turns import turn_camera, turn_pose
from dali_mm.geometry.view_map import ViewMap
from dali_mm.plan.colour import draw_jitter
from dali_mm.plan.frames import choose_frames, spare_frames
from dali_mm.plan.framing import draw_framing
from dali_mm.recipe.recipe import Recipe
from dali_mm.util.seeds import draws

Faults = Mapping[Render, DataError]

MAX_SPARES = 64
"""A scene is given up when it has this many more bad frames than views."""

_LEAST_COLOUR = 0.5
_CHECKED_FRAMES = 16


@dataclass(frozen=True, slots=True)
class ViewPlanner:
    recipe: Recipe
    normalisation: Normalisation
    shape: Shape
    shared_jitter: Jitter | None
    dataset: str | None = None
    """Replaces the first part of each view's name."""

    def plan(self, id_: SampleId, part: Scene | Views, faults: Faults, lost: list[DataError]) -> list[Render]:
        """Adds to ``lost`` why each frame was replaced. Raises if the scene runs out of frames."""
        if isinstance(part, Views):
            return [self._render(id_, slot, frame, "centre") for slot, frame in enumerate(part.frames)]
        random = draws(self.recipe.seed, "frames", *id_)
        chosen = choose_frames(part.frames, self.shape.views, self.recipe.views, random)
        spares = spare_frames(len(part.frames), chosen, random)
        bad: dict[int, DataError] = {}
        renders: list[Render] = []
        for slot, place in enumerate(chosen):
            while len(renders) == slot:
                while place in bad:
                    place = next(spares)
                try:
                    render = self._render(id_, slot, part.frames[place], self.recipe.views.framing)
                except DataError as error:
                    fault = DataError(str(error), error.reason)
                else:
                    if not faults or render not in faults:
                        renders.append(render)
                        continue
                    fault = faults[render]
                bad[place] = fault
                lost.append(fault)
                if len(bad) >= min(len(part.frames), len(chosen) + MAX_SPARES):
                    raise DataError(f"{len(bad)} bad frames, the last of them {fault}", fault.reason)
        return renders

    def check(self, id_: SampleId, part: Scene | Views) -> None:
        """Raises if the cameras are refused, so that the row need not take up room in a step."""
        is_scene, errors = isinstance(part, Scene), []
        count = len(part.frames) if is_scene else 1
        for place in range(0, count, -(-count // _CHECKED_FRAMES)):
            try:
                self._render(id_, 0, part.frames[place], self.recipe.views.framing if is_scene else "centre")
            except DataError as error:
                errors.append(error)
            else:
                return
        raise errors[0]

    def _render(self, id_: SampleId, slot: int, frame: Frame, chain: str) -> Render:
        random = draws(self.recipe.seed, "view", *id_, slot)
        try:
            turns = self.recipe.views.turn_portraits
            framing = draw_framing(chain, frame.camera, self.shape.size, random, turns=turns)
        except DataError as error:
            raise DataError(f"{(frame.depth or frame.colour).blob.name}: {error}") from None
        jitter = self.shared_jitter
        if jitter is None and self.recipe.colour is not None:
            jitter = draw_jitter(self.recipe.colour, random)
        view = ViewMap.between(frame.colour_camera, framing.camera, framing.turn)
        if view.part_inside(frame.colour.size) < _LEAST_COLOUR:
            raise DataError(
                f"{frame.colour.blob.name}: by its intrinsics, the {frame.colour.size} colour image covers "
                "under half of the view; are they those of another resolution?"
            )
        geometry = Geometry(
            depth=frame.depth if self.recipe.outputs.geometry else None,
            view=ViewMap.between(frame.depth_camera, framing.camera, framing.turn),
            camera=turn_camera(framing.camera, framing.turn),
            pose=turn_pose(frame.pose, framing.turn),
        )
        return Render(
            image=frame.colour,
            view=view,
            filter="lanczos" if view.shrinks else "cubic",
            normalisation=self.normalisation,
            jitter=jitter or (),
            geometry=geometry,
            output=VIEWS,
            name=f"{self.dataset}/{frame.name.partition('/')[2]}" if self.dataset else frame.name,
        )
