"""Imports the module that it is given. Then, for each line of its input, a fork of it does what
`python` would do with that line's arguments, and ends as any interpreter does."""

import gc
import importlib
import json
import os
import runpy
import signal
import sys


def serve():
    """Returns a request, but only in the fork."""
    for line in sys.stdin:
        child = os.fork()
        if child == 0:
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os._exit(0)


def run(arguments, environment, directory, streams, timeout):
    signal.alarm(timeout)
    for descriptor, path in enumerate(streams):
        os.dup2(os.open(path, os.O_RDWR), descriptor)
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    match arguments:
        case ["-c", source, *more]:
            sys.path.insert(0, directory)
            sys.argv = ["-c", *more]
            exec(source, {"__name__": "__main__"})
        case ["-m", module, *more]:
            sys.path.insert(0, directory)
            sys.argv = [module, *more]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_]:
            sys.path.insert(0, os.path.dirname(script))
            sys.argv = arguments
            runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    del sys.path[0]  # this folder
    gc.disable()
    importlib.import_module(sys.argv[1])
    gc.freeze()  # or each fork's collections would copy every page that it shares
    gc.enable()
    run(**serve())
