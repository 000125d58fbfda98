"""A training script's use of G2VLM's loader, through the drop-in."""

import copy
import io
import json
import pickle
from itertools import islice

import pytest
import torch
import yaml

from dali_mm import Batch, Error, RecipeError
from dali_mm.compat.g2vlm import (
    DATASET_INFO,
    DataConfig,
    DataLoader,
    PackedDataset,
    SimpleCustomBatch,
    add_special_tokens,
    collate_wrapper,
)
from tests.support.files import llava, photo, qa_row, write_rows, write_scene
from tests.support.models import tokenizer
from tests.support.videos import write_video

YAML = """
recon:
  dataset_names: [scannet]
  num_used_data: [3]
  is_mandatory: false
  weight: 1
  shuffle_lines: true
  frame_sampler_args: {max_num_frames: 12, min_num_frames: 8}
  dino_image_transform_args: {target_size: 224, mode: crop}
recon_then_und:
  dataset_names: [spar]
  num_used_data: [2]
  weight: 1
  vit_image_transform_args: {image_size_h: 56, image_size_w: 112, image_stride: 14, max_pixels: 2007040}
  dino_image_transform_args: {target_size: 518, mode: crop}
vlm_sft:
  dataset_names: [first, second]
  num_used_data: [6, 1000]
  is_mandatory: true
  weight: 6
  shuffle_lines: true
  shuffle_seed: 0
  frame_sampler_args: {max_num_frames: 3, min_num_frames: 2}
  vit_image_transform_args: {image_size_h: 84, image_size_w: 56, image_stride: 14, max_pixels: 2007040}
"""
TEXTS = {"vlm_sft": {"dataset_names": ["texts"], "num_used_data": [2000], "weight": 1}}


@pytest.fixture(scope="module", autouse=True)
def _data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("g2vlm")
    scenes = [write_scene(folder / f"scene{index}", "flat") for index in range(4)]
    rows = [{"scene_name": "scannet", "seq_name": s.name, "num_images": 6, "img_dir": str(s)} for s in scenes]
    DATASET_INFO["recon"]["scannet"] = {
        "data_dir": "",
        "jsonl_path": str(write_rows(folder / "recon.jsonl", rows)),
    }
    (folder / "spar").mkdir()
    scene = write_scene(folder / "export")
    for name in "abcd":
        write_rows(
            folder / f"spar/{name}.parquet", [qa_row(scene, [0], answer=f"#{name}{i}#") for i in range(2)]
        )
    (folder / "info.json").write_text(
        json.dumps({f"/old/{name}.parquet": {"num_row_groups": 1} for name in "bcd"})
    )
    info = {"data_dir": str(folder / "spar"), "parquet_info_path": str(folder / "info.json"), "num_files": 3}
    DATASET_INFO["recon_then_und"]["spar"] = info
    (folder / "media").mkdir()
    photo((40, 30)).save(folder / "media/a.jpg")
    write_video(folder / "media/a.mp4")
    for name, medium in (("first", {"image": "a.jpg"}), ("second", {"video": "a.mp4"})):
        rows = [
            llava("?" * 90 * row, f"#{name}{row}#", **medium) for row in range(10 if name == "first" else 2)
        ]
        path = write_rows(folder / f"{name}.jsonl", rows)
        DATASET_INFO["vlm_sft"][name] = {"data_dir": str(folder / "media"), "jsonl_path": str(path)}
    path = write_rows(folder / "texts.jsonl", [llava("?", f"#{row}#") for row in range(2000)])
    DATASET_INFO["vlm_sft"]["texts"] = {"jsonl_path": str(path)}


def dataset(groups=None, rank=0, world_size=1, patch=14, **arguments):
    words, special_tokens, _ = add_special_tokens(tokenizer())
    config = DataConfig(grouped_datasets=groups or yaml.safe_load(YAML), dino_patch_size=patch)
    limits = {"max_num_tokens": 2600, "max_num_tokens_per_sample": 2000, "use_flex": True}
    return PackedDataset(config, words, special_tokens, rank, world_size, num_workers=2, **limits | arguments)


