import base64
import http.server
import logging
import multiprocessing
import threading
from fractions import Fraction
from urllib.parse import unquote

import fsspec
import numpy as np
import pytest
import torch
import transformers
from nvidia.dali.plugin.pytorch import DALIGenericIterator
from PIL import Image

from dali_mm import DataError, Error, InferenceProcessor, RecipeError, build_pipeline
from dali_mm.media import frame_cache
from tests.support.batches import assert_identical, assert_resumes, load
from tests.support.files import photo, write_rows
from tests.support.markup import element, levels, markup_recipe, numbers_shown, spelling
from tests.support.videos import by_opencv, numbered_frame, write_video

SQUARE = (64, 64)


@pytest.fixture
def media(tmp_path):
    (tmp_path / "media").mkdir()
    for number in range(3):
        Image.fromarray(numbered_frame(200 + number, SQUARE)).save(tmp_path / f"media/{number}.png")
    write_video(tmp_path / "media/a.mp4", 25, size=SQUARE, rate=5)
    write_video(tmp_path / "media/a.b.mp4", 6, size=SQUARE, rate=3)
    return tmp_path / "media"


def only_batch(*arguments, renderer=None, **settings):
    (batch,), _ = load(markup_recipe(*arguments, **settings), **renderer or {})
    return batch


def test_any_mix_of_elements_and_spans_without_loss(media, renderer):
    video, frames = element("a.b.mp4", "V"), element("1.png<sep>2.png", "fv")
    row = f"a\n{element('0.png') * 2}<noloss_start>b{video}<noloss_end>\nc{frames}{element('a.mp4', 'v')}"
    batch = only_batch([row], media, {"max_units": 2, "compact_id": -200}, renderer=renderer)
    assert spelling(batch.input_ids) == "a\n##\n##\nb##\n##\n\nc##\n##\n##\n##\n$"
    assert spelling(batch.labels) == "a\n_____________\nc____________$"
    assert numbers_shown(batch) == [200, 200, 0, 3, 201, 202, 0, 5, 10, 15, 20]
    assert batch.batch_mm_obj_type[6:] == ["I", "VI", "VI", "I", "VI"]
    assert batch.frame_number == [[None, None, 2, 2, 5]]
    assert torch.equal(batch.compact_labels[batch.compact_labels > 0], batch.labels[batch.labels > 0])


@pytest.mark.parametrize(("rate", "frames", "expected"), [(2.5, 6, [0, 2, 4]), (0.25, 3, [0, 1, 2])])
def test_the_stride_rounds_to_even_and_is_at_least_1(media, rate, frames, expected):
    write_video(media / "slow.mkv", frames, size=SQUARE, rate=Fraction(rate))
    assert numbers_shown(only_batch([element("slow.mkv", "v")], media)) == expected


@pytest.mark.parametrize(
    "processor",
    [
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 40}, crop_size={"height": 32, "width": 32}),
        transformers.SiglipImageProcessorPil(size={"height": 48, "width": 48}, resample=2),
    ],
    ids=["clip", "siglip"],
)
def test_pixels_are_those_of_the_image_processor(tmp_path, renderer, processor):
    pictures = [photo(size) for size in ((200, 133), (35, 61))]
    for index, picture in enumerate(pictures):
        picture.save(tmp_path / f"{index}.png")
    processor.save_pretrained(tmp_path / "processor")
    expected = processor(pictures, return_tensors="pt")["pixel_values"]
    for given in (processor, tmp_path / "processor"):
        batch = only_batch(
            [element("0.png"), element("1.png")],
            tmp_path,
            {"size": None, "processor": given},
            renderer=renderer,
        )
        assert (batch.images - expected).abs().mean((1, 2, 3)).max() * 255 * processor.image_std[0] < 1


def test_files_base64_and_an_object_store_give_the_same(media, bucket):
    store, url = bucket
    store.put(f"{media}/", f"{url}/media", recursive=True)

    def row(spell, **fields):
        frames = element(f"{spell('1.png')}<sep>{spell('2.png')}", "fv", **fields)
        return element(spell("0.png"), **fields) + frames + element(spell("a.mp4"), "video", **fields)

    expected = only_batch([row(str)], media)
    stores = {"object_store": f"{url}/media", "buckets": {"whole": url}}
    for text in (
        row(lambda name: base64.b64encode((media / name).read_bytes()).decode(), source="base64"),
        row(str, source="cos"),
        row("media/{}".format, source="cos", cos_bucket="whole"),
    ):
        assert_identical([only_batch([text], media.parent, source=stores, on_error="raise")], [expected])
    store.put_file(str(write_rows(media / "rows.jsonl", [row(str), "text"])), f"{url}/media/rows.jsonl")
    assert torch.equal(only_batch(f"{url}/media/rows.jsonl", None).images, expected.images)
    for text, message in [
        (element("0.png", source="cos", cos_bucket="other"), "`buckets` has no 'other'"),
        (element("../media/0.png", source="cos"), "no such file"),
        (element(f"{url}/media/0.png"), "URLs in rows are not fetched"),
    ]:
        with pytest.raises(DataError, match=message):
            only_batch([text], media.parent, source=stores, on_error="raise")


