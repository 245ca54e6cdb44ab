"""Runs the tests of `device/` on the stand-in device."""

from pathlib import Path

import pytest
from problem import DEVICE
from processes import assert_tests_pass


@pytest.mark.skipif(DEVICE != "cpu", reason="this is one of those runs")
@pytest.mark.parametrize(
    ("no_float64", "chosen"), [("", ""), ("1", "two or lightning or waits")], ids=["gpu", "mps"]
)
def test_on_a_device_such_as(no_float64, chosen):
    env = {"COINSTEP_TEST_DEVICE": "sim", "COINSTEP_TEST_NO_FLOAT64": no_float64}
    assert_tests_pass(Path(__file__).with_name("device"), "-k", chosen, **env)
