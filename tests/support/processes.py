"""Other interpreters, for what happens at import, at exit or by an environment variable."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

TIMEOUT = 120

_idle_servers = {}  # by what they have imported


def _inherited_environment():
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("DENSE_EMB_")}
    # Threads that spin would take the cores from the other tests.
    return inherited | {"OMP_WAIT_POLICY": "passive"}


def fresh_python(*arguments, **environment):
    """For a program that must import torch itself, or a variable that torch reads as it loads."""
    return subprocess.run(
        [sys.executable, *arguments],
        env=_inherited_environment() | environment,
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
        check=False,
    )


def python(*arguments, imported="torch", **environment):
    """The same in a fork of an interpreter that has `imported` a module, but not dense_emb. That
    saves seconds."""
    server = _idle_servers.pop(imported, None) or subprocess.Popen(
        [sys.executable, Path(__file__).with_name("fork_server.py"), imported],
        env=_inherited_environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
        request = {
            "arguments": list(map(str, arguments)),
            "environment": _inherited_environment() | environment,
            "directory": os.getcwd(),
            "streams": [os.devnull, stdout.name, stderr.name],
            "timeout": TIMEOUT,
        }
        print(json.dumps(request), file=server.stdin, flush=True)
        code = int(server.stdout.readline())
        _idle_servers[imported] = server
        process = subprocess.CompletedProcess(arguments, code, stdout.read(), stderr.read())
    if code == -signal.SIGALRM:
        raise subprocess.TimeoutExpired(arguments, TIMEOUT, process.stdout, process.stderr)
    return process


def run_script(source, **environment):
    """Runs `source`, with torch and dense_emb imported. It must succeed."""
    process = python("-c", "import torch, dense_emb\n" + textwrap.dedent(source), **environment)
    assert process.returncode == 0, process.stdout + process.stderr
    return process


def environment_for(backend):
    return {"DENSE_EMB_SIMULATE": str(backend.warp_width)} if backend.warp_width else {}
