from collections import Counter
from random import Random

import numpy as np
import pytest

from dali_mm.core.jitter import Adjust
from dali_mm.core.position import Position
from dali_mm.geometry.poses import pose_distances, rank_by_pose
from dali_mm.plan.views.colour import draw_jitter
from dali_mm.plan.views.frame_choice import choose_frames
from dali_mm.plan.views.step import Framer
from dali_mm.recipe.views import ColourOptions, ViewOptions
from tests.support.plans import planner, recon

SAMPLERS = ["mixed", "global", "window", "stratified", "nearby", "ranked", "pose_rank"]


class Ring:
    """Cameras on a circle, so that the last frame is next to the first."""

    def __init__(self, count):
        angles = np.linspace(0, 2 * np.pi, count, endpoint=False)
        self.poses = np.tile(np.eye(4), (count, 1, 1))
        self.poses[:, 0, 3], self.poses[:, 1, 3] = np.cos(angles), np.sin(angles)

    def __len__(self):
        return len(self.poses)


def draw(sampler, frames, views, times=300, **options):
    ring, options = Ring(frames), ViewOptions(sampler=sampler, **options)
    return np.array([choose_frames(ring, views, options, Random(seed)) for seed in range(times)])


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize(("frames", "views"), [(1, 3), (4, 5), (5, 5), (300, 24), (9, 1)])
def test_always_n_views_and_no_repeat_while_frames_suffice(sampler, frames, views):
    chosen = draw(sampler, frames, views)
    assert chosen.shape == (300, views)
    assert set(chosen.flat) == set(range(frames))
    if sampler in SAMPLERS[:4]:
        assert {len(set(row)) for row in chosen} == {min(frames, views)}


def test_window_and_strata_reach_thirty_frames_a_view():
    assert 220 < np.ptp(draw("window", 5000, 4), axis=1).max() <= 240
    spans = np.ptp(draw("stratified", 5000, 4), axis=1)
    assert 120 < spans.min() < spans.max() <= 240
    assert np.ptp(draw("global", 5000, 4), axis=1).mean() > 2500
    assert 0.15 < np.mean(draw("stratified", 5000, 4).argmin(axis=1) == 0) < 0.35  # Shuffled.


@pytest.mark.parametrize(("views", "chance"), [(16, 0), (17, 0.1)])
def test_the_mix_looks_at_the_whole_scene_only_with_many_views(views, chance):
    spans = np.ptp(draw("mixed", 20000, views, times=1000), axis=1)
    assert np.mean(spans > 60 * views) == pytest.approx(chance, abs=0.3 * chance)


@pytest.mark.parametrize(
    ("sampler", "options", "offsets"),
    [
        ("nearby", {}, range(-8, 8)),
        ("nearby", {"pool_size": 3}, range(-3, 3)),
        ("ranked", {"pool_ratio": 1.25}, range(-2, 3)),
        ("pose_rank", {"pool_ratio": 1.2}, range(-4, 5)),
        ("pose_rank", {"pool_size": 3}, range(-1, 2)),
    ],
)
def test_pools_lie_around_the_anchor_which_comes_first(sampler, options, offsets):
    chosen = draw(sampler, 100, 4, **options)
    steps = chosen[:, 1:] - chosen[:, :1]
    assert set(((steps + 50) % 100 - 50).flat) == set(offsets)
    assert (np.abs(steps).max() > 50) == (sampler != "nearby")  # Only poses know that the ends meet.


def test_pose_ranking_ignores_the_origin_and_survives_cameras_in_one_place():
    poses = Ring(20).poses
    poses[:, :3, :3] = np.linalg.qr(np.random.default_rng(0).normal(size=(20, 3, 3)))[0]
    moved = poses.copy()
    moved[:, :3, 3] += 100
    assert np.array_equal(rank_by_pose(poses, 3), rank_by_pose(moved, 3))
    assert pose_distances(np.tile(np.eye(4), (3, 1, 1)), 0).tolist() == [0, 0, 0]


def test_colour_draws_have_g2vlms_chances_and_ranges():
    jitters = [dict(draw_jitter(ColourOptions(), Random(seed))) for seed in range(5000)]
    assert np.mean([Adjust.HUE in jitter for jitter in jitters]) == pytest.approx(0.9, abs=0.02)
    assert np.mean([Adjust.GREY in jitter for jitter in jitters]) == pytest.approx(0.05, abs=0.01)
    orders = Counter(tuple(jitter)[:4] for jitter in jitters if len(jitter) > 1)
    assert len(orders) == 24
    assert min(orders.values()) > 140
    for adjust in list(Adjust)[:4]:
        values = [jitter[adjust] for jitter in jitters if adjust in jitter]
        assert (min(values), max(values)) == pytest.approx(
            (-0.1, 0.1) if adjust is Adjust.HUE else (0.5, 1.5), abs=0.005
        )


def test_one_colour_draw_serves_all_scenes_of_most_steps_and_framing_is_per_view():
    made = planner({"scans": (recon(), {})}, views={"count": 3, "aspect": 1}, packing={"max_tokens": 9000})
    steps = made.steps(Position.start(1))
    framer = Framer(made._recipe, made.items._format, rank=0)
    renders = [framer.frame(next(steps), {}).renders for _ in range(500)]
    assert {len(views) for views in renders} == {6}
    assert np.mean([len({view.jitter for view in views}) == 1 for views in renders]) == pytest.approx(
        0.7, abs=0.06
    )
    assert np.mean([len({view.geometry.camera for view in views}) for views in renders]) > 5.5
    focals = [view.geometry.camera.fx for views in renders for view in views]
    assert (min(focals), max(focals)) == pytest.approx((577 * 518 / 480, 577 * 533 / 432), rel=0.003)


def test_gamma_and_blur_have_their_ranges_and_come_first():
    options = ColourOptions(gamma=(0.7, 1.3), blur=0.25, blur_sigma=(0.5, 2))
    jitters = [draw_jitter(options, Random(seed)) for seed in range(2000)]
    sigmas = [jitter[0][1] for jitter in jitters if jitter[0][0] is Adjust.BLUR]
    gammas = [value for jitter in jitters for adjust, value in jitter[:2] if adjust is Adjust.GAMMA]
    assert (len(sigmas) / 2000, len(gammas)) == (pytest.approx(0.25, abs=0.03), 2000)
    assert (min(sigmas), max(sigmas), min(gammas), max(gammas)) == pytest.approx((0.5, 2, 0.7, 1.3), abs=0.02)
