from collections import Counter
from itertools import groupby

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dali_mm.plan.order import Order, share_index, share_length
from dali_mm.util.seeds import permute


@given(st.lists(st.integers(1, 40), min_size=1, max_size=30), st.integers(0, 5))
def test_a_pass_gives_each_row_once(blocks, pass_):
    order = Order(blocks, ("key",))
    assert sorted(order.row(pass_, place) for place in range(sum(blocks))) == list(range(sum(blocks)))


def test_passes_and_keys_give_unrelated_orders():
    orders = [[Order([2000], (key,)).row(pass_, i) for i in range(2000)] for key in "ab" for pass_ in (0, 1)]
    correlations = np.corrcoef([*orders, range(2000), np.roll(orders[0], 1)])
    assert np.abs(correlations - np.eye(6)).max() < 0.08


def test_small_shuffles_are_even():
    counts = Counter(tuple(permute(i, 3, hash((key, 1)) % 2**64) for i in range(3)) for key in range(3000))
    assert len(counts) == 6
    assert all(430 < count < 570 for count in counts.values())


def test_rows_come_from_eight_blocks_at_a_time():
    order = Order([50] * 40, ("key",))
    blocks = [order.row(0, place) // 50 for place in range(2000)]
    assert [len(set(blocks[start : start + 400])) for start in range(0, 2000, 400)] == [8] * 5
    assert sorted(set(blocks[:400])) != list(range(8))
    assert len(list(groupby(blocks))) > 1500


@given(st.integers(1, 30), st.integers(1, 12), st.integers(1, 4))
def test_ranks_share_every_pass_without_loss_or_overlap(rows, world_size, passes):
    shares = [
        [
            divmod(share_index(position, rows, rank, world_size), rows)
            for position in range(share_length(rows * passes, rank, world_size))
        ]
        for rank in range(world_size)
    ]
    assert sorted(place for share in shares for place in share) == list(np.ndindex(passes, rows))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
    for share in shares:
        assert np.all(np.diff([place for pass_, place in share if pass_ == 0]) == 1)


def test_the_order_is_the_same_whether_places_come_in_a_row_or_not():
    forwards, backwards = Order([5000], ("key",)), Order([5000], ("key",))
    rows = [forwards.row(3, place) for place in range(5000)]
    assert rows == [backwards.row(3, place) for place in reversed(range(5000))][::-1]
    assert sorted(rows) == list(range(5000))
