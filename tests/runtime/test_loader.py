import gc
import json
import multiprocessing
import subprocess
import sys
import threading
from itertools import islice

import pytest
import torch

from dali_mm import Batch, Error, Loader, RecipeError
from tests.support.batches import assert_identical, ids, load
from tests.support.files import write_mix

ROWS = {"scans": 3, "qa": 5, "chat": 20}


@pytest.fixture(scope="module")
def mix(tmp_path_factory):
    return write_mix(tmp_path_factory.mktemp("mix"))


def all_rows(epochs):
    return sorted(
        (name, epoch, row) for name, rows in ROWS.items() for epoch in range(epochs) for row in range(rows)
    )


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("dali-mm")]


def test_batches_do_not_depend_on_threads_or_prefetch(mix, renderer):
    expected, _ = load(mix, 10, num_threads=1, prefetch=1, **renderer)
    assert_identical(load(mix, 10, num_threads=2, **renderer)[0], expected)
    assert_identical(load(mix, 10, num_threads=5, prefetch=7, **renderer)[0], expected)
    assert ids(load(mix | {"seed": 1}, 10, **renderer)[0]) != ids(expected)


def test_each_epoch_gives_each_row_once_in_a_new_order(mix, renderer):
    found = ids(load(mix | {"epochs": 2}, **renderer)[0])
    assert sorted(found) == all_rows(2)
    first, second = ([row for source, e, row in found if (source, e) == ("chat", epoch)] for epoch in (0, 1))
    assert first != second


@pytest.mark.parametrize("world_size", [2, 7])
def test_ranks_get_disjoint_rows(mix, world_size):
    shares = [
        ids(load(mix | {"epochs": 2}, rank=rank, world_size=world_size)[0]) for rank in range(world_size)
    ]
    assert sorted(id_ for share in shares for id_ in share) == all_rows(2)
    endless = [
        id_ for rank in range(world_size) for id_ in ids(load(mix, 5, rank=rank, world_size=world_size)[0])
    ]
    assert len(endless) == len(set(endless))


def test_rank_and_world_size_default_to_torchruns(mix, monkeypatch):
    expected, _ = load(mix, 2, rank=2, world_size=3)
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert_identical(load(mix, 2)[0], expected)


def test_break_continues_and_the_end_starts_a_new_epoch(mix):
    with Loader(mix | {"epochs": 1}, device="cpu") as loader:
        head = list(islice(loader, 2))
        loader.reset()
        whole = head + list(loader)
        assert sorted(ids(whole)) == all_rows(1)
        assert len(loader) == len(whole)
        assert next(loader, None) is None
        start = loader.state_dict()
        again = [next(iter(loader))]
        inside, again = loader.state_dict(), again + list(loader)
    assert sorted((name, epoch - 1, row) for name, epoch, row in ids(again)) == all_rows(1)
    assert [sample.row for sample in again[0].samples] != [sample.row for sample in whole[0].samples]
    with Loader(mix | {"epochs": 1}, device="cpu") as loader:
        loader.load_state_dict(inside)
        assert len(loader) == len(again)
        assert_identical(list(loader), again[1:])
        loader.load_state_dict(start)
        assert list(loader) == []
        assert_identical(list(loader), again)


def test_what_it_inherits_works_or_refuses(mix):
    with Loader(mix) as loader:
        assert loader
        assert isinstance(loader.next(), Batch)
        with pytest.raises(TypeError, match="endless"):
            len(loader)
        with pytest.raises(Error, match="state_dict"):
            loader.checkpoints()
    with pytest.raises(Error, match="closed"):
        next(loader)


def test_stats_describe_the_batches_handed_out_and_show_a_bent_mix(mix):
    scans, _, chat = mix["sources"]
    batches, stats = load(
        mix | {"sources": [scans | {"mandatory": True}, chat | {"weight": 99}]}, 12, prefetch=6
    )
    assert json.loads(json.dumps(stats)) == stats
    assert (stats["batches"], stats["samples"], stats["skipped"]) == (12, len(ids(batches)), {})
    assert stats["fill"] == pytest.approx(sum(batch.sequence_length for batch in batches) / (12 * 700))
    assert stats["views"] == sum(len(batch.packed_depths) for batch in batches)
    assert stats["wait_seconds"] > 0
    own = stats["sources"]["scans"]
    assert (own["batches"], own["samples"], own["target_share"]) == (12, 12, 0.01)
    assert own["share"] == 12 / stats["samples"]


def test_held_slices_are_never_overwritten(mix, renderer):
    kept = []
    with Loader(mix, **renderer) as loader:
        for batch in islice(loader, 50):
            slices = [
                value[-1].flatten()[:50]
                for value in batch.values()
                if torch.is_tensor(value) and value.ndim > 1
            ]
            kept += [(one, one.clone()) for one in slices]
    del loader, batch
    gc.collect()
    load(mix | {"seed": 1}, 5, **renderer)
    assert all(torch.equal(one, copy) for one, copy in kept)


def test_closing_or_dropping_a_loader_leaves_no_thread(mix, renderer):
    load(mix, 1, **renderer)
    assert our_threads() == []
    loader = Loader(mix, **renderer)
    next(loader)
    assert our_threads()
    del loader
    assert our_threads() == []


@pytest.mark.slow
def test_the_interpreter_exits_while_a_loader_is_busy(mix, renderer):
    recipe = json.loads(json.dumps(mix, default=str))
    script = (
        f"import dali_mm; loader = dali_mm.Loader({recipe}, prefetch=99, **{renderer}); next(loader); exit(3)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert (result.returncode, result.stderr) == (3, b"")


@pytest.mark.slow
def test_a_forked_child_is_refused_rather_than_left_hanging(mix):
    def use(loader):
        with pytest.raises(Error, match="forked"):
            next(loader)
        loader.close()

    with Loader(mix, device="cpu") as loader:
        next(loader)
        child = multiprocessing.get_context("fork").Process(target=use, args=(loader,))
        child.start()
        child.join(60)
        assert child.exitcode == 0


def test_a_forked_child_exits_cleanly(mix):
    recipe = json.loads(json.dumps(mix, default=str))
    script = f"import os, dali_mm; next(loader := dali_mm.Loader({recipe}, device='cpu')); "
    script += "exit(os.waitstatus_to_exitcode(os.wait()[1]) if os.fork() else 3)"
    assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"render": "hots"}, "did you mean 'host'"),
        ({"device": "tpu"}, "device"),
        ({"device": "cuda:99"}, "cuda:99"),
        ({"rank": 2, "world_size": 2}, "rank: must be below"),
        ({"world_size": 2}, "rank: needed"),
        ({"num_threads": 0}, "num_threads"),
        ({"prefetch": 0}, "prefetch"),
    ],
)
def test_wrong_arguments_are_named(mix, arguments, message):
    with pytest.raises(RecipeError, match=message):
        Loader(mix, **arguments)
