"""Prompts for `generate`, from a loader and from `InferenceProcessor`."""

import pickle
import threading

import pytest
import torch
import transformers
from PIL import Image

from dali_mm import DataError, InferenceProcessor, Loader, RecipeError
from tests.support.batches import load
from tests.support.files import llava, photo, write_rows
from tests.support.models import packed_recipe, tiny_model, write_checkpoint
from tests.support.templates import THINKING, call, ids_of, say, tool, words_for

ROWS = [
    llava("<image>What is the thing?", "A blur.", image="a.png", id="first"),
    llava("What is 2 + 2, if you take your time over it?", id="second"),
    llava("<image>Hello", "Hi", "And now?", "Bye", image="b.png", id="third"),
]


@pytest.fixture
def recipe(tmp_path):
    photo((84, 56)).save(tmp_path / "a.png")
    photo((56, 112), 1).save(tmp_path / "b.png")
    recipe = packed_recipe(write_rows(tmp_path / "rows.jsonl", ROWS), "bytes")
    recipe["sources"][0]["fields"] = ["id"]
    return recipe


def test_generating_from_a_batch_equals_generating_from_the_processor(tmp_path, recipe, caplog):
    checkpoint = write_checkpoint(tmp_path / "model", "qwen2_vl")
    (batch,), _ = load(recipe | {"tokenizer": checkpoint}, mode="generate")
    assert batch.references == ("A blur.", None, "Bye")
    assert batch.fields == ({"id": "first"}, {"id": "second"}, {"id": "third"})

    def asked(text, *pictures):
        return say("user", [*({"type": "image"} for _ in pictures), {"type": "text", "text": text}])

    prompts = [
        [asked("What is the thing?", "a.png")],
        [asked("What is 2 + 2, if you take your time over it?")],
        [asked("Hello", "b.png"), say("assistant", "Hi"), asked("And now?")],
    ]
    processor = transformers.AutoProcessor.from_pretrained(checkpoint)
    processor.tokenizer.pad_token = "<|im_end|>"
    expected = processor(
        text=processor.apply_chat_template(prompts, add_generation_prompt=True),
        images=[Image.open(tmp_path / name) for name in ("a.png", "b.png")],
        padding=True,
        padding_side="left",
        return_tensors="pt",
    )
    assert batch.keys() == expected.keys()
    for key in ("input_ids", "attention_mask", "mm_token_type_ids", "image_grid_thw"):
        assert torch.equal(batch[key], expected[key])
    model = tiny_model(checkpoint)
    ours, theirs = (
        model.generate(**inputs, max_new_tokens=4, do_sample=False) for inputs in (batch, expected)
    )
    assert torch.equal(ours, theirs)
    assert not [message for message in caplog.messages if "label" in message]


def test_a_prompt_has_the_rows_tools_and_the_reference_its_calls(tmp_path):
    words, tools = words_for(THINKING), [tool("find")]
    messages = [say("user", "a"), say("assistant", "b", reasoning_content="c"), say("user", "d")]
    answer = say("assistant", "I look.", reasoning_content="e", tool_calls=[call("find", what="é")])
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": [*messages, answer], "tools": tools}])
    format_ = {"name": "transformers", "generate": True, "chat_template_kwargs": {"quick": True}}
    (batch,), _ = load(packed_recipe(rows, words, format=format_))
    expected = ids_of(words, messages, tools=tools, add_generation_prompt=True, quick=True)
    assert batch.input_ids.tolist() == [expected]
    assert batch.references == ('I look.\n{"name": "find", "arguments": {"what": "é"}}',)


def test_references_stay_beside_a_batch_that_is_moved_copied_or_pickled(recipe):
    (batch,), _ = load(recipe, mode="generate")
    for other in (batch.to(torch.bfloat16), batch.copy(), pickle.loads(pickle.dumps(batch))):
        assert (other.references, other.fields) == (batch.references, batch.fields)
    assert not {"references", "fields", "labels", "use_cache"} & batch.keys()


@pytest.mark.parametrize("fillers", ["blank", "repeat"])
def test_a_filler_has_no_references(recipe, fillers):
    recipe |= {"packing": {"rows": 1}, "fillers": fillers}
    (_, filler), _ = load(recipe, mode="generate", rank=1, world_size=2)
    assert (filler.is_filler, filler.references, filler.fields) == (True, (), ())
    assert not {"labels", "num_items_in_batch"} & filler.keys()


def test_training_refuses_a_row_without_an_answer(recipe):
    _, stats = load(recipe)
    assert (stats["samples"], stats["skipped"]) == (2, {"bad_row": 1})
    assert "has no answer" in stats["problems"][0]
    with pytest.raises(RecipeError, match="need format 'transformers'"):
        Loader(recipe | {"format": "g2vlm"}, mode="generate")


def test_the_inference_processor_gives_the_loaders_batch(tmp_path, recipe, renderer):
    (expected,), _ = load(recipe, mode="generate", **renderer)
    (tmp_path / "rows.jsonl").unlink()
    with InferenceProcessor(recipe, **renderer) as process:
        batch = process(ROWS).to("cpu")
        assert batch.keys() == expected.keys()
        assert all(torch.equal(batch[key], expected[key]) for key in batch)
        assert (batch.references, batch.fields) == (expected.references, expected.fields)

        text = ROWS[1]["conversations"][0]["value"]
        for prompt in (text, [say("user", text)], ROWS[1], [[say("user", text)]]):
            assert process(prompt).input_ids.tolist() == [
                batch.input_ids[1, batch.attention_mask[1] == 1].tolist()
            ]


def test_the_inference_processor_names_the_prompt_that_fails(tmp_path, recipe, caplog):
    (tmp_path / "cut.png").write_bytes((tmp_path / "a.png").read_bytes()[:200])
    with InferenceProcessor(recipe, device="cpu") as process:
        for name in ("cut.png", "missing.png"):
            with pytest.raises(DataError, match=f"^prompt 1: [^:]*{name}"):
                process(["Fine.", llava("<image>?", image=name)])
        with pytest.raises(DataError, match=r"^prompt 0: it must be a text"):
            process(None)
        assert len(process("Say <|im_end|>").samples) == 1
    assert "row 0: The row's text spells the control token" in caplog.text
    with pytest.raises(RecipeError, match="on the left"):
        InferenceProcessor(recipe, padding_side="right")


def test_the_inference_processor_starts_its_threads_once_and_stops_them(recipe, monkeypatch):
    started, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda thread: (started.append(thread), start(thread)))
    with InferenceProcessor(recipe, device="cpu", num_threads=1) as process:
        process(ROWS)
        first = list(started)
        process(ROWS)
        assert started == first != []
    assert not any(thread.is_alive() for thread in started)


def test_a_prompt_may_hold_a_picture_of_pillow(tmp_path, recipe):
    with InferenceProcessor(recipe, device="cpu") as process, Image.open(tmp_path / "a.png") as picture:
        parts = [{"type": "image", "image": picture.copy()}, {"type": "text", "text": "What is the thing?"}]
        batch, expected = process([say("user", parts)]), process(ROWS[0])
    assert all(torch.equal(batch[key], expected[key]) for key in expected)
