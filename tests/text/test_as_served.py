"""A model is trained on the text that it will see when it is served."""

import json
import shutil

import pytest

from dali_mm import Loader, RecipeError
from tests.support.batches import load, once
from tests.support.files import llava, photo
from tests.support.models import TEMPLATE, needs_new_transformers, packed_recipe
from tests.support.templates import AGENT, THINKING, ids_of, load_rows, say, words_for

pytestmark = needs_new_transformers


@pytest.mark.parametrize("format_", ["transformers", "g2vlm", "nanovlm"])
def test_added_and_grounding_tokens_become_ids_but_markers_stay_text(format_):
    words = words_for(AGENT)
    words_of_answers, markers = (
        ["<|box_start|>", "[SEG]", "<loc_12>"],
        ["<|eot_id|>", "<start_of_image>", "[TOOL_CALLS]"],
    )
    words.add_tokens([*words_of_answers, *markers], special_tokens=True)
    markers += ["</s>", "<|im_start|>", "<|image_pad|>", "<|vision_end|>"]

    def counts(text):
        (batch,), stats = load(
            once("conversations", [llava("?", text)], format=format_, tokenizer=words, views={})
        )
        ids = batch.get("packed_text_ids", batch.get("input_ids")).flatten().tolist()
        return [
            ids.count(id_)
            for id_ in words.convert_tokens_to_ids(words_of_answers + markers[:3] + markers[4:])
        ], stats

    plain, (spelt, stats) = counts("!")[0], counts("a" + " b".join(words_of_answers))
    assert (spelt, stats["notices"]) == ([1, 1, 1, *plain[3:]], [])
    assert counts("".join(markers))[0] == plain


@pytest.mark.parametrize("breaks", [False, True])
def test_a_line_break_after_a_picture_is_not_doubled(tmp_path, breaks):
    photo((56, 56)).save(tmp_path / "a.png")
    words = words_for(AGENT.replace("<|vision_end|>'", "<|vision_end|>\n'") if breaks else AGENT)
    ((sample, _),), _ = load_rows(tmp_path, [llava("<image>\nWhy?", "So.", image="a.png")], words)
    assert "<|vision_end|>\nWhy?" in words.decode(sample)


@pytest.mark.parametrize("answers", [2, 10, 40])
def test_a_row_without_reasoning_stays_one_sample(tmp_path, answers):
    words = words_for(THINKING)
    messages = [say(role, f"{role} {n}") for n in range(answers) for role in ("user", "assistant")]
    ((sample, labels),), _ = load_rows(tmp_path, [{"messages": messages}], words)
    assert sample == ids_of(words, messages)
    expected = [f"assistant {n}<|im_end|>" for n in range(answers)]
    assert words.decode(labels) == "".join([*expected[:-1], "</think>", expected[-1]])


def test_the_processors_template_wins_and_any_edit_of_it_is_noticed(tmp_path, checkpoints):
    folder = shutil.copytree(checkpoints["qwen2_vl"], tmp_path / "model")
    recipe = packed_recipe([llava("?", "!")], folder)
    (folder / "chat_template.json").write_text(
        json.dumps({"chat_template": "I look at pictures." + TEMPLATE})
    )
    with Loader(recipe, device="cpu") as loader:
        state = loader.state_dict()
        assert loader.tokenizer.decode(next(loader).input_ids[0]).startswith("I look at pictures.")
    edited = "I look at pictures.{% if messages | length > 5 %}Long.{% endif %}" + TEMPLATE
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": edited}))
    with Loader(recipe, device="cpu") as loader, pytest.raises(RecipeError, match="chat template"):
        loader.load_state_dict(state)


def test_neither_the_byte_tokenizer_nor_g2vlm_stands_in_unasked(checkpoints):
    sources = [{"kind": "conversations", "path": [llava("?", "!")]}]
    with pytest.raises(RecipeError, match="tokenizer: format 'g2vlm' needs it"):
        load({"sources": sources}, 1)
    with pytest.raises(RecipeError, match=r"qwen3_vl.*set `format: transformers`"):
        load({"tokenizer": checkpoints["qwen3_vl"], "sources": sources}, 1)
    assert load({"tokenizer": checkpoints["qwen2_vl"], "sources": sources}, 1)[0]
