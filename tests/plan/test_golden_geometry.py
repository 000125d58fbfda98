"""Where the vectors keep a fault of G2VLM's loader, the comparison says which correction it applies."""

import numpy as np
import pytest

from dali_mm import DataError
from dali_mm.geometry.camera import Camera, Size, as_pose, pose_matrix
from dali_mm.geometry.poses import pose_distances
from dali_mm.geometry.turns import QuarterTurn, turn_camera, turn_pose
from dali_mm.geometry.view_map import ViewMap
from dali_mm.plan.views.crops import frame_pi3, frame_vggt
from dali_mm.plan.views.frame_choice import strata, window
from dali_mm.plan.views.shapes import view_size
from tests.support.files import golden_cases

pytestmark = pytest.mark.golden

TURNS = {"cw": QuarterTurn.CLOCKWISE, "ccw": QuarterTurn.ANTICLOCKWISE}


def cases(section):
    return pytest.mark.parametrize("case", golden_cases("view-geometry.json", section))


def cameras(case):
    return Camera.from_matrix(np.float32(case["K"]), Size(*case["source_size"])), Size(*case["target_size"])


def box(origin, size):
    return [*origin, *np.add(origin, size)]


def check_steps(framing, expect):
    assert box(framing.crop_origin, framing.crop_size) == expect["source_box"]
    assert framing.resized_size == expect["resized_size"]
    resized = framing.camera.matrix()
    resized[:2, 2] += framing.final_origin
    np.testing.assert_allclose(resized, expect["K_resized"], atol=1e-3, rtol=0)


@cases("pi3")
def test_pi3(case):
    (source, target), draws, expect = cameras(case), case["draws"], case["expect"]
    zoom = 1.0 if draws["focal_beta"] is None else 0.9 + 0.1 * draws["focal_beta"]
    if expect.get("rejected"):
        with pytest.raises(DataError, match="principal point"):
            frame_pi3(source, target, zoom, draws["extra"] or 0)
        return
    framing, plain = frame_pi3(source, target, zoom, draws["extra"] or 0), frame_pi3(source, target)
    check_steps(framing, expect)
    assert box(plain.crop_origin, plain.crop_size) == expect["principal_box"]
    assert box(framing.final_origin, target) == expect["final_box"]
    assert ViewMap.between(source, framing.camera).shrinks == (expect["filter"] == "lanczos")
    np.testing.assert_allclose(framing.camera.matrix(), expect["K"], atol=1e-3, rtol=0)


@cases("vggt")
def test_vggt(case):
    (source, target), draws, expect = cameras(case), case["draws"], case["expect"]
    turn = TURNS.get(draws["rotate"], QuarterTurn.NONE)
    framing = frame_vggt(source, target, draws["scale_xy"] or (1, 1), draws["margin"] or 0, turn)
    check_steps(framing, expect)
    assert bool(framing.turn) == expect["rotated"]
    end = np.add(framing.final_origin, framing.camera.size)
    assert np.maximum(end - framing.resized_size, 0).tolist() == expect["padding"]
    assert framing.final_origin == expect["final_box"][:2]
    assert expect["final_box"][2:] in (end.tolist(), (end - expect["padding"]).tolist())

    camera, k = turn_camera(framing.camera, framing.turn), np.array(expect["K"])
    if framing.turn:  # The original's turn leaves the principal point one pixel off.
        k[0 if framing.turn is QuarterTurn.CLOCKWISE else 1, 2] -= 1
    assert camera.size == target
    np.testing.assert_allclose(camera.matrix(), k, atol=1e-3, rtol=0)
    if "world_to_camera" in expect:
        pose = as_pose(np.linalg.inv([*case["world_to_camera"], [0, 0, 0, 1]]))
        turned = np.linalg.inv(pose_matrix(turn_pose(pose, framing.turn)))
        np.testing.assert_allclose(turned[:3], expect["world_to_camera"], atol=1e-5)


@cases("pose_ranking")
def test_pose_ranking(case):
    poses, expect = np.array(case["poses"]), case["expect"]
    for anchor, expected in enumerate(expect["distances"]):
        distances = pose_distances(poses, anchor, weight=case["lambda_t"], normalise=case["normalize"])
        assert np.all(abs(distances - expected) <= np.where(np.arange(len(poses)) == anchor, 1e-3, 1e-5))
        assert np.argsort(distances).tolist() == expect["ranking"][anchor]


@cases("target_shapes")
def test_target_shape(case):
    size = view_size(518, case["aspect"], 14)
    assert [size.height, size.width] == case["expect"]


@cases("windows")
def test_window(case):
    places = window(case["valid_frames"], case["views"], case["anchor"])
    assert [places[0], places[-1]] == case["expect"]["window"]
    assert [[run[0], run[-1]] for run in strata(places, case["views"], case["anchor"])] == case["expect"][
        "strata"
    ]
