"""``build_pipeline`` under DALI's own iterator gives what the ``Loader`` gives."""

import gc
import weakref
from itertools import islice

import pytest
import torch
from nvidia.dali import Pipeline, fn
from nvidia.dali.plugin.pytorch import DALIGenericIterator

from dali_mm import DataError, Loader, RecipeError, build_pipeline
from tests.support.batches import assert_identical, load
from tests.support.files import write_mix
from tests.support.models import packed_recipe

SIZE = {"size": [56, 84]}


@pytest.fixture(params=["cpu", *[pytest.param("cuda", marks=pytest.mark.gpu)] * torch.cuda.is_available()])
def device(request):
    return request.param


def packed(pipeline, steps=None):
    iterator = DALIGenericIterator(pipeline, pipeline.output_map)
    return [pipeline.pack(outputs).to("cpu") for outputs in islice(iterator, steps)]


def check_as_loader(recipe, device, steps=None, **arguments):
    pipeline = build_pipeline(recipe, device=device, **arguments)
    assert isinstance(pipeline, Pipeline)
    expected, stats = load(recipe, steps, render="dali", device=device, **arguments)
    assert_identical(packed(pipeline, steps), expected)
    assert pipeline.stats()["samples"] == stats["samples"]
    return expected


def test_scenes_questions_and_conversations(tmp_path, device):
    recipe = write_mix(tmp_path, images=SIZE, epochs=1, packing={"max_tokens": 400})
    (tmp_path / "4-0.jpg").write_bytes((tmp_path / "4-0.jpg").read_bytes()[:-2])
    batches = check_as_loader(recipe, device)
    counts = [(len(b.get("packed_depths", ())), len(b.get("vit_token_seqlens", ()))) for b in batches]
    assert {(views > pictures) - (views < pictures) for views, pictures in counts} >= {-1, 1}
    assert check_as_loader(recipe, device, rank=29, world_size=30)[0].is_filler


def test_views_without_end(tmp_path, device):
    recipe = write_mix(tmp_path, format="views", packing={"max_images": 8})
    check_as_loader(recipe | {"sources": recipe["sources"][:1]}, device, 5)


def test_pictures_and_videos_for_transformers(checkpoints, conversations, device):
    (batch,) = check_as_loader(packed_recipe(conversations, checkpoints["qwen3_vl"], images=SIZE), device)
    assert "pixel_values_videos" in batch


def test_a_hook_adds_operators(tmp_path, device):
    recipe, encoders = write_mix(tmp_path, images=SIZE, colour=None), []

    def mirror_views(images, encoder):
        encoders.append(encoder)
        return fn.flip(images) if encoder == "views" else images

    (batch,), (plain,) = (
        packed(build_pipeline(recipe, hook=h, device=device), 1) for h in (mirror_views, None)
    )
    assert encoders == ["views", "pictures"]
    assert torch.equal(batch.packed_dino_image_tensor_list, plain.packed_dino_image_tensor_list.flip(3))
    assert torch.equal(batch.packed_vit_images, plain.packed_vit_images)


def test_it_resumes_from_its_state_and_starts_again_after_a_reset(tmp_path):
    recipe = write_mix(tmp_path, images=SIZE, epochs=1)
    whole, first = packed(build_pipeline(recipe)), build_pipeline(recipe)
    packed(first, 2)
    second = build_pipeline(recipe, state=first.state_dict())
    iterator = DALIGenericIterator(second, second.output_map, auto_reset=True)
    for expected in (whole[2:], whole):
        assert_identical([second.pack(outputs).to("cpu") for outputs in iterator], expected)


def test_an_error_comes_after_the_batches_before_it(tmp_path):
    recipe = write_mix(tmp_path, images=SIZE, epochs=1, on_error="raise")
    clean, batches = packed(build_pipeline(recipe)), []
    step, row = next(
        (i, s.row) for i in range(2, 9) for s in clean[i].samples if s.source == "chat" and s.row % 3
    )
    (tmp_path / f"{row}-0.jpg").write_bytes((tmp_path / f"{row}-0.jpg").read_bytes()[:-2])
    pipeline = build_pipeline(recipe)
    with pytest.raises(DataError, match=f"{row}-0.jpg"):
        batches.extend(
            pipeline.pack(outputs) for outputs in DALIGenericIterator(pipeline, pipeline.output_map)
        )
    assert len(batches) == step


def test_pictures_of_several_sizes_are_refused(tmp_path):
    with pytest.raises(RecipeError, match=r"images\.size"):
        build_pipeline(write_mix(tmp_path))
    with pytest.raises(RecipeError, match="shrink"):
        build_pipeline(write_mix(tmp_path, images=SIZE, packing={"too_long": "shrink"}))


def test_an_error_is_raised_even_if_nothing_is_packed(tmp_path):
    recipe = write_mix(tmp_path, images=SIZE, on_error="raise")
    (tmp_path / "4-0.jpg").unlink()
    pipeline = build_pipeline(recipe)
    with pytest.raises(DataError, match=r"4-0\.jpg"):
        list(islice(DALIGenericIterator(pipeline, pipeline.output_map), 200))


def test_what_has_run_to_its_end_is_collected(tmp_path):
    recipe = write_mix(tmp_path, images=SIZE, epochs=1)
    pipeline, loader = build_pipeline(recipe), Loader(recipe)
    assert len(packed(pipeline)) == len(list(loader))
    references = weakref.ref(pipeline), weakref.ref(loader)
    del pipeline, loader
    gc.collect()
    assert [reference() for reference in references] == [None, None]
