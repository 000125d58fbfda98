"""Finds scenes for ``dali-mm init``, and the recipe keys under which their views fit one another."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from dali_mm.core.scene import Scene
from dali_mm.errors import DataError, Error
from dali_mm.inspection.descriptions import descriptions, why_depth_is_unread
from dali_mm.inspection.diagnosis import Verdict, diagnose
from dali_mm.inspection.proposal import Proposal, open_source
from dali_mm.sources.scenes.layouts import LAYOUTS, layout_of_file, recognised_scenes
from dali_mm.sources.scenes.source import stray_folders
from dali_mm.storage.files import list_folder
from dali_mm.util.plurals import counted

_USUAL_FOCAL = 0.85
"""A typical focal length, as a fraction of the image's longer side."""
_TRIED_SCENES = 8
_COMPARED_SCENES = 4
_TRIED_FOLDERS = 200


def known_scenes(path: Path) -> Proposal | None:
    """Returns a proposal for the scenes of known layouts at a path, or None if there are none."""
    if path.is_dir():
        layouts = Counter(name for name in recognised_scenes(path, LAYOUTS).values())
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
    described = ((folder, list(descriptions(folder))) for folder in islice(_folders(path), _TRIED_FOLDERS))
    first_folders = list(
        islice(((folder, layouts) for folder, layouts in described if layouts), _COMPARED_SCENES)
    )
    if not first_folders:
        return None
    folder, layouts = max(first_folders, key=lambda pair: len(pair[1][0].keys() & {"depth", "intrinsics"}))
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
        width, height = _opened_scenes(source | {"intrinsics": (1, 1, 0, 0)})[0].frames[0].camera.size
    focal = round(_USUAL_FOCAL * max(width, height))
    source["intrinsics"] = (focal, focal, (width - 1) / 2, (height - 1) / 2)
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


def _folders(path: Path, depth: int = 4) -> Iterator[Path]:
    yield path
    if not depth:
        return
    with suppress(DataError):
        for entry in list_folder(path):
            if entry.is_dir():
                yield from _folders(Path(entry.path), depth - 1)
