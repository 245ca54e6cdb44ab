"""Runs code in other processes. `finish` takes either kind."""

import gc
import multiprocessing
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

SERVER = multiprocessing.get_context("forkserver")
# These take seconds, which is most of a short process's life. But CUDA does not survive a fork.
if os.environ.get("COINSTEP_TEST_DEVICE") != "cuda":
    SERVER.set_forkserver_preload(["torch", "torch._dynamo"])


def python(code, *args, **env):
    """Start `code` in a new interpreter that can import these helpers."""
    paths = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **env}
    # Collecting garbage would take a third of such a short life.
    start = "import atexit, gc; gc.disable(); atexit.register(gc.freeze)\n"
    command = [sys.executable, "-c", start + textwrap.dedent(code), *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=env, text=True, **pipes)


class Forked:
    """As `python`, but torch and its compiler have been imported already, and so has Triton.

    coinstep and Numba have not, so they read `env` as usual.
    """

    def __init__(self, code, *args, **env):
        self._folder = tempfile.TemporaryDirectory()
        self._outputs = [Path(self._folder.name, name) for name in ("out", "err")]
        job = textwrap.dedent(code), list(map(str, args)), os.environ | env, self._outputs
        self._process = SERVER.Process(target=_run, args=job)
        self._process.start()

    @property
    def returncode(self):
        return self._process.exitcode

    def kill(self):
        self._process.kill()
        self._process.join()

    def communicate(self, timeout):
        self._process.join(timeout)
        self.kill()
        with self._folder:
            return [path.read_text() for path in self._outputs]


def _run(code, args, env, outputs):
    gc.disable()
    os.environ.clear()
    os.environ.update(env)
    sys.argv[1:] = args
    for stream, path in zip((sys.stdout, sys.stderr), outputs, strict=True):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), stream.fileno())
    exec(code, {"__name__": "__main__"})


def finish(process):
    out, err = process.communicate(timeout=400)
    assert process.returncode == 0, out + err
    return out, err


def assert_tests_pass(*args, **env):
    code = "import sys, pytest; sys.exit(pytest.main(sys.argv[1:]))"
    assert " passed" in finish(Forked(code, "-q", "-p", "no:cacheprovider", *args, **env))[0]
