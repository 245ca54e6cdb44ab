import statistics
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from coinstep.lab.report.ranking import beats, tiers


def three(mean, spread):
    return [mean - spread, mean, mean + spread]


@pytest.mark.parametrize("seeds", [2, 3, 12])
@pytest.mark.parametrize("mean", [1, -1])
def test_equals_beat_each_other_about_one_time_in_twenty(seeds, mean):
    noise = torch.randn(1000, 2, seeds, generator=torch.Generator().manual_seed(0))
    wins = [beats(*pair) for pair in (mean + 0.05 * noise).tolist()]
    assert 0.03 < sum(wins) / len(wins) < 0.07


def test_far_behind_is_no_tie_and_a_rounding_error_is_no_win():
    assert beats([1, 1, 1], [3, 1e9, 10])
    assert beats([-2.0, -2.1, -1.9], [-1.0, -1.1, -0.8])
    assert not beats([1, 2, 3], [1.00001, 2.00002, 3.00003])
    assert not beats([0, 0], [0, 0])


@pytest.mark.parametrize("first", [0.5600, 0.5700, 0.5725, 0.5750, 0.5780])
@pytest.mark.parametrize("spread", [0.001, 0.003, 0.006])
def test_no_line_falls_between_two_near_equal_results(first, spread):
    assert 2 not in tiers([three(first, spread), three(0.5792, 0.0057), three(0.58, 0.0031)])


def test_a_single_run_is_judged_by_the_noise_of_the_others():
    assert tiers([[0.99, 1.01], [1.02], [1.2]]) == [0, 2]


@given(st.lists(st.lists(st.floats(-2, 2), min_size=2, max_size=3), max_size=6))
def test_the_first_of_a_tie_beats_none_of_it(contenders):
    contenders.sort(key=statistics.fmean)
    for first, end in pairwise([*tiers(contenders), len(contenders)]):
        assert not any(beats(contenders[first], other) for other in contenders[first:end])
