"""``assert_no_leakage`` passes on our batches, and fails on each mistake that raises nothing by itself."""

import pytest
import torch

from dali_mm import Loader
from dali_mm.testing import assert_no_leakage
from tests.support.files import llava, write_rows
from tests.support.models import FAMILIES, packed_recipe, tiny_model


def without(batch, *keys):
    return {key: value for key, value in batch.items() if not key.startswith(keys)}


def sample_numbers(batch):
    return (batch["position_ids"][0] == 0).cumsum(1)


def boolean_mask(batch):
    numbers = sample_numbers(batch)[0]
    return {"attention_mask": (numbers[:, None] == numbers).tril()[None, None]}


def three_rows(batch):
    return batch | {"position_ids": batch["position_ids"][1:]}


MISTAKES = {
    "use_cache at its default": lambda b: without(b, "use_cache"),
    "a mask of ones": lambda b: b | {"attention_mask": torch.ones_like(b["input_ids"])},
    "a mask that numbers the samples": lambda b: b | {"attention_mask": sample_numbers(b)},
    "three rows of positions": three_rows,
    "three rows without lengths": lambda b: without(three_rows(b), "cu_seq_lens", "max_length"),
    "no positions": lambda b: without(b, "position_ids"),
    "plain positions": lambda b: b | {"position_ids": b["position_ids"][0]},
    "time as the first row": lambda b: b | {"position_ids": b["position_ids"][[1, 1, 2, 3]]},
    "a boolean mask": lambda b: three_rows(b) | boolean_mask(b),
    "a first label": lambda b: b | {"labels": b["input_ids"].where(b["position_ids"][0] == 0, b["labels"])},
}


@pytest.fixture(scope="module", params=FAMILIES)
def checkpoint(request, checkpoints):
    return checkpoints[request.param]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("packing", [{}, {"max_tokens": 256, "rows": 2}])
def test_our_batches_pass_and_nothing_is_changed(checkpoint, conversations, packing, dtype):
    model = tiny_model(checkpoint).to(dtype).train()
    with Loader(packed_recipe(conversations, checkpoint, packing=packing)) as loader:
        assert_no_leakage(model, loader)
        assert sum(len(batch.samples) for batch in loader) == 5
        with pytest.raises(AssertionError, match="differ by"):
            assert_no_leakage(model, loader, prepare=three_rows)
    assert model.training


@pytest.mark.parametrize("mistake", MISTAKES)
def test_each_mistake_is_caught(checkpoint, conversations, mistake):
    message = "label on its first token" if "label" in mistake else "differ by"
    with (
        Loader(packed_recipe(conversations, checkpoint)) as loader,
        pytest.raises(AssertionError, match=message),
    ):
        assert_no_leakage(tiny_model(checkpoint, "eager"), loader, prepare=MISTAKES[mistake])


def test_it_does_not_pass_for_want_of_neighbours(tmp_path, checkpoints):
    rows, checkpoint = write_rows(tmp_path / "rows.json", [llava("?", "!")]), checkpoints["qwen2_vl"]
    with (
        Loader(packed_recipe(rows, checkpoint)) as loader,
        pytest.raises(AssertionError, match="two samples"),
    ):
        assert_no_leakage(tiny_model(checkpoint), loader)
