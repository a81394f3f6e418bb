"""A device without kernels takes the portable path, and stays on that device."""

from pathlib import Path

from processes import python


def test_on_a_made_up_npu():
    tests = Path(__file__).parents[1] / "support" / "on_npu.py"
    options = "-q", "--tb=short", "-p", "no:cacheprovider"
    process = python("-m", "pytest", *options, tests, imported="torch._dynamo")
    assert process.returncode == 0, process.stdout + process.stderr
