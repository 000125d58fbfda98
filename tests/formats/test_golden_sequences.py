"""G2VLM's own packs of hand-made samples, against what the format makes of the same parts."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from dali_mm import Recipe
from dali_mm.core.format import LayoutContext
from dali_mm.core.media import Blob, ImageRef
from dali_mm.core.render import IMAGENET, VIEWS, Render
from dali_mm.core.sample import Sample, SampleId, Turn
from dali_mm.core.step import Item
from dali_mm.core.tokenizer import Controls
from dali_mm.formats.g2vlm.entries import dense_mask
from dali_mm.formats.registry import open_format
from dali_mm.geometry.camera import Size
from dali_mm.geometry.view_map import ViewMap
from dali_mm.sources.open import resolve
from dali_mm.text.tokenizer import ByteTokenizer
from tests.support.files import golden_cases

pytestmark = pytest.mark.golden

CONTEXT = LayoutContext(0, SampleId("case", 0, 0))


class NumberTokenizer(ByteTokenizer):
    """Reads "12 7" as the ids 12 and 7, and has a case's control tokens."""

    def __init__(self, tokens):
        super().__init__()
        self.controls = Controls(1, tokens["eos_token_id"], tokens["start_of_image"], tokens["end_of_image"])

    def encode(self, text):
        return tuple(map(int, text.split()))


def laid_out(format_, part):
    return format_.lay_out(Sample((Turn(None, (part,)),)), CONTEXT)


def segment_of(format_, entry):
    if entry["type"] == "text":
        segments = laid_out(format_, " ".join(map(str, entry["ids"])))
        (segment,) = format_.closed_answer(segments, has_loss=True) if entry["loss"] else segments
        return segment
    frames, rows, columns = entry["grid_thw"]
    image = ImageRef(Blob("picture.png"), Size(14 * columns, 14 * rows))
    if entry["type"] == "vit_image":
        (segment,) = laid_out(format_, image)
    else:
        view = Render(image, ViewMap.whole(image.size, image.size), "lanczos", IMAGENET, output=VIEWS)
        (segment,) = format_.view_segments([view])
    # G2VLM's datasets give each video frame a grid of its own, but its packer takes grids of several frames.
    return replace(segment, grid=segment.grid._replace(frames=frames))


def segments_of(format_, entries):
    segments = [segment_of(format_, entry) for entry in entries]
    for index, entry in enumerate(entries):
        # What a closing marker predicts is the label of the token after it, if the sample has one.
        if entry.get("special_token_loss") and index + 1 < len(entries):
            following = segments[index + 1]
            labels = (entry["special_token_label"], *following.labels[1:])
            segments[index + 1] = replace(following, labels=labels)
    return tuple(segments)


def without_labels_after_the_end(expect, items):
    """No dataset of G2VLM's gives a sample's last token a label, so the format never does."""
    ends = np.cumsum([item.tokens for item in items]) - 1
    is_kept = ~np.isin(expect.get("ce_loss_indexes", []), ends)
    of_loss = ("ce_loss_indexes", "packed_label_ids", "ce_loss_weights")
    kept = {key: np.array(expect[key])[is_kept].tolist() for key in of_loss if is_kept.any()}
    return {key: value for key, value in expect.items() if key not in of_loss} | kept


def merged_splits(entries, segments):
    splits = []
    for entry, segment in zip(entries, segments, strict=True):
        length = segment.length if entry.get("split_start", True) else splits.pop()[0] + segment.length
        splits.append((length, "causal" if entry["type"] == "text" else "full"))
    return splits


@pytest.mark.parametrize("case", golden_cases("packed-sequence.json", "cases"))
def test_pack_equals_g2vlms(case):
    packing = {"max_tokens": case["max_num_tokens"], "attention": "flex" if case["use_flex"] else "dense"}
    sources = [{"kind": "conversations", "path": "."}]
    recipe = resolve(
        Recipe.load(
            {"tokenizer": "bytes", "packing": packing, "images": {"min_pixels": 28 * 28}, "sources": sources}
        )
    )
    format_ = open_format(recipe, NumberTokenizer(case["special_tokens"]))
    items = [
        Item(SampleId("case", 0, row), row, Sample(()), segments_of(format_, entries))
        for row, entries in enumerate(case["samples"])
    ]
    batch = format_.collate([items], {}, torch.device("cpu"))
    if any(not entry.get("split_end", True) for entries in case["samples"] for entry in entries):
        # No dataset of G2VLM's lets pictures share a split, so the format never does. Its masks can.
        batch["nested_attention_masks"] = [
            dense_mask(merged_splits(entries, item.segments), torch.device("cpu"))
            for entries, item in zip(case["samples"], items, strict=True)
        ]

    expect = without_labels_after_the_end(case["expect"], items)
    assert batch.keys() - {"batch_data_indexes"} == expect.keys()
    for key, expected in expect.items():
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
