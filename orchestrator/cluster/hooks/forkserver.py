"""Starts the embedded cluster's processes as forks of one that has done their imports.

A Train group is three Ray actors and a Tune trial is one more, and each would spend seconds on the same imports. There
are two servers: `light` holds Ray's libraries, and `heavy` adds the recipe's. `launcher.py` sends them the requests.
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
from orchestrator.training import hub_kernels
from orchestrator.training.devices import DEVICES

LIGHT_MODULES = [
    "ray.train.v2.api.data_parallel_trainer",
    "orchestrator.cluster.train_worker",
    "orchestrator.cluster.tune",
    # Every Ray process imports these to register its serializers.
    "pydantic.v1",
    "starlette.datastructures",
    "pyarrow.json",
    "ray._private.arrow_serialization",
]
MAX_QUEUED_REQUESTS = 1024
STDIN = 0
FIRST_OTHER_DESCRIPTOR = 3  # after the three standard streams


def start(scratch: Path, preload: Sequence[str]) -> None:
    """Start both servers, with their sockets in `scratch`. `preload` names the modules that the heavy one adds.

    Call this before any thread exists. It returns at once, and requests wait in the sockets until the imports are done.
    """
    try:
        light = _listen(scratch / "light")
        heavy = _listen(scratch / "heavy")
    except OSError:  # the path is too long for a socket, so workers start in Ray's own way
        return
    os.environ["SWEEP_FORK_SOCKETS"] = str(scratch)
    if os.fork() == 0:
        _become_servers(light, heavy, preload)
    light.close()
    heavy.close()


def _become_servers(light: socket.socket, heavy: socket.socket, preload: Sequence[str]) -> NoReturn:
    """Do the light imports, fork the heavy server from that state, and then be the light server."""
    os.closerange(FIRST_OTHER_DESCRIPTOR, light.fileno())  # the head's own files, such as its pipe to the driver
    os.dup2(os.open(os.devnull, os.O_RDONLY), STDIN)
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # thread pools do not survive a fork
    has_accelerator = any(os.path.exists(file) for device in DEVICES.values() for file in device.files)
    if has_accelerator:
        preload = []  # an import may load the device's driver, which does not survive a fork either
    else:
        share_one_heap()
    _import_and_freeze(["ray"])
    _import_and_freeze(LIGHT_MODULES)
    if os.fork() == 0:
        light.close()
        hub_kernels.refuse()
        _import_and_freeze(preload)
        _serve(heavy)
    heavy.close()
    _serve(light)


def _listen(path: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    listener.listen(MAX_QUEUED_REQUESTS)
    return listener


def _import_and_freeze(modules: Sequence[str]) -> None:
    """Import modules, and hide their objects from the garbage collector.

    A collection in a fork would write to those objects, and so make the fork copy the memory pages that it shares.
    """
    gc.disable()
    for module in modules:
        with contextlib.suppress(Exception):  # the worker's own import will report it
            importlib.import_module(module)
    gc.freeze()
    gc.enable()


def _serve(listener: socket.socket) -> NoReturn:
    """Fork a worker for each connection, for ever."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the kernel reaps the workers that end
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
    """Take on a launcher's output streams, environment and folder, and run the program that Ray asked it for.

    The connection stays open, which is how the launcher learns of this process's end.
    """
    _, stdout_and_stderr, _, _ = socket.recv_fds(connection, bufsize=1, maxfds=2)
    request = json.loads(connection.makefile().readline())
    for standard_descriptor, received in enumerate(stdout_and_stderr, start=1):
        os.dup2(received, standard_descriptor)
        os.close(received)
    connection.sendall(b"1")  # it tells the launcher that the fork has worked
    os.environ.update(request["env"])
    os.chdir(request["cwd"])
    sys.argv = request["argv"]
    runpy.run_path(sys.argv[0], run_name="__main__")
