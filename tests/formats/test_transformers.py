"""Against the models of transformers, and their own processors."""

import json
import logging
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

from dali_mm import Loader, RecipeError
from tests.support.batches import load
from tests.support.files import llava, photo, write_rows, write_scene
from tests.support.models import FAMILIES, packed_recipe, tiny_model, tokenizer, write_checkpoint
from tests.support.videos import by_opencv, write_video

each_family = pytest.mark.parametrize("family", FAMILIES)


def by_processor(checkpoint, path, number):
    """One row, as the model's own processor makes it."""
    row, processor = json.loads(path.read_text())[number], AutoProcessor.from_pretrained(checkpoint)
    messages = [{"role": "system", "content": row["system"]}] if "system" in row else []
    for turn in row["conversations"]:
        runs = re.split("<(image|video)>", turn["value"])
        content = [{"type": run} if i % 2 else {"type": "text", "text": run} for i, run in enumerate(runs)]
        messages.append({"role": {"human": "user", "gpt": "assistant"}[turn["from"]], "content": content})
    media = {}
    if "image" in row:
        media["images"] = [Image.open(path.parent / name) for name in np.ravel(row["image"])]
    if "video" in row:
        frames, fps = by_opencv(path.parent / row["video"])
        metadata = {"fps": fps, "total_num_frames": len(frames)}
        media |= {"videos": [frames], "video_metadata": [metadata], "do_sample_frames": True, "fps": 2}
    inputs = processor(text=[processor.apply_chat_template(messages)], return_tensors="pt", **media)
    return {key: value for key, value in inputs.items() if key not in ("attention_mask", "video_metadata")}


def spans(batch):
    return np.lib.stride_tricks.sliding_window_view(batch.cu_seq_lens_q, 2).tolist()


def check_against_processor(batch, checkpoint, rows):
    alone = [by_processor(checkpoint, rows, sample.row) for sample in batch.samples]
    expected = {key: [one[key] for one in alone if key in one] for key in set().union(*alone)}
    plain = {"labels", "position_ids", "use_cache", "cu_seq_lens_q", "cu_seq_lens_k"}
    assert batch.keys() == expected.keys() | plain | {"max_length_q", "max_length_k"}
    for key, values in expected.items():
        joined = torch.cat(values, dim=int(key in ("input_ids", "mm_token_type_ids")))
        assert batch[key].shape == joined.shape, key
        if key.startswith("pixel"):
            assert (batch[key] - joined).abs().mean() * 255 * 0.5 < 1, key
        else:
            assert torch.equal(batch[key], joined.to(batch[key].dtype)), key
    return alone


@each_family
def test_ids_grids_and_pixels_are_those_of_the_models_processor(checkpoints, conversations, family, renderer):
    (batch,), _ = load(packed_recipe(conversations, checkpoints[family]), **renderer)
    assert len(batch.samples) == 5
    check_against_processor(batch, checkpoints[family], conversations)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl"])
def test_a_processor_that_caps_frames_is_followed(tmp_path, conversations, family):
    write_checkpoint(
        tmp_path, family, cap_pixels_per_frame=True, max_video_tokens=4 if family[4] == "3" else 30
    )
    (batch,), _ = load(packed_recipe(conversations, tmp_path))
    check_against_processor(batch, tmp_path, conversations)


@each_family
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("packing", [{}, {"max_tokens": 256, "rows": 3}], ids=["one row", "three rows"])
def test_logits_and_loss_equal_those_of_samples_run_one_by_one(
    checkpoints, conversations, family, attention, packing
):
    model = tiny_model(checkpoints[family], attention)
    batch = load(packed_recipe(conversations, checkpoints[family], packing=packing))[0][0]
    assert (len(batch.input_ids) > 1) == bool(packing)
    with torch.no_grad():
        packed = model(**batch)
    logits, ids, labels = packed.logits.flatten(0, 1), batch.input_ids.flatten(), batch.labels.flatten()
    taken, losses = dict.fromkeys(("pixel_values", "pixel_values_videos"), 0), []
    real = [(start, stop) for start, stop in spans(batch) if (labels[start:stop] != -100).any()]
    for sample, (start, stop) in zip(batch.samples, real, strict=True):
        inputs = by_processor(checkpoints[family], conversations, sample.row)
        for key in taken.keys() & inputs.keys():  # Our pixels, so that only the packing is compared.
            inputs[key] = batch[key][taken[key] : taken[key] + len(inputs[key])]
            taken[key] += len(inputs[key])
        assert torch.equal(ids[start:stop], inputs["input_ids"][0])
        with torch.no_grad():
            alone = model(**inputs).logits[0]
        torch.testing.assert_close(logits[start:stop], alone, atol=2e-5, rtol=0)
        each = torch.nn.functional.cross_entropy(alone[:-1], labels[start + 1 : stop], reduction="none")
        losses.append(each[labels[start + 1 : stop] != -100])
    torch.testing.assert_close(packed.loss, torch.cat(losses).mean(), atol=1e-5, rtol=0)


