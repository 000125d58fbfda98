"""The original's vectors, from real files: each picture and frame shows its number."""

import re

import pytest
import tokenizers
import torch
import transformers
from PIL import Image

from dali_mm import InferenceProcessor
from dali_mm.formats.common.video_frames import spread
from tests.support.batches import load
from tests.support.files import golden_cases, golden_file
from tests.support.markup import markup_recipe, numbers_shown
from tests.support.videos import numbered_frame, write_video

pytestmark = pytest.mark.golden

GOLDEN = golden_file("markup.json")
RATE, STILL = 2, 255


def byte_tokenizer():
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(byte): byte for byte in printable} | {
        chr(256 + i): byte for i, byte in enumerate(others)
    }
    model = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    model.add_special_tokens(sorted(GOLDEN["special_tokens"], key=GOLDEN["special_tokens"].get))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=model, eos_token="<eos>", pad_token="<pad>")


def key_frames(seconds):
    return [RATE * second + seconds[:place].count(second) for place, second in enumerate(seconds)]


def write_media(folder, rows):
    for name in re.findall(r"[\w.-]+\.(?:png|mp4)", " ".join(rows)):
        if name in GOLDEN["videos"]:
            own = GOLDEN["videos"][name]
            write_video(
                folder / name, RATE * len(own["1fps"]), size=(64, 48), rate=RATE, keys=key_frames(own["key"])
            )
        else:
            size = GOLDEN["images"].get(name) or GOLDEN["images"]["f<N>.png"]
            Image.fromarray(numbered_frame(number_of(name), tuple(size))).save(folder / name)


def number_of(name):
    if listed := re.fullmatch(r"f(\d+)\.png", name):
        return int(listed[1])
    if frame := re.fullmatch(r"(.*)_(key)?frames/(\d+)\.jpg", name):
        keys = key_frames(GOLDEN["videos"][f"{frame[1]}.mp4"]["key"])
        return (
            max(k for k in keys if k // RATE == int(frame[3])) if frame[2] else RATE * int(frame[3])
        ) % 256
    return STILL - list(GOLDEN["images"]).index(name)


def batch_of(case, rows, folder, renderer, **format_):
    options = GOLDEN["defaults"] | case["options"]
    projector = options["mm_projector_type"]
    format_ |= {key: options[key] for key in ("image_pattern", "frame_pattern")}
    format_ |= {"max_frames": options["max_frame_number"], "max_units": options["frame_after_pooling"]}
    format_["image_tokens"] = int(projector) if projector.isdecimal() else options["image_tile_tokens"]
    format_["spatial_pooling"] = options["pooling_kernel"] if re.search("mean|temp", projector) else None
    write_media(folder, rows)
    recipe = markup_recipe(
        rows, folder, format_, {"frame_choice": options["decode_way"]}, tokenizer=byte_tokenizer()
    )
    if case["mode"] == "infer":
        return InferenceProcessor(recipe, control_tokens=True, **renderer)(rows).to("cpu")
    return load(recipe | {"on_error": "raise"}, **renderer)[0][0]


@pytest.mark.parametrize("case", golden_cases("markup.json", "cases"))
def test_rows(tmp_path, renderer, case):
    processor = {"size": {"height": 32, "width": 32}, "image_mean": [0.5] * 3, "image_std": [0.3] * 3}
    format_ = {"size": None, "processor": processor, "compact_id": GOLDEN["special_tokens"]["<img>"]}
    batch, expect = batch_of(case, [case["row"]], tmp_path, renderer, **format_), case["expect"]
    assert batch.input_ids.tolist() == [expect["ids"]]
    assert batch.labels is None if expect["labels"] is None else batch.labels.tolist() == [expect["labels"]]
    assert batch.compact_input_ids.tolist() == [expect["compact_ids"]]
    assert batch.frame_number == [expect["frame_number"]]
    assert batch.tokens_per_unit == [
        [expect["tokens_per_unit"]] * [kind for _, kind in expect["items"]].count("I")
    ]
    if expect["items"]:
        assert batch.batch_mm_obj_type == [kind for _, kind in expect["items"]]
        assert batch.batch_image_size.tolist() == expect["sizes_wh"]
        assert numbers_shown(batch) == [number_of(name) for name, _ in expect["items"]]


@pytest.mark.parametrize("case", golden_cases("markup.json", "batch_cases"))
def test_batches(tmp_path, renderer, case):
    batch = batch_of(case, case["rows"], tmp_path, renderer, size=8)
    found = {key: value.tolist() if torch.is_tensor(value) else value for key, value in batch.items()}
    found["images_shape"] = list(batch.images.shape)
    del found["images"]
    assert found == case["expect"]
    assert (batch.attention_mask.dtype, batch.images.dtype) == (torch.bool, torch.float32)


@pytest.mark.parametrize("case", golden_cases("markup.json", "subsample_cases"))
def test_subsampling(case):
    count = min(case["n"], case["cap"] or case["n"])
    assert spread(range(case["n"]), count, ends_on_last=True) == case["expect"]
