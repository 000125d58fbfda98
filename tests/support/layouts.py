"""One ray-cast room, saved as each dataset has it. The conversions here do not come from the package."""

import gzip
import json
import zipfile
from functools import cache
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from dali_mm.demo.room import Room, walk
from dali_mm.geometry.camera import Camera, Size

FRAMES = 4
FLIP_YZ = np.diag([1.0, -1, -1, 1])


@cache
def shots(k=(130.0, 126.0, 81.0, 58.0), size=(160, 120), frames=FRAMES):
    """Colour, z in metres, a camera-to-world pose and K with pixel centres at integers."""
    random = np.random.default_rng(0)
    room, camera = Room.draw(random), Camera(*k, Size(*size))
    found = []
    for pose in walk(24, random)[: 2 * frames : 2]:
        colour, depth = room.cast(camera, pose)
        found.append(SimpleNamespace(colour=colour, depth=depth, pose=pose, k=camera.matrix()))
    return found


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    suffix = path.suffix.lower()
    if isinstance(content, str):
        path.write_text(content)
    elif isinstance(content, bytes):
        path.write_bytes(content)
    elif suffix == ".json":
        path.write_text(json.dumps(content, default=np.ndarray.tolist, indent=1))
    elif suffix == ".npz":
        np.savez(path, **content)
    elif suffix == ".npy":
        np.save(path, content)
    elif suffix == ".txt":
        np.savetxt(path, content)
    elif suffix == ".exr":
        channels = content if isinstance(content, dict) else {"Y": content}
        pytest.importorskip("OpenEXR").File({}, dict(channels)).write(str(path))
    elif suffix == ".pfm" or content.shape[2:] == (4,):
        cv2.imwrite(str(path), content)
    else:
        Image.fromarray(content).save(path, **{"quality": 100, "subsampling": 0} if suffix == ".jpg" else {})


def whole(depth, scale=1000):
    return np.round(depth * scale).astype(np.uint16)


def seven(pose):
    """tx ty tz qx qy qz qw"""
    return [*pose[:3, 3], *Rotation.from_matrix(pose[:3, :3]).as_quat()]


def line(*values):
    return " ".join(map(str, values)) + "\n"


def tum(folder):
    frames = shots((535.4, 539.2, 320.1, 247.6), (640, 480))
    folder = folder / "rgbd_dataset_freiburg3_desk"
    lists = dict.fromkeys(("rgb", "depth", "groundtruth"), "# a title\n# timestamp filename\n")
    for index, shot in enumerate(frames):
        time = 1305031452.791720 + 0.3 * index
        for kind, at, image in (("rgb", time, shot.colour), ("depth", time + 0.02, whole(shot.depth, 5000))):
            put(folder / f"{kind}/{at:.6f}.png", image)
            lists[kind] += f"{at:.6f} {kind}/{at:.6f}.png\n"
        # The camera passes its true pose at the time of the depth map, turning and moving steadily.
        for late in (-0.002, 0.012, 0.032):
            step = np.eye(4)
            step[:3, :3], step[:3, 3] = cv2.Rodrigues(np.array([0, late - 0.02, 0]))[0], 2 * (late - 0.02)
            lists["groundtruth"] += line(f"{time + late:.6f}", *seven(shot.pose @ step))
    for kind, text in lists.items():
        put(folder / f"{kind}.txt", text)
    return frames


def replica(folder):
    frames = shots((150.0, 150.0, 149.5, 84.5), (300, 170))  # A quarter of the published size.
    for index, shot in enumerate(frames):
        put(folder / f"results/frame{index:06}.jpg", shot.colour)
        put(folder / f"results/depth{index:06}.png", whole(shot.depth, 6553.5))
    put(folder / "traj.txt", [shot.pose.ravel() for shot in frames])
    return frames


def ned(pose):
    """Its columns are forward, right and down."""
    return seven(pose[:, [2, 0, 1, 3]])


