"""Runs the examples, and reads the figures that they print."""

import re
from pathlib import Path

import pytest
from processes import python

CHECKOUT = Path(__file__).parents[2]


def data_folder(name):
    folder = CHECKOUT.parent / "shared" / "data" / name
    if not folder.is_dir():
        pytest.skip(f"needs the data in ../shared/data/{name}")
    return folder


def run_example(name, *arguments, **environment):
    # torch's optimizers import the compiler.
    script = CHECKOUT / "examples" / name
    process = python(script, *arguments, imported="torch._dynamo", **environment)
    assert process.returncode == 0, process.stderr
    return process.stdout


def figures(label, output):
    return [float(figure) for figure in re.findall(rf"{label}:? +([\d.]+)", output)]
