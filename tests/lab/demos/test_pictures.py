"""The surfaces, and the pictures of paths and schedules."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

from coinstep.lab import LabError
from coinstep.lab.demos import pictures
from coinstep.lab.demos.pictures import follow
from coinstep.lab.demos.surfaces import SURFACES
from coinstep.lab.pictures import draw_paths, draw_schedule


@pytest.fixture
def figure_of(monkeypatch):
    """Makes the drawing functions return their figure instead of saving it."""
    monkeypatch.setattr(pictures, "_save", lambda figure, out: figure)
    return lambda draw, *arguments, **options: draw("unused.png", *arguments, **options)


@pytest.mark.parametrize("name", SURFACES)
def test_the_minimum_is_at_the_origin(name):
    points = torch.randn(500, 2, generator=torch.Generator().manual_seed(0))
    for scale in (1e-3, 1, 3):
        assert (SURFACES[name].excess(scale * points) > 0).all()


def test_a_path_is_the_textbook_one():
    expected = np.outer(0.9 ** np.arange(11), SURFACES["parabola"].start)
    np.testing.assert_allclose(follow("SGD", "parabola", 10).points, expected, atol=1e-5)


@pytest.mark.parametrize(
    "optimizer", ["torch.optim.LBFGS", "torch.optim.Muon", "schedulefree.AdamWScheduleFree"]
)
def test_other_libraries_optimizers_can_be_followed(optimizer):
    points = follow(optimizer, "parabola", 20).points
    assert points[-1].norm() < 0.9 * points[0].norm()


def test_the_picture_holds_each_path_and_names_a_divergence(figure_of):
    figure = figure_of(draw_paths, ["Adam", "SGD(lr=1e9)"], ["ravine"], steps=20)
    drawn = figure.axes[0].lines[0].get_xydata()
    np.testing.assert_array_equal(drawn, follow("Adam", "ravine", 20).points)
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert labels == ["Adam", "SGD(lr=1e9), diverged on ravine"]


def test_an_animation_grows_frame_by_frame(tmp_path):
    with Image.open(draw_paths(tmp_path / "a.gif", ["SGD"], ["parabola"], steps=8)) as animation:
        frames = [
            np.array(frame.convert("RGB"), int) for frame in ImageSequence.Iterator(animation)
        ]
    blue = [(frame[..., 2] > frame[..., 0] + 60).sum() for frame in frames]
    assert len(frames) == 9
    assert (np.diff(blue) > 0).all()


@pytest.mark.parametrize(("suffix", "mark"), [("PNG", b"PNG"), ("svg", b"<svg"), ("pdf", b"%PDF")])
def test_each_format_is_written_and_a_name_stays_text(tmp_path, suffix, mark):
    out = tmp_path / "new folder" / f"a.{suffix}"
    draw_paths(out, [r"SGD(name='<b>$\\x$</b>')"], ["rare"], steps=2)
    assert mark in out.read_bytes()[:400]


def test_a_schedule_is_plotted_from_text_or_a_function(figure_of):
    curves = ["4, floor=0.5", "CosineDecay(2, after=oscillate)", lambda step: 1 / (1 + step)]
    lines = figure_of(draw_schedule, curves, steps=4).axes[0].lines
    at_even_steps = [line.get_ydata()[::2] for line in lines]
    np.testing.assert_allclose(at_even_steps, [[1, 0.75, 0.5], [1, 0, 1], [1, 1 / 3, 1 / 5]])


def test_a_schedule_is_plotted_past_its_last_cycle(figure_of):
    (line,) = figure_of(draw_schedule, ["10, warmup_steps=5, restarts=2, growth=2"]).axes[0].lines
    assert line.get_xdata()[-1] > 5 + 10 + 20 + 40


@pytest.mark.parametrize(
    ("draw", "options", "message"),
    [
        (draw_paths, {"out": "a.bmp"}, "must end in"),
        (draw_paths, {"surfaces": ["ravin"]}, "did you mean ravine"),
        (draw_paths, {"contenders": ["Adamm"]}, "did you mean Adam"),
        (draw_paths, {"contenders": ["SGD(lr=[0.1, 1])"]}, "one rate"),
        (draw_paths, {"contenders": ["SGD(lr=sweep)"]}, "one rate"),
        (draw_paths, {"contenders": ["SGD"], "game": True}, "COCOB must be among"),
        (draw_paths, {"contenders": ["torch.optim.SparseAdam"]}, "SparseAdam: RuntimeError"),
        (draw_paths, {"steps": 0}, "steps must be"),
        (draw_paths, {"steps": 10**6}, "from 1 to 10,000"),
        (draw_schedule, {"out": "a.gif"}, "must end in"),
        (draw_schedule, {"out": "taken/a.png"}, "can't write"),
        (draw_schedule, {"curves": ["100, floor=2"]}, "floor must be .* got 2$"),
        (draw_schedule, {"curves": ["100, flor=0.1"]}, "flor"),
        (draw_schedule, {"curves": ["100,, ("]}, "write a curve like"),
        (draw_schedule, {"curves": [abs]}, "give steps"),
        (draw_schedule, {"steps": -1}, "steps must be"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(draw, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken").touch()
    with pytest.raises(LabError, match=message):
        draw(**{"out": "a.png"} | options)
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]
