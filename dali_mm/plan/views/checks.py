"""Checks a sample's scene or fixed views when the sample is drawn, before it takes room in a step."""

from dali_mm.core.format import Format
from dali_mm.core.notice import Notice
from dali_mm.core.sample import SampleId
from dali_mm.core.scene import Scene, Views
from dali_mm.core.step import Shape
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Size
from dali_mm.plan.views.sample import ViewPlanner
from dali_mm.plan.views.shapes import evaluation_size
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.recipe.view_settings import ViewSettings
from dali_mm.sources.scenes.covisibility import require_covisibility


class ViewChecks:
    """Applies each source's view settings to drawn samples. It has no mutable state."""

    def __init__(self, recipe: ResolvedRecipe, format_: Format) -> None:
        self._recipe, self._format = recipe, format_
        self._settings = recipe.view_settings
        self._square = self._tuple_size = Size(recipe.views.size, recipe.views.size)
        if any(settings.has_fixed_frames for settings in self._settings.values()):
            self._tuple_size = evaluation_size(recipe.views, format_.view_patch)

    def fixed_shape(self, id_: SampleId, geometry: Scene | Views | None) -> Shape | None:
        """Returns the Shape that a sample's fixed frames require, or None if the sample takes the step's."""
        if isinstance(geometry, Views):
            return Shape(len(geometry.frames), self._square)
        if geometry is not None and self._settings_of(id_).has_fixed_frames:
            return Shape(len(geometry.frames), self._tuple_size)
        return None

    def check(self, id_: SampleId, geometry: Scene | Views) -> tuple[Notice, ...]:
        """Raises ``DataError`` if no views can be made. Otherwise returns notices about the sampling."""
        settings = self._settings_of(id_)
        ViewPlanner(self._recipe, self._format, settings, Shape(1, self._square), ()).check(id_, geometry)
        if isinstance(geometry, Views) or settings.has_fixed_frames:
            return ()
        if len(geometry.frames) < settings.min_frames:
            raise DataError(
                f"{geometry.name} has {len(geometry.frames)} usable frames, and min_frames is "
                f"{settings.min_frames}",
                Reason.TOO_SMALL,
            )
        if not geometry.facts.has_poses:
            return ()
        if settings.views.sampler == "covisibility":
            require_covisibility(geometry, settings.covisibility_folder)
        if settings.views.sampler == "sequence" and not geometry.facts.is_ordered:
            message = (
                f"The frames of {geometry.name} are not in time order, so the sampler 'sequence' gives views "
                "that may not overlap. Give this source another sampler, such as 'covisibility'."
            )
            return (Notice("sequences from unordered frames", message),)
        return ()

    def _settings_of(self, id_: SampleId) -> ViewSettings:
        """Returns the settings of the sample's source. A sample for inference has no source."""
        return self._settings.get(id_.source) or ViewSettings(self._recipe.views, None)
