"""Starts the embedded cluster's processes as forks of one that has done their imports.

A Train group is three Ray actors and a Tune trial is one more, and each would spend seconds on the
same imports. There are two servers: `light` holds Ray's libraries, and `heavy` adds the recipe's.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from orchestrator.core.platforms import share_one_heap
from orchestrator.training.devices import DEVICES

LIGHT = ["ray.train.v2.api.data_parallel_trainer", "orchestrator.cluster.link", "orchestrator.cluster.tune"]
LIGHT += ["pydantic.v1", "starlette.datastructures", "pyarrow.json", "ray._private.arrow_serialization"]  # serializers


def start(scratch: Path, preload: Sequence[str]) -> None:
    """Call before any thread exists. Requests wait in the sockets' queues until the imports are done."""
    try:
        light, heavy = (_listen(scratch / name) for name in ("light", "heavy"))
    except OSError:  # the path is too long for a socket: workers start in Ray's own way
        return
    os.environ["SWEEP_FORK_SOCKETS"] = str(scratch)
    if os.fork() == 0:
        os.closerange(3, light.fileno())
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # thread pools do not survive a fork
        if any(os.path.exists(file) for device in DEVICES.values() for file in device.files):
            preload = []  # nor does a device's driver, which an import may load
        else:
            share_one_heap()
        _import(["ray"])
        _import(LIGHT)
        if os.fork() == 0:
            light.close()
            _import(preload)
            _serve(heavy)
        heavy.close()
        _serve(light)
    light.close()
    heavy.close()


def _listen(path: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    listener.listen(1024)
    return listener


def _import(modules: Sequence[str]) -> None:
    gc.disable()
    for module in modules:
        with contextlib.suppress(Exception):  # the worker's own import will report it
            importlib.import_module(module)
    gc.freeze()  # or each fork's collector would copy every shared page
    gc.enable()


def _serve(listener: socket.socket) -> NoReturn:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            try:
                _become_worker(connection)
            except SystemExit:
                atexit._run_exitfuncs()
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        connection.close()


def _become_worker(connection: socket.socket) -> None:
    """The connection stays open, which is how the launcher learns of our end."""
    _, streams, _, _ = socket.recv_fds(connection, 1, 2)
    request = json.loads(connection.makefile().readline())
    for target, stream in enumerate(streams, start=1):
        os.dup2(stream, target)
        os.close(stream)
    connection.sendall(b"1")
    os.environ.update(request["env"])
    os.chdir(request["cwd"])
    sys.argv = request["argv"]
    runpy.run_path(sys.argv[0], run_name="__main__")