def train(packs, steps, status=None, loader=DataLoader, workers=2):
    """The batches, and ``data_status`` after each, kept and saved as a script does."""
    status, batches, statuses = copy.deepcopy(status) or {}, [], []
    options = {
        "batch_size": 1,
        "num_workers": workers,
        "pin_memory": torch.cuda.is_available(),
        "drop_last": True,
    }
    for batch in islice(loader(packs, collate_fn=collate_wrapper(), **options), steps):
        assert isinstance(batch, SimpleCustomBatch)
        batches.append(data := batch.to_dict())
        for entry in data["batch_data_indexes"]:
            status.setdefault(entry["dataset_name"], {})[entry["worker_id"]] = entry["data_indexes"]
        torch.save(status, file := io.BytesIO())
        statuses.append(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return batches, statuses


def answers(batches):
    texts = (
        tokenizer().decode(batch["packed_label_ids"]) for batch in batches if "packed_label_ids" in batch
    )
    return [answer for text in texts for answer in text.split("#")[1::2]]


def assert_same(first, second):
    for one, other in zip(first, second, strict=True):
        assert one.keys() == other.keys()
        assert all(torch.equal(v, other[k]) if torch.is_tensor(v) else v == other[k] for k, v in one.items())


@pytest.fixture(scope="module")
def run():
    return train(dataset(), 14)


def test_groups_are_cut_mixed_and_sized_as_configured(run):
    batches, _ = run
    found = set(answers(batches))
    assert {answer for answer in found if len(answer) == 2} == {"b0", "b1", "c0", "c1"}
    firsts = {answer for answer in found if answer.startswith("first")}
    assert len(firsts) == 6
    assert firsts != {f"first{row}" for row in range(6)}
    assert {"second0", "second1"} < found
    assert (
        len({i.split("/")[1] for b in batches for i in b.get("packed_view_infos", ()) if "/scene" in i}) == 3
    )
    grids = {tuple(grid) for batch in batches for grid in batch["packed_image_grid_thw"].tolist()}
    assert grids == {(1, 4, 8), (1, 6, 4)}
    for batch in batches:
        assert sum(batch["sample_lens"]) == 2600
        assert "vlm_sft" in [entry["dataset_name"] for entry in batch["batch_data_indexes"]]


def test_data_status_resumes_exactly_at_any_step(run):
    batches, statuses = run
    for step in (0, 1, 2, 6, 11):
        assert_same(
            train(dataset(data_status=statuses[step]), 2, statuses[step])[0], batches[step + 1 : step + 3]
        )


def test_a_group_can_start_again():
    groups = {
        "vlm_sft": yaml.safe_load(YAML)["vlm_sft"] | {"dataset_names": ["first"], "num_used_data": [10]}
    }
    batches, statuses = train(dataset(groups), 2)
    groups["vlm_sft"]["resume_data_status"] = False
    assert_same(train(dataset(groups, data_status=statuses[0]), 1)[0], batches[:1])
    _, statuses = train(dataset(), 8)
    groups = yaml.safe_load(YAML)
    groups["recon"]["resume_data_status"] = False
    without = {name: status for name, status in statuses[-1].items() if name != "recon"}
    for packs in (dataset(groups, data_status=statuses[-1]), dataset(data_status=without)):
        before, after = (s["vlm_sft"][0]["state"]["cursors"] for s in (statuses[-1], train(packs, 1)[1][0]))
        assert after[0][0] < before[0][0]
        assert after[2][0] >= before[2][0]


def test_all_ranks_statuses_load_on_another_world_size():
    groups = {
        "vlm_sft": yaml.safe_load(YAML)["vlm_sft"] | {"dataset_names": ["first"], "num_used_data": [10]}
    }
    halves = [train(dataset(groups, rank, 2, max_num_tokens=1000), 1) for rank in (0, 1)]
    given = answers(halves[0][0] + halves[1][0])
    rest, _ = train(
        dataset(groups, max_num_tokens=1000, data_status=[statuses[0] for _, statuses in halves]), 9
    )
    assert set(given + answers(rest)) == {f"first{row}" for row in range(10)}
    assert next(iter(rest[0]["batch_data_indexes"]))["data_indexes"]["state"]["step"] == 2


def test_another_world_size_needs_the_statuses_of_all_old_ranks():
    halves = [train(dataset(TEXTS, rank, 2), 1) for rank in (0, 1)]
    first, second = (statuses[0] for _, statuses in halves)
    for rank, world_size, status in ((0, 1, first), (1, 3, second), (1, 2, first), (0, 3, [first, None])):
        with pytest.raises(RecipeError, match="give every rank, new ones included, the list"):
            dataset(TEXTS, rank, world_size, data_status=status)
    thirds = [train(dataset(TEXTS, rank, 3, data_status=[first, second, None]), 1) for rank in range(3)]
    given = answers([batches[0] for batches, _ in halves + thirds])
    assert len(given) == len(set(given)) > 100


def test_torchs_own_loader_works_without_workers_and_else_names_ours(run):
    assert_same(train(dataset(), 2, loader=torch.utils.data.DataLoader, workers=0)[0], run[0][:2])
    with pytest.raises(Error, match=r"from dali_mm\.compat\.g2vlm import DataLoader"):
        train(dataset(), 1, loader=torch.utils.data.DataLoader, workers=1)
    assert [batch.tolist() for batch in DataLoader(range(4), batch_size=2)] == [[0, 1], [2, 3]]


def test_arguments_are_left_alone_and_the_seed_reorders(run):
    groups = yaml.safe_load(YAML)
    packs = pickle.loads(pickle.dumps(dataset(groups)))
    assert groups == yaml.safe_load(YAML)
    assert_same(train(packs, 1)[0], run[0][:1])
    packs.set_epoch(7)
    assert answers(train(packs, 2)[0]) != answers(run[0][:2])


def test_the_batch_object(run):
    dense = collate_wrapper()([next(iter(dataset(use_flex=False)))])
    assert (dense.use_flex, SimpleCustomBatch(run[0][:1]).use_flex) == (False, True)
    assert not dense.is_filler
    assert SimpleCustomBatch([Batch(run[0][0], is_filler=True)]).is_filler
    assert dense.pin_memory() is dense
    assert dense.to_dict()["nested_attention_masks"] is dense.nested_attention_masks


def test_without_flex_a_run_with_views_still_has_what_the_models_block_mask_needs(run):
    for pack, flex in zip(train(dataset(use_flex=False), 3)[0], run[0], strict=False):
        masks = pack.pop("nested_attention_masks")
        assert_same([pack], [flex])
        assert [len(mask) for mask in masks] == pack["sample_lens"][:-1]
        samples = torch.arange(len(pack["sample_lens"])).repeat_interleave(torch.tensor(pack["sample_lens"]))
        splits = torch.arange(len(pack["split_lens"])).repeat_interleave(torch.tensor(pack["split_lens"]))
        is_full = torch.tensor([mode == "full" for mode in pack["attn_modes"]])[splits]
        allowed = torch.ones(2600, 2600, dtype=torch.bool).tril() | ((splits[:, None] == splits) & is_full)
        allowed &= samples[:, None] == samples
        length = pack["sequence_length"]
        assert torch.equal(torch.block_diag(*(mask == 0 for mask in masks)), allowed[:length, :length])


def test_without_flex_or_views_a_pack_has_only_masks_and_no_padding():
    (pack,), _ = train(dataset({"vlm_sft": yaml.safe_load(YAML)["vlm_sft"]}, use_flex=False), 1)
    assert not pack.keys() & {"split_lens", "attn_modes"}
    assert [len(mask) for mask in pack["nested_attention_masks"]] == pack["sample_lens"]


def test_a_status_that_was_saved_with_dense_attention_resumes(run):
    batches, statuses = run
    status = copy.deepcopy(statuses[2])
    for workers in status.values():
        workers[0]["state"]["run"]["packing.attention"] = "dense"
    (pack,), _ = train(dataset(use_flex=False, data_status=status), 1)
    assert torch.equal(pack["packed_text_ids"], batches[3]["packed_text_ids"])


@pytest.mark.parametrize(
    ("patch", "views", "shape"),
    [
        (14, {"size": 112, "count": 3, "aspect": 0.5}, (3, 56, 112)),
        (16, {"count": 2, "aspect": 0.3}, (2, 144, 512)),
    ],
)
def test_views_have_the_size_count_and_patch_that_are_asked_for(patch, views, shape):
    (pack,), _ = train(dataset({"recon": yaml.safe_load(YAML)["recon"]}, patch=patch, views=views), 1)
    count, height, width = shape
    assert set(pack["img_per_seq_lens"]) == {count}
    assert pack["packed_depths"].shape[1:] == (height, width)
    assert set(pack["dino_token_seqlens"].tolist()) == {height * width // patch**2}


@pytest.mark.parametrize(("kind", "name"), [("recon", "scannet"), ("recon_then_und", "spar")])
def test_a_dataset_states_its_depth_scale(monkeypatch, kind, name):
    groups, views = {kind: yaml.safe_load(YAML)[kind]}, {"size": 56}
    (millimetres,), (status,) = train(dataset(groups, views=views), 1)
    monkeypatch.setitem(DATASET_INFO[kind][name], "depth_scale", 4000)
    (quarters,), _ = train(dataset(groups, views=views), 1)
    assert millimetres["packed_depths"].max() > 0
    torch.testing.assert_close(quarters["packed_depths"] * 4, millimetres["packed_depths"])
    with pytest.raises(RecipeError, match="another recipe or other data"):
        train(dataset(groups, views=views, data_status=status), 1)


def test_a_config_in_g2vlms_order_of_arguments_is_refused():
    words, special_tokens, _ = add_special_tokens(tokenizer())
    with pytest.raises(RecipeError, match="pass DataConfig's arguments by name"):
        PackedDataset(DataConfig(yaml.safe_load(YAML), 0.1, 0.4, 0.4, 32), words, special_tokens, 0, 1, 1)


def packs_of(packed):
    return list(DataLoader(packed, batch_size=1, num_workers=1, collate_fn=collate_wrapper()))


def test_held_out_rows_are_validated_on_and_never_trained_on():
    groups = {"vlm_sft": TEXTS["vlm_sft"] | {"num_used_data": [60], "holdout": 0.2}}
    validation = dataset(groups, mode="eval")
    first, second = ([pack.to_dict() for pack in packs_of(validation)] for _ in range(2))
    assert_same(first, second)
    trained, (status, *_) = train(dataset(groups), 4)
    assert len(answers(first)) == 12
    assert sorted(map(int, [*answers(first), *set(answers(trained))])) == list(range(60))
    with pytest.raises(RecipeError, match="validation always starts at its first row"):
        dataset(groups, mode="eval", data_status=status)


def test_a_scene_is_held_out_whole_and_a_rank_without_one_gets_a_real_filler():
    recon = {"dataset_names": ["scannet"] * 2, "num_used_data": [3, 4], "holdout": 1}
    groups, views = {"recon": yaml.safe_load(YAML)["recon"] | recon}, {"size": 56, "count": 2}
    ranks = [packs_of(dataset(groups, rank, 3, views=views, mode="eval")) for rank in range(3)]
    assert [len(packs) for packs in ranks] == [1, 1, 1]
    (real,), *_, (filler,) = ranks
    assert (real.is_filler, filler.is_filler, filler.batch_data_indexes) == (False, True, [])
    assert filler.packed_point_masks.any()
    trained, _ = train(dataset(groups, views=views), 1)
    held_out = real.packed_view_infos[0].split("/")[1]
    scenes = {info.split("/")[1] for info in trained[0]["packed_view_infos"]}
    assert scenes == {f"scene{index}" for index in range(4)} - {held_out}


def test_special_tokens_are_added_once():
    words = tokenizer()
    bare = type(words)(tokenizer_object=type(words.backend_tokenizer)(type(words.backend_tokenizer.model)()))
    bare.add_tokens(["<|im_end|>"])
    same, ids, added = add_special_tokens(bare)
    assert (same is bare, added, add_special_tokens(bare)[1:]) == (True, 3, (ids, 0))
    spelt = {key: bare.convert_ids_to_tokens(id_) for key, id_ in ids.items()}
    assert spelt == {
        "bos_token_id": "<|im_start|>",
        "eos_token_id": "<|im_end|>",
        "start_of_image": "<|vision_start|>",
        "end_of_image": "<|vision_end|>",
    }


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        ({"dataset_names": ["other"]}, {}, r"DATASET_INFO\['recon'\] has no 'other'"),
        ({"is_manditory": True}, {}, "grouped_datasets.recon: .*did you mean 'is_mandatory'"),
        ({"num_used_data": [1, 2]}, {}, "equally long"),
        ({"num_used_data": [0]}, {}, "empty"),
        ({"weight": 0}, {}, "weight above 0"),
        ({}, {"data_status": {"recon": {0: 17}}}, "pass None"),
    ],
)
def test_a_wrong_configuration_fails_at_once(change, arguments, message):
    with pytest.raises(RecipeError, match=message):
        dataset({"recon": yaml.safe_load(YAML)["recon"] | change}, **arguments)


def test_groups_may_be_added_or_changed_on_resume_and_a_later_seed_starts_again():
    groups = yaml.safe_load(YAML)
    _, statuses = train(dataset({"vlm_sft": groups["vlm_sft"]}), 3)
    before = statuses[-1]["vlm_sft"][0]["state"]["cursors"][0]
    packs = dataset(groups, data_status=statuses[-1])
    _, later = train(packs, 6)
    assert later[0]["vlm_sft"][0]["state"]["cursors"][2][0] >= before[0]
    assert later[-1].keys() == groups.keys()
    packs.set_epoch(43)
    assert train(packs, 1)[1][0]["vlm_sft"][0]["state"]["step"] == 1
    groups["recon"] |= {"resume_data_status": False, "num_used_data": [4]}
    assert train(dataset(groups, data_status=later[-1]), 1)[1][0]["vlm_sft"][0]["state"]["step"] == 10
