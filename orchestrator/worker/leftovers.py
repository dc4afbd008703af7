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
from typing import NamedTuple

import psutil

from orchestrator.core.platforms import adopt_orphans

WAIT_FOR_EXIT = 0.2  # seconds for a thread or a child that is about to end
POLL_EVERY = 0.01
MAX_NESTED_RUNS = 100
# Libraries start these processes once, and use them again. They hold nothing of a trial.
HELPER_PROCESSES = (
    "resource_tracker",
    "multiprocessing.forkserver",
    "torch_shm_manager",
    "compile_worker",
    "loky",
    "wandb",
)
HELPER_NAME_WORDS = 4  # such a name is looked for in so many words at the start of a command line
# A thread whose target comes from one of these modules, as time.sleep does, was started by the user and no library.
GENERIC_TARGET_MODULES = (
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


class _ExitHook(NamedTuple):
    """A call that the trial's code has registered with `atexit`."""

    function: Callable[..., object]
    args: tuple[object, ...]
    kwargs: dict[str, object]


class Leftovers:
    """Watches the threads, child processes and exit hooks of trials. Making one patches `atexit` permanently."""

    def __init__(self, is_local: Callable[[str], bool]) -> None:
        """`is_local` tells whether a file is the user's own code."""
        self._is_local = is_local
        self._allowed_threads = set(threading.enumerate())
        self._allowed_children = _child_processes()
        self._exit_hooks: list[_ExitHook] | None = None  # is None while hooks go to the real atexit
        self._real_register = atexit.register
        self._real_unregister = atexit.unregister
        atexit.register = self._register_hook  # type: ignore[assignment]
        atexit.unregister = self._unregister_hook  # type: ignore[assignment]
        adopt_orphans()

    def _register_hook(
        self, function: Callable[..., object], /, *args: object, **kwargs: object
    ) -> Callable[..., object]:
        """Stand in for `atexit.register`. What the user's code registers during a trial runs at that trial's end."""
        if self._exit_hooks is None or not self._is_local(sys._getframe(1).f_code.co_filename):
            return self._real_register(function, *args, **kwargs)
        self._exit_hooks.append(_ExitHook(function=function, args=args, kwargs=kwargs))
        return function

    def _unregister_hook(self, function: Callable[..., object]) -> None:
        if self._exit_hooks:
            self._exit_hooks[:] = [hook for hook in self._exit_hooks if hook.function != function]
        self._real_unregister(function)

    @property
    def lasting_children(self) -> int:
        """How many child processes have been allowed to outlive a trial."""
        return len(self._allowed_children)

    def allow_present(self) -> None:
        """Let the threads and the children that run by now stay, since no code of the user's has started them."""
        self._allowed_threads |= set(threading.enumerate())
        self._allowed_children |= _child_processes()

    def begin_trial(self) -> None:
        """Begin to collect the exit hooks that the user's code registers."""
        self._exit_hooks = []

    @contextlib.contextmanager
    def outliving_trial(self) -> Iterator[None]:
        """Let the threads, children and exit hooks that the block starts or registers outlive the trial."""
        threads_before = set(threading.enumerate())
        children_before = _child_processes()
        trial_hooks = self._exit_hooks
        self._exit_hooks = None
        try:
            yield
        finally:
            self._exit_hooks = trial_hooks
        self._allowed_threads |= set(threading.enumerate()) - threads_before
        self._allowed_children |= _child_processes() - children_before

    def end_trial(self, failed: bool) -> bool:
        """Run the trial's exit hooks, and end its runs in other trackers. Return False if such a run would not end."""
        hooks = self._exit_hooks or []
        self._exit_hooks = None
        for hook in reversed(hooks):
            try:
                hook.function(*hook.args, **hook.kwargs)
            except (Exception, SystemExit):
                traceback.print_exc()
        try:
            _close_runs_and_figures(failed)
        except Exception:
            traceback.print_exc()
            return False
        return True

    def find_remaining(self, outputs: Path | None) -> str | None:
        """Describe a thread, a child or an open file that is still there after a short wait, and kill the children.

        Return None if nothing is left. `outputs` is the trial's folder, or None if the trial has not used it.
        """
        if not self._describe_remaining(outputs):
            return None
        gc.collect()  # a DataLoader's workers, for one, end when it is freed
        deadline = time.monotonic() + WAIT_FOR_EXIT
        remaining = self._describe_remaining(outputs)
        while remaining and time.monotonic() < deadline:
            time.sleep(POLL_EVERY)
            remaining = self._describe_remaining(outputs)
        for child in self._trial_children():
            with contextlib.suppress(psutil.Error):
                for process in (*child.children(recursive=True), child):
                    process.kill()
        return remaining

    def _describe_remaining(self, outputs: Path | None) -> str | None:
        """Return what the trial has left right now, in words that follow "A trial left"."""
        new_threads = set(threading.enumerate()) - self._allowed_threads
        if any(self._is_users_thread(thread) for thread in new_threads):
            return "a thread running"
        if self._trial_children():
            return "a child process running"
        if outputs and _has_file_open_for_writing(outputs):
            return "a file in its folder open"
        return None

    def _is_users_thread(self, thread: threading.Thread) -> bool:
        """Tell whether a thread runs the user's code, or was started by it. A library's idle threads do no harm."""
        innermost = sys._current_frames().get(thread.ident or 0)
        if innermost and any(self._is_local(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(innermost)):
            return True
        target = getattr(thread, "_target", None) or getattr(thread, "function", None)  # a Timer has the second
        if target is None:
            return False
        code = getattr(target, "__code__", None)
        if code and self._is_local(code.co_filename):
            return True
        return getattr(target, "__module__", None) in GENERIC_TARGET_MODULES

    def _trial_children(self) -> list[psutil.Process]:
        """Return the running child processes that trials have started.

        This also reaps dead children, and adds libraries' helper processes to those that may stay.
        """
        running = []
        for child in _child_processes() - self._allowed_children:
            with contextlib.suppress(psutil.Error):
                if child.status() == psutil.STATUS_ZOMBIE:
                    child.wait(0)
                elif _is_library_helper(child):
                    self._allowed_children.add(child)
                else:
                    running.append(child)
        return running


def _is_library_helper(process: psutil.Process) -> bool:
    first_words = process.cmdline()[:HELPER_NAME_WORDS]
    return any(name in word for word in first_words for name in HELPER_PROCESSES)


def _child_processes() -> set[psutil.Process]:
    """Return this process's direct children."""
    if sys.platform == "linux":  # listing them reads every process of the machine, so first ask whether there are any
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return set()
    return set(psutil.Process().children())


def _has_file_open_for_writing(folder: Path) -> bool:
    """Tell whether this process has a file inside the folder open for more than reading."""
    try:
        open_files = psutil.Process().open_files()
    except psutil.Error:
        return False
    prefix = f"{os.path.realpath(folder)}/"
    return any(file.path.startswith(prefix) and getattr(file, "mode", "w") != "r" for file in open_files)


def _close_runs_and_figures(failed: bool) -> None:
    """End the runs that the trial left open in MLflow and W&B, and close its figures. This imports none of them."""
    mlflow = sys.modules.get("mlflow.tracking.fluent")
    if mlflow:
        for _ in range(MAX_NESTED_RUNS):
            if not mlflow.active_run():
                break
            mlflow.end_run("FAILED" if failed else "FINISHED")
    wandb_run = getattr(sys.modules.get("wandb"), "run", None)
    if wandb_run:
        wandb_run.finish(exit_code=int(failed))
    pyplot = sys.modules.get("matplotlib.pyplot")
    if pyplot:
        pyplot.close("all")
