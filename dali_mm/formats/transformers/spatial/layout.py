"""Plans the view of each picture and video frame."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from dali_mm.core.render import VIEWS, Geometry, Normalisation, Render
from dali_mm.core.sample import Sample
from dali_mm.core.scene import Frame, Views
from dali_mm.core.segments import Segment, ViewSegment
from dali_mm.geometry.camera import Size
from dali_mm.geometry.turns import QuarterTurn, turn_camera, turn_pose
from dali_mm.geometry.view_map import ViewMap

ViewOf = Callable[[Sequence[Render]], ViewMap]
"""Returns the map of a view, given the renders that the model gets of its image."""


def with_views(
    segments: Sequence[Segment],
    sample: Sample,
    view_of: ViewOf,
    normalisation: Normalisation,
    *,
    reads_depth: bool,
) -> list[Segment]:
    """Returns the segments with a ``ViewSegment`` after each that has pixels."""
    frames: Mapping[object, Frame] = {}
    if isinstance(geometry := sample.geometry, Views):
        frames = {frame.colour.identity: frame for frame in geometry.frames}

    def view(renders: Sequence[Render]) -> Render:
        image, view_map = renders[0].image, view_of(renders)
        render = Render(image, view_map, "cubic", normalisation, output=VIEWS)
        if frame := frames.get(image.identity):
            return replace(render, geometry=_geometry(frame, render, reads_depth), name=frame.name)
        return render

    result: list[Segment] = []
    for segment in segments:
        result.append(segment)
        if renders := segment.renders:
            # A processor may take a video's frames at several sizes.
            frame_renders = ([render] for render in renders if render.size == renders[0].size)
            result.append(ViewSegment(tuple(map(view, [renders] if segment.images else frame_renders))))
    return result


def seen_part(renders: Sequence[Render], size_of: Callable[[float, float], Size]) -> ViewMap:
    """Returns the map of all that the renders show of their image. ``size_of`` gets that part's sides."""
    views, (width, height) = [render.view for render in renders], renders[0].image.size
    left, top = max(0, min(view.left for view in views)), max(0, min(view.top for view in views))
    right = min(width, max(view.right for view in views))
    bottom = min(height, max(view.bottom for view in views))
    return ViewMap(left, top, right, bottom, size_of(right - left, bottom - top))


def _geometry(frame: Frame, render: Render, reads_depth: bool) -> Geometry:
    crop, turn = render.image.crop, frame.turn
    view = render.view.shifted(crop.left, crop.top) if crop else render.view
    camera = view.camera(turn_camera(frame.colour_camera, turn).resized(render.image.whole.size))
    return Geometry(
        depth=frame.depth if reads_depth else None,
        view=ViewMap.between(frame.depth_camera, turn_camera(camera, QuarterTurn.of(-turn)), turn),
        camera=camera,
        pose=turn_pose(frame.pose, turn),
        source_size=frame.depth_camera.size,
        needs_depth=False,
    )
