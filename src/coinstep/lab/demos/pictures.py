"""Pictures of optimizers crossing the small surfaces, and of schedules."""

import io
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image

from coinstep.optimizers.cocob import COCOB
from coinstep.schedules import CosineDecay

from ..errors import LabError, blame, printable, require_count, suggest
from ..files import write_atomically
from ..race.contenders import Contender
from ..race.notation import parse_call, spell
from ..report.charts import colour_and_dashes
from .surfaces import SURFACES, Surface, cross

DEFAULT_OPTIMIZERS = ("SGD", "SGD(momentum=0.9)", "Adagrad", "RMSprop", "Adam", "COCOB")
DEFAULT_CURVES = (
    "1000, warmup_steps=100, floor=0.1",
    "200, restarts=2, growth=1.5, peak_decay=0.7",
)
RATE = 0.1
MOST_STEPS = 10_000
MOST_CURVE_POINTS, MOST_CURVE_STEPS = 100_000, 10**15
FRAMES = 40
STILL_FORMATS = (".png", ".svg", ".pdf")


@dataclass
class Trail:
    """One optimizer's run on one surface."""

    points: torch.Tensor
    """The start, then the weights after each step."""
    game: np.ndarray
    """For COCOB, the first weight's wealth, reward and fraction bet after each step."""
    diverged: bool


def follow(optimizer: str, surface: str, steps: int = 200) -> Trail:
    """Run an optimizer, written as a call, with `lr=0.1` if it needs a rate and no schedule.

    >>> follow("SGD(lr=0.5)", "parabola", steps=1).points.tolist()
    [[-4.0, 2.0], [-2.0, 1.0]]
    """
    if surface not in SURFACES:
        raise LabError(f"there is no surface {surface!r}{suggest(surface, SURFACES)}")
    contender, given = Contender.parse(optimizer), parse_call(optimizer)[1]
    if len(contender.rates) > 1 or given.get("lr") == "sweep":
        raise LabError(f"{contender.name}: a path has one rate; name the optimizer once for each")
    steps = contender.steps or steps
    require_count("steps", steps, MOST_STEPS)
    arguments = contender.arguments(contender.rates[0] if contender.rates else RATE, steps)
    points, game = [torch.tensor(SURFACES[surface].start)], []
    with blame(contender.name):
        for point, player in cross(
            SURFACES[surface],
            lambda weights: contender.optimizer(weights, **arguments),
            steps,
            batch_size=None if contender.batch_size == "full" else contender.batch_size,
            schedule=contender.curve(steps) if "schedule" in given else None,
        ):
            points.append(point)
            if isinstance(player, COCOB):
                standing = player.game(player.param_groups[0]["params"][0])
                parts = standing.wealth, standing.reward, standing.fraction
                game.append([part[0, 0].item() for part in parts])
    return Trail(torch.stack(points), np.array(game), diverged=len(points) <= steps)


def draw_paths(
    out: Path | str,
    contenders: Sequence[str] = (),
    surfaces: Sequence[str] = (),
    *,
    steps: int = 200,
    game: bool = False,
) -> Path:
    """Draw each optimizer's path and loss on each surface, and return the file's path.

    Args:
        out: a .png, .svg or .pdf file, or a .gif for an animation.
        contenders: optimizers written as calls, such as `"SGD(momentum=0.9, batch_size=1)"`.
        surfaces: any of "parabola", "ravine", "plateau" and "rare"; by default, all.
        steps: how many steps each optimizer takes.
        game: also draw COCOB's wealth, reward and fraction bet.
    """
    out = _checked(out, (*STILL_FORMATS, ".gif"))
    contenders, surfaces = contenders or DEFAULT_OPTIMIZERS, surfaces or list(SURFACES)
    # Every name is read before any run, so that a misspelt one is reported at once.
    classes = [Contender.parse(text).optimizer for text in contenders]
    if game and COCOB not in classes:
        raise LabError("the game is COCOB's, so COCOB must be among the optimizers")
    trails = {name: [follow(text, name, steps) for text in contenders] for name in surfaces}

    rows, columns = (4 if game else 2), len(trails)
    if columns == 1:
        rows, columns = rows // 2, 2
    size = (max(8.4, 3.3 * columns), 3 * rows)
    figure = Figure(figsize=size, dpi=90, layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False)
    panels = grid.reshape(1, -1) if len(trails) == 1 else grid.T
    for (name, runs), (on_map, on_loss, *on_game) in zip(trails.items(), panels, strict=True):
        _draw_map(on_map, name, runs)
        _draw_losses(on_loss, SURFACES[name], runs)
        if game:
            _draw_game(*on_game, trails=runs)
    labels = list(contenders)
    for place in range(len(labels)):
        if failures := [name for name, runs in trails.items() if runs[place].diverged]:
            labels[place] += f", diverged on {', '.join(failures)}"
    _add_legend(figure, labels)
    return _save(figure, out)


