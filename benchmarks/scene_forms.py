"""Times the forms in which a scene can be kept against the same scene as a plain folder.

Every form holds the same ray-cast frames of 640x480, with 16-bit PNG depth. The figures are CPU time.
"""

import argparse
import json
import os
import re
import shutil
import tempfile
import time
import zipfile
from itertools import islice
from pathlib import Path

import av
import numpy as np
import torch
from PIL import Image

import dali_mm
from dali_mm.demo.room import Room, walk
from dali_mm.geometry.camera import Camera, Size
from dali_mm.inspection.proposal import open_source
from dali_mm.media.frame_cache import read_cached_frames

CAMERA = Camera(520, 520, 319.5, 239.5, Size(640, 480))
DISTINCT = 30
"""The camera walks to and fro over this many frames, whose files are linked and not copied."""
INPUTS = {"small": (1, 30), "long": (1, 1500), "many": (600, 30)}
"""The number of scenes, and of frames in each. A source keeps 512 scenes open."""
KEY_FRAME_GAPS = (10, 250)
LAYOUT = {"colour": "rgb/*.jpg", "depth": "depth/*.png", "poses": "poses.txt", "intrinsics": "K.txt"}
CLIPS_IN_A_CHUNK = 20
WARM_UP_STEPS = 3


def shot_of(frame):
    return DISTINCT - 1 - abs(frame % (2 * DISTINCT - 2) - DISTINCT + 1)


def write_scene(folder, frames):
    """Writes a scene with images and videos, and returns its poses, colours and depths."""
    random = np.random.default_rng(0)
    room, poses = Room.draw(random), walk(600, random)[:DISTINCT]
    shots = [room.cast(CAMERA, pose) for pose in poses]
    shots = [(colour, np.round(1000 * depth).astype(np.uint16)) for colour, depth in shots]
    for index, (kind, suffix) in enumerate((("rgb", "jpg"), ("depth", "png"))):
        (folder / kind).mkdir(parents=True)
        for frame in range(frames):
            if frame < DISTINCT:
                Image.fromarray(shots[frame][index]).save(folder / f"{kind}/{frame}.{suffix}", quality=90)
            else:
                os.link(folder / f"{kind}/{shot_of(frame)}.{suffix}", folder / f"{kind}/{frame}.{suffix}")
    order = [*map(shot_of, range(frames))]
    np.savetxt(folder / "poses.txt", poses[order].reshape(-1, 16))
    np.savetxt(folder / "K.txt", CAMERA.matrix())
    for gap in KEY_FRAME_GAPS:
        with av.open(str(folder / f"{gap}.mp4"), "w") as file:
            options = {"g": str(gap), "crf": "20", "preset": "veryfast"}
            stream = file.add_stream("libx264", 30, options=options, width=640, height=480)
            for index in order:
                file.mux(stream.encode(av.VideoFrame.from_ndarray(shots[index][0], "rgb24")))
            file.mux(stream.encode())
    return poses[order], [shots[index][0] for index in order], [shots[index][1] for index in order]


def zipped(scene, method, copies):
    folder = scene.parent.with_name(f"zips-{method}")
    folder.mkdir()
    with zipfile.ZipFile(folder / "0.zip", "w", method, compresslevel=1) as file:
        for path in sorted(scene.rglob("*.*")):
            file.write(path, path.relative_to(scene))
    for copy in range(1, copies):
        os.link(folder / "0.zip", folder / f"{copy}.zip")
    return folder


def chunks(folder, poses, files, scenes):
    """Writes pixelSplat's form, and returns the source that the manual's class reads."""
    manual = (Path(__file__).parent.parent / "docs/extending.md").read_text()
    exec(re.search(r"### Scenes in your own files.*?```python\n(.*?)```", manual, re.DOTALL)[1], {})
    folder.mkdir()
    intrinsics = np.tile([CAMERA.fx / 640, CAMERA.fy / 480, 0.5, 0.5, 0, 0], (len(poses), 1))
    cameras = torch.tensor(np.hstack([intrinsics, np.linalg.inv(poses)[:, :3].reshape(-1, 12)])).float()
    index = {str(scene): f"{scene // CLIPS_IN_A_CHUNK}.torch" for scene in range(scenes)}
    for file in set(index.values()):
        clips = [{"key": key, "cameras": cameras} for key in index if index[key] == file]
        for clip in clips:
            clip["images"] = [torch.tensor(np.frombuffer(data, np.uint8)) for data in files]
        torch.save(clips, folder / file)
    (folder / "index.json").write_text(json.dumps(index))
    convention = {"pose_direction": "world_to_camera", "pixel_centre": 0.5}
    size = {"width": 1, "height": 1}
    return {"kind": "re10k", "path": folder / "index.json", "intrinsics_size": size, **convention}


