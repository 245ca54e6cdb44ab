"""The HTML report, in a real browser."""

import shutil
from collections import OrderedDict

import pytest
import torch
from PIL import Image
from playwright.sync_api import sync_playwright

from coinstep.lab import Contender, Task, compare

BROWSER = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)
NAMES = ["<b>x</b>", '"><script>document.title=1</script>', "_[red]$\\frac$ 名前"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("results")


@pytest.fixture(scope="module")
def report(folder):
    x = torch.randn(100, 3, generator=torch.Generator().manual_seed(0))
    task = Task(
        lambda: torch.nn.Linear(3, 1),
        (x, x.sum(1, keepdim=True)),
        torch.nn.MSELoss(),
        steps=40,
        validations=4,
        name="<i>job</i>",
        metrics={"<u>gap</u>": torch.nn.L1Loss()},
    )
    contenders = [
        Contender("torch.optim.SGD", name=NAMES[0], lr=[0.01, 0.3, 1e3]),
        Contender("prodigyopt.Prodigy", name=NAMES[1]),
        Contender("torch.optim.SGD", name=NAMES[2], lr=1e9),
    ]
    return compare(task, contenders, out=folder, jobs=1, seeds=2, progress=False)


@pytest.fixture(scope="module")
def browser():
    if not BROWSER:
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


def test_names_stay_text_in_the_terminal_and_the_picture_is_drawn(report, folder):
    assert all(name in str(report) for name in NAMES)
    assert len(Image.open(folder / "curves.png").getcolors(2**16)) > 10


def test_the_page_stands_alone_and_shows_the_race(report, folder, browser):
    page = browser.new_page(offline=True, viewport={"width": 400, "height": 800})
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto((folder / "report.html").as_uri())
    assert (requests, complaints) == ([page.url], [])

    assert page.locator("#standings td:nth-child(3)").all_inner_texts() == NAMES
    assert page.locator("b, i, u, script").count() == 0
    assert page.title().startswith("<i>job</i>")
    assert page.locator("#code").inner_text() == report.winners[0].code
    assert page.evaluate("document.documentElement.scrollWidth") <= 400

    def extent(chart, place):
        line = page.locator(f"#{chart} [id^=contender{place}-] > path").first
        return line.evaluate("line => [line.getBBox().width, line.getBBox().height]")

    for chart, place in [("steps", 0), ("time", 0), ("rates", 0), ("sizes", 1), ("heldout", 0)]:
        assert min(extent(chart, place)) > 20
    width, height = extent("rates", 1)
    assert width > 200
    assert height == 0

    cells = page.locator("#standings tbody td:visible")
    assert max(cells.evaluate_all("all => all.map(x => x.getBoundingClientRect().right)")) <= 400
    assert page.locator("figure").first.get_attribute("id") == "heldout"

    first, second = (page.locator(f"#steps [id^=contender{place}-]") for place in (0, 1))
    page.hover("#row1")
    opacity = "line => +getComputedStyle(line).opacity"
    assert first.evaluate(opacity) < second.evaluate(opacity) == 1
    page.uncheck("#row0 input")
    assert (first.is_visible(), second.is_visible()) == (False, True)


def test_a_notebook_shows_the_page_and_keeps_its_own_styles(report, browser):
    page = browser.new_page(offline=True)
    page.set_content(f"<pre>cell</pre>{report._repr_html_()}")
    assert page.frame_locator("iframe").locator("h1").inner_text() == "<b>x</b> wins."
    assert page.locator("pre").evaluate("cell => getComputedStyle(cell).padding") == "0px"


def test_each_layer_of_auto_has_its_step_size_and_names_stay_text(browser, make_task, race):
    def model():
        return torch.nn.Sequential(OrderedDict({"<i>layer</i>": torch.nn.Linear(3, 1)}))

    report = race(make_task(model=model), ["Auto"], seeds=1)
    page = browser.new_page(offline=True, viewport={"width": 360, "height": 800})
    page.set_content(report.html())
    sizes = report.standings[0].runs[0].layer_step_sizes
    assert page.locator(".layers td:first-child").all_inner_texts() == [
        "<i>layer</i>.weight",
        "<i>layer</i>.bias",
    ]
    last = page.locator(".layers td:nth-child(3)").all_inner_texts()
    assert last == [f"{size:.2g}" for _, size in sizes.values()]
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
