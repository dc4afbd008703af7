"""Runs a function of this package in new processes. They are forks of one that has imported torch."""

import multiprocessing
import os
import pkgutil
from concurrent.futures import ProcessPoolExecutor

PROCESSES = multiprocessing.get_context("forkserver")
# No more than torch: another import may start CUDA, which does not survive a fork.
PROCESSES.set_forkserver_preload(["torch._dynamo"])


def _quiet():
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _call(path, *arguments):
    return pkgutil.resolve_name(f"benchmarks.gpu.{path}")(*arguments)


def at_once(count, path, *arguments):
    with ProcessPoolExecutor(count, PROCESSES, _quiet) as pool:
        return [x.result() for x in [pool.submit(_call, path, *arguments) for _ in range(count)]]


def apart(path, *arguments):
    return at_once(1, path, *arguments)[0]
