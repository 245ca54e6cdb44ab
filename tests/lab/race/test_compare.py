import json
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from coinstep.lab import Contender, LabError, Metric, Report, Task
from coinstep.lab.race.trials import Experiment

SGD = "torch.optim.SGD(lr=0.1)"


class Raises(torch.optim.SGD):
    def step(self, closure=None):
        raise RuntimeError("out of\nluck")


class Warns(torch.optim.SGD):
    def step(self, closure=None):
        warnings.warn("careful", stacklevel=1)


def losses(report):
    return {s.name: [run.loss for run in s.runs] for s in report.standings}


def test_all_start_from_the_same_weights_and_batch_and_twins_tie(race, make_task):
    twin = Contender("torch.optim.SGD", lr=0.1, name="twin")
    report = race(make_task(), [SGD, twin, "torch.optim.Adam(lr=1e-5)"], seeds=3)
    starts = [[run.train_losses[0] for run in s.runs] for s in report.standings]
    assert starts[0] == starts[1] == starts[2]
    assert len(set(starts[0])) == 3
    assert [(s.rank, s.tied) for s in report.standings] == [(1, True), (1, True), (3, False)]
    assert f"A tie for first place: {SGD} and twin." in str(report)
    assert report.standings[0].spread == pytest.approx(np.std(losses(report)[SGD], ddof=1))


def test_the_rate_is_chosen_on_held_out_data_and_its_cost_is_shown(race, make_task, points):
    x, y = points
    contender = Contender("torch.optim.SGD", lr=[1e-4, 1e-2, 1e-1])
    agrees, opposes = (race(make_task(validation=(x, t)), [contender]) for t in (y, -y))
    assert (agrees.standings[0].lr, opposes.standings[0].lr) == (1e-1, 1e-4)
    assert "3 runs, " in str(agrees)
    assert "edge" in str(agrees)
    assert agrees.standings[0].cost_seconds > agrees.standings[0].runs[0].seconds


def test_those_that_diverge_or_raise_are_reported_and_the_rest_go_on(race, make_task):
    report = race(make_task(), [Raises, "torch.optim.SGD(lr=1e9)", SGD, Contender(Warns, lr=1)])
    assert [s.status for s in report.standings] == ["finished", "finished", "failed", "diverged"]
    assert [s.rank for s in report.standings] == [1, 2, None, None]
    assert "RuntimeError: out of luck (test_compare.py, line" in report.standings[2].message
    assert "careful" in report.standings[1].message


def test_a_gap_in_a_sweep_is_pointed_out(race, make_task):
    def fussy(weights, lr):
        return (Raises if lr == 0.1 else torch.optim.SGD)(weights, lr)

    report = race(make_task(), [Contender(fussy, lr=[0.01, 0.1], name="fussy")])
    assert report.winners[0].lr == 0.01
    assert "fussy: lr=0.1 failed: RuntimeError: out of luck" in str(report)


@pytest.mark.parametrize("kind", ["module", "same module", "shared layer", "own generator"])
def test_no_run_inherits_weights_and_the_users_stay_untrained(kind, race, make_task):
    layer = nn.Linear(3, 1)
    before = layer.weight.detach().clone()

    def ignores_the_seed():
        return nn.Sequential(nn.Linear(3, 1), nn.PReLU(init=np.random.default_rng().random()))

    model = {
        "module": layer,
        "same module": lambda: layer,
        "shared layer": lambda: nn.Sequential(layer, nn.Linear(1, 1)),
        "own generator": ignores_the_seed,
    }[kind]
    found = losses(race(make_task(model=model), [SGD, "torch.optim.SGD(lr=0.1, name=b)"], seeds=2))
    assert found[SGD] == found["b"]
    assert torch.equal(layer.weight, before)
    assert layer.weight.grad is None


def test_a_student_does_not_start_as_the_teacher_made_under_seed_0(race, make_task, points):
    torch.manual_seed(0)
    x, teacher = points[0], nn.Linear(3, 1)
    report = race(make_task(model=lambda: nn.Linear(3, 1), data=(x, teacher(x))), [SGD])
    assert min(run.train_losses[0] for run in report.standings[0].runs) > 0.01


