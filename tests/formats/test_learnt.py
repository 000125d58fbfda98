"""A model without a fused family, and the proof by which any model gets packed batches."""

import json
import threading
import time
from contextlib import closing

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

from dali_mm import Loader, RecipeError
from dali_mm.testing import assert_no_leakage
from dali_mm.util.forks import Fork
from dali_mm.viz.pixels import pictures_of
from tests.support.batches import assert_resumes, load
from tests.support.families import by_processor, edit_json, write_awkward_rows, write_model
from tests.support.files import llava, write_rows
from tests.support.model_types import write_processor
from tests.support.models import HAS_NEW_TRANSFORMERS, needs_new_transformers, packed_recipe, tiny_model


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return write_awkward_rows(tmp_path_factory.mktemp("rows"))


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("gemma4"), "gemma4")
    return folder, tiny_model(folder), AutoProcessor.from_pretrained(folder)


@pytest.mark.parametrize("is_prompt", [False, True], ids=["training", "prompts"])
def test_gemma_4_gives_the_logits_of_its_processors_inputs(gemma, rows, renderer, is_prompt):
    folder, model, processor = gemma
    batches, stats = load(packed_recipe(rows, folder), mode="generate" if is_prompt else "train", **renderer)
    assert (stats["pixel_path"], stats["skipped"], stats["samples"]) == ("resizes", {}, 10)
    for batch in batches:
        positions = (batch.attention_mask.cumsum(1) - 1).clamp(min=0)
        with torch.no_grad():
            logits = model(**batch, position_ids=positions).logits
        for sample, ids, ours, is_real in zip(
            batch.samples, batch.input_ids, logits, batch.attention_mask == 1, strict=True
        ):
            row = json.loads(rows.read_text())[sample.row]
            inputs = by_processor(
                processor, rows, row, is_prompt=is_prompt, **{"num_frames": 4} if "video" in row else {}
            )
            assert ids[is_real].tolist() == inputs["input_ids"][0].tolist()
            with torch.no_grad():
                theirs = model(**inputs).logits[0]
            assert (ours[is_real] - theirs).abs().mean() < 0.02 * theirs.abs().mean()


def test_a_model_that_passes_the_proof_is_packed_for_and_resumes(gemma, rows):
    folder, model = gemma[0], tiny_model(gemma[0])
    model.config.text_config.use_bidirectional_attention = None  # As in the small Gemma 4 models.
    recipe = packed_recipe(rows, folder, epochs=None, packing={"max_tokens": 600})
    with Loader(recipe, model=model, device="cpu") as loader:
        assert_no_leakage(model, loader, batches=3)
        batch = next(loader)
    assert (len(batch.input_ids), "attention_mask" in batch) == (1, False)
    assert len(batch.samples) > 1
    assert_resumes(recipe, 3, model=model)


@pytest.mark.parametrize(
    ("name", "dtype"), [("qwen3_5", torch.float32), ("gemma4", torch.float32), ("gemma4", torch.bfloat16)]
)
def test_a_model_that_fails_the_proof_is_padded_unless_the_recipe_insists(
    name, dtype, tmp_path, rows, caplog
):
    """Packed, the text of Gemma 4's later samples reads ahead wherever the first sample has a picture."""
    if name == "gemma4" and not HAS_NEW_TRANSFORMERS:
        pytest.skip("older versions keep its samples apart")
    folder = write_model(tmp_path, name)
    recipe, model = packed_recipe(rows, folder), tiny_model(folder).to(dtype)
    assert "attention_mask" in load(recipe, 1, model=model)[0][0]
    assert "the batches are padded, since" in caplog.text
    with pytest.raises(RecipeError, match=r"^packing: "):
        Loader(recipe | {"packing": {"strategy": "tight"}}, model=model, device="cpu")


@needs_new_transformers
def test_qwen3_5_is_packed_for_with_kernels_that_restart_at_each_sample(tmp_path, rows, monkeypatch):
    folder = write_model(tmp_path, "qwen3_5")
    from transformers.models.qwen3_5 import modeling_qwen3_5 as module

    convolve, scan = module.causal_conv1d_fn, module.torch_chunk_gated_delta_rule

    def convolve_apart(states, *arguments, seq_idx=None, activation=None, **_):
        lengths = [states.shape[2]] if seq_idx is None else seq_idx[0].bincount().tolist()
        return torch.cat(
            [convolve(part, *arguments, activation=activation) for part in states.split(lengths, 2)], 2
        )

    def scan_apart(*states, g, beta, cu_seqlens=None, **_):
        lengths = [g.shape[1]] if cu_seqlens is None else cu_seqlens.diff().tolist()
        parts = zip(*(one.split(lengths, 1) for one in (*states, g, beta)), strict=True)
        return torch.cat([scan(*part, use_qk_l2norm_in_kernel=True)[0] for part in parts], 1), None

    monkeypatch.setattr(module, "causal_conv1d_fn", convolve_apart)
    monkeypatch.setattr(module, "torch_chunk_gated_delta_rule", scan_apart)
    model = tiny_model(folder)
    with Loader(
        packed_recipe(rows, folder, packing={"max_tokens": 500, "rows": 2}), model=model, device="cpu"
    ) as loader:
        assert_no_leakage(model, loader, batches=1)
        batch = next(loader)
    assert torch.equal(batch.seq_idx, (batch.position_ids[0] == 0).cumsum(1).int() - 1)
    assert batch.seq_idx.shape[0] == 1 < len(batch.samples)


