"""The work grows no faster than the job. It is counted in calls, which do not depend on the machine."""

import cProfile
import pstats

import psutil
import pytest

from dali_mm import Recipe
from dali_mm.inspection.opening import opened
from dali_mm.runtime.resuming import resume, save
from dali_mm.sources.open import open_sources, resolve
from dali_mm.sources.scenes import listing_cache
from dali_mm.storage.mapping import mapped_bytes
from dali_mm.text.tokenizer import ByteTokenizer
from tests.support.batches import load, once
from tests.support.files import llava, write_rows, write_scene


def calls(function):
    with cProfile.Profile() as profile:
        function()
    return pstats.Stats(profile).total_calls


def test_four_times_the_sources_take_four_times_the_work(tmp_path):
    def run(count):
        sources = [{"kind": "conversations", "path": tmp_path / f"{n}.jsonl"} for n in range(count)]
        schedule = opened(
            Recipe.load(
                {"tokenizer": "bytes", "epochs": 1, "packing": {"max_tokens": 9000}, "sources": sources}
            ),
            1,
        )
        *_, last = schedule.steps(schedule.start)
        resume(schedule, save(schedule, last.after))

    for number in range(400):
        write_rows(tmp_path / f"{number}.jsonl", [llava("?", str(number))] * 2)
    run(1)
    assert calls(lambda: run(400)) < 4.3 * calls(lambda: run(100))


def test_a_huge_row_is_skipped_by_its_start(tmp_path, monkeypatch):
    lengths, encode = [], ByteTokenizer.encode
    monkeypatch.setattr(ByteTokenizer, "encode", lambda *all: lengths.append(len(all[1])) or encode(*all))
    path = write_rows(tmp_path / "rows.jsonl", [llava("word " * 1_800_000, "!"), llava("?", "!")])
    (batch,), stats = load(once("conversations", path))
    assert (len(batch.samples), stats["skipped"]) == (1, {"too_long": 1})
    assert 36_864 < sum(lengths) < 200_000


def test_a_mapped_file_holds_no_descriptor(tmp_path):
    (tmp_path / "a").write_bytes(data := bytes(range(256)) * 1000)
    before = psutil.Process().num_fds()
    maps = [mapped_bytes(tmp_path / "a")[256:] for _ in range(50)]
    assert psutil.Process().num_fds() <= before
    assert all(one.tobytes() == data[256:] and not one.flags.writeable for one in maps)


@pytest.mark.parametrize("change", ["none", "a frame leaves", "a pose is mended", "a pose is edited"])
def test_a_long_scene_is_listed_once_unless_its_files_change(tmp_path, monkeypatch, change):
    monkeypatch.setattr(listing_cache, "_CACHED_FROM_FRAMES", 1)
    monkeypatch.setattr(listing_cache, "_has_settled", lambda changed, now: True)
    scene = write_scene(tmp_path / "room", frames=40, size=(16, 12))
    good_pose, _ = (scene / "pose/5.txt").read_text(), (scene / "pose/5.txt").write_text("-inf " * 16)

    def sample():
        return open_sources(resolve(Recipe.load(once("scenes", scene))))["data"].sample(0)

    def contents():
        found = sample()
        frames = [found.geometry.frames[index] for index in range(len(found.geometry.frames))]
        return frames, found.left_out

    first = contents()
    if change == "a frame leaves":
        (scene / "depth/7.png").unlink()
    elif change != "none":
        (scene / f"pose/{5 if change == 'a pose is mended' else 9}.txt").write_text(good_pose)
    found = contents()
    assert (found == first) == (change == "none")
    contents()
    cached_calls = calls(sample)
    monkeypatch.setenv("DALI_MM_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(listing_cache, "_CACHED_FROM_FRAMES", 1000)
    assert found == contents()
    assert cached_calls < calls(sample) - 40 * 30
