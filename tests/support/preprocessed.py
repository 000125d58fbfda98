"""Saves frames as CUT3R's and MapAnything's preprocessing save each dataset."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from dali_mm.media.depth import whole_depth, whole_sky
from dali_mm.recipe.recipe import Recipe
from dali_mm.sources.open import open_sources, resolve
from tests.support.layouts import put

FOLDERS = "rgb/{:06}.png depth/{:06}.npy cam/{:06}.npz"
FOLDERS_JPG = FOLDERS.replace(".png", ".jpg")
SUFFIXED = "{:06}_rgb.png {:06}_depth.npy {:06}_cam.npz"
CO3D = "images/frame{:06}.jpg depths/frame{:06}.jpg.geometric.png images/frame{:06}.npz"
POSED, CAMERA, TO_WORLD = "intrinsics pose", "camera_intrinsics camera_pose", "intrinsics cam2world"
OBJECT_SCALE = 0.004


class Saved(NamedTuple):
    """Where a dataset's scene lies, the names of its files and arrays, and its depth units in a metre."""

    scene: str
    files: str = FOLDERS
    arrays: str = POSED
    unit: float = 1
    masks: str = ""


CUT3R = {
    "3dkb": Saved("city-walking", FOLDERS.replace(".npy", ".exr"), "intrinsics", 1000),
    "arkitscenes": Saved(
        "Training/40753679", "vga_wide/40753679_6790.{}48.jpg lowres_depth/40753679_6790.{}48.png -", "", 1000
    ),
    "arkitscenes_highres": Saved(
        "Training/41048190", "vga_wide/41048190_3.{}48.jpg highres_depth/41048190_3.{}48.png -", "", 1000
    ),
    "bedlam": Saved("20221019_3-8_250_highbmihand_orbit_stadium_seq_000030"),
    "blendedmvs": Saved("5a3ca9cb270f0e3f14d0eddb", "{:08}.jpg {:08}.exr {:08}.npz", "intrinsics R t"),
    "co3d": Saved("apple/110_13051_23361", CO3D, CAMERA, 65535 / 30, "masks"),
    "cop3d": Saved("cat/1000_1_2", CO3D.replace("depths/frame{:06}.jpg.geometric.png", "-"), CAMERA),
    "dl3dv": Saved(f"1K/{'ab' * 32}/dense", arrays="intrinsic pose", masks="sky_mask outlier_mask"),
    "dynamic_replica": Saved("train/009850-3_obj/left"),
    "eden": Saved("0001_clear", arrays="intrinsics"),
    "hoi4d": Saved("ZY20210800001_H1_C1", arrays="intrinsics"),
    "hypersim": Saved("ai_001_001/cam_00", SUFFIXED),
    "irs": Saved("Home_1", arrays="intrinsics"),
    "mapfree": Saved(
        "s00000/dense0",
        "rgb/frame_{:05}.jpg depth/frame_{:05}.npy cam/frame_{:05}.npz",
        "intrinsic pose",
        masks="sky_mask",
    ),
    "megadepth": Saved("0001/0", "{}_o.jpg.jpg {}_o.jpg.exr {}_o.jpg.npz", TO_WORLD),
    "mp3d": Saved("17DRP5sb8fy"),
    "mvimgnet": Saved("0_0000d0ec", FOLDERS_JPG.replace("depth/{:06}.npy", "-")),
    "mvs_synth": Saved("0000", FOLDERS_JPG),
    "omniobject3d": Saved("anise_001", unit=1000 * OBJECT_SCALE),
    "point_odyssey": Saved("train/dancing", FOLDERS_JPG),
    "re10k": Saved("0000cc6d8b108390", FOLDERS.replace("depth/{:06}.npy", "-")),
    "scannet": Saved("scans_train/scene0000_00", "color/{:05}.jpg depth/{:05}.png cam/{:05}.npz", unit=1000),
    "scannetpp": Saved("0a5c013435", "images/DSC{:05}.jpg depth/DSC{:05}.png -", "", 1000),
    "smartportraits": Saved("2021-01-01", arrays="intrinsics"),
    "spring": Saved("0001"),
    "synscapes": Saved(".", arrays="intrinsics", masks="sky_mask"),
    "tartanair": Saved("office/Easy/P000", SUFFIXED, CAMERA),
    "uasol": Saved("Alumns"),
    "unreal4k": Saved("00000/0", "{:05}_rgb.png {:05}_depth.npy {:05}.npz", TO_WORLD),
    "urbansyn": Saved(".", arrays="intrinsics", masks="sky_mask"),
    "vkitti": Saved("Scene01/clone/Camera_0", "{:05}_rgb.jpg {:05}_depth.png {:05}_cam.npz", CAMERA, 100),
    "waymo": Saved("segment-100.tfrecord", "{:05}_1.jpg {:05}_1.exr {:05}_1.npz", TO_WORLD),
    "wildrgbd": Saved(
        "box/scenes/scene_001", "rgb/{:05}.jpg depth/{:05}.png metadata/{:05}.npz", CAMERA, 1000, "masks"
    ),
}
WAI_MODALITIES = {
    "depth": ("depth", "depth", "exr"),
    "rendered_depth": ("rendered_depth", "depth", "exr"),
    "skymask": ("skymask", "binary", "png"),
    "pred_mask/moge2": ("moge2_mask", "binary", "png"),
    "pred_depth/mvsanywhere": ("mvsanywhere_depth", "depth", "exr"),
    "pred_depth/moge2": ("moge2_depth", "depth", "exr"),
    "pred_normals/moge2": ("moge2_normals", "normals", "exr"),
    "depth_confidence/mvsanywhere": ("mvsanywhere_depth_confidence", "scalar", "exr"),
}


