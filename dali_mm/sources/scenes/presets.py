"""What the files of each preprocessed dataset do not say: its units, masks, depth cuts and splits.

The values are those with which CUT3R and MapAnything read the datasets. The pixel centres follow from how
CUT3R's preprocessing computes each dataset's intrinsics.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

from dali_mm.core.depth import DepthCoding, MaskRule
from dali_mm.core.notice import Notice
from dali_mm.core.scene import SceneFacts
from dali_mm.sources.scenes.training_scenes import BEDLAM_TRAINING, POINT_ODYSSEY_TRAINING
from dali_mm.storage.tree import exists
from dali_mm.storage.zip_paths import as_unpacked


@dataclass(frozen=True, slots=True)
class Preset:
    """How to read one dataset in one preprocessed form."""

    names: str
    """The dataset's name and its other spellings, separated by spaces, as ``name_key`` writes them."""
    form: str
    """``wai``, ``spar`` for the rows of ``scene_qa``, or a key of ``npz_frames.FORMS``."""
    facts: SceneFacts
    coding: DepthCoding = DepthCoding()  # noqa: RUF009
    masks: Mapping[str, MaskRule] = field(default_factory=dict)
    """The masks of the depth map, by their subfolder or WAI modality."""
    levels: int = 1
    """The number of folder levels from the dataset's own folder down to a scene."""
    path: str | None = None
    """A regular expression that is found in the full path of this dataset's scenes, and in no other of the
    same form. It is empty if no other dataset has the form."""
    frames: str | None = None
    """A regular expression that matches the frames' names in this dataset, and in no other of its form."""
    marker: str | None = None
    """A path, relative to a scene, that exists only in this dataset."""
    splits: Mapping[str, str] = field(default_factory=dict)
    """For each split, a regular expression that the end of a scene's path must match."""
    bad_scene: str | None = None
    """A scene that the dataset's lists of splits name, but that is not fit for use."""
    pixel_centre: float = 0.0
    integer_scale: float = 1000.0
    """The number of units per metre in depth that is stored as integers."""
    float_scale: float = 1.0
    """The number of units per metre in depth that is stored as floats."""
    pose_scale: float = 1.0
    """The number of units per metre in poses."""
    scale_file: str | None = None
    """A JSON file beside the scenes with each scene's units per millimetre, for both depth and poses."""
    invalid_file: str | None = None
    """An HDF5 file beside the scenes that lists the frames to leave out."""
    has_rig: bool = False
    """Whether a folder holds the frames of several cameras, named ``<frame>_<camera>``."""
    swaps_world_axes: bool = False
    """Whether the world's x and y are exchanged, which makes the dataset's left-handed world right-handed."""
    has_shifted_intrinsics: bool = False
    """Whether the intrinsics may hold f, cx and cy in the places of fx, fy and cx."""
    predicted_depth: str | None = None
    """The WAI modality of the depth, if the dataset has no measured depth."""

    @property
    def name(self) -> str:
        """The name that documents and messages use."""
        return self.names.split()[0]


_VIDEO = SceneFacts(is_metric=True)
_PHOTOS = SceneFacts(is_metric=True, is_ordered=False)
_RENDERED_VIDEO = SceneFacts(is_metric=True, is_synthetic=True)
_RENDERED_VIEWS = SceneFacts(is_metric=True, is_synthetic=True, is_ordered=False)
_UNSCALED_VIDEO = SceneFacts()
_UNSCALED_PHOTOS = SceneFacts(is_ordered=False)
_UNSCALED_RENDERS = SceneFacts(is_synthetic=True, is_ordered=False)

_SKY = {"sky_mask": MaskRule(keeps=False, threshold=126, is_sky=True)}
_OUTLIERS = {"outlier_mask": MaskRule(keeps=False, threshold=126)}
_WITHIN_80 = DepthCoding(1, far=80)
_SKY_THEN_98 = DepthCoding(sky=1000, percentile=98)

_WAI_SKY = {"skymask": MaskRule(keeps=False, is_sky=True)}
_MOGE = {"pred_mask/moge2": MaskRule(is_sky=True)}
_CONFIDENT = {"depth_confidence/mvsanywhere": MaskRule(threshold=0.25)}
_CUT_AT_95 = DepthCoding(percentile=95, percentile_of="all")
_EMPTY_SKY_AND_95 = replace(_CUT_AT_95, is_empty_sky=True)

