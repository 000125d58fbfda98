"""``packing.pad_to`` gives few shapes, and changes no logit and no loss."""

import pytest
import torch
import transformers

from dali_mm import RecipeError
from tests.support.batches import load
from tests.support.families import write_awkward_rows, write_model
from tests.support.files import llava
from tests.support.flash import use_flash_stand_in
from tests.support.models import needs_new_transformers, packed_recipe, tiny_model

pytestmark = needs_new_transformers


@pytest.mark.parametrize("pad_to", [64, "max_tokens"])
@pytest.mark.parametrize(
    ("name", "packing"),
    [
        ("qwen2_vl", {}),
        ("smolvlm", {"rows": 2}),
        ("qwen3_vl", {"strategy": "padded", "rows": 4}),
        ("gemma4", {"rows": 4}),
    ],
)
def test_padding_changes_no_logit_and_no_loss(tmp_path, name, packing, pad_to):
    folder, rows = write_model(tmp_path / "model", name), write_awkward_rows(tmp_path)
    model, packing = tiny_model(folder), packing | {"max_tokens": 512}
    if name == "smolvlm" and pad_to == "max_tokens":
        packing["rows"] = 1  # Several would be joined into one.
    plain, padded = (
        load(packed_recipe(rows, folder, packing=packing | keys))[0] for keys in ({}, {"pad_to": pad_to})
    )
    for one, other in zip(plain, padded, strict=True):
        rows, length = one.input_ids.shape
        expected = (rows, length + -length % 64) if pad_to == 64 else (packing.get("rows", 1), 512)
        assert other.input_ids.shape == expected
        before, after = model(**one), model(**other)
        labelled = one.labels != -100
        torch.testing.assert_close(
            after.logits[:rows, :length][labelled], before.logits[labelled], atol=1e-4, rtol=0
        )
        torch.testing.assert_close(after.loss, before.loss)
    if name == "qwen2_vl":
        with use_flash_stand_in(model):
            torch.testing.assert_close(model(**other).loss, before.loss)


def test_fillers_and_blank_pictures_keep_the_shape(checkpoints):
    rows = [llava("?", "a" * length) for length in range(20, 80, 3)]
    recipe = packed_recipe(rows, checkpoints["qwen2_vl"], packing={"max_tokens": 128, "pad_to": "max_tokens"})
    batches = [batch for rank in (0, 7) for batch in load(recipe, rank=rank, world_size=8)[0]]
    assert any(batch.is_filler for batch in batches)
    assert {batch.input_ids.shape for batch in batches} == {(1, 128)}


@pytest.mark.parametrize(("pad_to", "is_compiled_once"), [("max_tokens", True), (None, False)])
def test_a_compiled_language_model_is_not_compiled_again(tmp_path, pad_to, is_compiled_once):
    folder = write_model(tmp_path, "smolvlm")
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(folder).text_config
    )
    rows = [llava("?", "word " * (3 + 7 * row % 20)) for row in range(14)]
    batches, _ = load(packed_recipe(rows, folder, packing={"max_tokens": 256, "pad_to": pad_to}))
    graphs, counts = [], []
    torch.compiler.reset()
    compiled = torch.compile(
        model, backend=lambda graph, _: graphs.append(graph) or graph.forward, dynamic=False
    )
    for batch in batches if pad_to else batches[-2:]:
        torch.testing.assert_close(compiled(**batch).loss, model(**batch).loss)
        counts.append(len(graphs))
    assert len({len(batch.samples) for batch in batches}) > 1
    assert (counts[0] == counts[-1] > 0) == is_compiled_once


@pytest.mark.parametrize(
    ("packing", "message"),
    [
        ({"pad_to": 100}, "no multiple of 100"),
        ({"pad_to": "max_tokens", "strategy": "padded"}, "need packing.rows"),
    ],
)
def test_an_impossible_shape_is_refused(checkpoints, packing, message):
    with pytest.raises(RecipeError, match=message):
        load(packed_recipe([llava("?", "!")], checkpoints["qwen2_vl"], packing={"max_tokens": 512} | packing))
