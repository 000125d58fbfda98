import threading
from collections import Counter
from itertools import islice

import pytest
import torch

from dali_mm import DataError, Loader
from dali_mm.runtime.counting import counter, task
from dali_mm.sources.conversations.source import Conversations
from tests.support.batches import ids, load, once
from tests.support.files import llava, photo, write_mix, write_rows, write_scene


@pytest.fixture
def recipe(tmp_path):
    """Every tenth of its 1,200 rows has the picture a.png."""
    photo((56, 56)).save(tmp_path / "a.png")
    rows = [llava("?" * (row % 50), "!", image=["a.png"] * (row % 10 == 0)) for row in range(1200)]
    return once("conversations", write_rows(tmp_path / "rows.jsonl", rows), packing={"max_tokens": 4000})


def length(recipe, **arguments):
    with Loader(recipe, **arguments) as loader:
        return len(loader)


def test_it_shows_progress_and_is_cached(recipe, capsys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(task, "BAR_AFTER_SECONDS", 0)
        counted = length(recipe, rank=1, world_size=3)
    assert "Counting batches" in capsys.readouterr().err
    assert [len(load(recipe, rank=rank, world_size=3)[0]) for rank in range(3)] == [counted] * 3
    assert length(recipe | {"packing": {"max_tokens": 2000}}, rank=1, world_size=3) > counted
    capsys.readouterr()
    monkeypatch.setattr(Conversations, "sample", None)
    assert length(recipe, rank=2, world_size=3) == counted
    assert not capsys.readouterr().err


def test_training_does_not_wait_for_the_count(recipe, monkeypatch):
    may_count, sample = threading.Event(), Conversations.sample

    def held_up(source, row):
        if threading.current_thread().name.endswith("count"):
            assert may_count.wait(60)
        return sample(source, row)

    monkeypatch.setattr(Conversations, "sample", held_up)
    with Loader(recipe, rank=0, world_size=2) as loader:
        early = [next(loader) for _ in range(5)]
        may_count.set()
        assert len(loader) == len(early) + sum(1 for _ in loader)


def test_a_row_is_read_once_for_all_epochs_seeds_and_world_sizes(recipe, monkeypatch):
    reads, sample = Counter(), Conversations.sample

    def counted(source, row):
        reads[row] += threading.current_thread().name.endswith("count")
        return sample(source, row)

    monkeypatch.setattr(Conversations, "sample", counted)
    for epochs, seed, world_size in ((1, 0, 1), (3, 1, 2), (2, 2, 5)):
        assert length(recipe | {"epochs": epochs, "seed": seed}, rank=0, world_size=world_size) > 0
    assert 1200 <= reads.total() < 1200 + 20  # The first row of each block is also searched for video.


@pytest.mark.parametrize("packing", [None, {"max_images": 3}, {"strategy": "padded"}], ids=str)
def test_the_count_from_sizes_is_that_of_the_real_run(tmp_path, packing):
    recipe = write_mix(tmp_path, epochs=3)
    if packing:
        format_ = {"name": "transformers", "family": "qwen2_vl"}
        recipe = {"tokenizer": "bytes", "epochs": 3, "format": format_, "sources": recipe["sources"][2:]}
        recipe["packing"] = {"max_tokens": 700} | packing
    assert length(recipe) == len(load(recipe)[0])
    shares = [load(recipe, rank=rank, world_size=2)[0] for rank in range(2)]
    assert len(shares[0]) == len(shares[1])
    assert not (shares[0][-1].is_filler and shares[1][-1].is_filler)


def test_files_that_arrive_later_are_counted(recipe, tmp_path):
    (tmp_path / "a.png").rename(tmp_path / "away.png")
    without = length(recipe)
    (tmp_path / "away.png").rename(tmp_path / "a.png")
    assert without < length(recipe) == len(load(recipe)[0])


def test_a_picture_that_was_resized_in_place_is_counted_again(recipe, tmp_path):
    before = length(recipe)
    photo((560, 560)).save(tmp_path / "a.png")
    assert before < length(recipe) == len(load(recipe)[0])


def test_a_count_gone_stale_is_named_and_made_again(recipe, tmp_path):
    with Loader(recipe, rank=0, world_size=2) as loader:
        before = len(loader)
        photo((560, 560)).save(tmp_path / "a.png")
        with pytest.raises(DataError, match=f"more than the {before} batches.*files have changed"):
            list(loader)
    shares = [load(recipe, rank=rank, world_size=2)[0] for rank in range(2)]
    assert len(shares[0]) == len(shares[1]) > before
    assert len({*ids(shares[0]), *ids(shares[1])}) == 1200


def test_a_step_that_loses_every_sample_keeps_its_place_among_ranks(tmp_path, renderer):
    for row in range(6):
        photo((56, 56)).save(tmp_path / f"{row}.jpg")
    rows = write_rows(tmp_path / "rows.jsonl", [llava("?", "!", image=f"{row}.jpg") for row in range(6)])
    recipe = once("conversations", rows, packing={"max_tokens": 100}, epochs=None)
    clean, _ = load(recipe, 3, rank=0, world_size=2, **renderer)
    path = tmp_path / f"{clean[1].samples[0].row}.jpg"
    path.write_bytes(path.read_bytes()[:-2])
    batches, stats = load(recipe, 3, rank=0, world_size=2, **renderer)
    assert [batch.samples for batch in batches] == [clean[0].samples, (), clean[2].samples]
    assert (stats["batches"], stats["fillers"], batches[1].to("cpu").is_filler) == (3, 1, True)


def test_a_g2vlm_filler_has_every_key_and_no_loss(tmp_path):
    recipe = write_mix(tmp_path, epochs=1, packing={"max_tokens": 9000}, fillers="blank")
    real = next(batch for batch in load(recipe)[0] if {"packed_depths", "packed_vit_images"} <= batch.keys())
    filler = load(recipe, rank=39, world_size=40)[0][0]
    assert (filler.is_filler, filler.keys()) == (True, real.keys())
    for key, value in filler.items():
        if torch.is_tensor(value):
            assert (value.dtype, value.ndim, value.isfinite().all()) == (
                real[key].dtype,
                real[key].ndim,
                True,
            )
    keys = ("packed_text_indexes", "packed_vit_token_indexes", "packed_dino_token_indexes")
    assert sorted(torch.cat([filler[key] for key in keys]).tolist()) == list(range(filler.sequence_length))
    assert (filler.ce_loss_weights.tolist(), filler.packed_point_masks.any()) == ([0], False)
    assert len(filler.packed_vit_images) == filler.packed_image_grid_thw.prod()


def test_files_that_go_missing_are_counted_again(recipe, tmp_path):
    with_picture = length(recipe)
    (tmp_path / "a.png").unlink()
    batches, _ = load(recipe)
    assert with_picture > length(recipe) == len(batches)
    assert not any(batch.is_filler for batch in batches)


def test_fillers_keep_a_length_that_was_given_before_files_went_missing(recipe, tmp_path):
    with Loader(recipe) as loader:
        promised = len(loader)
        (tmp_path / "a.png").unlink()
        batches = list(loader)
    assert (len(batches), batches[-1].is_filler, len(ids(batches))) == (promised, True, 1080)


def test_the_length_of_a_resumed_run_counts_the_steps_whose_files_are_gone(recipe, tmp_path):
    with Loader(recipe) as loader:
        for _ in range(12):
            next(loader)
        state = loader.state_dict()
    (tmp_path / "a.png").unlink()
    with Loader(recipe) as loader:
        loader.load_state_dict(state)
        promised, batches = len(loader), list(loader)
    assert (promised, batches[-1].is_filler) == (12 + len(batches), False)


def test_ranks_resume_to_the_end_after_the_files_of_earlier_steps_are_gone(recipe, tmp_path):
    states, given = [], []
    for rank in range(2):
        with Loader(recipe, rank=rank, world_size=2) as loader:
            given += ids(islice(loader, 8))
            states.append(loader.state_dict())
    (tmp_path / "a.png").unlink()
    lengths = []
    for rank in range(2):
        with Loader(recipe, rank=rank, world_size=2) as loader:
            len(loader)
            loader.load_state_dict(states)
            batches = list(loader)
            lengths += [len(loader), 8 + len(batches)]
            given += ids(batches)
    assert len(set(lengths)) == 1
    assert {row for _, _, row in given} >= {row for row in range(1200) if row % 10}


def test_limited_rows_in_memory_are_not_taken_for_others(tmp_path):
    def count(answer):
        return length(once("conversations", [llava("?", answer)] * 1100, {"limit": 1000}))

    assert count("!") < count("!" * 200)


def test_a_count_that_was_interrupted_is_made_again(recipe, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with Loader(recipe) as loader:
        with monkeypatch.context() as patch:
            patch.setattr(task, "wait_for", interrupt)
            with pytest.raises(KeyboardInterrupt):
                len(loader)
        assert sum(1 for _ in loader) == len(loader)


def test_the_count_of_a_rank_that_has_died_is_taken_over(recipe, monkeypatch):
    expected = length(recipe, rank=0, world_size=2)
    monkeypatch.setattr(counter, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(counter.Board, "get", lambda self, name: b"yes" if name == "counting/1" else None)
    assert length(recipe, rank=0, world_size=2) == expected


@pytest.mark.parametrize("format_", ["g2vlm", "views", "nanovlm"])
def test_a_filler_has_labels_or_depth_unless_its_trainer_copes_without(tmp_path, format_):
    scenes = once("scenes", write_scene(tmp_path), format=format_)
    recipe = once("conversations", [llava("?", "!")], format=format_) if format_ == "nanovlm" else scenes
    (filler,), _ = load(recipe, rank=1, world_size=2)
    key = {"g2vlm": "packed_point_masks", "views": "point_masks", "nanovlm": "labels"}[format_]
    assert (filler.is_filler, bool((filler[key] > 0).any())) == (True, True)
