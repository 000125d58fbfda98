"""Input past a limit is refused by name, quickly, and before memory is taken for it."""

import json
import os
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image

from dali_mm import DataError, Reason, Recipe, RecipeError
from dali_mm.core.media import Blob
from dali_mm.media.header import probe
from dali_mm.util.limits import Limit
from tests.support.batches import load, once
from tests.support.damage import as_bytes
from tests.support.files import ROOT, llava, photo, write_rows, write_scene
from tests.support.markup import element, markup_recipe
from tests.support.videos import write_video

LAUGHS = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 20)
)


def claiming(kind, width, height):
    data = as_bytes(photo((16, 16)), kind)
    if kind == "JPEG":
        at = data.index(b"\xff\xc0") + 5
        return data[:at] + struct.pack(">HH", height, width) + data[at + 4 :]
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.slow
def test_under_a_cap_on_memory_and_time(tmp_path):
    (tmp_path / "huge.jpg").write_bytes(claiming("JPEG", 65000, 65000))
    (tmp_path / "huge.png").write_bytes(claiming("PNG", 2**31 - 1, 2**31 - 1))
    Image.new("L", (50000, 20)).save(tmp_path / "thin.png")
    photo((16, 16)).save(tmp_path / "long.jpg")
    os.truncate(tmp_path / "long.jpg", 2**33)
    os.mkfifo(tmp_path / "pipe.jpg")
    names = ["huge.jpg", "huge.png", "thin.png", "long.jpg", "pipe.jpg", "/dev/zero"]
    rows = [llava("?", "!", image=name) for name in names] + [
        llava(*"?!" * 20000),
        llava("?" * 2 * 10**7, "!"),
    ]
    with write_rows(tmp_path / "rows.jsonl", rows).open("a") as file:
        file.write(
            '{"conversations": ' + "[" * 10**6 + "]" * 10**6 + "}\n" + json.dumps(llava("?", "!")) + '\n{"'
        )
    os.truncate(tmp_path / "rows.jsonl", 4 * 10**8)
    write_rows(tmp_path / "markup.jsonl", [{"text": "<img_start>" * 10**5}, {"text": "A"}])
    (tmp_path / "laughs.yaml").write_text(LAUGHS + "sources: *a19")
    (tmp_path / "deep.yaml").write_text("sources: " + "[" * 10**5)
    photo((16, 16)).save(tmp_path / "warm.jpg")
    write_rows(tmp_path / "warm.jsonl", [llava("?", "!", image="warm.jpg")])
    script = """
import json, resource, sys, time, dali_mm
def run(kind, path, **more):
    source = {"kind": kind, "path": path}
    recipe = {"tokenizer": "bytes", "error_budget": 1, "epochs": 1, "sources": [source], **more}
    with dali_mm.Loader(recipe, device="cpu") as loader:
        list(loader)
        return loader.stats()["problems"]
run("conversations", "warm.jsonl")
sys.setrecursionlimit(10**7)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 30,) * 2)
used = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + 2**30,) * 2)
found = run("conversations", "rows.jsonl") + run("markup", "markup.jsonl", format="padded")
for name in ("laughs.yaml", "deep.yaml"):
    try:
        dali_mm.Recipe.load(name)
    except dali_mm.RecipeError as error:
        found.append(str(error))
print(json.dumps([found, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before]))
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True
    )
    assert result.returncode == 0, result.stderr.decode()
    found, kibibytes = json.loads(result.stdout)
    expected = [
        *[("huge.jpg", "MAX_PIXELS"), ("huge.png", "MAX_PIXELS"), ("thin.png", "MAX_SIDE_RATIO")],
        *[("long.jpg", "MAX_FILE_BYTES"), ("pipe.jpg", "ordinary file"), ("/dev/zero", "ordinary file")],
        *[("row 6", "MAX_TURNS"), ("row 7", "MAX_CHARACTERS"), ("row 8", "MAX_NESTING")],
        *[("row 10", "MAX_ROW_BYTES"), ("markup.jsonl", "in pairs")],
        *[("laughs.yaml", "MAX_YAML_VALUES"), ("deep.yaml", "MAX_NESTING")],
    ]
    assert [pair for pair in expected if not any(all(word in one for word in pair) for one in found)] == []
    assert len(found) == len(expected)
    assert kibibytes < 300_000


def test_a_phones_200_megapixels_are_within_the_limit():
    assert probe(Blob("phone.jpg", claiming("JPEG", 16320, 12240))).size == (16320, 12240)


@pytest.mark.parametrize(
    ("limit", "low", "kind"),
    [
        (Limit.PIXELS, 3000, "scenes"),
        (Limit.PIXELS, 3000, "conversations"),
        (Limit.SIDE_RATIO, 1.2, "conversations"),
        (Limit.FRAMES, 11, "conversations"),
        (Limit.FRAMES, 5, "scenes"),
        (Limit.INDEX_ENTRIES, 1, "conversations"),
        (Limit.ROW_BYTES, 20, "parquet"),
        (Limit.NESTING, 2, "conversations"),
    ],
)
def test_each_limit_is_adjustable(tmp_path, monkeypatch, limit, low, kind):
    write_video(tmp_path / "a.mp4", 12)
    rows = write_rows(
        tmp_path / f"rows.{'parquet' if kind == 'parquet' else 'jsonl'}", [llava("?", "!", video="a.mp4")] * 2
    )
    recipe = (
        once("scenes", write_scene(tmp_path / "room")) if kind == "scenes" else once("conversations", rows)
    )
    assert load(recipe | {"on_error": "raise"})[1]["samples"]
    monkeypatch.setenv(limit.variable, str(low))
    with pytest.raises(DataError, match=rf"the limit is .*\({limit.variable}\)") as refusal:
        load(recipe | {"on_error": "raise"})
    assert refusal.value.reason is Reason.OVER_LIMIT
    monkeypatch.setenv(limit.variable, "lots")
    with pytest.raises(RecipeError, match=f"{limit.variable}: must be a number"):
        load(recipe)


def test_brackets_in_text_and_ordinary_aliases_are_no_nesting(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [llava('\\"[{' * 300, "!", boxes=[[1, 2]] * 300)])
    source = f"&s {{kind: conversations, path: {rows}}}"
    (tmp_path / "recipe.yaml").write_text(
        f"tokenizer: bytes\nepochs: 1\nsources: [{source}, {{<<: *s, name: again}}]"
    )
    assert load(tmp_path / "recipe.yaml")[1]["samples"] == 2
    (tmp_path / "recipe.yaml").write_text("sources: &s [*s]")
    with pytest.raises(RecipeError, match="an alias lies inside what it names"):
        Recipe.load(tmp_path / "recipe.yaml")


@pytest.mark.parametrize(
    "spelling", ["far://{}", "file://far://{}", "far:\\\\{}", "simplecache::far://{}", "x/far://{}"]
)
def test_a_row_cannot_make_us_fetch(tmp_path, far, spelling):
    photo((64, 48)).save(tmp_path / "a.jpg")
    path = spelling.format(tmp_path / "a.jpg")
    rows = [llava("?", "!", image=path), llava("?", "!", video=path), llava("?", "!")]
    assert load(once("conversations", write_rows(tmp_path / "rows.jsonl", rows)))[1]["samples"] == 1
    assert load(markup_recipe([element(path), element(path, "v"), "A"], tmp_path))[1]["samples"] == 1
    assert far.reads == []


def test_a_videos_name_cannot_lead_out_of_the_frame_cache(tmp_path):
    (tmp_path / "media/inner").mkdir(parents=True)
    write_video(tmp_path / "media/...mp4", 12)
    source = {"frame_cache": tmp_path / "a/b/cache"}
    before = set(tmp_path.rglob("*"))
    assert load(
        markup_recipe(
            [element("../inner/../...mp4", "v")],
            [tmp_path / "media/inner", tmp_path / "media"],
            source=source,
        )
    )[0]
    written = [path for path in set(tmp_path.rglob("*")) - before if path.is_file()]
    assert {path.parent.parent for path in written} == {tmp_path / "a/b/cache"}


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 0, 1e30])
def test_no_absurd_camera_reaches_the_graph(tmp_path, renderer, value):
    np.savetxt(write_scene(tmp_path) / "intrinsic/intrinsic_color.txt", np.diag([value, 50, 1, 1]))
    with pytest.raises(DataError, match=r"intrinsic|\.jpg"):
        load(once("scenes", tmp_path), **renderer)


@pytest.mark.parametrize(
    "setting",
    [
        {"image_std": 0},
        {"image_mean": float("nan")},
        {"patch_size": 0, "size": 0},
        {"patch_size": 1e999, "size": 10**9},
    ],
)
@pytest.mark.parametrize("format_", ["transformers", "padded"])
def test_no_absurd_processor_reaches_the_graph(tmp_path, setting, format_):
    usual = {"image_mean": 0.5, "image_std": 0.5, "size": {"height": 28, "width": 28}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(usual | setting))
    kind = "markup" if format_ == "padded" else "conversations"
    with pytest.raises(RecipeError, match="processor"):
        load(once(kind, ["A"], format={"name": format_, "processor": tmp_path}))
