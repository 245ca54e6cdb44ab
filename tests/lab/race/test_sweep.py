import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coinstep.lab import Run
from coinstep.lab.race.sweep import Sweep


def play(loss_of, reach):
    sweep = Sweep([], start=1e-3, seeds=3, reach=reach)
    while attempts := sweep.wanted():
        for attempt in attempts:
            assert attempt not in sweep.runs
            loss = loss_of(*attempt)
            status = "finished" if loss < math.inf else "diverged"
            sweep.runs[attempt] = Run(loss, status=status, train_losses=[2.3, loss])
    return sweep


both_ways = pytest.mark.parametrize("reach", [0, 2])


@both_ways
@settings(max_examples=100, derandomize=True)
@given(st.floats(-7, 1), st.floats(0.6, 3))
def test_a_sweep_ends_with_the_best_rate_inside_it(reach, best, stable_beyond):
    def loss(rate, seed):
        distance = math.log10(rate) - best
        return math.inf if distance > stable_beyond else 2 - 1 / (1 + distance**2)

    sweep = play(loss, reach)
    rates = list(sweep.tried())
    assert abs(math.log10(sweep.chosen) - best) < 0.27
    assert rates[0] < sweep.chosen < rates[-1]


def test_a_good_guess_takes_three_rates():
    assert len(play(lambda rate, seed: 1 + abs(math.log10(rate) + 3), 0).tried()) == 3


@both_ways
def test_a_sweep_crosses_a_plateau_where_noise_picks_the_best(reach):
    sweep = play(lambda rate, seed: 1.0 if rate == 1 else 2.3 - 1e-4 * (rate == 1e-3), reach)
    assert sweep.chosen == 1


def test_a_sweep_ends_when_every_rate_diverges():
    assert len(play(lambda rate, seed: math.inf, 0).runs) == 11


@both_ways
def test_a_rate_that_diverges_on_another_seed_gives_way_to_the_next_best(reach):
    def loss(rate, seed):
        return math.inf if rate > (1e-3 if seed else 3e-3) else 1 - rate * 99

    sweep = play(loss, reach)
    assert sweep.chosen == 1e-3
    assert [run.status for run in sweep.finalists()] == ["finished"] * 3


def test_a_stopped_rate_is_run_in_full_if_the_best_one_falls_over():
    sweep = Sweep([], start=1e-3, seeds=2)
    while attempts := sweep.wanted():
        for rate, seed in attempts:
            status = "stopped" if sweep.incumbent((rate, seed)) else "finished"
            status = "diverged" if (rate, seed) == (1e-3, 1) else status
            loss = 1 - rate if status == "finished" else math.inf
            sweep.runs[rate, seed] = Run(loss, status=status, train_losses=[2.3, 1])
    assert (sweep.chosen, [run.status for run in sweep.finalists()]) == (3e-4, ["finished"] * 2)