def test_a_store_that_fails_is_not_taken_for_bad_data(media, bucket, monkeypatch):
    store, url = bucket
    store.put_file(str(media / "0.png"), f"{url}/0.png")

    def refuse(*arguments, **keywords):
        raise PermissionError("access denied")

    monkeypatch.setattr(store, "cat_file", refuse)
    monkeypatch.setattr("dali_mm.storage.remote.url_to_fs", lambda url, **options: (store, url))
    with pytest.raises(Error, match=r"0\.png: PermissionError: access denied") as caught:
        only_batch([element("0.png"), "text"], url)
    assert not isinstance(caught.value, DataError)


@pytest.mark.parametrize("is_remote", [False, True])
def test_the_frame_cache_holds_all_candidates_by_whole_path(media, request, monkeypatch, renderer, is_remote):
    store, cache = (
        request.getfixturevalue("bucket") if is_remote else (fsspec.filesystem("file"), media / "cache")
    )
    (media / "other").mkdir()
    write_video(media / "other/a.mp4", 4, size=SQUARE, rate=2)
    rows = [element(name, "v") for name in ("./a.mp4", "./a.b.mp4", "other/a.mp4")]
    arguments = (rows, media, {"max_frames": 2}, {"frame_cache": cache})
    first = only_batch(*arguments, renderer=renderer)
    assert numbers_shown(first) == [0, 20, 0, 3, 0, 2]
    assert np.abs(levels(first) - levels(only_batch(*arguments[:3]))).mean() < 3
    store.invalidate_cache()
    assert sum(path.endswith(".jpg") for path in store.find(str(cache))) == 5 + 2 + 2
    monkeypatch.setattr("av.open", None)
    assert_identical([only_batch(*arguments, renderer=renderer)], [first])


@pytest.mark.parametrize("is_remote", [False, True])
def test_an_interrupted_extraction_is_not_taken_for_a_whole_one(media, request, monkeypatch, is_remote):
    def interrupted(blob, moments, decode=frame_cache.decode_frames):
        yield next(decode(blob, moments))
        raise RuntimeError("killed")

    cache = request.getfixturevalue("bucket")[1] if is_remote else media / "cache"
    arguments = ([element("a.mp4", "v")], media, {}, {"frame_cache": cache})
    with monkeypatch.context() as patch:
        patch.setattr(frame_cache, "decode_frames", interrupted)
        with pytest.raises(RuntimeError, match="killed"):
            only_batch(*arguments)
    assert numbers_shown(only_batch(*arguments)) == [0, 5, 10, 15, 20]


def test_a_cache_that_cannot_be_written_changes_no_pixel(media, caplog):
    rows = [element("a.mp4", "v")]
    with caplog.at_level(logging.WARNING, "dali_mm"):
        blocked = only_batch(rows, media, source={"frame_cache": media / "0.png"})
    assert "cannot be cached" in caplog.text
    assert_identical([blocked], [only_batch(rows, media, source={"frame_cache": media / "cache"})])


