"""Weights as shares of tokens or labels, and weights that follow a schedule."""

import json
from collections import Counter

import pytest

from dali_mm import Loader, RecipeError
from tests.support.batches import assert_resumes, load
from tests.support.files import llava
from tests.support.plans import PICTURE, Rows, chat, length, plan, recon, text

SMALL = {"packing": {"max_tokens": 2048}, "images": {"size": [448, 448]}}


def shares(steps, amount):
    totals = Counter()
    for step in steps:
        for item in step.items:
            totals[item.id.source] += amount(item)
    return {name: total / totals.total() for name, total in totals.items()}


def labels(item):
    return sum(label != -100 for segment in item.segments for label in segment.labels)


@pytest.mark.parametrize(("unit", "amount"), [("tokens", lambda item: item.tokens), ("labels", labels)])
def test_shares_hold_within_one_percent(unit, amount):
    pictures = Rows(lambda random: chat([PICTURE] * random.randint(1, 5), random.randint(60, 200)))
    sources = {"text": (text(100, 900), {"weight": 3}), "pictures": (pictures, {"weight": 1})}
    found = shares(plan(sources, 1000, weigh_by=unit, **SMALL), amount)
    assert found["pictures"] == pytest.approx(0.25, rel=0.02)


def test_the_views_of_scenes_count_as_their_tokens():
    steps = plan(
        {"scans": (recon(), {"weight": 2}), "chat": (text(1000, 5000), {"weight": 3})}, 400, weigh_by="tokens"
    )
    chat_tokens = sum(item.tokens for step in steps for item in step.items if item.id.source == "chat")
    assert chat_tokens / sum(map(length, steps)) == pytest.approx(0.6, abs=0.01)


def test_a_weight_follows_its_schedule():
    rising = {"weight": {100: 0, 200: 3, "300": 3, 301: 0}}
    steps = plan({"old": (text(100, 300), {}), "new": (text(100, 300), rising)}, 400, **SMALL)
    found = [
        shares(steps[start:stop], lambda item: 1).get("new", 0)
        for start, stop in ((0, 100), (140, 160), (210, 300), (320, 400))
    ]
    assert found == pytest.approx([0, 0.6, 0.75, 0], abs=0.03)
    assert found[0] == found[3] == 0


def recipe(**settings):
    sources = [
        {
            "name": name,
            "kind": "conversations",
            "path": [llava("?", "a" * (size + row)) for row in range(40)],
            "weight": weight,
        }
        for name, size, weight in (("short", 5, 1), ("long", 300, {0: 0.5, 60: 2}))
    ]
    return {
        "tokenizer": "bytes",
        "weigh_by": "labels",
        "packing": {"max_tokens": 1500},
        "sources": sources,
    } | settings


def test_it_resumes_exactly_and_on_another_world_size_and_stats_show_both_shares():
    assert_resumes(recipe(), 6)
    with Loader(recipe(), device="cpu") as loader:
        for _ in range(60):
            next(loader)
        state, long = json.loads(json.dumps(loader.state_dict())), loader.stats()["sources"]["long"]
    assert long["target_share"] == pytest.approx(0.55, abs=0.03)
    assert long["share"] == pytest.approx(long["target_share"], abs=0.03)
    with Loader(recipe(), device="cpu", rank=1, world_size=2) as loader:
        loader.load_state_dict([state])
        for _ in range(150):
            next(loader)
        long = loader.stats()["sources"]["long"]
    assert (long["share"], long["target_share"]) == pytest.approx((2 / 3, 2 / 3), abs=0.01)
    with Loader(recipe(weigh_by="tokens"), device="cpu") as loader:
        with pytest.raises(RecipeError, match="weigh_by was 'labels'"):
            loader.load_state_dict(state)
        assert loader.load_state_dict(state, strict=False)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epochs": 1}, "weigh_by is for endless runs"),
        ({"sources": [{"kind": "scenes", "path": "."}]}, "has no labelled tokens"),
        ({"sources": [{"kind": "conversations", "path": ".", "weight": {0: 1, 9: 0}}]}, "above 0 at step 9"),
        ({"sources": [{"kind": "conversations", "path": ".", "weight": {-1: 1}}]}, r"sources\[0\].weight"),
    ],
)
def test_what_has_no_meaning_is_refused(settings, message):
    with pytest.raises(RecipeError, match=message):
        load(recipe(**settings), 1)
