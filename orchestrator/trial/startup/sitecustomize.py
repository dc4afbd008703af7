"""Prepares an interpreter that a trial starts, and then runs any `sitecustomize` of the user's that this one hides.

Environment variables say what to set up: stack dumps, the overlay of the run's code, the auditor of its reads, the
taps on libraries, a script's ranks and failures, and the debugger. The interpreter may be an older one, so this file
needs only the standard library.
"""

from __future__ import annotations

import marshal
import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location

TYPE_CHECKING = False  # importing `typing` would slow each script's start
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType, FrameType, ModuleType, TracebackType
    from typing import Any

    from orchestrator.trial.overlay import Overlay

HERE = os.path.dirname(os.path.abspath(__file__))
# The worker shows whatever stands between these two bytes, and does not read it for metrics.
DEBUGGER_TEXT_BEGINS = b"\x0e"
DEBUGGER_TEXT_ENDS = b"\x0f"
ENVIRONMENT_ARGUMENT = 5  # its index among the arguments of `_posixsubprocess.fork_exec`


class EditedScript:
    """Runs the run's copy of the main script, when the disk holds another version.

    The interpreter reads its script in C, past the overlay, unless a path hook claims the path as it would a zip file.
    This is the finder that our hook returns, and also the loader of the `__main__` module that it finds.
    """

    def __init__(self, path: str, source: bytes) -> None:
        self.path = path
        self.source = source

    def find_spec(self, name: str, target: object = None) -> ModuleSpec | None:
        """Offer `__main__`, and no other module."""
        return ModuleSpec(name, self, origin=self.path) if name == "__main__" else None  # type: ignore[arg-type]

    def get_code(self, name: str) -> CodeType:
        """Return code that calls `run`, which must first undo what running a zip file sets up."""
        return compile("__loader__.run(globals())", "<sweep>", "exec")

    def run(self, namespace: dict[str, object]) -> None:
        """Run the source with the `sys.path` and the globals that a plain script has."""
        script_folder = os.path.dirname(os.path.realpath(self.path))
        sys.path[:1] = [] if getattr(sys.flags, "safe_path", False) else [script_folder]
        sys.path_importer_cache.pop(self.path, None)
        namespace.update(__spec__=None, __package__=None, __loader__=SourceFileLoader("__main__", self.path))
        exec(compile(self.source, self.path, "exec", dont_inherit=True), namespace)


def _serve_main_script(overlay: Overlay, on_disk: Callable[[str], bytes | None]) -> None:
    """Install a path hook by which the interpreter's main script, too, comes from the run's copy.

    Before it runs a script, the interpreter offers its path to `sys.path_hooks`, in case it is a zip file. A hook
    declines by raising ImportError, and the interpreter then reads the script from the disk. Ours claims the path only
    if the disk differs from the copy.
    """
    if not (sys.argv and sys.argv[0].endswith(".py")):
        return
    main_script = os.path.abspath(sys.argv[0])
    has_answered = False

    def path_hook(path: str) -> EditedScript:
        nonlocal has_answered
        if os.path.abspath(path) != main_script or has_answered:
            raise ImportError
        has_answered = True  # a later question comes from runpy.run_path, and not from the interpreter
        source = overlay.source(path)
        if source is None:  # the script is not one of the user's own files
            raise ImportError
        if source != on_disk(path):
            return EditedScript(path, source)
        # A profile function is called as the script begins: after the interpreter has read it, and before it has run.
        sys.setprofile(lambda frame, *_: restart_if_edited(frame, path, source))
        raise ImportError  # the disk agrees with the copy, so the interpreter may read it

    def restart_if_edited(frame: FrameType, path: str, source: bytes) -> None:
        """At the script's first line, start again if it was edited between the hook and the interpreter's own read."""
        if frame.f_globals.get("__name__") == "__main__":
            sys.setprofile(None)
            if source != on_disk(path):
                os.execv(sys.executable, getattr(sys, "orig_argv", [sys.executable, *sys.argv]))

    sys.path_hooks.insert(0, path_hook)


def _run_module(spec: Any) -> ModuleType:
    """Import a file under the name that its spec gives it."""
    module = module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module


def _watch_reads(code_path: str, events_path: str) -> None:
    """Install the overlay that the worker has described in one file, and an auditor. Their events go to the other."""
    with open(code_path, "rb") as file:
        root, generated, files = marshal.load(file)
    package_file = os.path.join(os.path.dirname(HERE), "__init__.py")
    _run_module(spec_from_file_location("sweep_trial", package_file))
    module = import_module("sweep_trial.overlay")
    note = module.EventLog(events_path).append
    overlay = module.Overlay(note)
    overlay.root = root
    overlay.generated = generated
    overlay.add(files)
    earlier_events = module.on_disk(events_path) or b""
    for rest in earlier_events.split(f"\0{module.WROTE}\0".encode())[1:]:
        written_path = os.fsdecode(rest.partition(b"\0")[0])
        overlay.files.pop(written_path, None)  # another process of this trial has written it, so read it from the disk
    import_module("sweep_trial.audit").Auditor(overlay, note).install()
    overlay.install()
    _serve_main_script(overlay, module.on_disk)


