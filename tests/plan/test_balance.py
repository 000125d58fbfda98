"""Equal work on all ranks. Work is counted here from the sizes of Qwen2.5-VL-3B's layers."""

import json
from collections import Counter
from dataclasses import replace
from itertools import islice, pairwise

import numpy as np
import pytest
from typer.testing import CliRunner

from dali_mm import Loader
from dali_mm.cli import app
from dali_mm.core.media import Blob
from dali_mm.geometry.camera import Size
from dali_mm.inspection.imbalance import work_of_step
from dali_mm.plan.packing.exchange import FREE, KEPT, Goal, search
from tests.support.batches import assert_resumes, ids
from tests.support.files import llava, photo, save_recipe, write_rows
from tests.support.models import packed_recipe
from tests.support.plans import (
    MIXES,
    PICTURE,
    Rows,
    chat,
    length,
    longest_wait,
    plan,
    planner,
    recon,
    recon_then_und,
    text,
)

QWEN = {"format": {"name": "transformers", "family": "qwen2_vl"}, "images": {}}


def mixed(rows=1_000_000):
    def make(random):
        (count,) = random.choices((0, 1, 4), (4, 5, 1))
        sizes = [Size(random.randint(300, 600), random.randint(300, 600)) for _ in range(count)]
        return chat([replace(PICTURE, size=size) for size in sizes], random.randint(80, 600))

    return {"rows": (Rows(make, rows), {})}


def operations(step, is_padded=False):
    lengths = [item.tokens for item in step.items]
    lengths = [max(lengths)] * len(lengths) if is_padded else lengths
    token = 36 * 2048 * (2 * 2048 + 2 * 256 + 3 * 11008) + 2048 * 151936
    patches = [np.prod(render.size) / 196 for item in step.items for render in item.renders]
    language = sum(token * n + 36 * 2048 * n * n for n in lengths)
    return language + sum(32 * 1280 * (4 * 1280 + 3 * 3420) * p + 4 * 2 * 1280 * p * p for p in patches)


def excess(ranks, work):
    table = np.array([[*map(work, steps)] for steps in ranks])
    return table.max(0).sum() / table.mean(0).sum() - 1


def plans(sources, world_size, steps, **settings):
    return [plan(sources, steps, rank=rank, world_size=world_size, **settings) for rank in range(world_size)]


def test_the_slowest_rank_is_within_three_percent_at_full_fill():
    ranks = plans(mixed(), 8, 70, **QWEN)
    assert excess(ranks, operations) < 0.03
    assert min(np.mean([*map(length, steps)]) for steps in ranks) > 0.99 * 4096
    assert max(map(longest_wait, ranks)) < 320
    assert excess(plans(mixed(), 8, 30, **QWEN, packing={"work": None}), operations) > 0.08


def test_all_ranks_take_one_page_more_at_the_same_steps():
    page = replace(PICTURE, size=Size(1000, 1000))
    sources = {"rows": (Rows(lambda r: chat([page] * (r.random() < 0.45), r.randint(100, 900))), {})}
    ranks = plans(sources, 8, 60, **QWEN, packing={"max_tokens": 8192})
    pages = np.array(
        [[sum(len([*item.renders]) for item in step.items) for step in steps] for steps in ranks]
    )
    assert 3.2 < pages.mean() < 3.8
    assert excess(ranks, operations) < 0.03
    assert np.mean([length(step) for steps in ranks for step in steps]) > 0.99 * 8192


def test_one_large_sample_gives_way_to_many_small_ones():
    tokens, work = [40, 40, *[5] * 20, 0], [80, 80, *[5] * 20, 0]
    sizes, states = np.array([tokens, work, [0] * 23, [0] * 23]), np.array([KEPT, *[FREE] * 22])
    assert search(sizes, np.array([100, 10**6, 0, 0]), states, 0, Goal(100, 140.0, 150.0)) == (100, 140)
    assert states.nonzero()[0].tolist() == [0, *range(2, 14)]


@pytest.mark.parametrize(("most_work", "expected"), [(np.inf, (100, 190)), (160.0, (70, 160))])
def test_a_sequence_that_must_be_far_too_heavy_stays_shorter(most_work, expected):
    sizes = np.array([[60, *[10] * 6, 0], [150, *[10] * 6, 0], [0] * 8, [0] * 8])
    states, limits = np.array([KEPT, *[FREE] * 7]), np.array([100, 10**6, 0, 0])
    assert search(sizes, limits, states, 0, Goal(100, 150.0, most_work)) == expected