# fmt: off
PRESETS = (
    Preset("3dkb 3dkenburns threedkenburns", "folders", _UNSCALED_RENDERS, DepthCoding(far=20),
           float_scale=1000, pixel_centre=0.5),
    Preset("arkitscenes arkitsceneshighres", "arkitscenes", _VIDEO, levels=2, path="",
           splits={"test": "(Test|Validation)/[^/]+"}),
    Preset("bedlam", "folders", _RENDERED_VIDEO, DepthCoding(far=200), pixel_centre=0.5,
           path=r"/\d{8}_[^/]*_seq_\d{6}$", splits={"train": BEDLAM_TRAINING}),
    Preset("blendedmvs", "flat", _UNSCALED_PHOTOS, path="/[0-9a-f]{24}$"),
    Preset("co3d co3dv2 cop3d", "co3d", _UNSCALED_VIDEO, levels=2, path=""),
    Preset("dl3dv", "folders", _UNSCALED_VIDEO, DepthCoding(percentile=98), _SKY | _OUTLIERS,
           pixel_centre=0.5, levels=3, path="/[0-9a-f]{64}/dense$", marker="outlier_mask"),
    Preset("dynamicreplica", "folders", _RENDERED_VIDEO, pixel_centre=0.5, levels=3,
           path=r"/[0-9a-f]{6}-\d+_obj[^/]*/(left|right)$"),
    Preset("eden", "folders", _RENDERED_VIEWS),
    Preset("hoi4d", "folders", _PHOTOS),
    Preset("hypersim", "suffixed", _RENDERED_VIDEO, pixel_centre=0.5, levels=2, path=r"/ai_\d+_\d+/cam_\d+$"),
    Preset("irs", "folders", _RENDERED_VIEWS, DepthCoding(far=200), pixel_centre=0.5),
    Preset("mapfree", "folders", _VIDEO, DepthCoding(far=400, percentile=98, percentile_of="near"), _SKY,
           pixel_centre=0.5, levels=2, path=r"/s\d{5}/dense\d$"),
    Preset("megadepth", "flat", _UNSCALED_PHOTOS, levels=2, frames=r".+\.jpe?g",
           splits={"train": "(?!0015|0022)[^/]+/[^/]+", "val": "(0015|0022)/[^/]+"}),
    Preset("mp3d matterport3d", "folders", _PHOTOS, marker="overlap.npy"),
    Preset("mvimgnet", "folders", _UNSCALED_VIDEO, pixel_centre=0.5, has_shifted_intrinsics=True),
    Preset("mvssynth", "folders", SceneFacts(is_synthetic=True), DepthCoding(far=1000, percentile=98)),
    Preset("omniobject3d", "folders", _UNSCALED_RENDERS, pixel_centre=0.5, marker="../scale.json",
           scale_file="scale.json"),
    Preset("pointodyssey", "folders", _RENDERED_VIDEO, DepthCoding(far=1000), levels=2,
           splits={"train": POINT_ODYSSEY_TRAINING}),
    Preset("realestate10k re10k", "folders", _UNSCALED_VIDEO, pixel_centre=0.5),
    Preset("scannet", "folders", _VIDEO, levels=2, path=r"/scene\d{4}_\d\d$"),
    Preset("scannetpp scannetppv2", "scannetpp", _VIDEO, pixel_centre=0.5,
           frames=r"DSC\d{5}|frame_\d{6}"),
    Preset("smartportraits", "folders", _PHOTOS),
    Preset("spring", "folders", _RENDERED_VIDEO),
    Preset("synscapes", "folders", _RENDERED_VIEWS, DepthCoding(far=200), _SKY, levels=0),
    Preset("tartanair", "suffixed", _RENDERED_VIDEO, _SKY_THEN_98, levels=3, path=r"/(Easy|Hard)/P\d+$"),
    Preset("uasol", "folders", _VIDEO, DepthCoding(far=20)),
    Preset("unreal4k unrealstereo4k", "unreal4k", _RENDERED_VIDEO, _SKY_THEN_98, levels=2, path="",
           swaps_world_axes=True),
    Preset("urbansyn", "folders", _RENDERED_VIEWS, DepthCoding(far=200), _SKY, levels=0),
    Preset("vkitti2 vkitti virtualkitti2", "suffixed", _RENDERED_VIDEO, DepthCoding(sky=655),
           integer_scale=100, levels=3, path="/Camera_[01]$",
           splits={"train": "(?!Scene20)[^/]+/[^/]+/[^/]+", "test": "Scene20/[^/]+/[^/]+"}),
    Preset("waymo", "flat", _VIDEO, frames=r"\d{5}_[1-5]", has_rig=True, invalid_file="invalid_files.h5"),
    Preset("wildrgbd", "wildrgbd", _VIDEO, levels=3, path="", bad_scene="box/scenes/scene_257"),

    Preset("aerialmegadepth", "wai", _PHOTOS, masks=_MOGE),
    Preset("ase asev2", "wai", _RENDERED_VIDEO),
    Preset("blendedmvs", "wai", _UNSCALED_PHOTOS, masks=_MOGE),
    Preset("dl3dv", "wai", _UNSCALED_VIDEO, masks=_CONFIDENT | _MOGE,
           predicted_depth="pred_depth/mvsanywhere"),
    Preset("dynamicreplica", "wai", _RENDERED_VIEWS),
    Preset("eth3d", "wai", _PHOTOS),
    Preset("megadepth", "wai", _UNSCALED_PHOTOS, masks=_MOGE),
    Preset("mpsd", "wai", _PHOTOS, masks=_MOGE),
    Preset("mvssynth", "wai", _RENDERED_VIDEO, _EMPTY_SKY_AND_95),
    Preset("paralleldomain4d", "wai", _RENDERED_VIEWS, _EMPTY_SKY_AND_95),
    Preset("sailvos3d", "wai", _RENDERED_VIDEO, _EMPTY_SKY_AND_95),
    Preset("scannetpp scannetppv2", "wai", _VIDEO),
    Preset("spring", "wai", _RENDERED_VIEWS, masks=_WAI_SKY | _MOGE),
    Preset("tav2wb tartanairv2wb", "wai", _RENDERED_VIEWS, _CUT_AT_95, _MOGE),
    Preset("unreal4k unrealstereo4k", "wai", _RENDERED_VIEWS, _EMPTY_SKY_AND_95),

    Preset("scannet", "spar", _PHOTOS, _WITHIN_80),
    Preset("scannetpp", "spar", _PHOTOS, _WITHIN_80),
    Preset("matterport3d", "spar", _PHOTOS, replace(_WITHIN_80, percentile=98), integer_scale=4000),
    Preset("3rscan", "spar", _PHOTOS, _WITHIN_80),
    Preset("structured3d", "spar", _RENDERED_VIEWS, _WITHIN_80, pose_scale=1000),
)
# fmt: on
"""The known datasets. A WAI scene that holds the frames of several cameras is not in time order."""