def save_cut3r(root, dataset, shots, masks=None, **changes):
    """Saves a scene in the dataset's folder ``root``, and returns the scene's folder."""
    saved = CUT3R[dataset]._replace(**changes)
    scene, names = Path(root, saved.scene), []
    for index, shot in enumerate(shots):
        colour, depth, camera = (name.format(index) for name in saved.files.split())
        put(scene / colour, shot.colour)
        if depth.endswith(".png"):
            stored = np.nan_to_num(shot.depth * np.float64(saved.unit), posinf=65535)
            put(scene / depth, stored.round().clip(0, 65535).astype(np.uint16))
        elif depth != "-":
            put(scene / depth, shot.depth * np.float32(saved.unit))
        if camera != "-":
            put(scene / camera, _arrays(dataset, saved, shot))
        for name in saved.masks.split():
            suffix = ".png" if name == "masks" else Path(colour).suffix
            put(scene / name / (Path(colour).stem + suffix), masks[name])
        names.append(Path(depth).name if "arkit" in dataset else Path(colour).stem)
    if not saved.arrays:
        rows = [[*shot.depth.shape[::-1], *shot.k[[0, 1, 0, 1], [0, 1, 2, 2]]] for shot in shots]
        intrinsics = rows if "arkit" in dataset else [shot.k for shot in shots]
        arrays = {"images": names, "trajectories": [shot.pose for shot in shots], "intrinsics": intrinsics}
        groups = {"image_collection": {0: [(index, 0.5) for index in range(1, len(shots))]}}
        is_new = dataset != "arkitscenes_highres"
        put(scene / f"{'new_' * is_new}scene_metadata.npz", arrays | groups if is_new else arrays)
    if dataset == "omniobject3d":
        put(root / "scale.json", {saved.scene: OBJECT_SCALE})
    return scene


def _arrays(dataset, saved, shot):
    k, pose = shot.k.copy(), shot.pose.copy()
    if dataset == "mvimgnet":
        k[1, 1], k[0, 2], k[1, 2] = k[0, 2], k[1, 2], 0.01
    if dataset == "omniobject3d":
        pose[:3, 3] *= saved.unit
    if dataset == "unreal4k":
        pose = pose[[1, 0, 2, 3]]
    if dataset == "blendedmvs":
        return {"intrinsics": k, "R_cam2world": pose[:3, :3], "t_cam2world": pose[:3, 3]}
    maximum = {"maximum_depth": 65535 / saved.unit} if dataset == "co3d" else {}
    return dict(zip(saved.arrays.split(), (k, pose), strict=False)) | maximum


def save_wai(scene, dataset, shots, modalities, order=None, **top):
    """Saves a scene. ``modalities`` maps each name to its array, or to None for the frame's own depth."""
    declared, frames = {"image": {"frame_key": "image", "format": "image"}}, []
    for index in order or range(len(shots)):
        shot, image = shots[index], f"images/{index:04}.png"
        put(scene / image, shot.colour)
        (fx, _, cx), (_, fy, cy), _ = shot.k.tolist()
        height, width, _ = shot.colour.shape
        frame = {"frame_name": f"{index:04}", "image": image, "file_path": image, "w": width, "h": height}
        frames.append(frame | {"transform_matrix": shot.pose, "fl_x": fx, "fl_y": fy, "cx": cx, "cy": cy})
        for name, values in modalities.items():
            key, format_, suffix = WAI_MODALITIES[name]
            frames[-1][key] = f"{key}/{index:04}.{suffix}"
            put(scene / frames[-1][key], shot.depth if values is None else values)
            group, _, model = name.partition("/")
            entry = {"frame_key": key, "format": format_}
            declared[group] = declared.get(group, {}) | {model: entry} if model else entry
    meta = {"scene_name": scene.name, "dataset_name": dataset, "camera_model": "PINHOLE"}
    meta |= {"camera_convention": "opencv", "frames": frames, "frame_modalities": declared}
    put(scene / "scene_meta.json", meta | {"scene_modalities": {}} | top)
    return scene


def open_scenes(path, **keys):
    """Returns the source that a recipe makes of the scenes at ``path``."""
    recipe = Recipe.model_validate({"format": "views", "sources": [{"kind": "scenes", "path": path} | keys]})
    (source,) = open_sources(resolve(recipe)).values()
    return source


def metres_and_sky(frame):
    """Returns a whole frame's depth in metres, with 0 where a batch masks it, and its sky."""
    coding = frame.depth.coding
    metres = whole_depth(frame.depth).astype(np.float32) / np.float32(coding.scale)
    return np.where(metres < coding.far, metres, 0), whole_sky(frame.depth)