@each_family
def test_position_ids_are_the_models_own(checkpoints, conversations, family):
    model = tiny_model(checkpoints[family]).model
    (batch,), _ = load(packed_recipe(conversations, checkpoints[family]))
    for sample, (start, stop) in zip(batch.samples, spans(batch), strict=True):
        inputs = by_processor(checkpoints[family], conversations, sample.row)
        expected, _ = model.get_rope_index(**{k: v for k, v in inputs.items() if not k.startswith("pixel")})
        assert torch.equal(batch.position_ids[1:, :, start:stop], expected)
        assert batch.position_ids[0, 0, start:stop].tolist() == list(range(stop - start))


def test_position_ids_in_figures(tmp_path):
    photo((84, 56)).save(tmp_path / "a.png")
    write_video(tmp_path / "a.mp4", 30, size=(28, 28))
    rows = write_rows(tmp_path / "rows.json", [llava("<image><video>", "!", image="a.png", video="a.mp4")])
    settings = {"format": {"name": "transformers", "family": "qwen2_5_vl", "tokens_per_second": 2}}
    (batch,), _ = load(packed_recipe(rows, "bytes", videos={"frames": 8, "min_pixels": 784}, **settings))
    first = batch.mm_token_type_ids[0].tolist().index(1)
    time, down, across = (batch.position_ids[1:, 0, first : first + 13] - first + 2).tolist()
    assert batch.second_per_grid_ts.tolist() == [0.75]
    assert time == [2, 2, 2, 2, 2, 2, 5, 6, 7, 8, 10, 11, 12]
    assert down == [2, 2, 2, 3, 3, 3, 5, 6, 7, 7, 7, 7, 12]
    assert across == [2, 3, 4, 2, 3, 4, 5, 6, 7, 7, 7, 7, 12]


def test_only_answers_and_their_end_tokens_have_labels(checkpoints, conversations):
    (batch,), _ = load(packed_recipe(conversations, checkpoints["qwen3_vl"]))
    labelled = batch.labels != -100
    assert torch.equal(batch.labels[labelled], batch.input_ids[labelled])
    assert (batch.labels.dtype, batch.cu_seq_lens_q.dtype, batch.use_cache) == (
        torch.int64,
        torch.int32,
        False,
    )
    answers = [["A blur.", "\nYes, the best."], ["Bars."], ["4"], ["No."], ["Hi"]]
    expected = "".join(f"{answer}<|im_end|>" for sample in batch.samples for answer in answers[sample.row])
    assert tokenizer().decode(batch.labels[labelled]) == expected


