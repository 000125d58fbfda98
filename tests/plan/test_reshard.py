import json
from collections import Counter
from itertools import groupby, islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dali_mm import Loader
from dali_mm.core.position import Position
from dali_mm.plan.checkpoint.reshard import reshard
from dali_mm.sources.conversations.source import Conversations
from tests.support.batches import once
from tests.support.files import llava, write_rows
from tests.support.plans import MIXES, planner, text

PACKING = {"max_tokens": 1000}


def run_phases(sources, phases, **keys):
    """Each phase is a world size and a number of steps. Gives the ids, and the last positions."""
    found, positions = [], None
    rows = [len(source) for source, _ in sources.values()]
    for world_size, count in phases:
        starts = [
            reshard(positions, rows, rank, world_size) if positions else Position.start(len(rows))
            for rank in range(world_size)
        ]
        positions = []
        for rank, start in enumerate(starts):
            steps = list(
                islice(planner(sources, rank, world_size, packing=PACKING, **keys).steps(start), count)
            )
            found += [item.id for step in steps for item in step.items]
            positions.append(steps[-1].after if steps else start)
    return found, positions


PHASES = st.lists(st.tuples(st.integers(1, 5), st.integers(0, 6)), min_size=1, max_size=4)


@given(st.integers(1, 120), st.integers(1, 9), st.integers(1, 3), PHASES, st.integers(1, 5))
def test_a_finite_run_loses_and_repeats_no_row(large, small, epochs, phases, last):
    sources = {"large": (text(60, 700, large), {}), "small": (text(60, 300, small), {"repeat": 2})}
    found, _ = run_phases(sources, [*phases, (last, None)], epochs=epochs)
    expected = [("large", epoch, row, 0) for epoch in range(epochs) for row in range(large)]
    expected += [("small", e, row, copy) for e in range(epochs) for row in range(small) for copy in (0, 1)]
    assert sorted(found) == sorted(expected)


@pytest.mark.slow
@settings(max_examples=20)
@given(PHASES)
def test_an_endless_run_serves_the_backlog_first_and_keeps_its_mix(phases):
    sources = {"large": (text(60, 700, 50), {"weight": 3}), "small": (text(60, 300, 3), {})}
    found, _ = run_phases(sources, [*phases, (2, 150)])
    assert len(set(found)) == len(found)
    before, _ = run_phases(sources, phases)
    for name, (source, _) in sources.items():
        begun = max((id_.epoch for id_ in before if id_.source == name), default=0)
        assert sum(id_.source == name and id_.epoch <= begun for id_ in found) == (begun + 1) * len(source)
    assert abs(Counter(id_.source for id_ in found)["large"] / len(found) - 0.75) < 0.03


def test_a_new_rank_still_reads_few_blocks():
    source = text(60, 80, 6400)
    source.blocks, sources = [100] * 64, {"rows": (source, {})}
    _, positions = run_phases(sources, [(8, 3)], epochs=1)
    read, sample = [], source.sample
    source.sample = lambda row: read.append(row) or sample(row)
    steps = planner(sources, 1, 4, packing=PACKING, epochs=1).steps(reshard(positions, [6400], 1, 4))
    window_of = {item.id.row: item.draw_index // 800 for step in steps for item in step.items}
    windows = [window_of[row] for row in read][200:]
    assert len(list(groupby(windows))) < 10


def test_planning_does_not_grow_with_the_world_size():
    def rows_read(rank, world_size):
        read, sources = [], {}
        for name, (source, keys) in MIXES["all three"].items():
            counted = type(source)(lambda rng, make=source.make: read.append(0) or make(rng), len(source))
            counted.holds_scenes, sources[name] = source.holds_scenes, (counted, keys)
        steps = list(islice(planner(sources, rank, world_size).steps(Position.start(3)), 192))
        return len(read), {item.id for step in steps for item in step.items}

    alone, _ = rows_read(0, 1)  # The steps are a whole window of the ranks.
    shares = [rows_read(rank, 1024) for rank in (0, 1, 511, 1023)]
    assert all(count < 1.2 * alone for count, _ in shares)
    assert len(set().union(*(ids for _, ids in shares))) == sum(len(ids) for _, ids in shares)


def test_a_state_stays_small_and_restores_with_the_same_work_at_any_step(tmp_path, monkeypatch):
    rows = write_rows(tmp_path / "rows.jsonl", [llava("?" * (300 + row % 200), "!") for row in range(500)])
    recipe = once("conversations", rows, epochs=None, packing=PACKING)
    arguments = {"rank": 1000, "world_size": 1024, "device": "cpu"}
    with Loader(recipe, **arguments) as loader:
        list(islice(loader, 10))
        early = loader.state_dict()
    steps, drawn = 10**7 - 10, 2 * 10**7
    late = early | {"step": 10**7, "cursors": [[count + drawn for count in early["cursors"][0]]]}
    late["waiting"] = [[0, index + 1024 * drawn, since + steps] for _, index, since in early["waiting"]]
    read, sample = [], Conversations.sample
    monkeypatch.setattr(Conversations, "sample", lambda self, row: read.append(row) or sample(self, row))
    for state in (early, late):
        read.clear()
        with Loader(recipe, **arguments) as loader:
            loader.load_state_dict(state)
            assert next(loader).samples
            assert len(json.dumps(loader.state_dict())) < 64_000
        assert 0 < len(state["waiting"]) <= len(read) < len(state["waiting"]) + 100