def test_padded_batches_are_the_same_ones_in_a_common_order_of_work():
    balanced, plain = (
        plans(mixed(), 6, 48, **QWEN, packing={"strategy": "padded"} | keys) for keys in ({}, {"work": None})
    )
    assert excess(balanced, lambda s: operations(s, True)) < 0.4 * excess(
        plain, lambda s: operations(s, True)
    )
    longer = plan(mixed(), 256, rank=3, world_size=6, **QWEN, packing={"strategy": "padded", "work": None})
    batches = [{frozenset(item.id for item in step.items) for step in own} for own in (balanced[3], longer)]
    assert batches[0] < batches[1]


@pytest.mark.parametrize(
    "packing", [{}, {"strategy": "padded"}, {"rows": 2, "max_images": 5}, {"max_pixels": 1_500_000}]
)
def test_each_row_comes_once_within_all_limits_and_any_position_resumes(packing):
    settings = QWEN | {"epochs": 1, "packing": packing | {"max_tokens": 2048}}
    ranks = plans(mixed(500), 2, None, **settings)
    assert sorted(item.id.row for steps in ranks for step in steps for item in step.items) == [*range(500)]
    for step in ranks[0]:
        assert sum(item.pixels for item in step.items) <= packing.get("max_pixels", np.inf)
        for sequence in {item.sequence for item in step.items}:
            items = [item for item in step.items if item.sequence == sequence]
            assert sum(item.tokens for item in items) <= 2048
            assert sum(len([*item.renders]) for item in items) <= packing.get("max_images", np.inf)
    resumed = planner(mixed(500), 1, 2, **settings)
    for before, after in list(zip(ranks[1], ranks[1][1:], strict=False))[::5]:
        assert next(resumed.steps(before.after)).after == after.after


@pytest.mark.parametrize("mix", ["scenes and chat", "all three", "joint"])
def test_views_count_and_mandatory_sources_stay(mix):
    plain = planner(MIXES[mix], 0, 6)
    ranks = plans(MIXES[mix], 6, 60)
    assert excess(ranks, lambda step: work_of_step(step, plain.items._format, plain._work)) < 0.03
    assert np.mean([length(step) for steps in ranks for step in steps]) > 0.99 * 36864
    assert max(map(longest_wait, ranks)) < 320
    mandatory = {name for name, (_, keys) in MIXES[mix].items() if keys.get("mandatory")}
    for step in (step for steps in ranks for step in steps):
        assert length(step) <= 36864
        assert mandatory <= {item.id.source for item in step.items}
    for before, after in list(pairwise(ranks[0]))[::30]:
        assert next(plain.steps(before.after)).after == after.after


def test_a_few_rows_with_fixed_views_leave_the_scenes_their_drawn_shapes():
    sources = {"scans": (recon(), {"weight": 9}), "qa": (recon_then_und(), {}), "chat": (text(100, 900), {})}
    steps, own = plan(sources, 192, world_size=2), planner(sources)
    shapes = Counter(step.shape for step in steps if "scans" in {item.id.source for item in step.items})
    assert (shapes & Counter(map(own.drawn_shape, range(192)))).total() > 0.9 * shapes.total()
    assert longest_wait(steps) <= 192 + 64


def test_scenes_alone_have_the_same_shape_on_every_rank():
    sources = {"scans": (recon(), {})}
    for steps in plans(sources, 2, 20):
        assert [step.shape for step in steps] == [*map(planner(sources).drawn_shape, range(20))]


def test_a_window_ends_with_an_epoch():
    steps = plan(mixed(1600), 400, world_size=2, **QWEN)
    epochs = [np.median([item.id.epoch for item in step.items]) for step in steps]
    assert max(epochs) >= 3
    assert max(np.maximum.accumulate(epochs) - epochs) <= 1
    assert np.mean(np.maximum.accumulate(epochs) - epochs > 0) < 0.5


def test_a_schedule_is_followed_closely_and_the_ranks_stay_equal():
    sources = {"text": (text(300, 900), {"weight": {0: 1, 90: 1, 91: 0}}), "rows": (mixed()["rows"][0], {})}
    ranks = plans(sources, 6, 220, **QWEN)
    has_text = np.array(
        [[any(one.id.source == "text" for one in step.items) for step in own] for own in ranks]
    )
    assert has_text[:, :90].mean() > 0.9
    assert not has_text[:, 91 + 64 + 16 :].any()
    assert excess(ranks, operations) < 0.03


def test_rows_that_are_not_shuffled_stay_near_their_place():
    assert longest_wait(plan(mixed(), 100, world_size=2, shuffle=False, **QWEN)) < 32 + 64


