"""A state is loaded into a run whose recipe or data is not what it was saved with."""

import json
import random
import shutil
from collections import Counter
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dali_mm import Loader, RecipeError
from dali_mm.plan.checkpoint.resume import saved_states
from dali_mm.plan.checkpoint.state import unset_kept_values
from dali_mm.recipe.recipe import Recipe
from dali_mm.runtime.placement import Placement
from dali_mm.runtime.resuming import resume, save
from dali_mm.runtime.schedule import Schedule
from dali_mm.sources.open import resolve
from tests.support.batches import assert_identical, ids
from tests.support.files import ROOT, llava, photo, write_mix, write_rows


def rows(count, first=0):
    return [llava(f"{row}?", "!" * (1 + 37 * row % 150)) for row in range(first, first + count)]


def chat(path, **keys):
    return {"kind": "conversations", "path": path, **keys}


def recipe_of(*sources, **settings):
    return {"tokenizer": "bytes", "packing": {"max_tokens": 600}, "sources": list(sources)} | settings


def plan(recipe, states=None, steps=None, world_size=1, strict=False):
    """The samples that all ranks take in that many steps, in step order, with the states and the changes."""
    taken, after, changes = [], [], []
    for rank in range(world_size):
        resolved = resolve(Recipe.load(recipe))
        kept = unset_kept_values(resolved, saved_states(states)[0]) if states else None
        schedule = Schedule(resolved, Placement.resolve("cpu", "host", rank, world_size, 1), kept=kept)
        position = schedule.start
        if states:
            position, changes = resume(schedule, states, strict)
        for step in islice(schedule.steps(position), steps):
            taken += [(step.number, item.id[:3]) for item in step.items]
            position = step.after
        after.append(json.loads(json.dumps(save(schedule, position))))
    return [id_ for _, id_ in sorted(taken, key=lambda pair: pair[0])], after, changes


def every(name, epochs, numbers):
    return [(name, epoch, row) for epoch in epochs for row in numbers]


def test_a_new_weight_or_source_takes_its_share_at_once_and_no_row_comes_twice(tmp_path):
    a, b, c = (write_rows(tmp_path / f"{name}.jsonl", rows(900 + len(name))) for name in ("a", "bb", "ccc"))
    before, states, _ = plan(recipe_of(chat(a), chat(b, weight=9)), steps=100)
    later = recipe_of(chat(c, weight=1), chat(a, weight=2), chat(b, weight=1), packing={"max_tokens": 700})
    with pytest.raises(RecipeError, match=r"number of sources was 2 and is 3.*strict=False"):
        plan(later, states, strict=True)
    after, _, changes = plan(later, states, steps=90)
    assert changes == [
        "packing.max_tokens was 600 and is 700",
        "sources[0].weight was at its default and is 2.0",
        "sources[1].weight was 9.0 and is 1.0",
        "source 'ccc' is new, and starts at its first row",
    ]
    assert len({*before, *after}) == len(before) + len(after)
    counts = Counter(name for name, _, _ in after[100:300])  # The first ones were drawn at the old weights.
    assert [counts["a"], counts["bb"], counts["ccc"]] == pytest.approx([100, 50, 50], abs=15)


def test_more_epochs_and_other_sources_give_every_row_once_an_epoch_and_stay_mixed(tmp_path):
    a, b, c = (
        write_rows(tmp_path / f"{name}.jsonl", rows(300 + len(name), len(name)))
        for name in ("a", "bb", "ccc")
    )
    before, states, _ = plan(recipe_of(chat(a), chat(b), epochs=1), steps=30, world_size=2)
    later = recipe_of(chat(c), chat(a), epochs=2)
    middle, states, changes = plan(later, states, steps=30, world_size=2)
    assert "source 'bb' is gone, and its position is dropped" in changes
    after, _, changes = plan(later, states, world_size=3, strict=True)
    assert changes == []
    given = [id_ for id_ in before + middle + after if id_[0] != "bb"]
    assert sorted(given) == every("a", (0, 1), range(301)) + every("ccc", (0, 1), range(303))
    for part in (middle[-100:], after[-150:]):
        assert 0.4 < sum(name == "ccc" for name, _, _ in part) / len(part) < 0.75


def append_file(folder, number, new_rows):
    write_rows(folder / f"part{number}.jsonl", new_rows)