def draw_schedule(
    out: Path | str,
    curves: Sequence[str | Callable[[int], float]] = (),
    *,
    steps: int | None = None,
) -> Path:
    """Plot curves against the step, and return the file's path.

    Args:
        out: a .png, .svg or .pdf file.
        curves: functions of the step, or CosineDecay's arguments, such as `"100, floor=0.1"`.
        steps: how far to plot; by default, somewhat past the longest curve's end.
    """
    out = _checked(out, STILL_FORMATS)
    functions = [_read_curve(c) if isinstance(c, str) else c for c in curves or DEFAULT_CURVES]
    if steps is None:
        steps = max(map(_steps_to_show, functions))
    require_count("steps", steps, MOST_CURVE_STEPS)
    at = np.linspace(0, float(steps), min(steps + 1, MOST_CURVE_POINTS)).round()
    figure = Figure(figsize=(8.4, 2.8), dpi=90, layout="constrained")
    axes = figure.subplots()
    for place, curve in enumerate(functions):
        with blame(spell(curve)):
            axes.plot(at, [float(curve(int(step))) for step in at], **_look(place))
    _label(axes, "step", "multiplier on the rate")
    axes.set_ylim(bottom=-0.03)
    _add_legend(figure, [spell(curve).removeprefix("coinstep.") for curve in functions])
    return _save(figure, out)


def _read_curve(text: str) -> CosineDecay:
    call = text if "CosineDecay(" in text else f"CosineDecay({text})"
    try:
        curve, *others = parse_call(f"plot(curve={call})")[1].values()
    except LabError as error:
        if isinstance(error.__cause__, TypeError | ValueError):
            raise LabError(printable(f"{call}: {error.__cause__}")) from error
        curve, others = None, []
    if others or not isinstance(curve, CosineDecay):
        raise LabError(f"can't read {text!r}; write a curve like '1000, warmup_steps=50'")
    return curve


def _steps_to_show(curve: Callable[[int], float]) -> int:
    if not isinstance(curve, CosineDecay):
        raise LabError(f"give steps, since the length of {spell(curve)} is not known")
    cycles = 4 if curve.restarts is None else min(curve.restarts + 1, 20)
    decay = curve.decay_steps * sum(min(curve.growth, 1e3) ** cycle for cycle in range(cycles))
    return int(curve.warmup_steps + (3 if curve.after == "oscillate" else 1.2) * decay) + 1


def _draw_map(axes: Axes, name: str, trails: list[Trail]) -> None:
    surface = SURFACES[name]
    reach = float(np.hypot(*surface.start))
    x = torch.linspace(-1.1 * reach, 0.7 * reach, 90)
    y = torch.linspace(-0.65 * reach, 0.85 * reach, 75)
    excess = surface.excess(torch.stack(torch.meshgrid(x, y, indexing="xy"), -1))
    # The root spaces a bowl's contours evenly.
    axes.contourf(x, y, excess.clamp(min=0).sqrt(), levels=12, cmap="Greys", alpha=0.35)
    axes.set(xlim=x[[0, -1]].tolist(), ylim=y[[0, -1]].tolist(), aspect="equal", title=name)
    axes.set(xlabel="first weight", ylabel="second weight")
    for place, trail in enumerate(trails):
        # Wider lines lie beneath, so that paths along one straight line all show.
        width = 1.1 + 2.2 * (len(trails) - 1 - place) / max(len(trails), 4)
        look = _look(place, linewidth=width, marker="o", markevery=[-1], markersize=3 + 2 * width)
        drawable = trail.points.where(trail.points.abs() < 1e4, torch.nan)
        axes.plot(*drawable.T, **look)
    axes.scatter(0, 0, marker="+", color="black", zorder=5)


