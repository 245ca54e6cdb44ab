"""Each claim of docs/guide.md, on the runs that the guide's own commands draw."""

import shlex
from pathlib import Path

import numpy as np
import pytest

from coinstep.cli import app
from coinstep.lab.demos import pictures
from coinstep.lab.demos.surfaces import SURFACES

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs" / "guide.md").read_text(encoding="utf-8")
COMMANDS = [shlex.split(line)[1:] for line in GUIDE.splitlines() if line.startswith("coinstep ")]


class Run:
    def __init__(self, optimizer, surface, steps):
        trail = pictures.follow(optimizer, surface, steps)
        self.points, self.game = trail.points.numpy(), trail.game
        self.loss = SURFACES[surface].excess(trail.points).numpy()
        self.left = np.linalg.norm(self.points, axis=1) / np.linalg.norm(self.points[0])
        self.moves = np.linalg.norm(np.diff(self.points, axis=0), axis=1)
        self.overshoot = -(self.points @ self.points[0]).min() / (self.points[0] ** 2).sum()

    def first_within(self, share):
        """The first step with at most this share of the way left."""
        return np.flatnonzero(self.left <= share)[0]

    def settled_within(self, share):
        return np.flatnonzero(self.left > share)[-1] + 1


@pytest.fixture
def runs_behind(monkeypatch):
    def runs(picture):
        made = []

        def record(out, contenders, surfaces, *, steps, game):
            made.extend(Run(text, name, steps) for name in surfaces for text in contenders)

        monkeypatch.setattr(pictures, "draw_paths", record)
        (command,) = [words for words in COMMANDS if words[-1].endswith(f"guide-{picture}.png")]
        app(command, standalone_mode=False)
        return made

    return runs


@pytest.mark.parametrize("command", COMMANDS, ids=lambda words: Path(words[-1]).name)
def test_each_command_draws_a_picture_that_the_guide_shows(command, tmp_path, monkeypatch):
    assert (ROOT / command[-1]).is_file()
    assert f"]({command[-1].removeprefix('docs/')})" in GUIDE
    monkeypatch.chdir(tmp_path)
    app([*command, "--steps", "3"], standalone_mode=False)
    assert (tmp_path / command[-1]).stat().st_size > 5000


def test_small_batches_are_noisy(runs_behind):
    one, sixteen, full = runs_behind("batches")
    assert (np.diff(full.loss[:100]) < 0).all()
    assert one.first_within(0.15) <= 1.25 * full.first_within(0.15)
    assert (np.diff(one.loss[100:]) > 0).mean() > 0.3
    assert 8 < one.loss[100:].mean() / sixteen.loss[100:].mean() < 32


def test_momentum_crosses_the_plateau_and_overshoots(runs_behind):
    plain, momentum, *_ = runs_behind("momentum")
    assert plain.loss[120] > 0.95 * plain.loss[0]
    assert momentum.first_within(0.1) <= 50
    assert momentum.overshoot > 0.2
    assert np.count_nonzero(np.diff(np.sign(momentum.points[:, 0]))) > 4


def test_nesterov_damps_the_swings(runs_behind):
    _, momentum, nesterov, _, *in_ravine = runs_behind("momentum")
    assert nesterov.overshoot < 0.8 * momentum.overshoot
    assert nesterov.settled_within(0.01) < momentum.settled_within(0.01)
    across = np.array([-np.sin(np.radians(20)), np.cos(np.radians(20))])
    swings = [np.abs(run.points[20:] @ across).max() for run in in_ravine]
    assert swings[1] < 0.02 < 0.3 < swings[0]


def test_adagrad_helps_the_rare_feature(runs_behind):
    sgd, adagrad = (run.points / run.points[0] for run in runs_behind("rare"))
    assert abs(sgd[50, 0]) < 0.01
    assert sgd[400, 1] > 1 / 2
    assert abs(adagrad[400, 1]) < 1 / 5


def test_adagrad_stalls_and_rmsprop_does_not(runs_behind):
    adagrad, rmsprop = runs_behind("stall")
    assert (np.diff(adagrad.moves) < 0).all()
    assert adagrad.moves[-1] < adagrad.moves[0] / 10
    assert adagrad.left[200] > 1 / 3
    assert rmsprop.first_within(0.01) <= 60
    apart = np.linalg.norm(adagrad.points[:, None] - rmsprop.points, axis=2).min(1)
    assert apart.max() < 0.3


def test_adam_has_both(runs_behind):
    momentum, rmsprop, adam = runs_behind("adam")
    assert rmsprop.first_within(0.1) < adam.first_within(0.1) < momentum.first_within(0.1)
    assert rmsprop.moves[-50:].min() > 0.1
    assert adam.overshoot < momentum.overshoot / 2
    assert adam.settled_within(0.001) < 200


def test_coin_betting_needs_no_rate(runs_behind):
    low, high, cocob = runs_behind("game")
    assert low.left[-1] > 0.9
    assert high.left[-1] > 100
    wealth, reward, fraction = cocob.game.T
    assert wealth[0] == 1
    assert (np.diff(wealth[:20], n=2) > 0).all()
    assert (np.diff(fraction[:30]) > 0).all()
    assert np.abs(fraction).max() <= 1
    np.testing.assert_allclose(reward, wealth - 1, atol=1e-5)
    distance = cocob.points[1:, 0] - cocob.points[0, 0]
    np.testing.assert_allclose(fraction * wealth, distance, atol=1e-4)
    assert distance[-1] == pytest.approx(4, abs=1e-3)
    moves = np.diff(cocob.points[:, 0])
    assert moves[0] == pytest.approx(0.01, rel=1e-3)
    assert moves.max() > 0.1
    assert abs(moves[-1]) < 1e-5


def test_cosine_decay_holds_or_oscillates(runs_behind):
    oscillating, holding = runs_behind("decay")
    np.testing.assert_array_equal(oscillating.points[:101], holding.points[:101])
    assert holding.moves[85:100].mean() < holding.moves[25:40].mean() / 10
    assert not holding.moves[100:].any()
    assert oscillating.moves[180:220].mean() > 0.1
