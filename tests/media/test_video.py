import base64
import http.server
import json
import threading
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from dali_mm import DataError
from dali_mm.core.media import Blob
from dali_mm.media.video import probe_video
from tests.support.batches import IMAGE, assert_identical, load, once, picture_levels, texts
from tests.support.files import llava, photo, write_rows
from tests.support.videos import by_opencv, frame_number, numbered_frame, write_video


def frames_of(tmp_path, video, videos, renderer=None, **settings):
    rows = write_rows(tmp_path / "rows.json", [llava("<video>?", "!", video=video)])
    (batch,), _ = load(once("conversations", rows, videos=videos, **settings), **renderer or {})
    return picture_levels(batch)


def numbers(*arguments, **settings):
    return [frame_number(levels) for levels in frames_of(*arguments, **settings)]


@pytest.mark.parametrize("suffix", ["mp4", "mov", "mkv", "ts", "avi", "flv"])
@pytest.mark.parametrize("rate", [30, Fraction(30000, 1001)])
def test_each_container_gives_the_frames_that_are_due(tmp_path, suffix, rate):
    name = write_video(tmp_path / f"a.{suffix}", 63, rate=rate).name
    assert numbers(tmp_path, name, {"frames": 9}) == list(range(0, 63, 7))
    assert numbers(tmp_path, name, {"frames": 99}) == list(range(63))
    assert numbers(tmp_path, name, {"fps": 1, "frames": [1, 9]}) == [0, 31]


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_varying_rate_is_sampled_by_time(tmp_path, suffix):
    times = [*np.arange(0, 1, 0.025), *np.arange(1, 5.01, 0.5)]
    name = write_video(tmp_path / f"a.{suffix}", times=times).name
    duration = probe_video(Blob(str(tmp_path / name))).duration
    assert 5 < duration <= 5.5
    shown = np.searchsorted(times, np.arange(10) * duration / 10, "right") - 1
    assert numbers(tmp_path, name, {"frames": 10}) == shown.tolist()


@pytest.mark.parametrize(
    ("size", "rotation"), [((112, 56), 0), ((112, 56), 90), ((112, 56), 180), ((640, 320), -90)]
)
def test_pixels_are_opencvs_resized_by_pillow(tmp_path, renderer, size, rotation):
    path = write_video(tmp_path / "a.mp4", 16, size=size, rotation=rotation)
    loaded_frames = frames_of(tmp_path, path.name, {"frames": 4, "max_pixels": 112 * 56}, renderer)
    for levels, frame in zip(loaded_frames, by_opencv(path)[0][::4], strict=True):
        assert levels.shape[:2] == ((112, 56) if rotation % 180 else (56, 112))
        assert np.abs(levels - Image.fromarray(frame).resize(levels.shape[1::-1], Image.BICUBIC)).mean() < 1


def test_only_the_chosen_frames_are_converted(tmp_path, monkeypatch):
    converted, name = [], write_video(tmp_path / "a.mp4", 60).name
    monkeypatch.setattr("dali_mm.media.video.resized", lambda pixels, size: converted.append(size) or pixels)
    assert numbers(tmp_path, name, {"frames": 3}) == [0, 20, 40]
    assert len(converted) == 3


def test_random_sampling_takes_one_frame_of_each_period(tmp_path):
    rows = write_rows(
        tmp_path / "rows.json", [llava("?", "!", video=write_video(tmp_path / "a.mp4", 24).name)]
    )
    videos = {"fps": None, "frames": [2, 4], "sampling": "random"}
    recipe = once("conversations", rows, videos=videos, epochs=40, packing={"max_tokens": 100})
    batches, _ = load(recipe)
    drawn = [[frame_number(levels) for levels in picture_levels(batch)] for batch in batches]
    assert {len(chosen) for chosen in drawn} == {2, 3, 4}
    assert all(
        [number * len(chosen) // 24 for number in chosen] == list(range(len(chosen))) for chosen in drawn
    )
    assert len({number for chosen in drawn for number in chosen}) > 20
    assert_identical(load(recipe, num_threads=1)[0], batches)


def test_frames_may_lie_in_a_folder_or_a_list_and_a_video_inside_the_row(tmp_path):
    (tmp_path / "frames").mkdir()
    for number in range(12):
        Image.fromarray(numbered_frame(number, (96, 64))).save(tmp_path / f"frames/clip_{number}.jpg")
    listed = [f"frames/clip_{number}.jpg" for number in range(12)]
    inside = base64.b64encode(write_video(tmp_path / "a.mp4", 12).read_bytes()).decode()
    for video in ("frames/", listed, [listed], f"data:video/mp4;base64,{inside}"):
        assert numbers(tmp_path, video, {"frames": 4}) == [0, 3, 6, 9]


def test_each_style_of_row_places_its_videos(tmp_path):
    write_video(tmp_path / "a.mp4", 4)
    photo((56, 56)).save(tmp_path / "a.png")

    def typed(*parts, **fields):
        return {
            "messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": "!"}],
            **fields,
        }

    rows = [
        llava("A<image>B", "!", video="a.mp4"),
        llava("AB", "!", video="a.mp4"),
        llava("A<video>B<video>", "!", videos=["a.mp4", "a.mp4"]),
        llava("A<image>B", "!", video="gone.mp4", image="a.png"),
        typed("A", {"type": "video", "video": "a.mp4"}, "B", {"type": "image", "image": "a.png"}),
        typed({"type": "video_url", "video_url": {"url": "a.mp4"}}, "A<VIDEO_CONTEXT>B"),
        typed("A", {"type": "video"}, "B", videos=["a.mp4"]),
    ]
    (batch,), _ = load(
        once("conversations", write_rows(tmp_path / "r.json", rows), videos={"frames": 2}, on_error="raise")
    )
    prompts = {
        row: text.replace(IMAGE, "#").split("user\n")[1].split("<")[0] for row, text in texts(batch).items()
    }
    assert prompts == dict(enumerate(["A##B", "##AB", "A##B##", "A#B", "A##B#", "A##B", "A##B"]))