UNKNOWN_NPZ = Preset(
    "unknown",
    "",
    SceneFacts(),
    DepthCoding(far=1000),
    {"sky_mask": MaskRule(keeps=False, is_sky=True), "outlier_mask": MaskRule(keeps=False)},
)
"""How to read an unknown dataset in CUT3R's form. Masks are applied where they exist."""
UNKNOWN_WAI = Preset("unknown", "wai", SceneFacts(), masks=_WAI_SKY | _MOGE)
"""How to read an unknown dataset in WAI. Masks are applied where they exist."""

_PROCESSED = re.compile("(?:pre)?processed")


@lru_cache
def name_key(name: str) -> str:
    """Returns a dataset's name in lower case without punctuation, so ``ScanNet++`` becomes ``scannetpp``."""
    return re.sub("[^a-z0-9]", "", name.lower().replace("+", "p"))


def preset_named(name: str | None, form: str) -> Preset | None:
    """Returns the preset of this form that has ``name`` as one of its spellings, or None."""
    key = name_key(name or "")
    return next((preset for preset in PRESETS if preset.form == form and key in preset.names.split()), None)


def preset_of_folder(scene: Path, form: str, frame_names: Sequence[str] = ()) -> Preset | None:
    """Returns the preset of this form that a scene's path, frames or other files point to, or None.

    The name of the dataset's folder, such as ``processed_waymo``, is tried first.
    """
    unpacked = Path(as_unpacked(str(scene.absolute())))
    presets = [preset for preset in PRESETS if preset.form == form]
    for preset in presets:
        if len(unpacked.parts) > preset.levels and _names_folder(preset, unpacked.parts[-1 - preset.levels]):
            return preset
    for preset in presets:
        if preset.path is not None and re.search(preset.path, unpacked.as_posix()):
            return preset
        if preset.frames and frame_names and all(re.fullmatch(preset.frames, name) for name in frame_names):
            return preset
    return next(
        (preset for preset in presets if preset.marker and exists(beside(scene, preset.marker))), None
    )


def beside(scene: Path, path: str) -> Path:
    """Returns a path relative to a scene. Its ``..`` does not follow a link to the scene's folder."""
    return Path(os.path.normpath(scene.absolute() / path))


def chosen_preset(
    scene: Path, named: Preset | None, found: Preset | None
) -> tuple[Preset | None, tuple[Notice, ...]]:
    """Returns the preset that ``dataset`` names, or else the one that the files point to, and any notice."""
    if not (named and found) or named is found:
        return named or found, ()
    message = (
        f"{scene} looks like a scene of {found.name}, but `dataset` names {named.name}, so it is read with "
        f"the units, masks and depth cuts of {named.name}."
    )
    return named, (Notice("dataset differs from its files", message),)


def _names_folder(preset: Preset, folder_name: str) -> bool:
    key, is_marked = _PROCESSED.subn("", name_key(folder_name))
    names = tuple(preset.names.split())
    return key in names or (bool(is_marked) and key.startswith(names))
