"""In a trial's child: lays the run's copy of the code over the disk, sets the taps, and steps aside for a namesake."""

from __future__ import annotations

import marshal
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

HERE = os.path.dirname(os.path.abspath(__file__))


class EditedScript:
    """The interpreter reads its script below Python, unless a path hook claims the path, as it would a zip file."""

    def __init__(self, path: str, source: bytes) -> None:
        self.path, self.source = path, source

    def find_spec(self, name: str, target: Any = None) -> Any:
        return ModuleSpec(name, self, origin=self.path) if name == "__main__" else None  # type: ignore[arg-type]

    def get_code(self, name: str) -> Any:
        return compile("__loader__.run(globals())", "<sweep>", "exec")

    def run(self, names: dict[str, Any]) -> None:
        sys.path[:1] = [] if getattr(sys.flags, "safe_path", False) else [os.path.dirname(os.path.realpath(self.path))]
        sys.path_importer_cache.pop(self.path, None)
        names.update(__spec__=None, __package__=None, __loader__=SourceFileLoader("__main__", self.path))
        exec(compile(self.source, self.path, "exec", dont_inherit=True), names)


def _serve_script(overlay: Any, on_disk: Any) -> None:
    def hook(path: str) -> EditedScript:
        if os.path.abspath(path) in unread:
            unread.clear()  # runpy.run_path asks too
            if (source := overlay.source(path)) is not None:
                if source != on_disk(path):
                    return EditedScript(path, source)
                sys.setprofile(lambda frame, *_: confirm(frame, path, source))
        raise ImportError

    def confirm(frame: Any, path: str, source: bytes) -> None:
        """For an edit in the moment between the hook and the interpreter's own read."""
        if frame.f_globals.get("__name__") == "__main__":
            sys.setprofile(None)
            if source != on_disk(path):
                os.execv(sys.executable, getattr(sys, "orig_argv", [sys.executable, *sys.argv]))

    if unread := [os.path.abspath(word) for word in sys.argv[:1] if word.endswith(".py")]:
        sys.path_hooks.insert(0, hook)


def _run(spec: Any) -> Any:
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _start(code: str, log: str) -> None:
    with open(code, "rb") as file:
        source, root, generated, files = marshal.load(file)
    module, noted = _run(spec_from_file_location("sweep_overlay", source)), set()

    def note(*event: str) -> None:
        if event not in noted and os.path.exists(log):
            noted.add(event)
            descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
            os.write(descriptor, module.encode(event))
            os.close(descriptor)

    overlay = module.Overlay(note)
    overlay.root, overlay.generated = root, generated
    overlay.add(files)
    for event, path, _ in module.decode(module.on_disk(log) or b"")[0]:
        if event == module.WROTE:
            overlay.files.pop(path, None)
    overlay.install()
    _serve_script(overlay, module.on_disk)


def _show_stacks(path: str) -> None:
    import faulthandler
    import signal

    faulthandler.register(signal.SIGURG, os.open(path, os.O_WRONLY | os.O_APPEND))


class DebuggerOutput:
    """Marks what pdb prints, so that it is shown and not read for metrics."""

    def write(self, text: str) -> int:
        sys.stderr.flush()
        os.write(1, b"\x0e" + text.encode(errors="replace") + b"\x0f")
        return len(text)

    def flush(self) -> None:
        pass


def _mark_the_debugger() -> None:
    import pdb

    plain = pdb.Pdb.__init__

    def marked(self: Any, *arguments: Any, **options: Any) -> None:
        plain(self, *arguments, **options)
        self.stdout, self.use_rawinput = DebuggerOutput(), False

    pdb.Pdb.__init__ = marked  # type: ignore[method-assign]


def _post_mortem(kind: type[BaseException], error: BaseException, frames: Any) -> None:
    import bdb
    import pdb

    if not isinstance(error, bdb.BdbQuit):
        sys.__excepthook__(kind, error, frames)
        if frames and isinstance(error, Exception):
            pdb.post_mortem(frames)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != HERE]
    if os.access(os.environ.get("SWEEP_STACKS", ""), os.W_OK):
        _show_stacks(os.environ["SWEEP_STACKS"])
    if os.access(os.environ.get("SWEEP_CODE", ""), os.R_OK):
        _start(os.environ["SWEEP_CODE"], os.environ["SWEEP_READS"])
    if os.access(os.environ.get("SWEEP_EVENTS", ""), os.R_OK) and sys.version_info >= (3, 8):
        sys.modules["sweep_taps"] = _taps = _run(spec_from_file_location("sweep_taps", os.environ["SWEEP_TAPS"]))
        _taps.install_in_script(os.environ["SWEEP_EVENTS"])
    if os.environ.get("SWEEP_DEBUG"):
        _mark_the_debugger()
    if os.environ.get("SWEEP_DEBUG") == "exceptions":
        sys.excepthook = _post_mortem
    if _namesake := PathFinder.find_spec("sitecustomize"):
        sys.modules["sitecustomize"] = _run(_namesake)
