"""Finds scenes for ``init``, and the reading of their files under which their views fit."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from dali_mm.core.sample import Scene
from dali_mm.errors import DataError, Error
from dali_mm.inspection.descriptions import descriptions, unread_depth
from dali_mm.inspection.diagnosis import Verdict, diagnose
from dali_mm.inspection.found import Found, counted, open_source
from dali_mm.sources.scenes.layouts import LAYOUTS, MAX_FOLDER_DEPTH, find_scenes, layout_of_file, recognise
from dali_mm.storage.files import list_folder

_USUAL_FOCAL = 0.85
"""In widths of the image."""
_TRIED_SCENES = 8
_COMPARED_SCENES = 4
_TRIED_FOLDERS = 200


def known_scenes(path: Path) -> Found | None:
    if path.is_dir():
        layouts = Counter(str(recognise(folder, LAYOUTS)) for folder in find_scenes(path, LAYOUTS))
    else:
        layouts = Counter([own.dataset] if (own := layout_of_file(path.name)) else [])
    if not layouts:
        return None
    summary = ", ".join(
        f"{counted(count, 'scene')} of layout {name}" for name, count in layouts.most_common()
    )
    found, _ = _settled(Found({"kind": "scenes", "path": path}, summary))
    return found


def described_scenes(path: Path) -> Found | None:
    """By the best of the first few folders that can be described, since their neighbours are mostly alike."""
    described = ((folder, list(descriptions(folder))) for folder in islice(_folders(path), _TRIED_FOLDERS))
    few = list(islice(((folder, layouts) for folder, layouts in described if layouts), _COMPARED_SCENES))
    if not few:
        return None
    folder, layouts = max(few, key=lambda pair: len(pair[1][0].keys() & {"depth", "intrinsics"}))
    tried = {
        index: _settled(Found({"kind": "scenes", "path": folder, "layout": one}, ""))
        for index, one in enumerate(layouts)
    }
    # A tie goes to the likelier description.
    layout = layouts[max(tried, key=lambda index: (tried[index][0].is_ready, round(tried[index][1], 2)))]
    found = Found({"kind": "scenes", "path": path, "layout": layout}, "")
    found.summary = f"{counted(len(open_source(found.source)), 'scene')} of no known layout"
    found.comments["layout"] = "Guessed from the names of the files."
    if "depth" not in layout and (cause := unread_depth(folder)):
        found.doubts.append(f"it is read without depth: {cause}")
    return _settled(found)[0]


def _settled(found: Found) -> tuple[Found, float]:
    """With the keys that make its first scene fit, and how well it then does."""
    try:
        (scene, *others), has_intrinsics = _some_scenes(found.source)
    except Error as error:
        found.doubts.append(str(error))
        found.is_ready = False
        return found, -1
    frame, verdict = scene.frames[0], diagnose(scene, has_intrinsics=has_intrinsics)
    depth = f"{frame.depth.size} depth" if frame.depth else "no depth"
    found.summary += (
        f"; the first has {counted(len(scene.frames), 'frame')} of {frame.colour.size} with {depth}"
    )
    if verdict.mend and has_intrinsics and any(diagnose(other).kind == "consistent" for other in others):
        verdict = Verdict("inconsistent", "some scenes need a mend that others do not; `check` names them")
    _apply(found, verdict)
    if not has_intrinsics:
        found.is_ready &= verdict.kind in ("consistent", "fault")
        how = "estimated from the views" if found.is_ready else "a mere guess"
        found.comments["intrinsics"] = f"fx, fy, cx, cy: {how}. Put in your camera's."
        found.doubts.append(f"no file gives the intrinsics, so those in the recipe are {how}")
    if strays := getattr(open_source(found.source), "strays", ()):
        found.doubts.append(
            f"left out, for a layout of their own or a missing file: {', '.join(map(str, strays[:5]))}"
        )
    fit = verdict.mended or verdict.fit
    return found, fit.agreement if fit else 0


def _apply(found: Found, verdict: Verdict) -> None:
    if verdict.fit and verdict.mended:
        found.source |= verdict.mend
        faults = ", ".join(verdict.faults)
        found.comments |= dict.fromkeys(verdict.mend, "Found by reprojection.")
        found.doubts.append(
            f"its views agree within {verdict.mended.error:.2%} once these are mended: {faults}"
        )
    elif verdict.kind == "consistent" and verdict.fit:
        found.summary += f", and its views agree within {verdict.fit.error:.2%}"
    else:
        found.doubts.append(f"its poses could not be confirmed: {verdict.reason}")
        found.is_ready = verdict.kind != "inconsistent"


def _some_scenes(source: dict[str, Any]) -> tuple[list[Scene], bool]:
    """And whether they have intrinsics. If not, ``source`` is given usual ones."""
    try:
        return _opened_scenes(source), True
    except DataError:  # Any other cause is raised again here.
        width, height = _opened_scenes(source | {"intrinsics": (1, 1, 0, 0)})[0].frames[0].camera.size
    source["intrinsics"] = (
        *[round(_USUAL_FOCAL * max(width, height))] * 2,
        (width - 1) / 2,
        (height - 1) / 2,
    )
    return _opened_scenes(source), False


def _opened_scenes(source: dict[str, Any]) -> list[Scene]:
    opened, scenes, errors = open_source(source), [], []
    for row in range(0, len(opened), -(-len(opened) // _TRIED_SCENES)):
        try:
            scene = opened.sample(row).geometry
            assert isinstance(scene, Scene)
            scene.frames[0]
        except DataError as error:
            errors.append(error)
        else:
            scenes.append(scene)
    if not scenes:
        raise errors[0]
    return scenes[:: -(-len(scenes) // _COMPARED_SCENES)]


def _folders(path: Path, depth: int = MAX_FOLDER_DEPTH) -> Iterator[Path]:
    yield path
    with suppress(DataError):
        for entry in list_folder(path) if depth else ():
            if entry.is_dir():
                yield from _folders(Path(entry.path), depth - 1)
