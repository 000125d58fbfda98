import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from dali_mm.core.segments import TextSegment
from dali_mm.errors import DataError, RecipeError
from dali_mm.formats.common.pictures import picture_size
from dali_mm.formats.common.sequence import Grid, GridSegment, UnusedPosition, place_segments, rope_positions
from dali_mm.geometry.camera import Size
from dali_mm.recipe.sections import ImageOptions
from tests.support.batches import HEAD, IMAGE, TAIL, load, once, spelt, texts
from tests.support.files import llava, photo, write_mix, write_rows, write_scene

ALWAYS = {"sequence_length", "sample_lens", "packed_text_ids", "packed_text_indexes", "packed_position_ids"}
ALWAYS |= {"batch_data_indexes"}
FLEX = {"split_lens", "attn_modes"}
LABELS = {"packed_label_ids", "ce_loss_indexes", "ce_loss_weights"}
PICTURES = {"packed_vit_images", "packed_image_grid_thw", "packed_vit_token_indexes", "vit_token_seqlens"}
VIEW_TENSORS = {
    "packed_dino_image_tensor_list": (torch.float32, (2, 3, 28, 56)),
    "packed_depths": (torch.float32, (2, 28, 56)),
    "packed_world_points": (torch.float32, (2, 28, 56, 3)),
    "packed_point_masks": (torch.bool, (2, 28, 56)),
    "packed_extrinsics": (torch.float32, (2, 4, 4)),
    "packed_intrinsics": (torch.float32, (2, 3, 3)),
    "packed_dino_token_indexes": (torch.int64, (16,)),
    "dino_token_seqlens": (torch.int64, (2,)),
}
VIEWS = {*VIEW_TENSORS, "img_per_seq_lens", "packed_view_infos", "packed_image_paths"}


def chat_batch(tmp_path, *rows, **settings):
    photo((56, 56)).save(tmp_path / "a.png")
    (batch,), _ = load(once("conversations", write_rows(tmp_path / "rows.jsonl", list(rows)), **settings))
    return batch


def test_a_scene_has_the_view_keys_and_no_labels(tmp_path, renderer):
    views = {"size": 56, "count": 2, "aspect": 0.5}
    (batch,), _ = load(once("scenes", write_scene(tmp_path / "hall"), views=views), **renderer)
    assert set(batch) == ALWAYS | FLEX | VIEWS
    assert {key: (batch[key].dtype, batch[key].shape) for key in VIEW_TENSORS} == VIEW_TENSORS
    assert texts(batch) == {0: "Reconstruct the 3D scene." + IMAGE * 2}
    assert batch.split_lens == [25, 10, 10, 36864 - 45]
    assert batch.attn_modes == ["causal", "full", "full", "causal"]
    assert all(info.startswith("scannet/hall/") for info in batch.packed_view_infos)
    assert batch.packed_image_paths == ["", ""]
    assert batch.batch_data_indexes == [{"data_indexes": 0, "worker_id": 0, "dataset_name": "data"}]


def test_views_may_have_patches_of_16_pixels(tmp_path, renderer):
    scene, format_ = write_scene(tmp_path / "hall"), {"name": "g2vlm", "patch": 16}
    views = {"size": 64, "count": 2, "aspect": 0.6}
    (batch,), _ = load(once("scenes", scene, views=views, format=format_), **renderer)
    assert batch.packed_dino_image_tensor_list.shape == (2, 3, 32, 64)
    assert batch.dino_token_seqlens.tolist() == [8, 8]
    positions = batch.packed_position_ids[:, batch.packed_dino_token_indexes[:8]]
    assert (positions - positions[:, :1]).tolist() == [[0] * 8, [0] * 4 + [1] * 4, [0, 1, 2, 3] * 2]
    with pytest.raises(RecipeError, match="must be a multiple of 16, not 56"):
        load(once("scenes", scene, format=format_))


def test_a_conversation_is_head_pieces_tail_and_answer(tmp_path):
    batch = chat_batch(tmp_path, llava("See <image> here", "Yes", image="a.png"))
    assert set(batch) == ALWAYS | FLEX | LABELS | PICTURES
    assert texts(batch)[0] == f"{HEAD}See {IMAGE} here{TAIL}\nYes<|im_end|>"
    assert batch.split_lens[:-1] == [44, 4, 6, 5, 12, 5]
    assert spelt(batch.packed_label_ids) == "Yes<|im_end|>"
    assert batch.ce_loss_indexes.tolist() == [71, 72, 73, 74]
    assert batch.ce_loss_weights.tolist() == [0.5] * 4


