"""Scenes whose colour is a video file."""

import shutil

import cv2
import numpy as np
import pytest

from dali_mm import DataError, RecipeError
from dali_mm.inspection.proposal import open_source
from dali_mm.sources.scenes.video_frames import decoded_frames
from tests.support.batches import assert_identical, assert_resumes, load, once
from tests.support.kept_scenes import VIDEO, put_video, video_scene
from tests.support.layouts import line, put, shots, whole, zipped
from tests.support.samples import sample_of, topics
from tests.support.truth import VIEWS, assert_true, read_scene
from tests.support.videos import frame_number, write_video


def test_a_video_gives_the_true_geometry_also_from_a_zip(tmp_path, renderer):
    batch, stats = read_scene(video_scene(tmp_path / "hall"), {"layout": VIDEO}, renderer)
    assert (stats["skipped"], stats["notices"]) == ({}, [])
    assert_true(batch, shots())
    archive = zipped(tmp_path / "hall", tmp_path / "hall.zip")
    assert_identical([read_scene(archive, {"layout": VIDEO}, renderer)[0]], [batch])


def test_a_lens_and_a_mask_apply_as_they_do_to_images(tmp_path, renderer):
    for number, shot in enumerate(shots()):
        put(tmp_path / f"rgb/{number}.png", shot.colour)
        put(tmp_path / f"masks/{number}.png", shot.depth > np.median(shot.depth))
    layout = VIDEO | {"distortion": [-0.2], "rasters": {"far_mask": "masks/*.png"}}
    settings = {"format": "views", "outputs": {"rasters": ["far_mask"]}}
    video, images = (
        read_scene(video_scene(tmp_path), {"layout": layout | {"colour": colour}}, renderer, **settings)[0]
        for colour in ("rgb.mp4", "rgb/*.png")
    )
    assert 0.2 < video.far_mask.float().mean() < 0.8
    assert_identical([video], [images])


@pytest.mark.parametrize("lens", [[], [-0.2]])
def test_a_frame_cache_gives_the_batch_of_opencvs_jpegs(tmp_path, renderer, monkeypatch, lens):
    for number, shot in enumerate(shots()):
        _, jpeg = cv2.imencode(".jpg", shot.colour[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 95])
        put(tmp_path / f"hall/rgb/{number}.jpg", jpeg.tobytes())
    layout, hall = VIDEO | {"distortion": lens}, video_scene(tmp_path / "hall")
    expected, _ = read_scene(hall, {"layout": layout | {"colour": "rgb/*.jpg"}}, renderer)
    keys = {"layout": layout, "frame_cache": tmp_path / "frames"}
    assert_identical([read_scene(hall, keys, renderer)[0]], [expected])
    shutil.rmtree(tmp_path / "frames")
    assert_identical([read_scene(hall, keys, renderer)[0]], [expected])
    monkeypatch.setattr("dali_mm.media.frame_cache.decode_frames", None)
    assert_identical([read_scene(hall, keys, renderer)[0]], [expected])


def test_a_video_with_few_key_frames_is_reported_unless_it_is_cached(tmp_path):
    keys = numbered_scene(tmp_path, range(70))
    write_video(tmp_path / "rgb.mp4", 70, keys=[0])
    assert topics(sample_of(tmp_path, "scenes", **keys)) == ["slow videos"]
    assert topics(sample_of(tmp_path, "scenes", **keys, frame_cache=tmp_path / "frames")) == []
    with pytest.raises(RecipeError, match="frame_cache needs a `layout` whose `colour` is a video"):
        sample_of(tmp_path, "scenes", frame_cache=tmp_path / "frames")


def numbered_scene(folder, numbers, name="rgb"):
    """A video with B-frames that show their numbers, and poses that lie at x = number."""
    write_video(folder / f"{name}.mp4")
    put(folder / f"{name}.txt", "".join(line(number, number, 0, 0, 0, 0, 0, 1) for number in numbers))
    layout = {"colour": "rgb.mp4", "poses": "rgb.txt", "pose_form": "frame tx ty tz qx qy qz qw"}
    return {"layout": layout, "intrinsics": [80, 80, 47.5, 31.5]}