def test_data_that_ignores_the_seed_is_pointed_out(race, make_task, points):
    class Unseeded(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + np.random.default_rng().random(), y

    assert "unequal batches" in str(race(make_task(data=Unseeded(*points), steps=2), [SGD]))


def test_threads_give_the_same_results_as_one_process(race, make_task):
    task = make_task(model=lambda: nn.Sequential(nn.Dropout(), nn.Linear(3, 1)))
    with ThreadPoolExecutor(4) as executor:
        threaded = race(task, ["torch.optim.SGD"], executor=executor, jobs=None)
    assert losses(threaded) == losses(race(task, ["torch.optim.SGD"]))


def test_ctrl_c_loses_no_finished_run(race, make_task, tmp_path, monkeypatch):
    whole = race(make_task(), ["torch.optim.Adam"])
    runs, real_run = iter(range(3)), Experiment.run

    def run(*arguments):
        if next(runs, None) is None:
            raise KeyboardInterrupt
        return real_run(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Experiment, "run", run)
        with pytest.raises(KeyboardInterrupt):
            race(make_task(), ["torch.optim.Adam"], out=tmp_path)
    resumed = race(make_task(), ["torch.optim.Adam"], out=tmp_path)
    assert (resumed.runs_reused, resumed.runs_trained) == (3, whole.runs_trained - 3)
    assert losses(resumed) == losses(whole)


def test_more_seeds_and_contenders_build_on_saved_runs_but_failures_are_retried(
    race, make_task, tmp_path
):
    race(make_task(), [SGD, Contender(Raises, lr=1)], out=tmp_path, seeds=2)
    renamed = Contender("torch.optim.SGD", lr=0.1, name="renamed")
    changed = [
        Contender("torch.optim.SGD", lr=0.1, **change)
        for change in ({"momentum": 0.5}, {"schedule": "constant"}, {"batch_size": 6}, {"steps": 5})
    ]
    report = race(make_task(), [renamed, Contender(Raises, lr=1), *changed], out=tmp_path, seeds=3)
    assert (report.runs_reused, report.runs_trained) == (2, 16)


def test_results_are_strict_json_and_load_again(race, make_task, tmp_path):
    report = race(make_task(), ["torch.optim.SGD", "torch.optim.SGD(lr=1e9)", Raises], out=tmp_path)
    record = json.loads((tmp_path / "results.json").read_text(), parse_constant=pytest.fail)
    assert [s["loss"] for s in record["standings"]] == [report.standings[0].loss, None, None]
    assert str(Report.load(tmp_path)) == str(report)
    assert Report.load(tmp_path).standings[0] == report.standings[0]


def test_results_saved_by_the_first_release_open(request):
    report = Report.load(request.path.parents[1] / "results_v1.json")
    assert [(s.rank, s.status) for s in report.standings] == [(1, "finished"), (None, "diverged")]
    assert report.standings[0].code in report.html()
    saved = json.loads((request.path.parents[1] / "results_v1.json").read_text())["standings"][0]
    assert report.standings[0].score(report.ranking) == pytest.approx(
        (saved["loss"], saved["spread"] or np.nan), nan_ok=True
    )
    assert report.standings[0].runs[0].train_losses == saved["runs"][0]["train_losses"]


@pytest.mark.parametrize(
    ("file", "spoil", "words"),
    [
        ("results.json", lambda text: text[:50], "truncated or damaged"),
        ("results.json", lambda text: '{"mine": 1}', "not a coinstep report"),
        ("results.json", lambda text: text.replace('"version": 2', '"version": 3'), "upgrade"),
    ],
)
def test_a_spoilt_file_is_named_and_left_as_it_is(file, spoil, words, race, make_task, tmp_path):
    race(make_task(), [SGD], out=tmp_path, seeds=1)
    (path,) = tmp_path.glob(file)
    path.write_text(spoilt := spoil(path.read_text()))
    with pytest.raises(LabError, match=f"{path.name}.*{words}"):
        race(make_task(), [SGD], out=tmp_path, seeds=1)
    assert path.read_text() == spoilt


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model": lambda: [nn.Linear(3, 1)]}, "must return a torch.nn.Module, not list"),
        ({"model": lambda: nn.Linear(4, 1)}, "first batch: RuntimeError: (addmm: )?mat1 and mat2"),
        ({"model": lambda: nn.Linear(3, 1).requires_grad_(False)}, "nothing can be trained"),
        ({"model": lambda: 1 / 0}, r"can't be built: ZeroDivisionError.*test_compare.py, line"),
        ({"loss": nn.MSELoss(reduction="none")}, r"one number, not shape \(12, 1\)"),
        ({"loss": lambda output, target: 0.5}, "one number, not float"),
        ({"loss": lambda output, target: output.sum().detach()}, "has no gradient"),
        ({"loss": lambda output, target: output.sum() * torch.nan}, "nan before any training"),
        ({"data": torch.ones(9, 3)}, r"pass \(x, x\)"),
        ({"validation": (torch.ones(5, 2), torch.ones(5, 1))}, "fails on its held-out data"),
        ({"metrics": {"m": lambda output, target: output}}, "fails on its held-out data"),
    ],
)
def test_a_task_that_cannot_train_is_refused_before_the_race(changes, words, race, make_task):
    with pytest.raises(LabError, match=words):
        race(make_task(**changes), [SGD])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"seeds": 0}, "seeds must be"),
        ({"seeds": 10**9}, "seeds must be a whole number from 1 to 100"),
        ({"jobs": -1}, "jobs must be"),
        ({"jobs": 10**6}, "jobs must be"),
        ({"checkpoint": "first"}, "checkpoint must be"),
        ({"rank_by": "los"}, "no metric 'los' to rank by; did you mean loss"),
        ({"devices": "cuda:99"}, "'cuda:99' can't be used"),
        ({"executor": map}, "must be a concurrent.futures.Executor"),
        ({"out": __file__}, "can't write to the folder"),
    ],
)
def test_a_wrong_option_is_refused(options, words, race, make_task):
    with pytest.raises(LabError, match=words):
        race(make_task(), [SGD], **options)