def comparisons(root, scenes, frames):
    """Returns groups of sources by name. The first of each group is the plain folder."""
    scene = root / "folders/0"
    poses, colours, depths = write_scene(scene, frames)
    for copy in range(1, scenes):
        shutil.copytree(scene, scene.with_name(str(copy)), copy_function=os.link)
    stored, deflated = (
        zipped(scene, method, scenes) for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    )
    jpegs = [(scene / f"rgb/{frame}.jpg").read_bytes() for frame in range(frames)]
    pngs = [(scene / f"depth/{frame}.png").read_bytes() for frame in range(frames)]

    def folders(path=scene.parent, **layout):
        return {"kind": "scenes", "path": path, "layout": LAYOUT | layout}

    def held(kind, **images):
        row = {"poses": poses, "intrinsics": np.tile(CAMERA.matrix(), (frames, 1, 1)), **images}
        rows = [row | {"name": str(copy)} for copy in range(scenes)]
        dali_mm.register_source(kind, form="scenes")(lambda path: rows)
        return {"kind": kind, "path": root}

    return [
        {
            "folder": folders(),
            "stored zip": folders(stored),
            "deflated zip": folders(deflated),
            **{f"video, key frame every {gap}": folders(colour=f"{gap}.mp4") for gap in KEY_FRAME_GAPS},
            "the second video with a frame cache": folders(colour="250.mp4")
            | {"frame_cache": root / "frames"},
            "the first video in a stored zip": folders(stored, colour="10.mp4"),
            "the first video in a deflated zip": folders(deflated, colour="10.mp4"),
            "registered bytes": held("bytes", colours=jpegs, depths=pngs),
            "registered arrays": held("arrays", colours=colours, depths=depths),
        },
        {
            "folder without depth": folders(depth=None),
            "chunks": chunks(root / "chunks", poses, jpegs, scenes),
        },
        {"folder, one view": folders(), "no poses, one view": folders(poses=None)},
    ]


def fill_cache(source):
    """Extracts the frames of each video, as the first epoch would."""
    scenes, start = open_source(source), time.process_time()
    for row in range(len(scenes)):
        frames = scenes.sample(row).geometry.frames
        read_cached_frames([frames[0].colour])
    each = 1000 * (time.process_time() - start) / len(scenes) / len(frames)
    print(f"  (to fill the frame cache took {each:.1f} ms a frame)")


def measure(source, views, steps, render):
    """Returns the CPU seconds up to the first batch, and the CPU milliseconds for each later view."""
    recipe = {"format": "views", "packing": {"max_images": 48}, "sources": [source]}
    recipe["views"] = {"size": 518, "count": views, "aspect": 0.75}
    start = time.process_time()
    with dali_mm.Loader(recipe, device="cpu", render=render, num_threads=1, prefetch=1) as loader:
        next(loader)
        first = time.process_time() - start
        list(map(len, islice(loader, WARM_UP_STEPS)))
        start = time.process_time()
        count = sum(views * len(batch.samples) for batch in islice(loader, steps))
        return first, 1000 * (time.process_time() - start) / count


def compare(group, arguments):
    """Prints each source's best of a few rounds, since whatever runs first pays for fresh memory."""
    views = 1 if "one view" in next(iter(group)) else 8
    for source in group.values():
        if "frame_cache" in source:
            fill_cache(source)
    rounds = [
        [measure(source, views, arguments.steps, arguments.render) for source in group.values()]
        for _ in range(arguments.rounds)
    ]
    best = np.min(rounds, axis=0)
    for form, (first, each) in zip(group, best, strict=True):
        print(f"  {form:35} {first:5.1f} s to start {each:6.2f} ms a view {each / best[0, 1]:5.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=list(INPUTS))
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--render", choices=("host", "dali"), default="host")
    arguments = parser.parse_args()
    os.environ["DALI_MM_PROCESSES"] = "0"  # The time of a helper process would not be counted.
    torch.set_num_threads(1)
    for name in arguments.inputs:
        with tempfile.TemporaryDirectory() as root:
            os.environ["DALI_MM_CACHE"] = f"{root}/cache"
            print(f"{name}: {INPUTS[name][0]} scenes of {INPUTS[name][1]} frames")
            for group in comparisons(Path(root), *INPUTS[name]):
                compare(group, arguments)


if __name__ == "__main__":
    main()