def append_lines(folder, number, new_rows):
    with (folder / "rows.jsonl").open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in new_rows)


def append_parquet(folder, number, new_rows):
    pq.write_table(pa.Table.from_pylist(new_rows), folder / f"part{number}.parquet", row_group_size=3)


@pytest.mark.parametrize("append", [append_file, append_lines, append_parquet])
@pytest.mark.parametrize("seed", range(4))
def test_appended_rows_join_the_pass_under_way_and_nothing_is_lost_or_repeated(tmp_path, append, seed):
    draw = random.Random(seed)
    recipe = recipe_of(chat(tmp_path, name="s"), epochs=4, shuffle=seed != 3, seed=seed)
    given, states, count, first_epochs = [], None, 0, {}
    for number in range(4):
        added = draw.choice([1, 7, 40]) if number else 90
        trained = set(given)
        unfinished = next(
            (
                epoch
                for epoch in range(4)
                if any(
                    first <= epoch and ("s", epoch, row) not in trained for row, first in first_epochs.items()
                )
            ),
            4,
        )
        begun = [epoch for _, epoch, _ in given]
        begun += [index // count for state in states or () for _, index, _ in state["waiting"]]
        begun += first_epochs.values()  # A pass stays begun while its rows lie in the backlog.
        first_epochs |= dict.fromkeys(range(count, count + added), min(unfinished, max(begun, default=0)))
        append(tmp_path, number, rows(added, count))
        count += added
        steps = None if number == 3 else draw.randint(1, 8)
        taken, states, changes = plan(recipe, states, steps, world_size=draw.randint(1, 3))
        assert not number or changes[0].startswith(f"source 's' has {added} more rows")
        given += taken
    assert len(set(given)) == len(given)
    epochs_of = {row: sorted(epoch for _, epoch, other in given if other == row) for row in range(count)}
    assert all(epochs_of[row] == list(range(epochs_of[row][0], 4)) for row in range(count))
    assert all(epochs_of[row][0] == first_epochs[row] for row in range(count))


def test_rewritten_data_starts_its_pass_again_and_a_new_seed_is_refused(tmp_path):
    recipe = recipe_of(chat(write_rows(tmp_path / "a.jsonl", rows(200))), epochs=3)
    before, states, _ = plan(recipe, steps=55)
    assert before[-1][1] == 1
    with pytest.raises(RecipeError, match="seed was 0 and is 1, so the rows have another order"):
        plan(recipe | {"seed": 1}, states)
    write_rows(tmp_path / "a.jsonl", rows(210, 5))
    after, _, changes = plan(recipe, states)
    assert changes == [
        "source 'a' has other data (200 rows before, 210 now), so the current pass over it starts again"
    ]
    assert sorted(after) == every("a", (1, 2), range(210))


def test_without_a_group_a_changed_finite_run_needs_the_states_of_all_ranks(tmp_path):
    recipe = recipe_of(chat(write_rows(tmp_path / "a.jsonl", rows(200))), epochs=1)
    _, states, _ = plan(recipe, steps=3, world_size=2)
    with pytest.raises(RecipeError, match=r"epochs was 1 and is 2.*one state of every rank"):
        plan(recipe | {"epochs": 2}, states[0], world_size=2)


def saved_after(recipe, steps):
    with Loader(recipe, device="cpu") as loader:
        list(islice(loader, steps))
        return loader.state_dict(), list(islice(loader, 4))


def test_renamed_and_reordered_sources_resume_exactly_without_strict_false(tmp_path, caplog):
    recipe = write_mix(tmp_path / "old")
    del recipe["sources"][1]  # Its rows hold absolute paths.
    for source in recipe["sources"]:
        source.pop("name", None)
    state, expected = saved_after(recipe, 3)
    shutil.move(tmp_path / "old", tmp_path / "new")
    for source in recipe["sources"]:
        name = source["path"].name
        source["path"] = (tmp_path / "new" / name).rename(tmp_path / "new" / f"copy-of-{name}")
    recipe["sources"].reverse()
    with Loader(recipe, device="cpu") as loader:
        assert len(loader.load_state_dict(state)) == 2
        assert_identical(list(islice(loader, 4)), expected)
        assert loader.stats()["sources"]["chat"]["samples"]
    assert "source 'copy-of-chat' keeps its saved name 'chat'" in caplog.text


def test_another_pixel_type_gives_the_same_samples(tmp_path):
    recipe = write_mix(tmp_path)
    state, expected = saved_after(recipe, 3)
    with Loader(recipe | {"outputs": {"pixels": "bfloat16"}}, device="cpu") as loader:
        changes = loader.load_state_dict(state, strict=False)
        assert changes == ["outputs.pixels was 'float32' and is 'bfloat16'"]
        assert ids(islice(loader, 4)) == ids(expected)


def test_the_length_follows_a_new_budget(tmp_path):
    recipe = recipe_of(chat(write_rows(tmp_path / "a.jsonl", rows(200))), epochs=1)
    state, _ = saved_after(recipe, 10)
    with Loader(recipe | {"packing": {"max_tokens": 2000}}, device="cpu") as loader:
        loader.load_state_dict(state, strict=False)
        length, batches = len(loader), list(loader)
    assert (length, any(batch.is_filler for batch in batches)) == (10 + len(batches), False)


def test_a_state_of_300_sources_is_small(tmp_path):
    paths = [write_rows(tmp_path / f"dataset-{index}.jsonl", rows(3, index)) for index in range(300)]
    _, (state,), _ = plan(recipe_of(*(chat(path, weight=0.25) for path in paths)), steps=20)
    assert len(json.dumps(state)) < 40_000


def fixture_recipe(folder, files):
    for number in range(files):
        append_file(folder, number, rows(40, 40 * number))
    return recipe_of(chat(folder, name="rows"), epochs=2)


def test_a_state_of_version_2_gives_the_rows_that_it_had_not_yet_given(tmp_path):
    saved = json.loads((ROOT / "tests/fixtures/state-v2.json").read_text())
    rest, _, _ = plan(fixture_recipe(tmp_path, 2), saved["state"], strict=True)
    assert sorted(rest + [tuple(id_) for id_ in saved["given"]]) == every("rows", (0, 1), range(80))


def test_reordered_rows_and_resized_pictures_are_noticed(tmp_path):
    photo((60, 60)).save(tmp_path / "a.png")
    lines = [llava(f"{row:05}" + "?" * 300, "!", image="a.png") for row in range(1000)]
    recipe = recipe_of(chat(write_rows(tmp_path / "a.jsonl", lines)))
    _, states, _ = plan(recipe, steps=2)
    write_rows(tmp_path / "a.jsonl", [*lines[:500], lines[501], lines[500], *lines[502:]])
    with pytest.raises(RecipeError, match="edited or reordered"):
        plan(recipe, states, 1, strict=True)
    write_rows(tmp_path / "a.jsonl", lines)
    assert plan(recipe, states, 1, strict=True)[2] == []
    photo((90, 60)).save(tmp_path / "a.png")
    with pytest.raises(RecipeError, match="have other sizes"):
        plan(recipe, states, 1, strict=True)
    assert plan(recipe, states, 1)[2] == ["the pictures of source 'a' have other sizes"]


def test_another_world_size_keeps_the_packer_unless_an_older_state_counted_its_end():
    recipe = recipe_of(chat([llava("?", "!" * (300 if row % 4 == 0 else 5)) for row in range(80)]), epochs=1)
    recipe["packing"] = {"max_tokens": 900}
    whole, _, _ = plan(recipe)
    _, (state,), _ = plan(recipe, plan(recipe, steps=0, world_size=2)[1], steps=0)
    assert plan(recipe, [state])[0] == whole
    older, _, _ = plan(recipe, [state | {"end": [999, False]}], steps=20)
    assert (older != whole, sorted(older)) == (True, sorted(whole))


def test_an_end_that_was_counted_by_earlier_rules_for_equal_work_is_counted_again(tmp_path):
    recipe = recipe_of(chat(write_rows(tmp_path / "a.jsonl", rows(300))), epochs=1)
    before, states, _ = plan(recipe, plan(recipe, steps=0)[1], steps=3, world_size=2)
    after, _, changes = plan(recipe, states, world_size=2, strict=True)
    assert (sorted(before + after), changes) == (every("a", [0], range(300)), [])
    older = [state | {"end": [state["end"][0] - 1, True]} for state in states]
    again, ends, changes = plan(recipe, older, world_size=2, strict=True)
    assert (again, ends[0]["end"]) == (after, states[0]["end"])
    assert changes == ["an earlier version counted its batches, so they are counted again"]
