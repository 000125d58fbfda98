import random
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dali_mm.core.position import Position
from dali_mm.core.sample import Sample
from dali_mm.core.segments import PictureSegment, TextSegment
from dali_mm.plan.packing.knapsack import balanced_bags, fewest_bags
from tests.support.files import golden_cases
from tests.support.plans import PICTURE, Rows, chat, length, longest_wait, plan, planner, tiled_vqa

CASES = golden_cases("knapsack.json", "cases")
NANOVLM = {"format": "nanovlm", "images": {}}


def packs_of(case, **settings):
    """Through the planner, with a format in which a sample has exactly the case's tokens and images."""
    source = Rows(None, len(case["lengths"]))
    source.sample = lambda row: Sample((), fields={"costs": (case["lengths"][row], case["images"][row])})
    packing = {"max_tokens": case["limit"], "max_images": case["max_images"]} | settings.pop("packing", {})
    own = planner({"rows": (source, {})}, format="transformers", packing=packing, epochs=1, **settings)

    def lay_out(sample, *_):
        tokens, images = sample.fields["costs"]
        return (TextSegment((0,) * tokens), *[PictureSegment(())] * images)

    own.items._format.lay_out = lay_out
    return [sorted(item.id.row for item in step.items) for step in own.steps(Position.start(1)) if step.items]


def check_bags(bags, lengths, images, limit, image_limit):
    assert sorted(index for bag in bags for index in bag) == list(range(len(lengths)))
    assert all(sum(lengths[index] for index in bag) <= limit for bag in bags)
    assert image_limit is None or all(sum(images[index] for index in bag) <= image_limit for bag in bags)


@pytest.mark.golden
@pytest.mark.parametrize("case", CASES)
def test_the_balanced_strategy_gives_nanovlms_groups(case):
    costs = (case["lengths"], case["images"], case["limit"], case["max_images"])
    assert balanced_bags(*costs, case["delta"]) == case["expect_bag_order"]
    packs = packs_of(
        case, shuffle=False, packing={"strategy": "balanced", "spare_bags": case["delta"], "window": 4096}
    )
    assert sorted(packs) == case["expect_groups"]
    assert sum(case["lengths"]) / (len(packs) * case["limit"]) == pytest.approx(case["mean_fill"], abs=1e-6)


@pytest.mark.golden
@pytest.mark.parametrize("case", CASES)
def test_the_default_never_needs_more_packs(case):
    for seed in range(40):
        packs = packs_of(case, seed=seed)
        check_bags(packs, case["lengths"], case["images"], case["limit"], case["max_images"])
        assert len(packs) <= len(case["expect_groups"]), seed


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "draw",
    [
        pytest.param(lambda r: r.gauss(2500, 100) if r.random() < 0.25 else r.gauss(200, 50), id="two peaks"),
        pytest.param(lambda r: r.lognormvariate(5.7, 1.2), id="heavy tail"),
    ],
)
def test_uneven_lengths_need_no_more_packs_than_in_nanovlm(draw, seed):
    rng = random.Random(seed)
    lengths = [min(4096, max(20, round(draw(rng)))) for _ in range(483)]
    case = {"lengths": lengths, "images": rng.choices((1, 2, 3), k=483), "limit": 4096, "max_images": 18}
    packs = packs_of(case, seed=seed)
    check_bags(packs, *case.values())
    assert len(packs) <= len(balanced_bags(*case.values(), 5))


def test_equal_work_needs_no_more_packs_than_nanovlm_where_long_samples_decide_their_number():
    for seed in range(20):
        rng = random.Random(seed)
        lengths = [
            round(rng.gauss(2500, 100) if rng.random() < 0.25 else rng.gauss(200, 50)) for _ in range(300)
        ]
        case = {"lengths": lengths, "images": [0] * 300, "limit": 4096, "max_images": None}
        packs = packs_of(case, seed=seed, world_size=2)
        own = [lengths[row] for pack in packs for row in pack]
        assert len(packs) <= len(balanced_bags(own, [0] * len(own), 4096, None, 5)), seed


@given(st.lists(st.tuples(st.integers(1, 50), st.integers(0, 4)), min_size=1, max_size=30), st.integers(4, 9))
def test_the_fewest_bags_keep_both_limits_and_beat_every_balanced_packing(samples, image_limit):
    costs = (*zip(*samples, strict=True), 50, image_limit)
    bags = fewest_bags(*costs)
    check_bags(bags, *costs)
    assert all(len(bags) <= len(balanced_bags(*costs, spare)) for spare in range(6))


def test_a_long_stream_is_97_percent_full_where_the_original_has_59():
    fills = {}
    for strategy in ("tight", "balanced"):
        steps = plan({"vqa": (tiled_vqa(), {})}, 600, packing={"rows": 2, "strategy": strategy}, **NANOVLM)
        fills[strategy] = sum(map(length, steps)) / (600 * 2 * 4096)
        assert longest_wait(steps) <= 64
    assert fills["tight"] >= 0.97
    assert fills["balanced"] == pytest.approx(0.59, abs=0.02)


def test_where_images_are_scarcer_each_row_gets_all_that_it_may():
    source = Rows(lambda rng: chat([PICTURE] * rng.randint(1, 4), rng.randint(60, 200)))
    settings = NANOVLM | {"format": {"name": "nanovlm", "max_side": 512}, "packing": {"max_images": 9}}
    counts = [
        sum(len([*item.renders]) for item in step.items)
        for step in plan({"vqa": (source, {})}, 200, **settings)
    ]
    assert max(counts) == 9
    assert sum(counts) / len(counts) > 8.9


def test_a_balanced_run_resumes_inside_a_window():
    settings = {"packing": {"rows": 2, "strategy": "balanced"}, **NANOVLM}
    steps = plan({"vqa": (tiled_vqa(), {})}, 30, **settings)
    assert sum(bool(step.after.bags) for step in steps) > 20
    for at in range(20):
        assert (
            list(islice(planner({"vqa": (tiled_vqa(), {})}, **settings).steps(steps[at].after), 9))
            == steps[at + 1 : at + 10]
        )
