import numpy as np
import pytest
import torch

from dali_mm import Recipe
from dali_mm.core.position import Position
from dali_mm.core.sample import Sample, SampleId, Turn
from dali_mm.core.segments import Segment
from dali_mm.core.step import Item, Step
from dali_mm.formats.g2vlm.format import G2VLM
from dali_mm.packer.sequence import Grid
from dali_mm.text.tokenizer import ByteTokenizer
from tests.support.files import golden_cases

pytestmark = pytest.mark.golden


def segments_of(sample, tokens):
    split, is_open = 0, False
    for entry in sample:
        split += entry.get("split_start", True) or not is_open
        is_open = not entry.get("split_end", True)
        if entry["type"] == "text":
            ids = (*entry["ids"], tokens["eos_token_id"]) if entry["loss"] else tuple(entry["ids"])
            yield Segment(ids, labels=ids[1:] if entry["loss"] else (), split=split)
            continue
        (t, h, w), is_vit = entry["grid_thw"], entry["type"] == "vit_image"
        yield Segment(
            ids=(tokens["start_of_image"], tokens["end_of_image"]),
            grid=Grid(t, h // 2, w // 2) if is_vit else Grid(t, h, w),
            output="pictures" if is_vit else "views",
            labels=(entry["special_token_label"],) if entry.get("special_token_loss") else (),
            attention="full",
            split=split,
        )


@pytest.mark.parametrize("case", golden_cases("packed-sequence.json", "cases"))
def test_pack_equals_g2vlms(case):
    packing = {"max_tokens": case["max_num_tokens"], "attention": "flex" if case["use_flex"] else "dense"}
    recipe = Recipe.load({"packing": packing, "sources": [{"kind": "scenes", "path": "."}]})
    items = tuple(
        Item(
            SampleId("case", 0, row),
            row,
            Sample((Turn(None, ()),)),
            tuple(segments_of(s, case["special_tokens"])),
        )
        for row, s in enumerate(case["samples"])
    )
    step = Step(0, None, items, (), Position.start(1))
    batch = G2VLM(recipe, ByteTokenizer()).collate(step, {}, torch.device("cpu"))

    assert batch.keys() - {"batch_data_indexes"} == case["expect"].keys()
    for key, expected in case["expect"].items():
        if key == "nested_attention_masks":
            for mask, rows in zip(batch[key], expected, strict=True):
                assert mask.dtype == torch.float32
                assert mask.tolist() == [[0.0 if bit == "1" else -np.inf for bit in row] for row in rows]
        elif key == "ce_loss_weights":
            assert batch[key].dtype == torch.float32
            np.testing.assert_allclose(batch[key], expected, atol=1e-6, rtol=0)
        elif key in ("sequence_length", "sample_lens", "split_lens", "attn_modes", "img_per_seq_lens"):
            assert batch[key] == expected, key
        else:
            assert batch[key].dtype == torch.int64, key
            assert batch[key].tolist() == expected, key