DAMAGE = {
    "empty": lambda data: b"",
    "html": lambda data: b"<html>404</html>",
    "cut short": lambda data: data[: len(data) * 2 // 3],
    "zeroed": lambda data: data[: len(data) // 2] + bytes(len(data) - len(data) // 2),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_video_costs_its_sample_alone(tmp_path, kind):
    whole = write_video(tmp_path / "a.mp4", 48, movflags="faststart").read_bytes()
    (tmp_path / "b.mp4").write_bytes(DAMAGE[kind](whole))
    rows = write_rows(tmp_path / "rows.json", [llava("?", "!", video=name) for name in ("a.mp4", "b.mp4")])
    (batch,), stats = load(once("conversations", rows))
    assert ([sample.row for sample in batch.samples], stats["skipped"]) == ([0], {"bad_file": 1})
    with pytest.raises(DataError, match=r"row 1: .*b\.mp4: "):
        load(once("conversations", rows, on_error="raise"))


def test_a_playlist_opens_nothing(tmp_path):
    requested_paths = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.ts"
        (tmp_path / "a.m3u8").write_text(
            f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n"
        )
        (tmp_path / "b.mp4").write_text(
            f"ffconcat version 1.0\nfile {write_video(tmp_path / 'a.mp4').name}\n"
        )
        for name in ("a.m3u8", "b.mp4"):
            with pytest.raises(DataError, match="not a readable video"):
                probe_video(Blob(str(tmp_path / name)))
        server.shutdown()
    assert requested_paths == []


def test_a_real_clip_loads_once_its_audio_may_be_ignored(shared, renderer):
    path = shared / "conversations/sharegpt_video/mllm_video_audio_demo.json"
    with pytest.raises(DataError, match="ignore_audio"):
        load(once("conversations", path))
    (batch,), _ = load(once("conversations", path, {"ignore_audio": True}), **renderer)
    assert len(batch.samples) == len(json.loads(path.read_text()))
    assert "<audio>" not in "".join(texts(batch).values())
    expected = by_opencv(path.parent / "mllm_demo_data/4.mp4")[0][::15]
    assert np.abs(np.array(picture_levels(batch)[:10]) - expected).mean() < 1


def test_av1_whose_first_frame_is_not_wanted(tmp_path):
    name = write_video(tmp_path / "a.mp4", 40, codec="libsvtav1").name
    for seed in range(3):
        assert [n // 10 for n in numbers(tmp_path, name, {"frames": 4, "sampling": "random"}, seed=seed)] == [
            0,
            1,
            2,
            3,
        ]


@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_a_mirrored_video_is_shown_as_its_matrix_says(tmp_path, rotation):
    name = write_video(tmp_path / "a.mp4", 1, size=(112, 56), rotation=rotation, mirrored=True).name
    expected = np.rot90(numbered_frame(0, (112, 56)), rotation // 90)[:, ::-1]
    assert np.abs(frames_of(tmp_path, name, {})[0] - expected).mean() < 4


def test_matroska_cut_short_is_damaged_and_an_avi_keeps_the_times_of_dropped_frames(tmp_path):
    path = write_video(tmp_path / "a.mkv", 60)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(DataError, match="cut short"):
        probe_video(Blob(str(path)))
    path = write_video(tmp_path / "a.avi", codec="mpeg4", times=np.arange(20) * 0.3)
    np.testing.assert_allclose(probe_video(Blob(str(path))).times, np.arange(20) * 0.3, atol=0.051)


def test_a_part_may_say_where_its_video_starts_and_ends(tmp_path):
    part = {"video": write_video(tmp_path / "a.mp4", 60).name, "video_start": 4, "video_end": 5.95}
    assert numbers(tmp_path, part, {}) == [40, 45, 50, 55]
    with pytest.raises(DataError, match="no frame from 9 to"):
        numbers(tmp_path, part | {"video_start": 9}, {})
