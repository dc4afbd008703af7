"""Tells the worker about one Python process of a script: which lines are another rank's, and why the process fails.

Under a launcher such as torchrun, all processes print to the worker's two pipes, and the launcher's own complaint
comes last. So each process adds a record to a file when it starts and when it fails, and a rank other than 0 moves its
output to pipes of its own. A script's interpreter loads this file, and may be an older one, so it needs only the
standard library. `recipes/script/process.py` is the receiving end.
"""

from __future__ import annotations

import builtins
import marshal
import os
import sys
import time

TYPE_CHECKING = False  # importing `typing` would slow each script's start
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

FOLDER_VARIABLE = "SWEEP_PROCESSES"  # it names the folder that holds these two files, and the ranks' pipes
SETTINGS_FILE = "settings"
RECORDS_FILE = "records"  # one line for each record, which is a dict as `ascii` writes it
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")
STREAMS = ("stdout", "stderr")
# A notice is a word and a process id that stand amid the output, so the worker sees which lines came before it.
NOTICE = "\0sweep {} {}\0"
PIPES_NOTICE = "pipes"  # the process has made pipes of its own, and waits until the worker has opened them
FAILURE_NOTICE = "failure"
PIPE_WAIT_INTERVAL = 0.002  # seconds
MAX_TRACEBACK_LINES = 100


def pipe_identity(descriptor: int) -> tuple[int, int] | None:
    """Return what tells a pipe from all others, in any process that can write to it, or None if it is closed."""
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def pipe_path(folder: str, process_id: int, stream: str) -> str:
    """Return the named pipe to which a process of another rank writes one of its STREAMS."""
    return f"{folder}/{process_id}.{stream}"


class ScriptProcess:
    """This process, as the worker is told of it."""

    def __init__(self, folder: str) -> None:
        with open(f"{folder}/{SETTINGS_FILE}", "rb") as file:
            settings = marshal.load(file)
        self._folder = folder
        self._worker_pipes = dict(zip(settings["pipes"], STREAMS))  # noqa: B905  # `strict` needs Python 3.10
        self._separates_ranks = settings["separates_ranks"]
        self._rank = _launchers_rank(settings["rank_variables"])
        self._started = time.time()

    def install(self) -> None:
        """Record the start, take the pipes of this rank, and listen for a failure."""
        self._record({"kind": "start"})
        self._take_own_pipes()

        # Libraries replace `sys.excepthook`, but this event comes before whichever hook is set.
        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event == "sys.excepthook":
                self._record_failure(status=1, error=arguments[2], is_uncaught=True)
            elif event == "sweep.rank" and not self._rank:  # our tap on torch.multiprocessing raises it
                self._rank = arguments[0]
                self._take_own_pipes()

        sys.addaudithook(hook)
        for module, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
            if hasattr(module, name):
                setattr(module, name, _RecordedExit(module, name, self._record_exit))

    # Output

    def _take_own_pipes(self) -> None:
        """On a rank other than 0, lead each descriptor that is still a pipe of the worker's to a pipe of our own."""
        streams = {descriptor: self._worker_pipes.get(pipe_identity(descriptor)) for descriptor in (1, 2)}
        shared_descriptors = [descriptor for descriptor, stream in streams.items() if stream]
        if not (self._separates_ranks and self._rank and shared_descriptors):
            return
        paths = {stream: pipe_path(self._folder, os.getpid(), stream) for stream in STREAMS}
        readers: list[int] = []
        writers: dict[str | None, int] = {}
        try:
            for stream, path in paths.items():
                os.mkfifo(path)
                readers.append(os.open(path, os.O_RDONLY | os.O_NONBLOCK))  # without one, the next call would block
                writers[stream] = os.open(path, os.O_WRONLY)
            os.write(shared_descriptors[0], NOTICE.format(PIPES_NOTICE, os.getpid()).encode())
            # What is written to a pipe is lost if its last user ends. The worker removes each name once it has it open.
            while os.access(paths[STREAMS[-1]], os.F_OK):
                time.sleep(PIPE_WAIT_INTERVAL)
            for descriptor in shared_descriptors:
                os.dup2(writers[streams[descriptor]], descriptor)
            self._record({"kind": "pipes", "pipes": [pipe_identity(writer) for writer in writers.values()]})
        except OSError:  # the trial is over
            pass
        finally:
            for descriptor in (*readers, *writers.values()):
                os.close(descriptor)

    def _reaches_worker(self, descriptor: int) -> bool:
        """Tell whether a descriptor leads straight to the worker, by one of its own pipes or by those of a rank."""
        identity = pipe_identity(descriptor)
        if identity is None:
            return False
        if identity in self._worker_pipes:
            return True
        with open(f"{self._folder}/{RECORDS_FILE}", "rb") as file:
            return ascii(identity).encode() in file.read()

    # Failures

    def _record_exit(self, code: object) -> None:
        """Record a call of `sys.exit` with a message or with a status other than 0."""
        if isinstance(code, int):
            if code:
                self._record_failure(status=int(code) % 256, error=sys.exc_info()[1])
        elif code is not None:
            self._record_failure(status=1, message=code)

    def _record_failure(
        self, status: int, error: BaseException | None = None, message: object = "", is_uncaught: bool = False
    ) -> None:
        """Record that this process is failing. `error` is an uncaught exception, or one that is being handled."""
        try:
            import traceback

            record = {
                "kind": "failure",
                "process_id": os.getpid(),
                "started": self._started,
                "rank": self._rank,
                "status": status,
                "leads_session": os.getsid(0) == os.getpid(),
                "is_uncaught": is_uncaught,
                "message": str(message),
            }
            if error is not None and not isinstance(error, SystemExit):
                kind = type(error)
                whole_text = "".join(traceback.format_exception(kind, error, error.__traceback__))
                record["traceback"] = _last_whole_lines(whole_text)
                record["exception"] = "".join(traceback.format_exception_only(kind, error))
                record["child_status"] = _child_status(error)
            self._record(record)
            if self._reaches_worker(2):
                os.write(2, NOTICE.format(FAILURE_NOTICE, os.getpid()).encode())
        except Exception:  # the program must fail in its own way, whatever state it has left the interpreter in
            pass

    def _record(self, record: dict[str, object]) -> None:
        """Add a record to the file, unless the trial has ended and the file is gone."""
        try:
            descriptor = os.open(f"{self._folder}/{RECORDS_FILE}", os.O_WRONLY | os.O_APPEND)
        except OSError:
            return
        try:
            os.write(descriptor, f"{record!a}\n".encode())
        except OSError:  # the disk is full
            pass
        finally:
            os.close(descriptor)