def test_dense_attention_has_masks_and_no_pad(tmp_path):
    batch = chat_batch(tmp_path, llava("a", "b"), llava("cd", "ef"), packing={"attention": "dense"})
    assert set(batch) == ALWAYS | LABELS | {"nested_attention_masks"}
    assert [mask.shape for mask in batch.nested_attention_masks] == [(n, n) for n in batch.sample_lens]


def test_every_answer_has_loss_and_each_label_is_the_next_token(tmp_path):
    batch = chat_batch(
        tmp_path, llava("One?", "1", "Draw it", "Here <image> it is", "Unanswered", image="a.png")
    )
    user = "<|im_end|>\n<|im_start|>user\n"
    assert texts(batch)[0] == f"{HEAD}One?{TAIL}\n1{user}Draw it{TAIL}\nHere {IMAGE} it is{user}Unanswered"
    assert spelt(batch.packed_label_ids) == "1<|im_end|>Here <|vision_start|> it is<|im_end|>"
    tokens = dict(zip(batch.packed_text_indexes.tolist(), batch.packed_text_ids.tolist(), strict=True))
    assert [tokens[index + 1] for index in batch.ce_loss_indexes.tolist()] == batch.packed_label_ids.tolist()


def test_every_slot_of_a_mixed_batch_is_filled_once(tmp_path):
    batches, _ = load(write_mix(tmp_path), 20)
    assert any(batch.keys() >= VIEWS | PICTURES | LABELS for batch in batches)
    for batch in batches:
        keys = ("packed_text_indexes", "packed_vit_token_indexes", "packed_dino_token_indexes")
        slots = torch.cat([batch[key] for key in keys if key in batch])
        assert sorted(slots.tolist()) == list(range(batch.sequence_length))
        assert sum(batch.sample_lens) == sum(batch.split_lens) == 700
        if "img_per_seq_lens" in batch:
            assert set(batch.img_per_seq_lens) - {0} == {batch.img_per_seq_lens[0]}
            assert sum(batch.img_per_seq_lens) == len(batch.packed_depths)


def test_a_dropped_picture_leaves_one_position_and_dropped_text_none(tmp_path):
    row = llava("ab<image>cd", "e", image="a.png")
    batch = chat_batch(tmp_path, row, dropout={"images": 1})
    assert not batch.keys() & PICTURES
    assert batch.packed_position_ids[0, 44:48].tolist() == [44, 45, 47, 48]
    batch = chat_batch(tmp_path, row, dropout={"text": 1})
    assert texts(batch)[0] == f"{HEAD}{IMAGE}{TAIL}\ne<|im_end|>"
    assert batch.packed_position_ids[0, 44] == 44


def test_dropout_has_its_chances(tmp_path):
    rows = [llava("#<image>", "e", image="a.png")] * 400
    spelling = "".join(texts(chat_batch(tmp_path, *rows, dropout={"text": 0.1, "images": 0.4})).values())
    assert spelling.count("#") / 400 == pytest.approx(0.9, abs=0.05)
    assert spelling.count(IMAGE) / 400 == pytest.approx(0.6, abs=0.08)


def test_a_dropped_picture_leaves_a_gap_in_the_positions():
    picture = GridSegment((3, 4), Grid(1, 1, 1), "pictures")
    segments = [picture, UnusedPosition(), picture, TextSegment((5, 6)), TextSegment((7, 8, 9))]
    positions = rope_positions(place_segments([segments]))
    assert np.array_equal(positions, [[0, 1, 2, 4, 5, 6, 7, 8, 9, 10, 11]] * 3)


@given(st.integers(20, 4000), st.integers(20, 4000), st.sampled_from([3136, 50176, 1003520]))
def test_picture_sizes_are_those_of_qwens_processor(width, height, most):
    size = picture_size("image", Size(width, height), ImageOptions(max_pixels=most), 28)
    assert size[::-1] == smart_resize(height, width, 28, 3136, most)


def test_a_fixed_picture_size_is_height_then_width():
    assert picture_size("image", Size(10, 10), ImageOptions(size=(768, 280)), 28) == Size(280, 756)


def test_a_strip_that_qwens_processor_refuses_is_refused():
    assert picture_size("strip", Size(5600, 28), ImageOptions(), 28) == Size(5600, 28)
    with pytest.raises(DataError, match="strip: one side is over 200 times"):
        picture_size("strip", Size(5601, 28), ImageOptions(), 28)