def _draw_losses(axes: Axes, surface: Surface, trails: list[Trail]) -> None:
    first = surface.excess(trails[0].points[0]).item()
    lowest = first
    for place, trail in enumerate(trails):
        excess = surface.excess(trail.points).clamp(1e-30, 1e30)
        axes.plot(excess, **_look(place))
        lowest = min(lowest, excess.min().item())
    axes.set(yscale="log", ylim=(max(lowest / 2, first * 1e-7), first * 5))
    _label(axes, "step", "loss above the minimum")


def _draw_game(money: Axes, bets: Axes, *, trails: list[Trail]) -> None:
    for place, trail in enumerate(trails):
        if len(trail.game):
            steps, (wealth, reward, fraction) = np.arange(len(trail.game)) + 1, trail.game.T
            money.plot(steps, wealth, **_look(place))
            money.plot(steps, reward, **_look(place, linestyle=":"))
            bets.plot(steps, fraction, **_look(place))
    _label(money, "step", "wealth, and reward (dotted)")
    _label(bets, "step", "fraction bet")


def _look(place: int, **changes: Any) -> dict[str, Any]:
    colour, dashes = colour_and_dashes(place)
    return {"color": colour, "linestyle": (0, dashes) if dashes else "-"} | changes


def _label(axes: Axes, x: str, y: str) -> None:
    axes.set(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def _add_legend(figure: Figure, labels: list[str]) -> None:
    """Put the legend below the panels, in one row or else one column, and make room for it."""
    letters_across = 12 * figure.get_figwidth()
    columns = len(labels) if sum(len(label) + 8 for label in labels) < letters_across else 1
    figure.set_figheight(figure.get_figheight() + 0.22 * len(labels) / columns)
    handles = [Line2D([], [], **_look(place, linewidth=2.5)) for place in range(len(labels))]
    texts = list(map(printable, labels))
    legend = figure.legend(handles, texts, loc="outside lower center", ncols=columns, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)


def _checked(out: Path | str, formats: tuple[str, ...]) -> Path:
    if Path(out).suffix.lower() not in formats:
        raise LabError(f"the picture's name must end in one of {', '.join(formats)}, not {out}")
    return Path(out)


def _save(figure: Figure, out: Path) -> Path:
    content, suffix = io.BytesIO(), out.suffix.lower()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        if suffix == ".gif":
            first, *rest = frames = _frames(figure)
            durations = [100] * (len(frames) - 1) + [1500]
            first.save(
                content, "GIF", save_all=True, append_images=rest, duration=durations, loop=0
            )
        else:
            figure.savefig(content, format=suffix[1:])
    try:
        write_atomically(out, content.getvalue())
    except OSError as error:
        raise LabError(f"can't write {out}: {error.strerror}") from error
    return out


def _frames(figure: Figure) -> list[Image.Image]:
    """The figure's lines growing step by step, over a background that is drawn once."""
    canvas = FigureCanvasAgg(figure)
    lines = {line: np.array(line.get_xydata()) for axes in figure.axes for line in axes.lines}
    for line in lines:
        line.set_animated(True)
    canvas.draw()
    background = canvas.copy_from_bbox(figure.bbox)
    # Most of a run's movement is early, so the frames are closer together there.
    ends = np.linspace(0, 1, FRAMES) ** 2 * (max(map(len, lines.values())) - 1)
    frames = []
    for end in np.unique(ends.round().astype(int)):
        canvas.restore_region(background)
        for line, points in lines.items():
            line.set_data(*points[: end + 1].T)
            figure.draw_artist(line)
        frames.append(Image.fromarray(np.array(canvas.buffer_rgba())).convert("RGB"))
    # With one palette, a frame stores only the pixels that changed.
    palette = frames[-1].quantize(255)
    return [frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames]
