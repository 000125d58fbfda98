import json
import shutil
from itertools import islice

import pytest

from dali_mm import Loader, RecipeError
from tests.support.batches import assert_identical, ids, load
from tests.support.files import ROOT, llava, write_mix, write_rows


def state_after(recipe, steps, **arguments):
    with Loader(recipe, **arguments) as loader:
        for _ in range(steps):
            next(loader)
        return json.loads(json.dumps(loader.state_dict()))


def resumed(recipe, state, steps, **arguments):
    with Loader(recipe, **arguments) as loader:
        loader.load_state_dict(state)
        return [batch.to("cpu") for batch in islice(loader, steps)]


@pytest.mark.parametrize("epochs", [None, 1])
def test_a_resume_at_any_step_is_bit_identical(tmp_path, renderer, epochs):
    recipe = write_mix(tmp_path, epochs=epochs, dropout={"text": 0.2, "images": 0.2})
    for path in (*tmp_path.glob("[457]-0.jpg"), tmp_path / "scenes/room1/color/4.jpg"):
        path.write_bytes(path.read_bytes()[:-20])
    with Loader(recipe, **renderer, prefetch=4) as loader:
        states, batches = [loader.state_dict()], []
        for batch in islice(loader, 12):
            batches.append(batch.to("cpu"))
            states.append(json.loads(json.dumps(loader.state_dict())))
        assert loader.stats()["skipped"]["bad_file"]
        assert any(state["waiting"] for state in states)
        for step, state in enumerate(states):
            count = 3 if epochs else min(3, 12 - step)
            assert_identical(
                resumed(recipe, state, count, **renderer, num_threads=1), batches[step : step + count]
            )
        loader.load_state_dict(states[2])  # Also into a loader that is running, or has ended.
        assert_identical([next(loader).to("cpu")], batches[2:3])


def test_data_may_move_and_a_rank_finds_its_state_in_a_list(tmp_path):
    recipe = write_mix(tmp_path / "old")
    del recipe["sources"][1]  # Its rows hold absolute paths.
    states = [state_after(recipe, 3, rank=rank, world_size=2) for rank in (0, 1)]
    expected, _ = load(recipe, 5, rank=1, world_size=2)
    shutil.move(tmp_path / "old", tmp_path / "new")
    for source in recipe["sources"]:
        source["path"] = tmp_path / "new" / source["path"].name
    assert_identical(resumed(recipe, states, 2, rank=1, world_size=2), expected[3:])


def test_a_state_of_another_run_is_refused_with_the_difference(tmp_path):
    recipe = write_mix(tmp_path)
    state = state_after(recipe, 2)
    for other, changed, arguments, message in [
        (recipe | {"seed": 5}, state, {}, "seed was 0 and is 5"),
        (recipe | {"packing": {"max_tokens": 800}}, state, {}, r"packing\.max_tokens was 700 and is 800"),
        (recipe | {"sources": recipe["sources"][:2]}, state, {}, "number of sources was 3 and is 2"),
        (recipe, state | {"world_size": 2}, {"rank": 1, "world_size": 2}, "saved by rank 0 of 2"),
        (recipe, [state | {"world_size": 2}] * 2, {}, "one state of every rank"),
        (recipe, state | {"backlog": [[0, 0, 1, 5, 5]]}, {}, "no run of rows"),
        (recipe, state_after(recipe | {"colour": None}, 0), {}, "colour was None and is 'set'"),
        (recipe, state | {"version": 99}, {}, "version is 99"),
        (recipe, state | {"step": -1}, {}, "step"),
        (recipe, state | {"waiting": [[9, 0, 0]]}, {}, "never drawn"),
        (recipe, "nonsense", {}, "must be a dict that state_dict"),
    ]:
        with pytest.raises(RecipeError, match=message):
            resumed(other, changed, 1, **arguments)
    (tmp_path / "chat.jsonl").write_text((tmp_path / "chat.jsonl").read_text().replace("word", "ward"))
    with pytest.raises(RecipeError, match=r"sources\[2\]\.data was"):
        resumed(recipe, state, 1)


def fixture_recipe(folder):
    rows = write_rows(folder / "rows.jsonl", [llava("?", "!" * (1 + 37 * row % 200)) for row in range(40)])
    return {
        "tokenizer": "bytes",
        "epochs": 2,
        "packing": {"max_tokens": 600},
        "sources": [{"kind": "conversations", "path": rows}],
    }


def test_a_state_of_version_1_gives_the_rows_that_it_had_not_yet_given(tmp_path):
    saved = json.loads((ROOT / "tests/fixtures/state-v1.json").read_text())
    rest = ids(resumed(fixture_recipe(tmp_path), saved["state"], None))
    every = [("rows", epoch, row) for epoch in (0, 1) for row in range(40)]
    assert sorted(rest + [tuple(id_) for id_ in saved["given"]]) == every
