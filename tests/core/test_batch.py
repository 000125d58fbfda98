import copy
import pickle
from collections.abc import Mapping

import pytest
import torch

from dali_mm import Batch
from dali_mm.core.sample import SampleId

ENTRIES = {"ids": torch.arange(3), "pixels": torch.ones(2), "masks": [torch.zeros(1, 1)], "lens": [3]}
BATCH = Batch(ENTRIES, [SampleId("chat", 0, 7)])


def test_it_is_a_mapping_of_its_keys_alone():
    assert isinstance(BATCH, Mapping)
    assert {**BATCH}.keys() == BATCH.to_dict().keys() == ENTRIES.keys()
    assert BATCH.pixels is ENTRIES["pixels"]
    assert type(BATCH)(BATCH.to_dict()).lens == [3]
    assert Batch(BATCH).samples == copy.deepcopy(BATCH).samples == BATCH.pin_memory().samples == BATCH.samples
    with pytest.raises(AttributeError, match="labels"):
        _ = BATCH.labels


def test_moving_reaches_every_tensor_and_casts_only_floats():
    moved = BATCH.to("meta", torch.float16)
    assert [(t.device.type, t.dtype) for t in (moved.ids, moved.pixels, moved.masks[0])] == [
        ("meta", torch.int64),
        ("meta", torch.float16),
        ("meta", torch.float16),
    ]
    assert (moved.lens, moved.samples[0].row, BATCH.pixels.device.type) == ([3], 7, "cpu")


def test_it_can_be_changed_in_place_by_item_or_by_attribute():
    batch = BATCH.copy()
    batch["extra"], batch.lens, batch.note = 1, [4], "not an entry"
    del batch["masks"]
    assert isinstance(batch, dict)
    assert (batch.pop("extra"), batch["lens"], list(batch)) == (1, [4], ["ids", "pixels", "lens"])
    assert (batch.samples, BATCH.lens, len(BATCH)) == (BATCH.samples, [3], 4)


def test_a_pickled_filler_is_still_one():
    again = pickle.loads(pickle.dumps(Batch({"samples": [1], "lens": [3]}, is_filler=True)))
    assert (again.is_filler, again.samples, again) == (True, (), {"samples": [1], "lens": [3]})


def by_lightning(batch):
    plugins = pytest.importorskip("lightning.pytorch.plugins")
    return plugins.HalfPrecision("bf16-true").convert_input(batch)


def by_accelerate(batch):
    return pytest.importorskip("accelerate.utils").recursively_apply(torch.clone, batch)


REBUILDERS = {
    "Lightning's bf16-true": by_lightning,
    "Accelerate": by_accelerate,
    "DDP": lambda batch: torch.distributed.utils._recursive_to(batch, torch.device("meta"), False)[0],
    "FSDP": lambda batch: torch.distributed.utils._apply_to_tensors(torch.clone, batch),
    "Trainer": lambda batch: type(batch)({key: value for key, value in batch.items()}),  # noqa: C416
    "DataLoader": torch.utils.data.default_convert,
    "a union": lambda batch: batch | {"more": 1},
    "a copy": copy.copy,
    "a deep copy": copy.deepcopy,
    "pickle": lambda batch: pickle.loads(pickle.dumps(batch)),
}


@pytest.mark.parametrize("name", REBUILDERS)
def test_attributes_survive_whatever_rebuilds_a_batch(name):
    real, filler = BATCH.copy(), Batch(ENTRIES, is_filler=True)
    real.fields = ({"id": 3},)
    for _ in range(2):  # The second time, the original batches are gone.
        real, filler = REBUILDERS[name](real), REBUILDERS[name](filler)
    assert (real.samples, real.fields, real.is_filler) == (BATCH.samples, ({"id": 3},), False)
    assert (filler.samples, filler.is_filler) == ((), True)
    assert {type(key) for key in real} == {str}


def test_a_batch_with_equal_keys_inherits_nothing():
    assert Batch(ENTRIES).samples == Batch({"ids": BATCH.ids}).samples == ()
    assert Batch({"a": 1, "bb": 2}) == Batch({"bb": 2, "a": 1})