def test_on_several_ranks_every_batch_runs_the_tower_twice_and_keeps_its_loss(gemma, rows):
    folder, model, _ = gemma
    calls = []
    hook = model.model.vision_tower.register_forward_pre_hook(lambda *_: calls.append(1))
    for row in (6, 0, 9):  # Text, a picture and a video.
        path = write_rows(rows.with_name(f"twice {row}.json"), [json.loads(rows.read_text())[row]] * 2)
        (plain,), _ = load(packed_recipe(path, folder))
        (batch,), _ = load(packed_recipe(path, folder), rank=0, world_size=2)
        calls.clear()
        loss = model(**batch).loss
        assert len(calls) == 2
        torch.testing.assert_close(loss, model(**plain).loss)
    hook.remove()
    (filler,), _ = load(packed_recipe(path, folder), rank=2, world_size=3)
    assert model(**filler).loss == 0


def test_a_fork_can_call_a_processor_that_another_thread_was_calling(gemma, rows, monkeypatch):
    with Loader(packed_recipe(rows, gemma[0]), device="cpu") as loader:
        schedule, kind, is_inside = loader._schedule, type(gemma[2]), threading.Event()
        call = kind.__call__

        def slowly(*arguments, **named):
            if not is_inside.is_set():
                is_inside.set()
                time.sleep(0.2)
            return call(*arguments, **named)

        def first_samples():
            return [item.id for item in next(schedule.planner.steps(schedule.start)).items]

        monkeypatch.setattr(kind, "__call__", slowly)
        (other := threading.Thread(target=first_samples)).start()
        assert is_inside.wait(60)
        with closing(Fork(first_samples)) as fork:
            other.join()
            assert fork.call() == first_samples()


def test_a_preview_shows_the_resized_picture(gemma, tmp_path):
    Image.new("RGB", (150, 100), (200, 40, 90)).save(tmp_path / "a.png")
    path = write_rows(tmp_path / "rows.json", [llava("?", "Yes", image="a.png")])
    with Loader(packed_recipe(path, gemma[0]), device="cpu") as loader:
        ((_, _, pixels),) = pictures_of(next(loader))
    assert np.abs(pixels - np.array([200, 40, 90])).max() <= 1
    assert pixels.shape[1] / pixels.shape[0] == pytest.approx(1.5, abs=0.2)


@needs_new_transformers
@pytest.mark.parametrize("model_type", ["kimi_k25", "lighton_ocr", "mistral3", "idefics3", "internvl"])
def test_max_pixels_limits_the_pictures_of_any_model_that_can_vary_them(model_type, tmp_path):
    write_processor(tmp_path, model_type)
    Image.new("RGB", (1400, 1000)).save(tmp_path / "a.png")
    recipe = packed_recipe(write_rows(tmp_path / "rows.json", [llava("?", "!", image="a.png")]), tmp_path)
    recipe["packing"] = {"max_tokens": 8192}
    usual, limited = (
        load(recipe | more)[0][0].pixel_values.numel() / 3
        for more in ({}, {"images": {"max_pixels": 300_000}})
    )
    # A thumbnail comes on top, and sides are rounded up to whole patches.
    assert 100_000 < limited <= 460_000 < usual


def test_a_limit_that_the_model_cannot_follow_is_refused(gemma, rows):
    with pytest.raises(RecipeError, match=r"^images: .* gives small and large pictures one size"):
        Loader(packed_recipe(rows, gemma[0], images={"max_pixels": 5000}), device="cpu")


@needs_new_transformers
@pytest.mark.parametrize(
    ("model_type", "cause"), [("paddleocr_vl", "several axes"), ("minicpmv4_6", "of one sample")]
)
def test_packing_is_refused_where_the_batch_would_be_wrong(model_type, cause, tmp_path, rows):
    write_processor(tmp_path, model_type)
    with pytest.raises(RecipeError, match=f"cannot be packed for, because .*{cause}"):
        Loader(packed_recipe(rows, tmp_path, packing={"strategy": "tight"}), device="cpu")


@needs_new_transformers
def test_a_listed_model_with_a_setting_that_its_kernels_lack_is_learnt(tmp_path, rows):
    folder = write_model(tmp_path, "gemma3")
    settings = json.loads((folder / "processor_config.json").read_text())["image_processor"]
    edit_json(folder / "processor_config.json", image_processor=settings | {"resample": 0})
    (batch,), stats = load(packed_recipe(rows, folder, shuffle=False, packing={"rows": 1}), 1)
    assert stats["pixel_path"] == "processor"
    row = json.loads(rows.read_text())[batch.samples[0].row]
    expected = by_processor(AutoProcessor.from_pretrained(folder), rows, row)
    assert torch.equal(batch.pixel_values, expected["pixel_values"])