def test_frames_extracted_in_advance_need_no_video(media):
    (media / "v.1_keyframes").mkdir()
    for label in (100, 9, 61):
        Image.fromarray(numbered_frame(label, SQUARE)).save(media / f"v.1_keyframes/{label}.jpg")
    batch = only_batch(
        [element("./v.1.mp4", "v")], media, {"frame_pattern": "<TIMESTAMP><frame>"}, {"frame_choice": "key"}
    )
    assert (numbers_shown(batch), spelling(batch.input_ids)) == (
        [9, 61, 100],
        "00:00:09##00:01:01##00:01:40##$",
    )


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (element("gone.png"), "missing_file"),
        (element("0.png", "v"), "bad_file"),
        (element("tiny.png"), "too_small"),
        (element("1.png<sep>tiny.png", "fv"), "too_small"),
        (element("1.png<sep>gone.png", "fv"), "missing_file"),
        ("<img_start>{not json}<img_end>", "bad_row"),
    ],
)
def test_a_bad_element_is_dropped_or_costs_its_row(media, bad, reason):
    photo((32, 200)).save(media / "tiny.png")
    rows = [f"a{bad}b{element('0.png')}", f"only {bad}", "text"]
    (batch,), stats = load(markup_recipe(rows, media))
    assert (spelling(batch.input_ids), stats["skipped"]) == ("ab##\n$text$~", {reason: 2})
    (batch,), stats = load(markup_recipe(rows, media, source={"bad_element": "skip_row"}))
    assert (spelling(batch.input_ids), stats["skipped"], batch.images.any()) == ("text$", {reason: 2}, False)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("<img_start>{\n}<img_end>", "in pairs"),
        ("a<noloss_start>b", "never closed"),
        ("a<noloss_end>", "out of place"),
        (element("a.mp3", "audio"), "'audio' is not supported"),
        (element("0.png", "vi"), "'vi' is not supported"),
        (element("0.png", aspect_ratio="pad"), "'square'"),
        (" ...", "empty"),
    ],
)
def test_a_bad_row_names_its_cause(media, row, message):
    with pytest.raises(DataError, match=f"row 1: .*{message}"):
        only_batch(["text", row], media, on_error="raise")


def test_pixels_and_tokens_have_their_caps_and_no_unit_is_cut(media):
    rows = [element("a.mp4", "v"), element("0.png"), "text"] * 4
    batches, _ = load(markup_recipe(rows, media, packing={"rows": 4, "max_pixels": 6 * 32 * 32}))
    assert sorted(sample.row for batch in batches for sample in batch.samples) == list(range(12))
    assert max(len(batch.images) for batch in batches) == 6
    for limit in ({"max_tokens": 11}, {"max_pixels": 3 * 32 * 32}):
        assert load(markup_recipe(rows[:2], media, packing=limit | {"too_long": "skip"}))[1]["skipped"] == {
            "too_long": 1
        }
        batch = only_batch(rows[:1], media, packing=limit)
        assert (spelling(batch.input_ids), numbers_shown(batch)) == ("##\n##\n##\n$", [0, 10, 20])


def test_resume_fillers_and_a_plain_pipeline(media, renderer):
    rows = [element("a.mp4", "v"), element("0.png"), "text"] * 3
    recipe = markup_recipe(rows, media, packing={"rows": 3, "max_pixels": 8 * 32 * 32}, shuffle=True)
    assert_resumes(recipe | {"epochs": None}, 6, **renderer)
    (filler,), _ = load(recipe | {"fillers": "blank"}, rank=9, world_size=10)
    expected, _ = load(recipe, render="dali")
    assert (filler.keys(), spelling(filler.labels)) == (expected[0].keys(), "_")
    pipeline = build_pipeline(recipe, device="cpu")
    assert_identical(list(map(pipeline.pack, DALIGenericIterator(pipeline, pipeline.output_map))), expected)


def test_inference_has_the_preprocessing_of_training(media, renderer):
    rows = [f"<|im_end|>{element('a.mp4', 'v')}{element('0.png')}Well?", "Hi"]
    recipe = markup_recipe(media / "rows that are not here.jsonl", media, {"max_frames": 3})
    trained = only_batch(rows, media, {"max_frames": 3}, renderer=renderer)
    process = InferenceProcessor(recipe, dtype=torch.bfloat16, padding_side="left", **renderer)
    batch = process(rows).to("cpu")
    assert torch.equal(batch.images, trained.images.bfloat16())
    assert torch.equal(batch.input_ids[0], trained.input_ids[0, :-1])
    assert (spelling(batch.input_ids[1]).lstrip("~"), batch.labels) == ("Hi", None)
    assert (
        np.abs(levels(trained)[0] - Image.fromarray(by_opencv(media / "a.mp4")[0][0]).resize((32, 32))).mean()
        < 1
    )
    with pytest.raises(DataError, match=r"prompt 0: gone\.png"):
        process(element("gone.png") + element("0.png"))
    with pytest.raises(RecipeError, match="format 'padded'"):
        InferenceProcessor(recipe | {"format": "g2vlm"})


@pytest.fixture
def web(media):
    """Serves the media on loopback, with ranges. A name among ``failures`` gets that status."""
    failures = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name = unquote(self.path)[1:]
            if name in failures or not (media / name).is_file():
                return self.send_error(failures.get(name, 404))
            data, (start, _, last) = (
                (media / name).read_bytes(),
                self.headers.get("Range", "").removeprefix("bytes=").partition("-"),
            )
            data = data[int(start or 0) : int(last or len(data)) + 1]
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", len(data))
            self.end_headers()
            return self.wfile.write(data * (self.command == "GET"))

        do_HEAD, log_message = do_GET, print

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", failures
        server.shutdown()


