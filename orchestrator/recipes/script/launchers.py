"""Keeps our start-up folder on the PYTHONPATH of the interpreters that a shell script starts.

Shell scripts often set PYTHONPATH anew. Their Python would then neither record what it reads nor tap its libraries.
"""

import os
import shlex
import shutil
from pathlib import Path

from orchestrator.trial.inputs import STARTUP

LAUNCHERS = ("python", "python3", "torchrun", "accelerate", "deepspeed")
WRAPPER = """#!/bin/sh
case ":$PYTHONPATH:" in
  *:{startup}:*) ;;
  *) export PYTHONPATH={startup}"${{PYTHONPATH:+:$PYTHONPATH}}" ;;
esac
exec {launcher} "$@"
"""


def wrap_launchers(search_path: str, scratch: Path) -> str:
    """Write a wrapper for each Python launcher on a PATH into a scratch folder. Return a PATH that finds them first."""
    folder = scratch / "bin"
    folder.mkdir()
    for name in LAUNCHERS:
        launcher = shutil.which(name, path=search_path)
        if launcher:
            (folder / name).write_text(WRAPPER.format(startup=shlex.quote(STARTUP), launcher=shlex.quote(launcher)))
            (folder / name).chmod(0o700)
    return f"{folder}{os.pathsep}{search_path}"
