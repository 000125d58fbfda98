"""The ray-cast room as a video, as images without poses, and as KITTI keeps its depth."""

import pytest

from tests.support.layouts import line, put, shots, whole

SINGLE_VIEWS = {"colour": "rgb_*.png", "depth": "sync_depth_*.png"}
VIDEO = {"colour": "rgb.mp4", "depth": "depth/*.png", "poses": "path.txt", "intrinsics": "K.txt"}
KITTI_DRIVE = "2011_09_26/2011_09_26_drive_0001_sync"


def put_video(path, images):
    """Without loss, and with a key frame at every third."""
    av = pytest.importorskip("av")
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264rgb", 10, options={"qp": "0", "g": "3", "preset": "ultrafast"})
        (stream.codec_context.height, stream.codec_context.width), stream.codec_context.pix_fmt = (
            images[0].shape[:2],
            "rgb24",
        )
        for image in images:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        file.mux(stream.encode())


def video_scene(folder, first=0):
    put_video(folder / "rgb.mp4", [shot.colour for shot in shots()])
    for number, shot in enumerate(shots(), first):
        put(folder / f"depth/{number:06}.png", whole(shot.depth))
    put(folder / "path.txt", [shot.pose.ravel() for shot in shots()])
    put(folder / "K.txt", shots()[0].k)
    return folder


def single_views(folder):
    """Named as in the usual export of NYUv2."""
    for number, shot in enumerate(shots()):
        put(folder / f"rgb_{number:05}.png", shot.colour)
        put(folder / f"sync_depth_{number:05}.png", whole(shot.depth))
    return folder


def kitti_drive(root, depth_root=None):
    """The first frame has no depth, like the first five of a real drive."""
    drive = root / KITTI_DRIVE
    depths = depth_root / drive.name if depth_root else drive
    for number, shot in enumerate(shots()):
        put(drive / f"image_02/data/{number:010}.png", shot.colour)
        if number:
            put(depths / f"proj_depth/groundtruth/image_02/{number:010}.png", whole(shot.depth, 256))
    projection = [value for row in shots()[0].k for value in (*row, 0.2)]
    other = line("P_rect_00:", *[2 * value for value in projection])
    text = f"calib_time: 09-Jan-2012 13:57:47\n{other}{line('P_rect_02:', *projection)}"
    put(drive.parent / "calib_cam_to_cam.txt", text)


def kitti_selection(folder):
    for number, shot in enumerate(shots()):
        name = f"2011_09_26_drive_{number // 2:04}_sync_{{}}_{number % 2:010}_image_02"
        put(folder / f"image/{name.format('image')}.png", shot.colour)
        put(folder / f"groundtruth_depth/{name.format('groundtruth_depth')}.png", whole(shot.depth, 256))
        put(folder / f"intrinsics/{name.format('image')}.txt", shot.k.ravel()[None])