def test_over_http_names_are_quoted_and_only_404_is_missing(media, web, monkeypatch):
    url, failures = web
    for number, name in enumerate(("a b.png", "a%20b.png", "é#?.png")):
        (media / f"{number}.png").rename(media / name)
    rows = [element(name) for name in ("a b.png", "a%20b.png", "é#?.png", "gone.png")]
    (batch,), stats = load(markup_recipe(rows, url))
    assert (numbers_shown(batch), stats["skipped"]) == ([200, 201, 202], {"missing_file": 1})
    failures["a b.png"] = 503
    monkeypatch.setenv("DALI_MM_MAX_READ_SECONDS", "2")
    with pytest.raises(Error, match="503") as caught:
        load(markup_recipe(rows, url))
    assert not isinstance(caught.value, DataError)


def test_a_damaged_cache_is_made_again_and_a_missing_bucket_costs_only_time(media, bucket):
    rows = [element("a.mp4", "v")]
    expected = only_batch(rows, media, source={"frame_cache": media / "cache"})
    for damage in (lambda path: path.unlink(), lambda path: path.write_bytes(b"")):
        damage(next(media.glob("cache/*/2.jpg")))
        assert_identical([only_batch(rows, media, source={"frame_cache": media / "cache"})], [expected])
    assert_identical([only_batch(rows, media, source={"frame_cache": f"{bucket[1]}x/cache"})], [expected])


def test_only_a_folder_beside_the_video_stands_in_for_it(media, monkeypatch):
    (media.parent / "a_frames").mkdir()
    photo(SQUARE).save(media.parent / "a_frames/0.jpg")
    monkeypatch.chdir(media.parent)
    assert numbers_shown(only_batch([element("a.mp4", "v")], media)) == [0, 5, 10, 15, 20]


def test_mandatory_sources_always_fit_under_the_cap_on_pixels(media):
    rows = {"a": [element("a.mp4", "v"), element("0.png")], "b": [element("a.b.mp4", "v")]}
    recipe = markup_recipe(None, media, packing={"rows": 3, "max_pixels": 6 * 32 * 32, "too_long": "shrink"})
    sources = [
        recipe["sources"][0] | {"name": name, "path": own, "mandatory": True} for name, own in rows.items()
    ]
    batches, _ = load(recipe | {"sources": sources, "epochs": None}, 12)
    assert all({sample.source for sample in batch.samples} == {"a", "b"} for batch in batches)


def test_inference_finds_media_beside_the_rows_and_shrinks_as_training_does(media):
    recipe = markup_recipe(media / "gone.jsonl", None, packing={"max_tokens": 11, "too_long": "shrink"})
    assert numbers_shown(InferenceProcessor(recipe)(element("a.mp4", "v")).to("cpu")) == [0, 10, 20]


@pytest.mark.parametrize(
    "change", [{"do_pad": True}, {"rescale_factor": 1 / 127.5}, {"image_grid_pinpoints": [[1, 2]]}]
)
def test_a_processor_that_would_not_be_reproduced_is_refused(media, change):
    processor = transformers.CLIPImageProcessorPil().to_dict() | change
    with pytest.raises(
        RecipeError, match=f"format.processor: .*{next(iter(change))}: (input should|must) be"
    ):
        only_batch(["text"], media, {"size": None, "processor": processor})


@pytest.mark.parametrize(
    "unused",
    [
        {"do_center_crop": False, "crop_size": [224, 224]},
        {"do_normalize": False, "image_mean": [0.5], "image_std": False},
    ],
)
def test_the_values_of_a_step_that_is_turned_off_may_be_anything(media, unused):
    processor = {"size": 48, "image_mean": [0.5] * 3, "image_std": [0.5] * 3} | unused
    batch = only_batch([element("0.png")], media, {"size": None, "processor": processor})
    assert batch.images.shape == (1, 3, 48, 48)


def test_inference_works_in_a_forked_child(media):
    with InferenceProcessor(markup_recipe(media / "rows.jsonl", media), device="cpu") as process:
        expected = process(element("0.png")).images

        def compare():
            assert np.array_equal(process(element("0.png")).images, expected)

        child = multiprocessing.get_context("fork").Process(target=compare)
        child.start()
        child.join(60)
        child.kill()
        assert child.exitcode == 0
