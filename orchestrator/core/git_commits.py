"""Finds the git commit that a project has checked out, and reads the form in which the ledger keeps it."""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple

GIT_TIMEOUT = 5  # seconds
DIRTY_SUFFIX = "-dirty"


class Checkout(NamedTuple):
    """What a run's folder had checked out."""

    commit: str
    is_dirty: bool  # some tracked file differed from that commit

    @classmethod
    def from_stored(cls, described: str | None) -> "Checkout | None":
        """Return the checkout for a text from `describe`, or None if there is none."""
        if not described:
            return None
        return cls(commit=described.removesuffix(DIRTY_SUFFIX), is_dirty=described.endswith(DIRTY_SUFFIX))

    @property
    def sentence(self) -> str:
        """The sentence that names the commit to the user."""
        changes = ", with uncommitted changes" if self.is_dirty else ""
        return f"It ran from git commit {self.commit}{changes}."


def describe(folder: Path, top: str | None = None) -> str | None:
    """Return the commit that a folder has checked out, marked if it has changes, or None if git cannot tell.

    A repository above the folder `top` does not count.
    """
    command = ["git", "describe", "--always", "--abbrev=40", f"--dirty={DIRTY_SUFFIX}", "--exclude=*"]
    variables = dict(os.environ)
    if top:
        variables["GIT_CEILING_DIRECTORIES"] = os.path.dirname(top)
    try:
        described = subprocess.run(
            command, cwd=folder, env=variables, capture_output=True, text=True, timeout=GIT_TIMEOUT
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return described.stdout.strip() or None