def tartanair(folder):
    frames = shots((320.0, 320.0, 320.0, 240.0), (640, 480))
    for index, shot in enumerate(frames):
        put(folder / f"image_left/{index:06}_left.png", shot.colour)
        put(folder / f"depth_left/{index:06}_left_depth.npy", shot.depth)
    put(folder / "pose_left.txt", [ned(shot.pose) for shot in frames])
    return frames


def tartanair_v2(folder):
    frames = shots((320.0, 320.0, 320.0, 320.0), (640, 640))
    for index, shot in enumerate(frames):
        put(folder / f"image_lcam_front/{index:06}_lcam_front.png", shot.colour)
        put(
            folder / f"depth_lcam_front/{index:06}_lcam_front_depth.png", shot.depth[..., None].view(np.uint8)
        )
    put(folder / "pose_lcam_front.txt", [ned(shot.pose) for shot in frames])
    return frames


def redwood(folder):
    log = ""
    for index, shot in enumerate(shots()):
        put(folder / f"image/{index + 1:05}.jpg", shot.colour)
        put(folder / f"depth/{index + 1:05}.png", whole(shot.depth))
        log += line(index, index, index + 1) + "".join(line(*row) for row in shot.pose)
    put(folder / "trajectory.log", log)
    put(folder / "camera.json", {"width": 160, "height": 120, "intrinsic_matrix": shot.k.T.ravel()})
    return shots()


def blender(folder):
    frames = shots((130.0, 130.0, 79.5, 59.5))
    listed = []
    for index, shot in enumerate(frames):
        put(folder / f"train/r_{index}.png", shot.colour)
        listed.append({"file_path": f"./train/r_{index}", "transform_matrix": shot.pose @ FLIP_YZ})
    put(folder / "transforms_train.json", {"camera_angle_x": 2 * np.arctan(80 / 130), "frames": listed})
    put(folder / "transforms_test.json", {"camera_angle_x": 1, "frames": []})
    return [SimpleNamespace(**vars(shot) | {"depth": None}) for shot in frames]


def mixed_cameras():
    """Two frames of another lens and size."""
    return shots()[:2] + shots((170.0, 170.0, 101.0, 77.0), (200, 150))[2:]


def keys_of(shot, centre):
    (fx, _, cx), (_, fy, cy), _ = shot.k
    height, width = shot.depth.shape
    return {"fl_x": fx, "fl_y": fy, "cx": cx + centre, "cy": cy + centre, "w": width, "h": height}


def nerfstudio(folder):
    listed = []
    for index, shot in enumerate(mixed_cameras()):
        names = {"file_path": f"images/frame_{index + 1:05}.jpg", "depth_file_path": f"depths/{index}.png"}
        put(folder / names["file_path"], shot.colour)
        put(folder / names["depth_file_path"], whole(shot.depth))
        listed.append(
            names | {"transform_matrix": shot.pose @ FLIP_YZ} | (keys_of(shot, 0.5) if index > 1 else {})
        )
    top = {"camera_model": "OPENCV", **keys_of(shots()[0], 0.5)}
    put(folder / "transforms.json", top | {"frames": listed[::-1]})
    return mixed_cameras()


def wai(folder):
    listed = []
    for index, shot in enumerate(shots()):
        names = {"image": f"images/{index}.png", "mvs": f"depth/{index}.exr"}
        put(folder / names["image"], shot.colour)
        put(folder / names["mvs"], shot.depth)
        listed.append(names | {"frame_name": str(index), "transform_matrix": shot.pose.ravel()})
    modalities = {"image": {"frame_key": "image"}, "depth": {"frame_key": "mvs", "format": "depth"}}
    top = {"camera_model": "PINHOLE", "camera_convention": "opencv", "frame_modalities": modalities}
    put(folder / "scene_meta.json", top | keys_of(shot, 0) | {"frames": listed})
    return shots()