def _install_taps(taps_file: str, events_folder: str) -> None:
    """Load the taps, through which libraries' metrics reach the worker."""
    taps = _run_module(spec_from_file_location("sweep_taps", taps_file))
    taps.install_in_script(events_folder)


def _report_to_worker(folder: str) -> None:
    """Tell the worker whose lines this process prints, and why it fails if it does."""
    module = _run_module(spec_from_file_location("sweep_script_process", os.path.join(HERE, "script_process.py")))
    module.ScriptProcess(folder).install()


def _keep_startup_folder_for_children() -> None:
    """Put this folder first on the PYTHONPATH of each process that is started here, whatever the program has set.

    Both `subprocess` and `multiprocessing` start theirs through the function that this wraps.
    """
    import _posixsubprocess

    real_fork_exec = _posixsubprocess.fork_exec

    def fork_exec(*arguments: Any) -> int:
        changed = list(arguments)
        changed[ENVIRONMENT_ARGUMENT] = _with_startup_folder(arguments[ENVIRONMENT_ARGUMENT])
        return real_fork_exec(*changed)

    _posixsubprocess.fork_exec = fork_exec  # type: ignore[assignment]


def _with_startup_folder(entries: list[bytes] | None) -> list[bytes] | None:
    """Return a child's `NAME=VALUE` entries with this folder first on PYTHONPATH. None stands for our environment."""
    variables = dict(os.environb) if entries is None else dict(entry.split(b"=", 1) for entry in entries)
    folder = os.fsencode(HERE)
    search_path = variables.get(b"PYTHONPATH", b"")
    belongs_to_trial = b"SWEEP_CODE" in variables or b"SWEEP_EVENTS" in variables
    if not belongs_to_trial or search_path.split(b":")[0] == folder:
        return entries
    variables[b"PYTHONPATH"] = folder + b":" + search_path if search_path else folder
    return [name + b"=" + value for name, value in variables.items()]


def _dump_stacks_on_signal(path: str) -> None:
    """On SIGURG, append all threads' stacks to this file, which the worker shows when the trial is silent."""
    import faulthandler
    import signal

    faulthandler.register(signal.SIGURG, os.open(path, os.O_WRONLY | os.O_APPEND))


class DebuggerOutput:
    """The stream that pdb prints to. It marks that text, so that it is shown and not read for metrics."""

    def write(self, text: str) -> int:
        sys.stderr.flush()
        os.write(1, DEBUGGER_TEXT_BEGINS + text.encode(errors="replace") + DEBUGGER_TEXT_ENDS)
        return len(text)

    def flush(self) -> None:
        pass


def _mark_debugger_output() -> None:
    """Make every pdb session print through a DebuggerOutput."""
    import pdb

    real_init = pdb.Pdb.__init__

    def init(self: pdb.Pdb, *arguments: Any, **options: Any) -> None:
        real_init(self, *arguments, **options)
        self.stdout = DebuggerOutput()  # type: ignore[assignment]
        self.use_rawinput = False

    pdb.Pdb.__init__ = init  # type: ignore[method-assign]


def _post_mortem(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    """Print an uncaught exception and open pdb on it, unless it is the user leaving the debugger."""
    import bdb
    import pdb

    if isinstance(error, bdb.BdbQuit):
        return
    sys.__excepthook__(kind, error, traceback)
    if traceback and isinstance(error, Exception):
        pdb.post_mortem(traceback)


def _prepare_interpreter() -> None:
    """Set up what the environment asks for.

    A process that outlives its trial finds those files gone, and skips them.
    """
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != HERE]
    if os.access(os.environ.get("SWEEP_STACKS", ""), os.W_OK):
        _dump_stacks_on_signal(os.environ["SWEEP_STACKS"])
    if os.access(os.environ.get("SWEEP_PROCESSES", ""), os.R_OK) and sys.version_info >= (3, 8):
        _report_to_worker(os.environ["SWEEP_PROCESSES"])
    _keep_startup_folder_for_children()
    if os.access(os.environ.get("SWEEP_CODE", ""), os.R_OK):
        _watch_reads(os.environ["SWEEP_CODE"], os.environ["SWEEP_READS"])
    if os.access(os.environ.get("SWEEP_EVENTS", ""), os.R_OK) and sys.version_info >= (3, 8):
        _install_taps(os.environ["SWEEP_TAPS"], os.environ["SWEEP_EVENTS"])
    if os.environ.get("SWEEP_DEBUG"):
        _mark_debugger_output()
    if os.environ.get("SWEEP_DEBUG") == "exceptions":
        sys.excepthook = _post_mortem
    hidden_sitecustomize = PathFinder.find_spec("sitecustomize")
    if hidden_sitecustomize:
        _run_module(hidden_sitecustomize)


if __name__ == "sitecustomize":
    _prepare_interpreter()