@pytest.mark.parametrize(
    ("held", "most"), [(b"", 256), (bytes(8 << 20), 50)], ids=["in files", "in the rows"]
)
def test_a_window_is_shorter_if_the_rows_hold_their_pictures(held, most):
    def make(random):
        picture = replace(PICTURE, blob=Blob("a.jpg", held or None))
        return chat([picture], random.randint(80, 600))

    (step,) = plan({"rows": (Rows(make), {})}, 1, world_size=2, **QWEN)
    assert most / 2 < len(step.after.window) < most


@pytest.fixture
def rows(tmp_path):
    for number in range(4):
        photo((60 + 50 * number, 90), number).save(tmp_path / f"{number}.png")
    rows = [
        llava("?", "word " * (row % 37) + ".", image=[f"{row % 4}.png"] * (row % 3)) for row in range(150)
    ]
    return write_rows(tmp_path / "rows.json", rows)


@pytest.mark.parametrize("strategy", ["tight", "padded"])
def test_a_loader_counts_resumes_and_changes_its_world_size(rows, checkpoints, strategy):
    recipe = packed_recipe(rows, checkpoints["qwen2_vl"], packing={"max_tokens": 400, "strategy": strategy})
    assert_resumes(recipe, 5, rank=1, world_size=2)
    seen, states = [], []
    for rank in range(2):
        with Loader(recipe, rank=rank, world_size=2, device="cpu") as loader:
            seen += ids([next(loader) for _ in range(4)])
            states.append(json.loads(json.dumps(loader.state_dict())))
    for rank in range(3):
        with Loader(recipe, rank=rank, world_size=3, device="cpu") as loader:
            loader.load_state_dict(states)
            rest = list(loader)
            assert len(loader) == 4 + len(rest)
            seen += ids(rest)
    assert Counter(row for _, _, row in seen) == Counter(range(150))


def test_a_new_weight_applies_at_once_and_no_row_of_the_window_is_lost(tmp_path):
    paths = [
        write_rows(tmp_path / f"{n}.json", [llava("?", "!" * (n % 90 + 1)) for n in range(3000)])
        for n in "ab"
    ]

    def run(weight, state, steps):
        sources = [{"kind": "conversations", "path": path, "name": path.stem} for path in paths]
        sources[0]["weight"] = weight
        recipe = {"tokenizer": "bytes", "sources": sources, "packing": {"max_tokens": 500}}
        with Loader(recipe, rank=0, world_size=2, device="cpu") as loader:
            if state:
                loader.load_state_dict(json.loads(json.dumps(state)), strict=False)
            return ids(islice(loader, steps)), loader.state_dict()

    first, state = run(1, None, 10)
    assert len(state["window"]) > 200
    later, _ = run(1 / 9, state, 200)
    assert np.mean([source == "a" for source, _, _ in later]) < 0.15
    later, _ = run(9, state, 700)
    rows = [row for source, epoch, row in first + later if (source, epoch) == ("a", 0)]
    assert len(rows) == len(set(rows)) == 1500


def test_the_rates_of_released_sizes(tmp_path):
    from transformers import AutoConfig

    from dali_mm.formats.transformers.model_files import ModelFiles
    from dali_mm.formats.transformers.model_work import model_work

    pytest.importorskip("transformers.models.qwen2_5_vl")
    text = {"hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36, "vocab_size": 151936}
    text |= {"num_attention_heads": 16, "num_key_value_heads": 2}
    config = AutoConfig.for_model(
        "qwen2_5_vl", text_config=text, vision_config={"hidden_size": 1280}
    ).to_dict()
    work = model_work(ModelFiles(config=config))
    # The model has 3.09 billion weights, and the blocks of its encoder have 0.63 billion.
    assert work.picture_pixels == pytest.approx(196 * 3.09 / 0.63, rel=0.01)
    assert work.attention_tokens == pytest.approx(3.09e9 / (36 * 2048), rel=0.01)


def test_the_command_shows_the_imbalance(rows):
    found = []
    for work in ({}, None):
        recipe = {"tokenizer": "bytes", "sources": [{"kind": "conversations", "path": str(rows)}], **QWEN}
        path = save_recipe(rows.parent, recipe | {"packing": {"max_tokens": 900, "work": work}})
        arguments = ["stats", str(path), "--world-size", "3", "--steps", "20"]
        found.append(
            json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)["imbalance"]["excess"]
        )
    assert 0 < found[0] < found[1]
    assert f"the slowest of 3 ranks has {found[1]:.1%} more work" in CliRunner().invoke(app, arguments).stdout