@each_family
def test_always_image_gives_the_vision_tower_a_gradient_and_changes_no_loss(tmp_path, checkpoints, family):
    rows = write_rows(tmp_path / "rows.json", [llava("?" * row, "Yes") for row in range(1, 30)])
    model, format_ = tiny_model(checkpoints[family]), {"name": "transformers", "always_image": True}
    batches, _ = load(packed_recipe(rows, checkpoints[family], format=format_, packing={"max_tokens": 200}))
    assert all(batch.input_ids.shape[1] <= 200 and "pixel_values" in batch for batch in batches)
    (plain,), (with_image,) = (
        load(packed_recipe(rows, checkpoints[family], format=one))[0] for one in ("transformers", format_)
    )
    assert "pixel_values" not in plain
    loss = model(**with_image).loss
    torch.testing.assert_close(loss, model(**plain).loss)
    loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_each_of_several_rows_has_an_image(tmp_path, renderer):
    photo((56, 56)).save(tmp_path / "a.png")
    rows = [llava("?" * 30, "!"), llava("?" * 30, "!", image="a.png"), llava("?" * 31, "!")]
    recipe = packed_recipe(
        write_rows(tmp_path / "rows.json", rows), "bytes", packing={"max_tokens": 110, "rows": 3}
    )
    (plain,), _ = load(recipe, **renderer)
    (batch,), _ = load(recipe | {"format": {"name": "transformers", "always_image": True}}, **renderer)
    assert (batch.mm_token_type_ids == 1).sum(1).tolist() == [4 if s.row == 1 else 1 for s in batch.samples]
    parts = batch.pixel_values.split(batch.image_grid_thw.prod(1).tolist())
    for sample, pixels in zip(batch.samples, parts, strict=True):
        assert torch.equal(pixels, plain.pixel_values if sample.row == 1 else torch.zeros(4, 1176))


@each_family
def test_a_filler_has_no_loss_and_reaches_every_parameter(tmp_path, checkpoints, family):
    rows = write_rows(tmp_path / "rows.json", [llava("?", "!")])
    (filler,), _ = load(packed_recipe(rows, checkpoints[family]), rank=2, world_size=3)
    assert (filler.is_filler, filler.samples) == (True, ())
    model = tiny_model(checkpoints[family])
    loss = model(**filler).loss
    loss.backward()
    assert loss == 0
    assert all(parameter.grad.eq(0).all() for parameter in model.parameters())


@pytest.mark.parametrize("format_", ["transformers", "g2vlm"])
def test_a_long_sample_is_skipped_or_shrunk_and_counted(tmp_path, format_, renderer):
    photo((560, 280)).save(tmp_path / "a.png")
    write_video(tmp_path / "a.mp4", 100, size=(224, 224))
    rows = [
        llava("?", "!", image="a.png"),
        llava("?", "!", video="a.mp4"),
        llava("?" * 200, "!", image="a.png"),
    ]
    recipe = packed_recipe(
        write_rows(tmp_path / "rows.json", [*rows, llava("?", "!")]), "bytes", format=format_
    )
    _, stats = load(recipe | {"packing": {"max_tokens": 200, "too_long": "skip"}}, **renderer)
    assert (stats["samples"], stats["shrunk"], stats["skipped"]) == (1, 0, {"too_long": 3})
    shrinks = {} if format_ == "transformers" else {"too_long": "shrink"}  # There it is the default.
    batches, stats = load(recipe | {"packing": {"max_tokens": 200, **shrinks}}, **renderer)
    assert (stats["samples"], stats["shrunk"], stats["skipped"]) == (3, 2, {"too_long": 1})
    assert "even when shrunk" in stats["problems"][0]
    (batch,) = (batch for batch in batches if batch.samples[0].row == 0)
    ((_, down, across),) = batch.get("image_grid_thw", batch.get("packed_image_grid_thw")).tolist()
    assert (down, across) == (16, 32)  # The whole picture, and the largest such that fits.


@pytest.mark.parametrize(
    "limit",
    [{"max_pixels": 12544}, {"max_pixels": 12544.8}, {"max_pixels": 0, "size": {"longest_edge": 12544}}],
)
def test_the_recipe_wins_over_the_processor_and_old_files_are_read(tmp_path, conversations, limit):
    tokenizer(None).save_pretrained(tmp_path)
    old = {
        "min_pixels": 3136,
        **limit,
        "processor_class": "Qwen2VLProcessor",
        "image_std": [1, 1, 1],
    }
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(old))
    template = (
        "{% for m in messages %}[{{ m.content }}]<|im_end|>{% endfor %}{{ '[' * add_generation_prompt }}"
    )
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    rows = write_rows(tmp_path / "rows.json", [llava("?", "!", image=str(conversations.parent / "a.png"))])
    (batch,), _ = load(packed_recipe(rows, tmp_path))
    assert batch.image_grid_thw.tolist() == [[1, 6, 8]]
    assert batch.pixel_values.abs().max() < 0.6
    assert tokenizer().decode(batch.labels[batch.labels >= 0]) == "!]<|im_end|>"
    format_ = {"name": "transformers", "processor": tmp_path}
    (batch,), _ = load(packed_recipe(rows, "bytes", format=format_, images={"max_pixels": 5000}))
    assert batch.image_grid_thw.tolist() == [[1, 4, 4]]