class _RecordedExit:
    """Stands in for `sys.exit`. It is an object, since a function that is made a class's attribute would be bound."""

    def __init__(self, module: ModuleType, name: str, record: Callable[[object], None]) -> None:
        self.__wrapped__ = getattr(module, name)
        self.__name__ = name
        self.__qualname__ = name
        self.__module__ = module.__name__
        self._record = record

    def __call__(self, code: object = None) -> None:
        self._record(code)
        self.__wrapped__(code)

    def __reduce__(self) -> str:
        """Pickle by name."""
        return self.__name__


def _last_whole_lines(text: str) -> str:
    return "\n".join(text.splitlines()[-MAX_TRACEBACK_LINES:])


def _launchers_rank(inherited: dict[str, str]) -> int | None:
    """Return the rank that a launcher in the command has given this process, or None.

    `inherited` has the variables that the command was started with. Those give the worker's own place in its job.
    """
    is_under_torchrun = "TORCHELASTIC_ERROR_FILE" in os.environ  # its ranks may equal those that the worker sets
    ranks = []
    for name in RANK_VARIABLES:
        value = os.environ.get(name, "")
        if value.isdecimal() and (value != inherited.get(name) or (is_under_torchrun and name == "RANK")):
            ranks.append(int(value))
    return max(ranks, default=None)


def _child_status(error: Any) -> int | None:
    """If an exception only says that a child process has failed, return that child's status, or minus its signal."""
    if hasattr(type(error), "get_first_failure"):  # torchrun's ChildFailedError
        return int(error.get_first_failure()[1].exitcode)
    if hasattr(type(error), "error_pid"):  # the exceptions of torch.multiprocessing.spawn
        return int(getattr(error, "exit_code", 1))
    status = getattr(error, "returncode", None)  # CalledProcessError
    return status if isinstance(status, int) else None
