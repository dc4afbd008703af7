"""Keeps our start-up folder on the PYTHONPATH of the interpreters that a shell script starts.

Shell scripts often set PYTHONPATH anew. Their Python would then neither record what it reads nor tap its libraries. So
the script's PATH begins with a folder of shims, each of which puts our folder back and then runs the real program.
"""

import contextlib
import functools
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

from orchestrator.trial.inputs import STARTUP

PYTHONS = ("python", "python3", *(f"python3.{minor}" for minor in range(8, 20)))
# These start a Python that need not be found on the PATH.
LAUNCHERS = ("torchrun", "accelerate", "deepspeed", "uv", "poetry", "pdm", "pixi", "mpirun", "mpiexec", "srun")
SHEBANG_LENGTH = 512
# pip writes the second form where the interpreter's path is long or has a space.
PYTHON_SHEBANG = re.compile(rb"#!.*python|#!/bin/sh\n'''exec' .*python")
# The shell reads up to `exec`. Python skips that part as a string, so `python $(which torchrun)` works too.
SHIM = """#!/bin/sh
''':'
case "$PYTHONPATH:" in
  {startup}:*) ;;
  *) export PYTHONPATH={startup}"${{PYTHONPATH:+:$PYTHONPATH}}" ;;
esac
exec {program} "$@"
'''
import runpy
runpy.run_path({program_for_python}, run_name="__main__")
"""
RUNS_PYTHON = re.compile(r"\bpython[\d.]*\s|\.py\b")
PASSES_SHIMS_BY = re.compile(r"/python|activate\b|\bPATH=|\benv -i")
UNTAPPED_ADVICE = (
    "{} without the folder that the sweep puts on PYTHONPATH, and is then read only by what it prints. Add to "
    "PYTHONPATH and do not replace it, as in `export PYTHONPATH=$PYTHONPATH:$PWD`, and start Python without -I or -E. "
)


def wrap_launchers(search_path: str, scratch: Path) -> str:
    """Write a shim for each program that starts Python into a scratch folder. Return a PATH that finds them first."""
    folder = scratch / "bin"
    folder.mkdir()
    for name in {*PYTHONS, *LAUNCHERS, *_console_scripts()}:
        program = shutil.which(name, path=search_path)
        if program:
            text = SHIM.format(
                startup=shlex.quote(STARTUP), program=shlex.quote(program), program_for_python=repr(program)
            )
            (folder / name).write_text(text)
            (folder / name).chmod(0o700)
    return f"{folder}{os.pathsep}{search_path}"


@functools.cache
def _console_scripts() -> tuple[str, ...]:
    """Return the names of the Python programs that are installed beside this interpreter."""
    names = []
    for path in Path(sys.executable).parent.iterdir():
        with contextlib.suppress(OSError), path.open("rb") as file:
            if PYTHON_SHEBANG.match(file.read(SHEBANG_LENGTH)):
                names.append(path.name)
    return tuple(names)


def advice_on_untapped_python(command_text: str, has_tapped_python_started: bool) -> str:
    """Return sentences for the error of a script whose Python may have run without our taps, or else "".

    `command_text` holds the command's arguments and the source of its script.
    """
    if not has_tapped_python_started:
        return UNTAPPED_ADVICE.format("Its Python ran") if RUNS_PYTHON.search(command_text) else ""
    if "PYTHONPATH" in command_text and PASSES_SHIMS_BY.search(command_text):
        return UNTAPPED_ADVICE.format("A Python that it starts by its path, or from another PATH, may have run")
    return ""