def test_a_tokenizer_may_be_given_as_an_object(checkpoints, conversations, caplog):
    words = AutoProcessor.from_pretrained(checkpoints["qwen3_vl"]).tokenizer
    (expected,), _ = load(packed_recipe(conversations, checkpoints["qwen3_vl"]))
    with caplog.at_level(logging.WARNING, "dali_mm"):
        (batch,), _ = load(packed_recipe(conversations, words))
    assert torch.equal(batch.input_ids, expected.input_ids)
    assert not caplog.text


def test_what_would_silently_go_wrong_is_refused(tmp_path, checkpoints, conversations):
    def format_(**keys):
        return {"format": {"name": "transformers", **keys}}

    other = shutil.copytree(checkpoints["qwen3_vl"], tmp_path / "other")
    (other / "config.json").write_text(json.dumps({"model_type": "fuyu", "vision_config": {}}))
    scenes = [{"kind": "scenes", "path": write_scene(tmp_path / "scene")}]
    for settings, message in [
        (format_(family="qwen2_vl"), "is a qwen3_vl, not a qwen2_vl"),
        (format_(processor=other), "cannot be fed, because its tokenizer has neither"),
        (format_(tokens_in_text=["<|im_end|>"]), "marks turns or media"),
        (format_(processor=tmp_path), "no settings of an image processor"),
        (format_(processor="./gone"), "format.processor: no such folder"),
        (format_(allways_image=True), "did you mean 'always_image'"),
        (format_(family="qwen2_5_vl") | {"tokenizer": "bytes"}, "tokens_per_second"),
        ({"packing": {"attention": "dense"}}, "packing.attention: format 'transformers' has no use"),
        ({"tokenizer": "bytes", "sources": scenes}, "is of kind 'scenes'"),
    ]:
        with pytest.raises(RecipeError, match=message):
            load(packed_recipe(conversations, checkpoints["qwen3_vl"]) | settings)


def test_a_state_is_refused_under_another_processor(checkpoints, conversations):
    with Loader(packed_recipe(conversations, checkpoints["qwen2_vl"])) as loader:
        state = json.loads(json.dumps(loader.state_dict()))
        loader.load_state_dict(state)
    other = Loader(packed_recipe(conversations, checkpoints["qwen3_vl"]))
    with other, pytest.raises(RecipeError, match=r"format\.patches\.side was 14 and is 16"):
        other.load_state_dict(state)


def test_an_odd_clip_repeats_its_last_frame_and_listed_images_gain_no_space(tmp_path):
    photo((56, 56)).save(tmp_path / "a.png")
    rows = [llava("?", "!", video=["a.png"] * 3), llava("?", "!", images=["a.png"])]
    (batch,), _ = load(packed_recipe(write_rows(tmp_path / "rows.json", rows), "bytes"))
    assert batch.video_grid_thw[:, 0].tolist() == [2]
    assert batch.input_ids[0, 1:][batch.input_ids[0, :-1] == 259].tolist() == [ord("?")] * 2


def test_named_tokens_may_be_spelt_in_text_and_a_processors_template_is_found(tmp_path, checkpoints):
    rows = write_rows(tmp_path / "rows.json", [llava("?", "<|box_start|>1<|im_end|>")])
    format_ = {
        "name": "transformers",
        "processor": checkpoints["qwen2_vl"],
        "tokens_in_text": ["<|box_start|>"],
    }
    with Loader(packed_recipe(rows, tokenizer(None), format=format_), device="cpu") as loader:
        batch, specials = next(loader), loader.tokenizer.specials
    labels = batch.labels[batch.labels >= 0].tolist()
    assert (labels[0], labels.count(specials["<|im_end|>"])) == (specials["<|box_start|>"], 1)
    assert "Be brief." in loader.tokenizer.decode(batch.input_ids[0])
