"""``undistort: true``, compared with OpenCV, with straight lines and with a flat wall."""

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from dali_mm import DataError
from dali_mm.geometry.camera import Camera, Size
from dali_mm.geometry.lens import Lens
from dali_mm.geometry.undistortion import Undistortion, widest_undistortion
from dali_mm.geometry.view_map import ViewMap
from dali_mm.render.host.undistortion import undistorted_view
from dali_mm.sources.scenes.layouts import LAYOUTS
from tests.support import wall
from tests.support.batches import load
from tests.support.files import photo

VGA = Camera(517.3, 516.5, 318.6, 255.3, Size(640, 480))
WIDE = Camera(290.0, 288.0, 322.0, 236.0, Size(640, 480))
PINHOLE_TERMS = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6", "sx1", "sx2", "sy1", "sy2")
CASES = {
    "kinect": (VGA, Lens("pinhole", k1=0.2624, k2=-0.9531, p1=-0.0054, p2=0.0026, k3=1.1633)),
    "barrel that folds back": (VGA, Lens("pinhole", k1=-0.3)),
    "rational": (WIDE, Lens("pinhole", 0.5, -2.6, 1.5, 0.38, -2.4, 1.42, 0.001, -0.002, 0.003, -0.001)),
    "fisheye": (WIDE, Lens("fisheye", -0.03, 0.01, -0.004, 0.001)),
}


@pytest.fixture(autouse=True)
def _wall_layout(monkeypatch):
    monkeypatch.setitem(LAYOUTS, "wall", wall.LAYOUT)


def opencv_maps(camera, lens, output):
    """The column and the row of the source for each pixel of the camera ``output``."""
    rest = np.eye(3), output.matrix(), output.size, cv2.CV_32FC1
    if lens.model == "fisheye":
        terms = np.array([lens.k1, lens.k2, lens.k3, lens.k4])
        return cv2.fisheye.initUndistortRectifyMap(camera.matrix(), terms, *rest)
    terms = np.array([getattr(lens, name, 0.0) for name in PINHOLE_TERMS])
    return cv2.initUndistortRectifyMap(camera.matrix(), terms, *rest)


@pytest.mark.parametrize("case", CASES)
def test_pixels_come_from_where_opencv_takes_them_and_all_from_inside(case):
    camera, lens = CASES[case]
    undistortion = widest_undistortion(camera, lens)
    columns, rows = opencv_maps(camera, lens, undistortion.camera)
    taken = undistortion.nearest(np.indices((480, 640)).transpose(1, 2, 0), -9)
    assert abs(taken - np.dstack([rows, columns])).max() < 0.501
    assert np.diff(columns[240]).min() > 0 < np.diff(rows.diagonal()).min()
    image = np.asarray(photo(camera.size))
    whole = cv2.remap(image, columns, rows, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    unchanged = undistorted_view(
        image, undistortion, ViewMap.whole(camera.size, camera.size), "cubic", camera.size
    )
    assert abs(unchanged.astype(int) - whole).mean() < 0.01
    for box, size in [((80, 0, 560, 480), (224, 224)), ((10.5, 20, 630, 400), (98, 56))]:
        expected = Image.fromarray(whole).resize(size, Image.BICUBIC, box)
        view = undistorted_view(image, undistortion, ViewMap(*box, Size(*size)), "cubic", camera.size)
        assert abs(view.astype(int) - np.asarray(expected)).mean() < 1


@pytest.mark.parametrize("case", ["kinect", "rational"])
def test_the_view_is_as_wide_as_the_source_allows(case):
    undistortion = widest_undistortion(*CASES[case])
    wider = Undistortion(*CASES[case], 1.01 * undistortion.widening)
    columns, rows = opencv_maps(*CASES[case], wider.camera)
    is_outside = (abs(columns - 319.5) > 320) | (abs(rows - 239.5) > 240)
    assert is_outside.any()
    assert not wider.nearest(np.ones((480, 640)))[is_outside].any()


@pytest.mark.parametrize("case", CASES)
def test_points_move_as_pixels_do(case):
    undistortion = widest_undistortion(*CASES[case])
    columns, rows = opencv_maps(*CASES[case], undistortion.camera)
    pixels = np.random.default_rng(0).integers(0, (640, 480), (300, 2))
    in_source = np.column_stack([columns[pixels[:, 1], pixels[:, 0]], rows[pixels[:, 1], pixels[:, 0]]])
    moved = undistortion.points((in_source + 0.5) / (640, 480)) * (640, 480) - 0.5
    assert abs(moved - pixels).max() < 0.01
    assert np.isnan(undistortion.points(np.array([[-0.2, 0.5]]))).all()


@pytest.mark.parametrize("signs", [(1, -1), (-1, 1)])
def test_a_negative_focal_length_mirrors_the_lens(signs):
    lens, rays = CASES["rational"][1], np.random.default_rng(0).uniform(-0.5, 0.5, (2, 20))
    signs_column = np.array(signs)[:, None]
    assert np.allclose(
        lens.mirrored(*signs).distort(*rays * signs_column), lens.distort(*rays) * signs_column
    )


def test_a_lens_that_cannot_be_right_is_refused():
    with pytest.raises(DataError, match="cannot be removed"):
        widest_undistortion(VGA, Lens("pinhole", k1=5000.0))
    with pytest.raises(DataError, match=r"a\.json: the distortion coefficient k2 is nan"):
        Lens.from_terms({"k2": float("nan")}, "a.json")
    with pytest.raises(DataError, match="a fisheye lens has no coefficient k5"):
        Lens.from_terms({"k5": 1}, "a.json", "fisheye")


def wall_errors(batches):
    """The largest distance from the wall in metres, and the largest mean error of a view's colour."""
    distances, levels = [], []
    for view in wall.views_of(batches):
        points = view["cam_points"][view["point_masks"]] @ view["to_stored"].T
        distances.append(abs(points @ wall.NORMAL + 2).max())
        levels.append(abs(255 * view["images"].transpose(1, 2, 0) - wall.pattern(view["stored_rays"])).mean())
        assert (view["point_masks"] | view["sky_mask"]).all()
    return max(distances), max(levels)


@pytest.mark.parametrize("lens", ["barrel", "pincushion", "fisheye"])
def test_a_wall_is_flat_and_its_stripes_are_straight(tmp_path, renderer, lens):
    scene = wall.write_wall(tmp_path / "scene", lens, turns=(0, 0, 2))
    distance, level = wall_errors(load(wall.wall_recipe(scene), **renderer)[0])
    assert distance < 0.015  # One pixel of the source is up to 0.008 m on the wall, and two are rounded.
    assert level < 0.5
    distance, level = wall_errors(load(wall.wall_recipe(scene, {"undistort": False}), **renderer)[0])
    assert distance > 0.025
    assert level > 5


def test_lengths_along_rays_become_depth(tmp_path):
    scene = wall.write_wall(tmp_path / "scene", "barrel", is_ray=True)
    batches, _ = load(wall.wall_recipe(scene, {"undistort": True, "depth_kind": "ray"}))
    assert wall_errors(batches)[0] < 0.05


def test_the_renderers_agree(tmp_path):
    scene = wall.write_wall(tmp_path / "scene", "fisheye", turns=(0, 1, 3), suffix="jpg")
    recipe = wall.wall_recipe(scene, {"undistort": True})
    for host, dali in zip(*(load(recipe, render=name)[0] for name in ("host", "dali")), strict=True):
        assert (host["images"] - dali["images"]).abs().max() < 1.001 / 255
        for key in ("depths", "point_masks", "intrinsics", *wall.RASTERS):
            assert torch.equal(host[key], dali[key]), key
