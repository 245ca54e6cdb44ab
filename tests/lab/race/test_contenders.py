from functools import partial

import pytest
import torch

import coinstep
from coinstep.lab import Contender, LabError
from coinstep.lab.race.contenders import line_up


class PassesOn(torch.optim.Adam):
    def __init__(self, params, **options):
        super().__init__(params, **options)


@pytest.mark.parametrize(
    ("optimizer", "swept", "decayed"),
    [
        ("Auto", False, False),
        ("COCOB", False, True),
        ("AdamW", True, True),
        ("ScheduleFreeAdamW", True, False),
        ("torch.optim.NAdam", True, True),
        ("prodigyopt.Prodigy", False, True),
        ("schedulefree.SGDScheduleFree(lr=sweep)", True, False),
        (PassesOn, True, True),
        (partial(torch.optim.SGD, lr=0.1), False, True),
    ],
)
def test_only_those_that_need_it_get_a_sweep_or_a_decay(optimizer, swept, decayed):
    (contender,) = line_up([optimizer])
    assert (contender.rates == [], contender.curve(100) is not None) == (swept, decayed)


def test_auto_is_told_the_length_unless_it_is_given_a_schedule():
    assert Contender("Auto").arguments(None, 70) == {"total_steps": 70}
    assert Contender("Auto", schedule="cosine").arguments(None, 70) == {}


def test_a_call_is_read_with_its_options():
    contender = Contender.parse(
        "torch.optim.Adam(betas=(0.8, 0.9), amsgrad=false, lr=[1e-2, 1e-3], batch_size=full,"
        " schedule=CosineDecay(10, after=oscillate))"
    )
    assert contender.options == {"betas": (0.8, 0.9), "amsgrad": False}
    assert (contender.rates, contender.batch_size) == ([1e-3, 1e-2], "full")
    assert contender.curve(99) == coinstep.CosineDecay(10, after="oscillate")


def test_the_code_to_paste_builds_what_was_raced():
    contender = Contender(torch.optim.SGD, momentum=0.9)
    names = {"model": torch.nn.Linear(1, 1)}
    exec(contender.code(0.03, steps=200), names)
    group = names["optimizer"].param_groups[0]
    assert type(names["optimizer"]) is torch.optim.SGD
    assert (group["initial_lr"], group["momentum"]) == (0.03, 0.9)
    assert names["scheduler"].curve == coinstep.CosineDecay(190, warmup_steps=10)


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        (["adamw"], "no optimizer 'adamw'; did you mean AdamW"),
        (["torch.optim.Adamm"], "did you mean Adam"),
        (["os.system"], "os has no optimizer 'system'"),
        (["no_such_package.Adam"], "can't import no_such_package.Adam"),
        (["Adam(weight_decy=0.1)"], "no option 'weight_decy'; did you mean weight_decay"),
        (["torch.optim.SGD(momentum=-1)"], "Invalid momentum value: -1"),
        (["Adam(lr=-1)"], "lr must be a number"),
        (["Adam(lr=fast)"], "lr must be a number"),
        (["Adam(schedule=linear)"], "schedule must be"),
        (["Adam(schedule=CosineDecay(-5))"], "decay_steps must be .* got -5$"),
        (["Adam(batch_size=0)"], "batch_size"),
        (["Adam(lr=open('x'))"], "must be a plain value"),
        (["Adam(0.1)"], "can't read"),
        (["Adam(lr="], "can't read"),
        (["Adam(name='a\\x1b[2J')"], "one line of text"),
        (["Adam", "Adam"], "two contenders are named Adam"),
        ([torch.nn.Linear], "needs an optimizer's class or name"),
        ([], "no contenders"),
    ],
)
def test_a_wrong_contender_is_refused_with_its_cause(entries, words):
    with pytest.raises(LabError, match=words):
        line_up(entries)
