"""The spellings of conversations that LLaMA-Factory, ms-swift, TRL and Qwen document."""

import base64
import io
import json
import tarfile

import numpy as np
import pytest
from PIL import Image

from dali_mm import DataError, RecipeError
from dali_mm.core.overrides import Overrides
from tests.support.batches import load, once, picture_levels
from tests.support.files import llava, write_rows
from tests.support.samples import answer, chat, outline, sample_of, topics
from tests.support.videos import write_video

NAN = float("nan")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds pictures that are named for their widths."""
    folder = tmp_path_factory.mktemp("pictures")
    for width in (30, 40, 50):
        Image.new("RGB", (width, 20), "red").save(folder / f"{width}.png")
    write_video(folder / "a.mp4", 40, rate=10)
    return folder


def question(content):
    return {"role": "user", "content": content}


PLAIN = [("user", "Q"), ("assistant*", "A")]
LONG = [("system", "S"), ("user", "q"), ("assistant*", "a"), *PLAIN]
PICTURED = [("user", 30, "Q"), ("assistant*", "A")]
TWO = [("user", 40, " or ", 30, "?"), ("assistant*", "A")]
BOTH = ["30.png", "40.png"]
STYLES = [
    ({"instruction": "Q", "input": "", "output": "A"}, PLAIN),
    ({"instruction": "", "input": "Q", "output": "A"}, PLAIN),
    ({"instruction": "Do", "input": "this", "output": 7}, [("user", "Do\nthis"), ("assistant*", "7")]),
    ({"instruction": "Q", "output": "A", "system": "S", "history": [["q", "a"]]}, LONG),
    ({"query": "Q", "response": "A", "system_prompt": "S", "history": "[['q', 'a']]"}, LONG),
    ({"query": "Q", "response": "A", "history": []}, PLAIN),
    ({"problem": "Q", "solution": "A"}, PLAIN),
    ({"question": "Q", "answers": ["A", "A"], "question_id": 4}, PLAIN),
    ({"prompt": "Q", "completion": "A"}, PLAIN),
    (
        {"prompt": [question("q"), answer("a"), question("Q")], "completion": [answer("A")]},
        [("user", "q"), ("assistant", "a"), *PLAIN],
    ),
    (
        {
            "prompt": [question([{"type": "image"}, {"type": "text", "text": "Q"}])],
            "completion": [answer([{"type": "text", "text": "A"}])],
            "images": ["30.png"],
        },
        PICTURED,
    ),
    (
        {"system": "S", "conversation": [{"human": "q", "assistant": "a"}, {"human": "Q", "assistant": "A"}]},
        LONG,
    ),
    ({"image": "30.png", "caption": "A"}, [("user", 30), ("assistant*", "A")]),
    ({"file_name": "30.png", "text": "A"}, [("user", 30), ("assistant*", "A")]),
    ({"video": "a.mp4", "caption": "A"}, [("user", "40 frames"), ("assistant*", "A")]),
    ({"question_id": 1, "image": "30.png", "text": "Q"}, [("user", 30, "Q")]),
    *(
        (chat("Q", "A", **{key: "30.png"}), PICTURED)
        for key in ("img", "img_path", "image_file", "image_url")
    ),
    (chat("Q", "A", image_paths=["30.png"], image=""), PICTURED),
    (chat(question("Q") | {"images": ["30.png"]}, "A"), PICTURED),
    (chat([{"type": "image_url", "value": "30.png"}, {"type": "text", "value": "Q"}], "A"), PICTURED),
    (chat([{"type": "image", "source": {"type": "url", "url": "30.png"}}, {"text": "Q"}], "A"), PICTURED),
    (chat("<img>40.png</img> or <img> 30.png </img>?", "A"), TWO),
    (chat("<img>/old/b.png</img> or <img>/old/a.png</img>?", "A", images=BOTH[::-1]), TWO),
    (chat("<image 2> or <image 1>?", "A", image_1="30.png", image_2="40.png"), TWO),
    (chat("<|image_2|> or <|image_1|>?", "A", images=BOTH), TWO),
    (chat("<image1> or <image0>?", "A", images=BOTH), TWO),
    (chat("<image_01> or <image_00>?", "A", image={"<image_01>": "40.png", "<image_00>": "30.png"}), TWO),
    (chat("<video 1>Q", "A", video_path="a.mp4"), [("user", "40 frames", "Q"), ("assistant*", "A")]),
    (chat("Q", answer("<think>x</think>"), answer("A")), [PLAIN[0], ("assistant*", "<think>x</think>\nA")]),
    (chat("Q", "A", image={"bytes": None, "path": None}, id=3, width=9, extra=[]), PLAIN),
]


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
@pytest.mark.parametrize(("row", "expected"), STYLES)
def test_a_style_is_read_whole(folder, tmp_path, name, row, expected):
    try:
        path = write_rows(tmp_path / name, [row])
    except (TypeError, ValueError):  # Parquet cannot hold text in one turn and typed parts in the next.
        path = write_rows(tmp_path / name, [row | {"messages": json.dumps(row["messages"])}])
    sample = sample_of(path, media_root=folder)
    assert (outline(sample), topics(sample)) == (expected, [])


def test_the_usual_parts_give_what_they_do_beside_a_null_key(folder):
    usual = [
        {"type": "image", "image": "30.png"},
        {"type": "text", "text": " <image> Q\n"},
        {"type": "text", "text": ""},
    ]
    plain, padded = (
        sample_of({"messages": [question(parts), {"role": "assistant", "content": "A"}]}, media_root=folder)
        for parts in (usual, [part | {"video": None} for part in usual])
    )
    assert plain == padded
    assert 30 in outline(plain)[0]


def test_what_pandas_gives_is_read(folder):
    row = {"messages": np.array(chat("Q", "A")["messages"]), "system": NAN, "score": np.float32(NAN)}
    for images, expected in ((NAN, PLAIN), ([NAN], PLAIN), (np.array(["30.png"]), PICTURED)):
        sample = sample_of(row | {"images": images}, media_root=folder)
        assert (outline(sample), topics(sample)) == (expected, [])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"])
@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes])
def test_bare_base64_is_a_picture(kind, encode):
    file = io.BytesIO()
    Image.effect_noise((30, 20), 60).convert("RGB").save(file, kind)
    (picture,) = sample_of(chat("Q", "A", image=encode(file.getvalue()).decode())).pictures
    assert picture.blob.data == file.getvalue()


def test_a_long_name_without_a_suffix_is_still_a_path(tmp_path):
    Image.new("RGB", (30, 20)).save(tmp_path / ("0123abcd" * 8), "PNG")
    assert outline(sample_of(chat("Q", "A", image="0123abcd" * 8), media_root=tmp_path)) == PICTURED


def test_a_tar_has_the_same_styles_and_reports_its_other_members(folder, tmp_path):
    members = {"0.json": b'{"query": "Q", "response": "A"}', "0.png": (folder / "30.png").read_bytes()}
    with tarfile.open(tmp_path / "rows.tar", "w") as tar:
        for name, data in (members | {"0.depth.npy": b"?"}).items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))
    sample = sample_of(tmp_path / "rows.tar")
    assert (outline(sample), topics(sample)) == (PICTURED, ["unread key '.depth.npy'"])
    assert not topics(sample_of(tmp_path / "rows.tar", ignore_keys=".depth.npy"))


@pytest.mark.parametrize("key", ["loss", "weight", "loss_scale", "loss_weight", "train", "step_loss_mask"])
@pytest.mark.parametrize(("off", "on"), [(False, True), (0, 1), (0.0, 1.0), ("false", "True"), ("0", None)])
def test_loss_flags(key, off, on):
    sample = sample_of(
        chat(question("q") | {key: off}, answer("a", **{key: off}), "Q", answer("A", **{key: on}))
    )
    assert (outline(sample), topics(sample)) == ([("user", "q"), ("assistant", "a"), *PLAIN], [])


def test_a_masked_turn_has_no_loss():
    sample = sample_of(chat("q", answer("a", masked=True), "Q", answer("A", masked=False)))
    assert [turn.loss for turn in sample.turns] == [False, False, False, True]


def image(**keys):
    return chat([{"type": "image", "image": "30.png", **keys}], "A")


def video(file="a.mp4", **keys):
    return chat([{"type": "video", "video": file, **keys}], "A")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (image(), None),
        (image(min_pixels=800, max_pixels=900.0), Overrides(800, 900)),
        (image(resized_height=56, resized_width=84), Overrides(height=56, width=84)),
        (image(max_pixels=9) | {"chat_template_kwargs": {"min_pixels": 4, "max_pixels": 5}}, Overrides(4, 9)),
        (
            chat("Q", "A", images=["30.png"], chat_template_kwargs={"max_pixels": 5, "fps": 1}),
            Overrides(None, 5),
        ),
        (video(fps=0.5, max_frames=6, total_pixels=7), Overrides(total_pixels=7, fps=0.5, max_frames=6)),
        (video(nframes=6, video_start=1), Overrides(min_frames=6, max_frames=6)),
    ],
)
def test_a_part_keeps_its_own_limits(folder, row, expected):
    sample = sample_of(row, media_root=folder)
    assert (sample.turns[0].parts[0].overrides, topics(sample)) == (expected, [])


@pytest.mark.parametrize("keys", [{"fps": 4}, {"sample_fps": 4}, {"sample_fps": 4, "raw_fps": 30}])
def test_listed_frames_are_as_far_apart_as_their_part_says(folder, keys):
    sample = sample_of(video(["30.png"] * 3, **keys), media_root=folder)
    assert (sample.turns[0].parts[0].times.tolist(), topics(sample)) == ([0, 0.25, 0.5], [])


def test_a_parts_limits_replace_the_recipes_in_the_batch(folder):
    rows = [image(resized_height=56, resized_width=140), video(nframes=6, max_pixels=784), video(fps=1)]
    shapes = []
    for row in rows:
        (batch,), _ = load(once("conversations", [row], {"media_root": folder}, videos={"frames": [1, 99]}))
        shapes.append([picture.shape[:2] for picture in picture_levels(batch)])
    assert shapes[:2] == [[(56, 140)], [(28, 28)] * 6]
    assert len(shapes[2]) == 4


def test_a_list_of_one_animated_picture_is_a_video(tmp_path):
    frames = [Image.new("RGB", (32, 32), colour) for colour in ("red", "green", "blue")]
    frames[0].save(tmp_path / "moving.gif", save_all=True, append_images=frames[1:], duration=100)
    frames[0].save(tmp_path / "still.png")
    for name, shown in (("moving.gif", "3 frames"), ("still.png", "1 frames")):
        assert outline(sample_of(chat("<video>", "A", videos=[name]), media_root=tmp_path))[0] == (
            "user",
            shown,
        )


@pytest.mark.parametrize(
    ("row", "reason", "words"),
    [
        (chat("Q", answer("A", loss_scale=2.0)), "unsupported", "fractional loss weights"),
        (chat("Q", answer("A", weight=0.5)), "unsupported", "fractional loss weights"),
        (chat("Q", "A", loss_weight=0.5), "unsupported", "loss weights"),
        (chat("Q", [{"text": "a", "train": False}, {"text": "b"}]), "unsupported", "only some parts"),
        (chat([{"audio": "a.wav"}], "A"), "unsupported", "audio"),
        (chat("Q", answer("A", loss="maybe")), "bad_row", "'loss' must be true, false"),
        (chat("<image 1> <image 3>", "A", images=BOTH), "bad_row", r"images \[1, 3\], but the row has 2"),
        (chat("<img>gone.png</img>", "A"), "missing_file", "gone.png"),
        ({"query": "Q", "response": "A", "history": ["qa"]}, "bad_row", "'history' must hold pairs"),
        ({"instruction": None, "input": "", "output": "A"}, "bad_row", "question is empty"),
        ({"ask": "Q", "reply": "A"}, "bad_row", "its keys are ask, reply .*`columns`"),
        (image(max_pixels="many"), "bad_row", "'max_pixels' must be a number"),
        (image(min_pixels=9, max_pixels=8), "bad_row", "is above 'max_pixels'"),
        (image(resized_height=56), "bad_row", "must be given together"),
        (video(fps=0), "bad_row", "'fps' must be a number"),
    ],
)
def test_a_row_is_refused_by_name(folder, row, reason, words):
    with pytest.raises(DataError, match=words) as raised:
        sample_of(row, media_root=folder)
    assert raised.value.reason == reason


@pytest.mark.parametrize(
    "row", [llava("Q"), llava("Q", " "), {"prompt": [question("Q")]}, chat("Q", answer("A", loss=False))]
)
def test_a_row_without_an_answer_is_a_prompt_and_cannot_be_trained_on(tmp_path, row):
    path = write_rows(tmp_path / "rows.jsonl", [row | {"reply": "A"}])
    assert sample_of(path).is_prompt_only
    with pytest.raises(
        DataError, match=r"row 0: .*rows.jsonl: .* no answer \(unread key 'reply'\)"
    ) as raised:
        load(once("conversations", path, on_error="raise"))
    assert raised.value.reason == "bad_row"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        chat("Q", "A", rejected_response="B"),
        chat("Q", "A", rejected_images=["30.png"]),
        {"instruction": "Q", "output": "A", "kto_tag": False},
        {"prompt": "Q", "completion": "A", "label": False},
    ],
)
def test_preference_data_refuses_its_source(row):
    with pytest.raises(RecipeError, match="preference data"):
        sample_of(row)


def test_a_false_class_of_a_question_keeps_its_row():
    sample = sample_of({"question": "Q", "answer": "No", "label": False})
    assert (outline(sample), topics(sample)) == (
        [("user", "Q"), ("assistant*", "No")],
        ["unread key 'label'"],
    )


@pytest.mark.parametrize(
    ("keys", "answer"),
    [
        ({"choices": ["owl", "crow"], "answer": 1}, "B"),
        ({"options": ["owl", "crow"], "answer": "0"}, "A"),
        ({"options": "['owl', 'crow']", "answer": "B"}, "B"),
        ({"options": ["A. owl", "B. crow"], "answer": "crow"}, "crow"),
        ({"choices": {"label": ["A", "B"], "text": ["owl", "crow"]}, "answerKey": "A"}, "A"),
        ({"A": "owl", "B": "crow", "C": None, "answer": "B"}, "B"),
        ({"question": "Which?\nA. owl\nB. crow", "choices": ["owl", "crow"], "answer": "B"}, "B"),
    ],
)
def test_a_question_comes_with_its_choices(keys, answer):
    sample = sample_of({"question": "Which?"} | keys)
    assert (outline(sample), topics(sample)) == (
        [("user", "Which?\nA. owl\nB. crow"), ("assistant*", answer)],
        [],
    )


def test_choices_that_are_counted_from_1_are_refused():
    with pytest.raises(RecipeError, match="from 0"):
        sample_of({"question": "Which?", "choices": ["owl", "crow"], "answer": 2})


@pytest.mark.parametrize(
    "spelling", ["<|vision_start|><|image_pad|><|vision_end|>", "<start_of_image>", "[IMG]"]
)
def test_a_models_own_spelling_is_a_placeholder_only_for_a_picture(folder, spelling):
    row = chat(f"a{spelling}b", "A")
    assert outline(sample_of(row | {"image": "30.png"}, media_root=folder))[0] == ("user", "a", 30, "b")
    assert outline(sample_of(row))[0] == ("user", f"a{spelling}b")
