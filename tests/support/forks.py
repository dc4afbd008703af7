"""Runs the `sweep` command in forks of a process that has imported Ray, which is most of a short run's cost."""

import functools
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path


@functools.cache
def _server():
    """It ends when its input closes, which is when the tests do."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-P", __file__], **pipes)


def sweep(arguments, folder, env, seconds):
    """Gives the exit status, the output and the errors."""
    server = _server()
    with tempfile.TemporaryDirectory() as streams:
        print(json.dumps([arguments, str(folder), env, streams, seconds]), file=server.stdin, flush=True)
        child = int(server.stdout.readline())
        try:
            status = int(server.stdout.readline())
        except BaseException:  # the test's time is up
            os.kill(child, signal.SIGKILL)
            server.stdout.readline()
            raise
        assert status != -signal.SIGALRM, f"sweep {arguments} ran for over {seconds} s"
        return status, Path(streams, "1").read_text(), Path(streams, "2").read_text()


def _become_the_command(arguments, folder, env, streams, seconds):
    signal.alarm(seconds)
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    for number in range(3):
        os.dup2(os.open(Path(streams, str(number)), os.O_RDWR | os.O_CREAT | os.O_APPEND), number)
    sys.modules["numpy"].random.seed()  # or an unseeded draw would be the same in every run
    sys.path.insert(0, folder)
    sys.argv[1:] = arguments
    runpy.run_module("orchestrator", run_name="__main__", alter_sys=True)


def _serve():
    from orchestrator.cluster.launch import RAY_ENV

    os.environ.update(RAY_ENV)
    for name in ("ray.tune", "ray.train", "orchestrator.cli"):
        importlib.import_module(name)
    gc.freeze()
    for line in sys.stdin:
        if not (child := os.fork()):
            return _become_the_command(*json.loads(line))
        print(child, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    return None


if __name__ == "__main__":
    _serve()
