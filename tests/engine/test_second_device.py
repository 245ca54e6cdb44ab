"""Runs the tests of `device/` on the stand-in device."""

from pathlib import Path

import pytest
from problem import DEVICE, finish, python


@pytest.mark.skipif(DEVICE != "cpu", reason="this is one of those runs")
@pytest.mark.parametrize(
    ("no_float64", "chosen"), [("", ""), ("1", "two or lightning or waits")], ids=["gpu", "mps"]
)
def test_on_a_device_such_as(no_float64, chosen):
    code = "import sys, pytest; sys.exit(pytest.main(sys.argv[1:]))"
    args = "-q", "-p", "no:cacheprovider", Path(__file__).with_name("device"), "-k", chosen
    env = {"COINSTEP_TEST_DEVICE": "sim", "COINSTEP_TEST_NO_FLOAT64": no_float64}
    assert " passed" in finish(python(code, *args, **env))[0]
