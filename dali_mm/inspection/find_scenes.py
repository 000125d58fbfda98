"""Finds scenes for ``dali-mm init``, and the recipe keys under which their views fit one another."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from dali_mm.core.scene import Scene
from dali_mm.errors import DataError, Error
from dali_mm.inspection.descriptions import descriptions, possible_poses, why_depth_is_unread
from dali_mm.inspection.diagnosis import Verdict, diagnose
from dali_mm.inspection.file_groups import has_pictures
from dali_mm.inspection.proposal import Proposal, open_source
from dali_mm.media.depth import whole_depth
from dali_mm.sources.scenes.frames import typical_camera
from dali_mm.sources.scenes.layouts import LAYOUTS, layout_of_file, recognised_scenes
from dali_mm.sources.scenes.source import UNKNOWN_INTRINSICS, stray_folders
from dali_mm.storage.tree import Walk, is_folder
from dali_mm.util.plurals import counted

_TRIED_FOLDERS = 200
_TRIED_SCENES = 8
_COMPARED_SCENES = 4
_KITTI_DEPTH = re.compile("(?i)kitti|proj_depth|groundtruth_depth")
_KITTI_DEPTH_SCALE = 256


def known_scenes(path: Path) -> Proposal | None:
    """Returns a proposal for the scenes of known layouts at a path, or None if there are none."""
    if is_folder(path):
        layouts = Counter(recognised_scenes(path, LAYOUTS).values())
    else:
        file_layout = layout_of_file(path.name)
        layouts = Counter([file_layout.dataset] if file_layout else [])
    if not layouts:
        return None
    summary = ", ".join(
        f"{counted(count, 'scene')} of layout {name}" for name, count in layouts.most_common()
    )
    proposal, _ = _fit_to_first_scene(Proposal({"kind": "scenes", "path": path}, summary))
    return proposal


def described_scenes(path: Path) -> Proposal | None:
    """Returns a proposal with a guessed ``layout``, or None if no folder at the path can be described.

    The guess comes from the best of the first few folders that can be described, because the folders of one
    dataset are mostly alike.
    """
    if not (first_folders := _described_folders(path)):
        return None
    folder, layouts = max(
        first_folders,
        key=lambda pair: ("poses" in pair[1][0], len(pair[1][0].keys() & {"depth", "intrinsics"})),
    )
    if "poses" not in layouts[0]:
        return _single_views(Proposal({"kind": "scenes", "path": path, "layout": layouts[0]}, ""), folder)
    results = {
        index: _fit_to_first_scene(Proposal({"kind": "scenes", "path": folder, "layout": candidate}, ""))
        for index, candidate in enumerate(layouts)
    }
    # A tie goes to the likelier description.
    layout = layouts[
        max(results, key=lambda index: (results[index][0].is_ready, round(results[index][1], 2)))
    ]
    proposal = Proposal({"kind": "scenes", "path": path, "layout": layout}, "")
    proposal.summary = f"{counted(len(open_source(proposal.source)), 'scene')} of no known layout"
    proposal.comments["layout"] = "Guessed from the names of the files."
    if "depth" not in layout and (cause := why_depth_is_unread(folder)):
        proposal.doubts.append(f"it is read without depth: {cause}")
    return _fit_to_first_scene(proposal)[0]


def why_no_scenes(path: Path) -> str:
    """Returns how far the search for scenes went below a folder in which it found none."""
    folders = list(islice(_folders_with_pictures(Walk(path, enters_zips=True)), _TRIED_FOLDERS + 1))
    text = "Known layouts were looked for at every depth and in zips, but not in a zip inside a zip"
    if len(folders) > _TRIED_FOLDERS:
        text += f". Others were looked for in the first {_TRIED_FOLDERS} folders with pictures"
        text += f", up to {folders[-2]}"
    else:
        text += ". So were others"
    cause = next(filter(None, map(why_depth_is_unread, folders[:_COMPARED_SCENES])), None)
    return f"{text}. {cause}" if cause else text


def _described_folders(path: Path) -> list[tuple[Path, list[dict[str, Any]]]]:
    """Returns the first few folders at any depth that can be described, each with its candidates."""
    for enters_zips in (False, True):
        folders = _folders_with_pictures(walk := Walk(path, enters_zips=enters_zips))
        described = ((folder, list(descriptions(folder))) for folder in islice(folders, _TRIED_FOLDERS))
        found = list(islice((pair for pair in described if pair[1]), _COMPARED_SCENES))
        if found or not walk.passed_zips:
            break
    return found


def _folders_with_pictures(walk: Walk) -> Iterator[Path]:
    with suppress(DataError):
        yield from filter(has_pictures, walk)


def _single_views(proposal: Proposal, folder: Path) -> Proposal:
    """Completes the proposal for images with depth and without poses, whose geometry nothing can confirm."""
    source, layout = proposal.source, proposal.source["layout"]
    proposal.has_single_views = True
    proposal.comments["layout"] = "Guessed from the names of the files. Add `poses` if there are any."
    if "intrinsics" not in layout:
        source["intrinsics"] = UNKNOWN_INTRINSICS
        proposal.comments["intrinsics"] = "Give [fx, fy, cx, cy] if you know them."
        proposal.doubts.append(
            "no file gives the intrinsics, so each image gets a typical camera; its depth is right, but its "
            "intrinsics and points are not"
        )
    try:
        frame = _opened_scenes(source)[0].frames[0]
        assert frame.depth
        stored, scale = whole_depth(frame.depth), frame.depth.coding.scale
        if stored.dtype == np.uint16 and _KITTI_DEPTH.search(f"{folder.name}/{layout['depth']}"):
            source["depth_scale"] = scale = _KITTI_DEPTH_SCALE
            proposal.comments["depth_scale"] = "KITTI's units in a metre."
        proposal.summary = (
            f"{counted(len(open_source(source)), 'image')} with depth and without poses; the first is "
            f"{frame.colour.size} with {frame.depth.size} depth"
        )
    except Error as error:
        proposal.summary, proposal.is_ready = "images with depth and without poses", False
        proposal.doubts.append(str(error))
        return proposal
    valid = stored[stored > 0]
    extent = f"{valid.min() / scale:.3g} to {valid.max() / scale:.3g} m" if len(valid) else "no valid depth"
    proposal.doubts.append(
        f"single views cannot confirm the unit of depth; at {scale:g} to a metre, the first has {extent}. "
        "If that is wrong, set `depth_scale`, and if it is right, `metric: true`"
    )
    if names := possible_poses(folder, layout):
        proposal.doubts.append(
            f"no poses were recognised in {', '.join(names)}; describe them if there are any"
        )
        proposal.is_ready = False
    return proposal


def _fit_to_first_scene(proposal: Proposal) -> tuple[Proposal, float]:
    """Adds the keys that make the first scene's views fit, and returns the proposal and their agreement.

    The agreement is -1 if no scene can be opened.
    """
    try:
        (scene, *others), has_intrinsics = _some_scenes(proposal.source)
    except Error as error:
        proposal.doubts.append(str(error))
        proposal.is_ready = False
        return proposal, -1
    frame = scene.frames[0]
    verdict = diagnose(scene, has_intrinsics=has_intrinsics)
    depth = f"{frame.depth.size} depth" if frame.depth else "no depth"
    proposal.summary += (
        f"; the first has {counted(len(scene.frames), 'frame')} of {frame.colour.size} with {depth}"
    )
    if (
        verdict.correction
        and has_intrinsics
        and any(diagnose(other).kind == "consistent" for other in others)
    ):
        verdict = Verdict(
            "inconsistent", "some scenes need a correction that others do not; `dali-mm check` names them"
        )
    _apply_verdict(proposal, verdict)
    if not has_intrinsics:
        proposal.is_ready &= verdict.kind in ("consistent", "fault")
        origin = "estimated from the views" if proposal.is_ready else "only a guess"
        proposal.comments["intrinsics"] = f"fx, fy, cx, cy: {origin}. Replace them with your camera's values."
        proposal.doubts.append(f"no file gives the intrinsics, so those in the recipe are {origin}")
    if strays := stray_folders(open_source(proposal.source)):
        proposal.doubts.append(
            "these folders are left out because they have another layout or lack a file: "
            f"{', '.join(map(str, strays[:5]))}"
        )
    fit = verdict.corrected or verdict.fit
    return proposal, fit.agreement if fit else 0


def _apply_verdict(proposal: Proposal, verdict: Verdict) -> None:
    if verdict.fit and verdict.corrected:
        proposal.source |= verdict.correction
        faults = ", ".join(verdict.faults)
        proposal.comments |= dict.fromkeys(verdict.correction, "Found by reprojection.")
        proposal.doubts.append(
            f"its views agree within {verdict.corrected.error:.2%} after correcting for: {faults}"
        )
    elif verdict.kind == "consistent" and verdict.fit:
        proposal.summary += f", and its views agree within {verdict.fit.error:.2%}"
    else:
        proposal.doubts.append(f"its poses could not be confirmed: {verdict.reason}")
        proposal.is_ready = verdict.kind != "inconsistent"


def _some_scenes(source: dict[str, Any]) -> tuple[list[Scene], bool]:
    """Returns a few of the source's scenes, and whether they have intrinsics.

    If they have none, typical intrinsics are added to ``source`` in place.
    """
    try:
        return _opened_scenes(source), True
    except DataError:
        # Retry with dummy intrinsics. An error that has any other cause is raised again here.
        size = _opened_scenes(source | {"intrinsics": (1, 1, 0, 0)})[0].frames[0].camera.size
    camera = typical_camera(size)
    source["intrinsics"] = (camera.fx, camera.fy, camera.cx, camera.cy)
    return _opened_scenes(source), False


def _opened_scenes(source: dict[str, Any]) -> list[Scene]:
    """Returns a few evenly spaced scenes that can be read. Raises the first error if there are none."""
    opened, scenes, errors = open_source(source), [], []
    for row in range(0, len(opened), -(-len(opened) // _TRIED_SCENES)):
        try:
            scene = opened.sample(row).geometry
            assert isinstance(scene, Scene)
            scene.frames[0]  # Raises DataError if the first frame cannot be read.
        except DataError as error:
            errors.append(error)
        else:
            scenes.append(scene)
    if not scenes:
        raise errors[0]
    return scenes[:: -(-len(scenes) // _COMPARED_SCENES)]