def colmap_text(folder, name_of="side {}.png".format):
    cameras, images = "# Camera list\n", "# Image list\n"
    for index, shot in reversed(list(enumerate(mixed_cameras()))):
        name, (fx, fy, cx, cy, width, height) = name_of(index), keys_of(shot, 0.5).values()
        *way, x, y, z, w = seven(np.linalg.inv(shot.pose))
        cameras += line(7 + index, "PINHOLE", width, height, fx, fy, cx, cy)
        images += line(20 - index, w, x, y, z, *way, 7 + index, name) + line(
            *[1.5, 2.5, -1] * 4 * (index % 2)
        )
        put(folder / "images" / name, shot.colour)
        put(
            folder / f"stereo/depth_maps/{name}.geometric.bin",
            b"%d&%d&1&" % (width, height) + shot.depth.tobytes(),
        )
    for name, text in {"cameras": cameras, "images": images, "points3D": ""}.items():
        put(folder / f"sparse/{name}.txt", text)
    return mixed_cameras()


def colmap_binary(folder):
    """COLMAP itself converts it."""
    frames = colmap_text(folder, "left/{}.png".format)
    model = pytest.importorskip("pycolmap").Reconstruction(folder / "sparse")
    for file in (folder / "sparse").iterdir():
        file.unlink()
    (folder / "sparse/0").mkdir()
    model.write_binary(folder / "sparse/0")
    return frames


def blendedmvs(folder):
    for index, shot in enumerate(shots()):
        put(folder / f"blended_images/{index:08}.jpg", shot.colour)
        put(folder / f"blended_images/{index:08}_masked.jpg", shot.colour * 0)
        put(folder / f"rendered_depth_maps/{index:08}.pfm", shot.depth)
        pose, k = ("".join(line(*row) for row in matrix) for matrix in (np.linalg.inv(shot.pose), shot.k))
        put(folder / f"cams/{index:08}_cam.txt", f"extrinsic\n{pose}\nintrinsic\n{k}\n0.5 0.01 128 1.8\n")
    put(folder / "cams/pair.txt", "4\n")
    return shots()


def co3d(folder):
    annotations = []
    for index, shot in enumerate(mixed_cameras()):
        fx, fy, cx, cy, width, height = keys_of(shot, 0.5).values()
        half = np.array([width, height]) / 2
        unit = half.min() if index % 2 else half
        to_camera = np.diag([-1, -1, 1, 1]) @ np.linalg.inv(shot.pose)
        view = {"R": to_camera[:3, :3].T, "T": to_camera[:3, 3], "focal_length": np.array([fx, fy]) / unit}
        view |= {"principal_point": (half - (cx, cy)) / unit} | (
            {"intrinsics_format": "ndc_isotropic"} if index % 2 else {}
        )
        image, depth = (
            f"apple/1_2_3/{n}"
            for n in (f"images/frame{index:06}.jpg", f"depths/frame{index:06}.jpg.geometric.png")
        )
        put(folder / image, shot.colour)
        put(folder / depth, (shot.depth / (1 + index)).astype(np.float16).view(np.uint16))
        frame = {"frame_number": index, "image": {"path": image, "size": [height, width]}, "viewpoint": view}
        frame["depth"] = {"path": depth, "scale_adjustment": 1 + index, "mask_path": None}
        annotations += [
            frame | {"sequence_name": "1_2_3"},
            frame | {"sequence_name": "not_downloaded", "viewpoint": None},
        ]
    put(
        folder / "apple/frame_annotations.jgz",
        gzip.compress(json.dumps(annotations, default=np.ndarray.tolist).encode()),
    )
    return mixed_cameras()


def _dust3r(colour, depth, camera, arrays):
    def write(folder):
        for index, shot in enumerate(mixed_cameras()):
            put(folder / colour.format(index), shot.colour)
            stored = whole(shot.depth, 65535 / 9 if "geometric" in depth else 1000)
            put(folder / depth.format(index), stored if depth.endswith(".png") else shot.depth)
            put(folder / camera.format(index), arrays(shot.k, shot.pose))
        return mixed_cameras()

    return write