@pytest.mark.parametrize(
    "spoil", [lambda text: text[:-9], lambda text: "\0[", lambda text: text.replace("loss", "lass")]
)
def test_a_spoilt_run_is_trained_again_and_saved_anew(spoil, race, make_task, tmp_path):
    race(make_task(), [SGD], out=tmp_path, seeds=1)
    (path,) = tmp_path.glob("runs/*.jsonl")
    path.write_text(spoil(path.read_text()))
    assert [race(make_task(), [SGD], out=tmp_path, seeds=1).runs_reused for _ in "12"] == [0, 1]


def test_seeds_are_added_only_to_break_ties_for_first(race, make_task):
    slow, twin = "torch.optim.SGD(lr=1e-5)", Contender("torch.optim.SGD", lr=0.1, name="twin")

    def seeds(*contenders, **options):
        return [len(s.runs) for s in race(make_task(steps=200), contenders, **options).standings]

    assert seeds(SGD, slow) == [2, 1]
    assert seeds(SGD, twin, slow) == [3, 3, 1]
    assert seeds(SGD, slow, thorough=True) == seeds(SGD, slow, seeds=3) == [3, 3]


def test_the_default_sweep_finds_the_thorough_ones_rate_in_fewer_steps(race, make_task):
    quick, thorough = (
        race(make_task(steps=150), ["torch.optim.Adam"], thorough=each, seeds=1).standings[0]
        for each in (False, True)
    )
    assert quick.lr == thorough.lr
    assert quick.stopped
    assert quick.cost_runs < thorough.cost_runs


def size(output, target):
    return output.abs().mean()


@pytest.mark.parametrize(
    ("metric", "rank_by", "rate"),
    [
        (Metric(size, higher_is_better=True), "size", 0.1),
        (Metric(size, higher_is_better=False), "size", 1e-4),
        (size, "size:min", 1e-4),
        (size, "loss", 0.1),
    ],
)
def test_the_score_that_ranks_also_picks_the_rate(metric, rank_by, rate, race, make_task):
    def model():
        return nn.Linear(3, 1).apply(lambda layer: [nn.init.zeros_(w) for w in layer.parameters()])

    contenders = ["torch.optim.SGD(lr=[1e-4, 0.1], name=swept)", "torch.optim.SGD(lr=0.01)"]
    report = race(make_task(model=model, metrics={"size": metric}), contenders, rank_by=rank_by)
    assert [(s.name, s.lr) for s in report.winners] == [("swept", rate)]
    assert all(" ± " in cell for cell in report.cells()[1][2:5])


def test_a_metric_with_no_direction_is_not_guessed_at(race, make_task):
    with pytest.raises(LabError, match="rank by 'size:max' or 'size:min'"):
        race(make_task(metrics={"size": size}), [SGD], rank_by="size")


@pytest.fixture
def noisy_labels():
    """Forty noisy examples, which a fast contender learns well and then learns by heart."""
    random = torch.Generator().manual_seed(0)
    x = torch.randn(440, 20, generator=random)
    y = (x[:, 0] + x[:, 1] + torch.randn(440, generator=random) > 0).long()
    data = {"data": (x[:40], y[:40]), "validation": (x[40:], y[40:])}
    loss = nn.functional.cross_entropy
    return Task(lambda: nn.Linear(20, 2), loss=loss, steps=200, validations=20, **data)


def test_a_report_on_a_job_that_overfits_leads_to_the_best_checkpoint(race, noisy_labels):
    contenders = ["torch.optim.Adam(lr=0.02, name=fast)", "torch.optim.Adam(lr=1e-4, name=slow)"]
    last = race(noisy_labels, contenders, seeds=3)
    assert last.standings[0].name == "slow"
    assert "fast overfits: its held-out loss was" in str(last)
    assert "slow overfits" not in str(last)
    assert "fast has a held-out loss of" in last.advice()
    assert "--checkpoint best" in last.advice()
    best = race(noisy_labels, contenders, seeds=3, checkpoint="best")
    assert best.standings[0].name == "fast"
    assert best.advice().startswith("Keep the best checkpoint")


def test_a_loss_that_blows_up_but_stays_finite_is_called_divergence(race, make_task):
    task = make_task(model=lambda: nn.Linear(3, 1), steps=10)
    report = race(task, [SGD, "torch.optim.SGD(lr=3, name=wild, schedule=constant)"])
    assert "wild diverges: its training loss rose from" in str(report)
    assert not report.advice()