def test_each_pose_meets_its_frame_where_only_some_have_one(tmp_path, renderer):
    keys = numbered_scene(tmp_path, [1, 5, 11, 12, 14, 22, 29, 30, 0])
    views = VIEWS | {"aspect": 0.63}
    batch, stats = read_scene(tmp_path, keys, renderer, format="views", views=views, on_error="raise")
    shown = [frame_number(255 * image.permute(1, 2, 0).numpy()) for image in batch.images[0]]
    assert sorted(shown) == [0, 1, 5, 11, 12, 14, 22, 29]
    assert shown == batch.ids[0].tolist() == (-batch.extrinsics[0, :, 0, 3]).tolist()
    messages = " ".join(notice["message"] for notice in stats["notices"])
    assert "22 of its 30 frames have no pose" in messages
    assert "no frame for 1 of the scene's rows, such as that of frame 30" in messages


def test_files_that_count_from_1_are_not_paired_with_their_neighbours(tmp_path):
    video_scene(tmp_path, first=1)
    with pytest.raises(DataError, match=r"depth/\*.png: it has a frame 4.*set `first_frame: 1`"):
        sample_of(tmp_path, "scenes", layout=VIDEO)
    assert_true(read_scene(tmp_path, {"layout": VIDEO | {"first_frame": 1}})[0], shots())


def test_a_table_of_another_length_is_refused(tmp_path):
    put(video_scene(tmp_path) / "path.txt", [shot.pose.ravel() for shot in shots()[:3]])
    with pytest.raises(DataError, match=r"path\.txt has 3 poses for 4 frames.*`pose_rows: from_0`"):
        sample_of(tmp_path, "scenes", layout=VIDEO)
    sample = sample_of(tmp_path, "scenes", layout=VIDEO | {"pose_rows": "from_0"})
    assert (len(sample.geometry.frames), topics(sample)) == (3, ["frames without pose"])


def test_a_frame_with_bad_depth_costs_only_itself(tmp_path, renderer):
    put(video_scene(tmp_path) / "depth/000001.png", whole(0 * shots()[1].depth))
    batch, stats = read_scene(tmp_path, {"layout": VIDEO}, renderer)
    assert_true(batch, [shots()[0], *shots()[2:]])
    assert stats["skipped"] == {"no_depth": 1}


def test_a_folder_of_videos_is_held_out_and_resumed_by_video(tmp_path, renderer):
    for name in ("clip 1", "clip 2", "clip 10"):
        keys = numbered_scene(tmp_path, range(30), name)
    keys["layout"] |= {"colour": "{scene}.mp4", "poses": "{scene}.txt"}
    recipe = once("scenes", tmp_path, keys | {"holdout": 1}, format="views", packing={"max_images": 2})
    names = [
        [one.seq_name[0].rpartition("/")[2] for one in load(recipe, mode=mode)[0]]
        for mode in ("train", "eval")
    ]
    assert [*map(sorted, names)] == [["clip 10", "clip 2"], ["clip 1"]]
    assert_resumes(recipe | {"epochs": None}, 3, **renderer)
    with pytest.raises(RecipeError, match=r"write \{scene\} in its place"):
        open_source({"kind": "scenes", "path": tmp_path, "layout": keys["layout"] | {"colour": "*.mp4"}})


@pytest.mark.parametrize("is_cached", [False, True])
def test_one_pass_goes_on_after_damage(tmp_path, is_cached):
    av = pytest.importorskip("av")
    put_video(tmp_path / "rgb.mp4", [shot.colour for shot in shots()] * 3)
    with av.open(str(tmp_path / "rgb.mp4")) as file:
        packet = list(file.demux(video=0))[4]
        start, size = packet.pos, packet.size
    data = bytearray((tmp_path / "rgb.mp4").read_bytes())
    data[start : start + size] = b"\xff" * size
    (tmp_path / "rgb.mp4").write_bytes(data)
    put(tmp_path / "path.txt", [np.eye(4).ravel()] * 12)
    layout = {"colour": "rgb.mp4", "poses": "path.txt"}
    keys = {"intrinsics": [130, 126, 81, 58], "frame_cache": tmp_path / "frames" if is_cached else None}
    frames = sample_of(tmp_path, "scenes", layout=layout, **keys).geometry.frames
    decoded = list(decoded_frames(frames, range(12)))
    assert [index for index, frame in enumerate(decoded) if isinstance(frame, DataError)] == [4, 5]
    pixels = cv2.imdecode(np.frombuffer(decoded[7].colour.blob.data, np.uint8), cv2.IMREAD_COLOR)[..., ::-1]
    assert np.argmin([cv2.norm(pixels, shot.colour) for shot in shots()]) == 3