def dust3r_scannetpp(folder):
    for index, shot in enumerate(shots()):
        put(folder / f"images/DSC{index}.jpg", shot.colour)
        put(folder / f"depth/DSC{index}.png", whole(shot.depth))
    arrays = {"images": [f"DSC{index}" for index in range(FRAMES)], "image_collection": np.array({}, object)}
    cameras = {"intrinsics": [shot.k for shot in shots()], "trajectories": [shot.pose for shot in shots()]}
    put(folder / "new_scene_metadata.npz", arrays | cameras)
    return shots()


WRITERS = {
    one.__name__: one
    for one in (
        tum,
        replica,
        tartanair,
        tartanair_v2,
        redwood,
        blender,
        nerfstudio,
        wai,
        colmap_text,
        colmap_binary,
        blendedmvs,
        co3d,
        dust3r_scannetpp,
    )
} | {
    "dust3r_scannet": _dust3r(
        "color/{}.jpg", "depth/{}.png", "cam/{}.npz", lambda k, p: {"intrinsics": k, "pose": p}
    ),
    "dust3r_dl3dv": _dust3r(
        "rgb/frame_{}.png", "depth/frame_{}.npy", "cam/frame_{}.npz", lambda k, p: {"intrinsic": k, "pose": p}
    ),
    "dust3r_hypersim": _dust3r(
        "{}_rgb.png", "{}_depth.npy", "{}_cam.npz", lambda k, p: {"camera_intrinsics": k, "camera_pose": p}
    ),
    "dust3r_co3d": _dust3r(
        "images/frame{}.jpg",
        "depths/frame{}.jpg.geometric.png",
        "images/frame{}.npz",
        lambda k, p: {"camera_intrinsics": k, "camera_pose": p, "maximum_depth": 9.0},
    ),
    "dust3r_blendedmvs": _dust3r(
        "{}.jpg",
        "{}.exr",
        "{}.npz",
        lambda k, p: {"intrinsics": k, "R_cam2world": p[:3, :3], "t_cam2world": p[:3, 3]},
    ),
    "dust3r_megadepth": _dust3r(
        "{}_o.jpg.jpg", "{}_o.jpg.exr", "{}_o.jpg.npz", lambda k, p: {"intrinsics": k, "cam2world": p}
    ),
}


def plain_folder(
    folder, poses=lambda pose: pose.ravel(), depth=lambda shot: whole(shot.depth), suffix=".png"
):
    """Of no known layout."""
    for index, shot in enumerate(shots()):
        put(folder / f"pictures/shot_{5 * index}.png", shot.colour)
        put(folder / f"range/{5 * index:03}{suffix}", depth(shot))
    put(folder / "path.txt", [poses(shot.pose) for shot in shots()])
    put(folder / "K.txt", shots()[0].k)
    return {
        "colour": "pictures/shot_*.png",
        "depth": f"range/*{suffix}",
        "poses": "path.txt",
        "intrinsics": "K.txt",
    }


def zipped(folder, archive, method=zipfile.ZIP_DEFLATED, prefix=""):
    """A zip of what the folder holds, without entries for its folders."""
    archive.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(archive, "w", method) as file:
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            file.writestr(prefix + str(path.relative_to(folder)), path.read_bytes())
    return archive


REAL_SOURCES = {
    "7scenes": {},
    "hololens/000": {
        "layout": {
            "colour": "images/*.png",
            "depth": "depth/*.png",
            "poses": "poses.txt",
            "intrinsics": "K.txt",
        }
    },
    "tartanair_v2/TartanAir2_abs_P000": {},
    "icl_nuim": {
        "layout": {
            "colour": "color/*.png",
            "depth": "depth/*.png",
            "poses": "pose.txt",
            "pose_form": "tx ty tz qx qy qz qw",
        },
        "intrinsics": [481.2, -480, 319.5, 239.5],
        "depth_scale": 5000,
    },
    "redwood": {},
    "colmap_maupertuis": {},
    "nerf_lego": {},
}
"""What a recipe says of each real scene, beside its path."""
