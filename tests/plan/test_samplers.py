"""The samplers `sequence` and `covisibility`, and drawing without replacement, on frames without files."""

from collections import Counter
from random import Random

import numpy as np
import pytest

from dali_mm.core.scene import Covisibility
from dali_mm.plan.views.walk import choose_overlapping
from dali_mm.recipe.views import ViewOptions
from tests.plan.test_draws import draw


@pytest.mark.parametrize("sampler", ["nearby", "ranked", "pose_rank", "sequence"])
@pytest.mark.parametrize(("frames", "views"), [(1, 3), (4, 6), (5, 5), (7, 6), (100, 12), (9, 1)])
def test_without_replacement_a_frame_repeats_only_if_the_scene_is_too_short(sampler, frames, views):
    pool = {} if sampler == "sequence" else {"pool_size": 2}
    chosen = draw(sampler, frames, views, 50, replacement=False, **pool)
    assert chosen.shape == (50, views)
    assert 0 <= chosen.min() <= chosen.max() < frames
    assert {len(set(row)) for row in chosen.tolist()} == {min(frames, views)}


def test_without_replacement_the_pool_still_limits_the_distance():
    chosen = draw("nearby", 200, 4, replacement=False, pool_size=5)
    assert np.abs(chosen - chosen[:, :1]).max() == 5


def test_reach_sets_the_window():
    assert np.ptp(draw("window", 500, 4, reach=3), axis=1).max() == 2 * 3 * 4


def test_a_sequence_has_every_stride_of_its_range_and_reaches_both_ends():
    chosen = draw("sequence", 30, 4, stride=[2, 5])
    steps = np.diff(chosen)
    assert (set(steps.ravel()), np.ptp(steps, axis=1).max()) == ({2, 3, 4, 5}, 0)
    assert (chosen.min(), chosen.max()) == (0, 29)


def test_strides_can_be_uneven_and_views_shuffled():
    chosen = draw("sequence", 500, 8, 600, stride=[1, 9], even_stride=0.25, in_order=0.6)
    steps = np.diff(np.sort(chosen))
    assert set(steps.ravel()) == set(range(1, 10))
    assert (np.ptp(steps, axis=1) == 0).mean() == pytest.approx(0.25, abs=0.06)
    assert (np.diff(chosen) > 0).all(axis=1).mean() == pytest.approx(0.6, abs=0.06)


@pytest.mark.parametrize("even_stride", [0, 1])
def test_a_short_scene_shortens_the_stride_and_keeps_the_order(even_stride):
    chosen = draw("sequence", 10, 4, stride=[20, 30], even_stride=even_stride)
    assert chosen.tolist() == [[0, 3, 6, 9]] * 300
    assert (np.diff(draw("sequence", 3, 7, stride=4, even_stride=even_stride)) >= 0).all()


def walks(matrix, views, times=400, **options):
    covisibility = Covisibility(np.array(matrix, np.float32), np.arange(len(matrix)))
    options = ViewOptions(sampler="covisibility", **options)
    return [tuple(choose_overlapping(covisibility, views, options, Random(seed))) for seed in range(times)]


def test_the_walk_goes_back_at_a_dead_end():
    chain = np.eye(4) + 0.5 * (np.eye(4, k=1) + np.eye(4, k=-1))
    shares = {walk: count / 2000 for walk, count in Counter(walks(chain, 3, 2000)).items()}
    from_inside = dict.fromkeys([(1, 0, 2), (1, 2, 3), (2, 1, 0), (2, 3, 1)], 1 / 8)
    assert shares == pytest.approx({(0, 1, 2): 1 / 4, (3, 2, 1): 1 / 4} | from_inside, abs=0.03)


def test_overlap_is_the_mean_of_both_directions_relative_to_the_frames_own_depth():
    # Frames 0 and 1 share 0.15 of their pixels: 0.375 of the valid ones of frame 0, and 0.15 of frame 1's.
    matrix = [[0.4, 0.3, 0], [0, 1, 0], [0, 0, 1]]
    assert set(walks(matrix, 2)) == {(0, 1)}
    assert set(walks(matrix, 2, min_covisibility=0.1)) == {(0, 1), (1, 0)}
    assert set(walks(matrix, 2, min_covisibility=0.4)) == {(0, 0), (1, 1), (2, 2)}


def test_a_walk_that_falls_short_repeats_the_largest_group():
    groups = np.array([0, 1, 1, 2, 1, 2])
    matrix = groups[:, None] == groups
    assert {frozenset(walk) for walk in walks(matrix, 4, replacement=False)} == {frozenset({1, 2, 4})}
    with_replacement = {frozenset(walk) for walk in walks(matrix, 4)}
    assert frozenset({1, 2}) in with_replacement
    assert frozenset.union(*with_replacement) == {1, 2, 4}
    assert {tuple(sorted(walk)) for walk in walks(matrix, 6)} == {tuple(range(6))}
