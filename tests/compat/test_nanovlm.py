import copy
import threading
import time
from itertools import islice
from random import Random
from types import SimpleNamespace

import pytest
import torch

from dali_mm import DataError
from dali_mm.compat.nanovlm import ConstantLengthDataset, VQACollator
from tests.support.files import golden_cases

TOKENIZER = SimpleNamespace(pad_token_id=2)


class Samples(list):
    tokenizer = TOKENIZER


class Stream:
    tokenizer = TOKENIZER

    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


class ShardedStream(Stream):
    def iter_for_worker(self):
        worker = torch.utils.data.get_worker_info()
        return iter(self.samples[worker.id :: worker.num_workers])


def sample(row, length, images):
    ids, names = torch.arange(length) + 100 * (row + 1), [f"{row}.{index}" for index in range(images)]
    labels = torch.cat([ids[1:], torch.tensor([-100])])
    positions = [f"at {name}" for name in names]
    return {
        "input_ids": ids,
        "labels": labels,
        "attention_mask": torch.ones(length),
        "images": names,
        "model_patch_positions": positions,
    }


def samples(count):
    return Samples(sample(row, 1 + row * 7 % 13, row % 3) for row in range(count))


def rows_in(packs):
    return sorted(id_ // 100 - 1 for pack in packs for id_ in pack["input_ids"].tolist() if id_ % 100 == 0)


def plain(entries, keys):
    return {key: entries[key].tolist() if torch.is_tensor(entries[key]) else entries[key] for key in keys}


@pytest.mark.golden
@pytest.mark.parametrize("case", golden_cases("knapsack.json", "stream_cases"))
def test_packs_and_batches_are_nanovlms(case):
    data = Samples(costs and sample(row, *costs) for row, costs in enumerate(case["rows"]))
    packs = list(ConstantLengthDataset(data, seed=None, **case["options"]))
    assert [plain(pack, case["expect_packs"][0]) for pack in packs] == case["expect_packs"]
    batch = VQACollator(TOKENIZER, case["options"]["seq_length"])(packs[:2])
    assert plain(batch, case["expect_batch_of_first_two"]) == case["expect_batch_of_first_two"]
    assert batch["model_patch_positions"] == [[f"at {name}" for name in own] for own in batch["images"]]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("kind", [Samples, Stream, ShardedStream])
def test_workers_give_every_sample_once(kind):
    packs = ConstantLengthDataset(kind(samples(50)), seq_length=32, num_of_sequences=4)
    assert rows_in(torch.utils.data.DataLoader(packs, batch_size=None, num_workers=3)) == list(range(50))


def test_tight_needs_fewer_packs_and_a_seed_fixes_their_order():
    def packed(**arguments):
        return list(ConstantLengthDataset(samples(90), seq_length=32, num_of_sequences=8, **arguments))

    assert rows_in(packed(strategy="tight")) == list(range(90))
    assert len(packed(strategy="tight")) < 0.75 * len(packed())
    orders = [[rows_in([pack]) for pack in packed(seed=seed)] for seed in (0, 0, 1)]
    assert orders[0] == orders[1] != orders[2]


def test_limits_hold_inputs_stay_and_an_endless_run_counts_epochs():
    data = Samples([sample(0, 3, 0), None, sample(2, 16, 0), sample(3, 2, 3)])
    before = copy.deepcopy(data[0])
    packs = ConstantLengthDataset(data, True, 99, 16, 1, max_images_per_knapsack=2)
    assert set(rows_in(islice(packs, 20))) == {0}
    assert (packs.epoch >= 19, set(packs.skipped)) == (True, {"filtered", "too_long", "too_many_images"})
    assert plain(data[0], before) == plain(before, before)
    with pytest.raises(DataError, match="no usable sample"):
        next(iter(ConstantLengthDataset(Samples([None]), infinite=True)))


def test_errors_reach_the_reader_and_prefetch_is_bounded_and_stops():
    with pytest.raises(ZeroDivisionError):
        list(ConstantLengthDataset(Stream(sample(row, 5 // row, 0) for row in (1, 0))))
    read = []
    stream = Stream(read.append(row) or sample(row, 15, 0) for row in range(1000))
    packs = iter(ConstantLengthDataset(stream, seq_length=16, num_of_sequences=1, queue_size=3))
    next(packs)
    (thread,) = (thread for thread in threading.enumerate() if thread.name == "dali-mm pack")
    time.sleep(0.2)
    packs.close()
    thread.join(10)
    assert (thread.is_alive(), len(read) <= 4) == (False, True)


def test_the_collator_gives_borders_and_leaves_out_what_it_cannot_use():
    (pack,) = ConstantLengthDataset(Samples([sample(0, 2, 0), sample(1, 1, 0)]), strategy="tight")
    batch = VQACollator(TOKENIZER, 6)([pack, None, sample(2, 7, 0), sample(3, 2, 1)])
    assert batch["sample_ids"].tolist() == [[-1, 0, 0, 0, 1, 1], [-1, -1, -1, -1, 0, 0]]
    assert batch["position_ids"].tolist() == [[0, 0, 1, 2, 0, 1], [0, 0, 0, 0, 0, 1]]


def test_tight_is_no_worse_on_a_large_window():
    random = Random(0)
    data = Samples(
        sample(row, random.randrange(300, 1000), 0) | {"model_patch_positions": None} for row in range(600)
    )
    assert len(list(ConstantLengthDataset(data, strategy="tight"))) <= len(list(ConstantLengthDataset(data)))


def test_a_worker_without_a_usable_sample_leaves_the_run_to_the_others():
    packs = ConstantLengthDataset(Samples([sample(0, 5, 0), sample(1, 5000, 0)]), True, num_of_sequences=1)
    assert set(rows_in(islice(torch.utils.data.DataLoader(packs, batch_size=None, num_workers=2), 20))) == {0}


def without_labels(row):
    return sample(row, 5, 1) | {"labels": torch.full((5,), -100)}


def test_samples_without_labels_are_packed_with_one_warning(caplog):
    labelled = [sample(row, 5, 1) for row in range(3)]
    list(ConstantLengthDataset(Samples(labelled), seq_length=64))
    assert not caplog.messages
    packs = list(ConstantLengthDataset(Samples([*labelled, without_labels(3), without_labels(4)])))
    assert rows_in(packs) == [0, 1, 2, 3, 4]
    (message,) = caplog.messages
    assert "no labels" in message
    assert "transformers 5" in message


def test_the_collator_warns_once_of_samples_without_labels(caplog):
    collate = VQACollator(TOKENIZER, 16)
    collate([sample(0, 5, 1), None])
    assert not caplog.messages
    for _ in range(2):
        assert len(collate([sample(0, 5, 1), without_labels(1)])["labels"]) == 2
    (message,) = caplog.messages
    assert "VQACollator was given a sample with no labels" in message
