"""BlendedMVS: ``blended_images/X.jpg``, ``rendered_depth_maps/X.pfm`` and ``cams/X_cam.txt``."""

from dali_mm.core.scene import SceneFacts
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Floats
from dali_mm.geometry.conventions import Convention
from dali_mm.sources.scenes.files.file_reader import FileReader
from dali_mm.sources.scenes.files.folder import DEPTH, IMAGE, Folder
from dali_mm.sources.scenes.files.numbered import numbered
from dali_mm.sources.scenes.files.numbers import is_number, read_lines
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.listing import (
    Entry,
    Listing,
    build_listing,
    camera_of,
    files_of,
    pose_and_camera,
)


def _read_cam(file: str) -> Floats:
    """Returns the pose and intrinsics in a camera file, as 20 numbers.

    The file has a 4x4 pose and a 3x3 intrinsics matrix, each under a title. A depth range follows and is
    ignored.
    """
    numbers = [number for line in read_lines(file) if is_number(line.words[0]) for number in line.numbers]
    if len(numbers) < 25:
        raise DataError(
            f"{file}: needs a 4x4 pose and 3x3 intrinsics, not {len(numbers)} numbers", Reason.BAD_FILE
        )
    return pose_and_camera(numbers[:16], numbers[16:25], file)


def _list_frames(folder: Folder) -> Listing:
    camera_files = numbered(folder, r"#_cam\.txt", "cams")
    kinds = {"colour": numbered(folder, f"#{IMAGE}", "blended_images"), "camera": camera_files}
    if depths := numbered(folder, f"#{DEPTH}", "rendered_depth_maps"):
        kinds["depth"] = depths
    read = FileReader(folder.path, camera_files.values(), _read_cam, 20)

    def entry(number: int) -> Entry:
        colour, camera_file, *depth = files_of(folder, number, **kinds)
        numbers = read(camera_file)
        cached = read.cached(camera_file)
        return Entry(colour, depth[0] if depth else None, numbers[:16], camera_of(numbers), cached=cached)

    all_numbers = sorted({number for files in kinds.values() for number in files})
    return build_listing(((number, number) for number in all_numbers), entry)


LAYOUT = Layout(
    dataset="blendedmvs",
    fits=lambda folder: folder.has("blended_images") and folder.has("cams"),
    list_frames=_list_frames,
    convention=Convention(pose_direction="world_to_camera"),
    facts=SceneFacts(is_ordered=False),
)
