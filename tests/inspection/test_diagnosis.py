import numpy as np
import pytest

from dali_mm.core.scene import Views
from dali_mm.inspection.diagnosis import diagnose
from tests.support.layouts import REAL_SOURCES, WRITERS, plain_folder, put, shots
from tests.support.planted import MENDS, plant, scene_of

WITH_DEPTH = list(REAL_SOURCES)[:5]


@pytest.fixture(params=["ray-cast", *WITH_DEPTH])
def scene(request, tmp_path):
    if request.param == "ray-cast":
        return scene_of(tmp_path / "true", {"layout": plain_folder(tmp_path / "true")})
    return scene_of(request.getfixturevalue("shared") / "scenes" / request.param, REAL_SOURCES[request.param])


def test_a_clean_scene_raises_no_alarm_and_neither_do_a_few_of_its_views(scene):
    verdict = diagnose(scene)
    assert verdict.kind == "consistent"
    assert verdict.fit.error < 0.01
    random = np.random.default_rng(0)
    for count in (2, 2, 2, 3, 3, 3):
        views = Views(tuple(scene.frames[place] for place in random.permutation(len(scene.frames))[:count]))
        assert diagnose(views).kind in ("consistent", "undecided")


@pytest.mark.parametrize(
    "faults", [*([name] for name in MENDS), ["inverted poses", "depth unit"]], ids=" and ".join
)
def test_a_planted_fault_is_named_with_the_keys_that_mend_it(scene, tmp_path, faults):
    source = plant(list(scene.frames), tmp_path / "planted", *faults)
    verdict = diagnose(scene_of(tmp_path / "planted", source))
    assert (verdict.kind, verdict.faults) == ("fault", tuple(faults))
    size = scene.frames[0].depth.size
    assert verdict.correction == {key: value for fault in faults for key, value in MENDS[fault](size).items()}
    mended = diagnose(scene_of(tmp_path / "planted", source | verdict.correction))
    assert mended.kind == "consistent"
    assert mended.fit.error == pytest.approx(verdict.corrected.error, abs=2e-4)


@pytest.mark.parametrize("scale", [1000, 1.7])
def test_poses_in_another_unit_are_not_blamed_on_depth(scene, tmp_path, scale):
    source = plant(
        list(scene.frames), tmp_path / "planted", pose=lambda p: np.vstack([p[:3] * (1, 1, 1, scale), p[3]])
    )
    verdict = diagnose(scene_of(tmp_path / "planted", source))
    assert verdict.correction == {"pose_scale": pytest.approx(scale, rel=0.02)}
    assert list(verdict.other_corrections[-1]) == ["depth_scale"]


@pytest.mark.parametrize("layout", [name for name in WRITERS if name != "blender"])
def test_the_mend_is_relative_to_each_layouts_own_convention(tmp_path, layout):
    WRITERS[layout](tmp_path)
    usual = scene_of(tmp_path).frames[0].convention
    assert diagnose(scene_of(tmp_path)).kind == "consistent"
    wrong = {
        "pose_direction": "camera_to_world"
        if usual.pose_direction == "world_to_camera"
        else "world_to_camera"
    }
    assert diagnose(scene_of(tmp_path, wrong)).correction == {"pose_direction": usual.pose_direction}


def test_it_says_when_the_views_cannot_tell(tmp_path):
    frames = list(scene_of(tmp_path / "a", {"layout": plain_folder(tmp_path / "a")}).frames)
    still = diagnose(scene_of(tmp_path / "b", plant([frames[0]] * 3, tmp_path / "b", "inverted poses")))
    assert still.kind == "undecided"
    assert all(name in still.reason for name in MENDS)
    assert "no two frames" in diagnose(Views((frames[0],))).reason

    layout = plain_folder(tmp_path / "c")
    turns = [np.diag(signs) for signs in ((1, 1, 1, 1), (-1, 1, -1, 1))]
    put(tmp_path / "c/path.txt", [(shots()[0].pose @ turn).ravel() for turn in turns])
    for path in [*tmp_path.glob("c/*/*10.png"), *tmp_path.glob("c/*/*15.png")]:
        path.unlink()
    assert "hardly overlap" in diagnose(scene_of(tmp_path / "c", {"layout": layout})).reason


def test_poses_of_other_frames_are_inconsistent(tmp_path):
    layout = plain_folder(tmp_path)
    put(tmp_path / "path.txt", [shots()[index].pose.ravel() for index in (2, 0, 3, 1)])
    assert diagnose(scene_of(tmp_path, {"layout": layout})).kind == "inconsistent"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda poses: [*poses[:18], *np.linalg.inv(poses[18:])], "some of its views"),
        (lambda poses: [*poses[1:], poses[-1]], "the previous one's pose"),
    ],
)
def test_faults_in_a_part_of_a_scene_or_in_its_pairing(shared, tmp_path, change, words):
    source = plant(list(scene_of(shared / "scenes/7scenes").frames), tmp_path)
    put(
        tmp_path / "poses.txt",
        np.reshape(change(np.loadtxt(tmp_path / "poses.txt").reshape(-1, 4, 4)), (-1, 16)),
    )
    verdict = diagnose(scene_of(tmp_path, source))
    assert (verdict.kind, words in verdict.reason) == ("inconsistent", True)


def test_a_wrong_focal_length_is_not_blamed_on_a_unit(tmp_path):
    source = {"layout": plain_folder(tmp_path), "intrinsics": [260, 252, 81, 58]}
    assert "about 0.5 times" in diagnose(scene_of(tmp_path, source)).reason


def test_float_depth_in_another_unit(shared):
    verdict = diagnose(scene_of(shared / "scenes/tartanair_v2", {"depth_scale": 0.2}))
    assert (verdict.faults, verdict.correction) == (("depth unit",), {"depth_scale": 1})
