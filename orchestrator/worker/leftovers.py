"""Ends what a trial's code left running or open, as the end of its process would have."""

import atexit
import contextlib
import gc
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from orchestrator.core.platforms import adopt_orphans

PATIENCE = 0.2  # seconds for a thread or a child that is about to end
# Processes that libraries start once, and use again. They hold nothing of a trial.
HELPERS = ("resource_tracker", "multiprocessing.forkserver", "torch_shm_manager", "compile_worker", "loky", "wandb")
PLAIN_TARGETS = (
    None,
    "builtins",
    "functools",
    "os",
    "posix",
    "subprocess",
    "threading",
    "time",
    "orchestrator.trial.trial",
)


class Leftovers:
    def __init__(self, is_local: Callable[[str], bool]) -> None:
        self._is_local = is_local
        self._threads, self._children = set(threading.enumerate()), set(_children())
        self._exit_hooks: list[tuple[Callable[..., Any], Any, Any]] | None = None
        self._register, self._unregister = atexit.register, atexit.unregister
        atexit.register, atexit.unregister = self._register_hook, self._unregister_hook  # type: ignore[assignment]
        adopt_orphans()

    def _register_hook(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        if self._exit_hooks is None or not self._is_local(sys._getframe(1).f_code.co_filename):
            return self._register(function, *arguments, **options)
        self._exit_hooks.append((function, arguments, options))
        return function

    def _unregister_hook(self, function: Callable[..., Any]) -> None:
        if self._exit_hooks:
            self._exit_hooks[:] = [hook for hook in self._exit_hooks if hook[0] != function]
        self._unregister(function)

    def begin(self) -> None:
        self._exit_hooks = []

    @contextlib.contextmanager
    def keeping(self) -> Iterator[None]:
        """What is started in here is meant to outlive the trial."""
        threads, children, hooks = set(threading.enumerate()), set(_children()), self._exit_hooks
        self._exit_hooks = None
        try:
            yield
        finally:
            self._exit_hooks = hooks
        self._threads |= set(threading.enumerate()) - threads
        self._children |= set(_children()) - children

    def close(self, failed: bool) -> bool:
        """Runs the trial's exit hooks and ends its runs in other trackers. False if one of those would not end."""
        hooks, self._exit_hooks = self._exit_hooks or [], None
        for function, arguments, options in reversed(hooks):
            try:
                function(*arguments, **options)
            except (Exception, SystemExit):
                traceback.print_exc()
        try:
            _end_runs(failed)
        except Exception:
            traceback.print_exc()
            return False
        return True

    def remaining(self, folder: Path | None) -> str | None:
        """What only a new process is rid of. Children are killed. `folder` is the trial's, if it has used it."""
        if not self._found(folder):
            return None
        gc.collect()  # a DataLoader's workers, for one, end when it is freed
        deadline = time.monotonic() + PATIENCE
        while (found := self._found(folder)) and time.monotonic() < deadline:
            time.sleep(0.01)
        for child in self._own_children():
            with contextlib.suppress(psutil.Error):
                for process in (*child.children(recursive=True), child):
                    process.kill()
        return found

    def _found(self, folder: Path | None) -> str | None:
        if any(map(self._is_users, set(threading.enumerate()) - self._threads)):
            return "a thread running"
        if self._own_children():
            return "a child process running"
        for path in _open_files() if folder else ():
            if path.startswith(f"{os.path.realpath(str(folder))}/"):
                return "a file in its folder open"
        return None

    def _is_users(self, thread: threading.Thread) -> bool:
        """A library's idle threads are used again, and do no harm."""
        frame = sys._current_frames().get(thread.ident or 0)
        if frame and any(self._is_local(x.f_code.co_filename) for x, _ in traceback.walk_stack(frame)):
            return True
        target = getattr(thread, "_target", None) or getattr(thread, "function", None)  # a Timer has the second
        if code := getattr(target, "__code__", None):
            return self._is_local(code.co_filename) or target.__module__ in PLAIN_TARGETS
        return target is not None and getattr(target, "__module__", None) in PLAIN_TARGETS

    def _own_children(self) -> list[psutil.Process]:
        found = []
        for child in set(_children()) - self._children:
            with contextlib.suppress(psutil.Error):
                if child.status() == psutil.STATUS_ZOMBIE:
                    child.wait(0)
                elif any(name in word for word in child.cmdline()[:4] for name in HELPERS):
                    self._children.add(child)
                else:
                    found.append(child)
        return found


def _children() -> list[psutil.Process]:
    """Listing them reads every process of the machine, so first it is asked whether there are any."""
    try:
        if sys.platform == "linux":
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return []
    return list(psutil.Process().children())


def _open_files() -> list[str]:
    with contextlib.suppress(psutil.Error):
        return [file.path for file in psutil.Process().open_files() if getattr(file, "mode", "w") != "r"]
    return []


def _end_runs(failed: bool) -> None:
    if fluent := sys.modules.get("mlflow.tracking.fluent"):
        for _ in range(100):  # runs may be nested
            if not fluent.active_run():
                break
            fluent.end_run("FAILED" if failed else "FINISHED")
    if run := getattr(sys.modules.get("wandb"), "run", None):
        run.finish(exit_code=int(failed))
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")
